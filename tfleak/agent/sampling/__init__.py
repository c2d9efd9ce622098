"""Decides when to take a sample, and reads what goes into one.

    sampler.py         `Sampler` counts steps and epochs, and decides when a sample is due
    probes.py          `Probes` owns the readers below, and calls them for each sample
    movement.py        whether memory is moving, which decides how often to sample
    process_memory.py  the process's size, and malloc's own figures
    accounts.py        each holder's bytes, from the ledger
    allocation_paths.py  the libraries' lines under which a line's memory was allocated
    activities.py      counts of the calls and objects that leak if a loop repeats them
    handlers.py        counts of a server's requests
    searches.py        counts of the trials of Optuna and KerasTuner
    stalls.py          where the threads are when the job makes no progress
    pausing.py         waits between two steps when the supervisor is about to stop the job

A reader's `events` method returns the events for what has changed since the last sample. Its
`forget_parent` method is called in a forked child.
"""
