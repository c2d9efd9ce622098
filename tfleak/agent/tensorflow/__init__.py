"""Hooks TensorFlow and Keras, and describes what the job builds with them.

    hooks.py           calls a listener before or after a method
    step_hooks.py      the hooks for datasets, iterators, steps and epochs
    activity_hooks.py  the hooks for calls that leak if a loop repeats them
    pipelines.py       writes a Stage, Node or Consumer for each dataset and iterator
    datasets.py        reads one dataset object
    adoption.py        does the same for datasets that are older than the watch, which is called
                       adopting them. dataset_origins.py remembers where they were built
    traces.py          which argument made a function be traced again
    training.py        updates of variables, and gradient tapes
    devices.py         memory pools and GPUs
    configuration.py   versions and settings, for a bug report

This package relies on their private names, and links the upstream source of each. The links are to
TensorFlow 2.15 and Keras 2.15. Where a name differs in other versions, the code tries each one.
"""
