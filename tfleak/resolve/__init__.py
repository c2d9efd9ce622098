"""Turns the agent's raw facts into the events that the analysis reads. It runs outside the job.

`pipeline.resolve` runs the steps. Each changes a stream in place, and asks `tfleak.source` about
the user's code.

    call_sites.py    the text and exact line of each call, and the job's own cleanups
    loops.py         how far each loop has come, which iterations.py works out
    pending_work.py  what the loops have yet to do
    keepers.py       which lines add to a keeper, and what limits it
    library_paths.py the conditions and values of the libraries' lines below the user's
    peaks/           the role, layer and line of each tensor at a peak

Only local_files.py and its two helpers use the disk: data_files.py for the sizes of a pipeline's
files, and symbols.py for the names of native functions.
"""
