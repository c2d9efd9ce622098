"""Starts the job and watches it from outside, so that the recording survives the job's death.

supervise.py     `supervise` runs a job to its end, and `follow` watches one that is running
watcher.py       `Watcher` takes each sample, from the next four files, and returns a `Status`
tree.py          the memory of the job's processes
limits.py        the memory limit, and the kernel's OOM kills
gpus.py          GPU memory, through NVML
watchdog.py      the stacks of a process whose agent has fallen silent
stopping.py      stops the job between two steps, once saves.py finds no file being written
signals.py       passes signals on to the job
housekeeping.py  keeps the recording small
file_server.py   opens the recording's files for a process that has changed its user
injection/       starts a thread in a running job
"""
