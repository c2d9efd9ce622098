"""Runs inside the job and records what it measures. Standard library only, Python 3.7 and later.

There are three ways in, and each ends by making a `watch.Watch`:

    startup.py          `tfleak run`, through boot/sitecustomize.py, for the life of the process
    temporary_watch.py  `tfleak.watch()` and the pytest fixture, for one block of code
    injected.py         `tfleak attach --inject`, through boot/inject.py, as a temporary watch

A Watch installs the hooks. They count the job's steps for the `Sampler`, which decides when
`Probes` takes a sample. Every event is written through the `Journal`.

    settings.py  what the command line tells the agent, and how that reaches the job
    journal.py   the process's stream and status file, and the wrapper that keeps errors from the
                 job
    ranks.py     the process's rank in a distributed job
    python/      reads frames, loops and values, and keeps the collector and threads undisturbed
    ledger/      the bindings of the native ledger, which charges each allocation to a holder
    sampling/    when to sample, and what a sample reads
    tensorflow/  the hooks in TensorFlow and Keras
    heap/        surveys, which find the objects that keep memory alive
    peaks/       the tensors that were live at the fullest moment
    trials/      `--try` and the reruns of `tfleak fix`, the only code that changes the job
    notebook/    runs a notebook's cells

The agent runs none of the job's code, keeps none of its objects between samples, and imports all
that it needs as it starts. What can wait is left to `tfleak.resolve`, outside the job.
"""
