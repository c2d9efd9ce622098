"""Starts a thread in a running Python process, for `tfleak attach --inject`.

obstacles.py      checks whether that is possible, and says why not
remote_thread.py  `RemoteThread` does it, by sending one of the job's threads through a stub
safe_points.py    chooses that thread
ptrace.py         stops it and sets its registers
memory.py         reads and writes the process's memory, and finds its symbols
x86_64.py         all that depends on the processor, with the stub in x86_64.c
"""


class Refusal(Exception):
    """Injection is not possible, and the job is unchanged. The message says why and what to do."""
