"""Tests candidate patches by running the job with them, for `tfleak fix`.

plan.py        the job, the options, and the first candidates
search.py      tries the candidates in turn, and builds each on those that it has accepted
proposals.py   the candidates for each finding of a run
settings.py    those that are environment variables or allocators, and not edits
testing.py     tests one candidate, with the help of the next four files
versions.py    runs the job with some patches applied
savings.py     whether a patch saved the memory
results.py     whether it left the job's results alone
step_time.py   what it did to the job's speed
fitting.py     lowers sizes until the job fits under a limit
prospects.py   whether a run that has just ended has any candidate
tested.py      keeps the tested patch in the run's folder, so that `--write` need not test again
"""
