"""Builds an immutable model of a job from its recording. It states facts, and judges nothing.

Start at `Job`, which has a `Process` for each watched process. A `MemorySpace` is one process's
RAM, or its pool on one GPU.

    job, process, space   those three classes
    timeline              turns a process's events into series, with one value for each sample
    counters              the counts of steps, epochs, loop iterations and requests
    phases                the parts of a job that repeat, against which growth is judged
    serving               phases for a job that has handlers in place of a loop
    searches              phases for the trials of a hyperparameter search
    progress, branches    how far a loop has come, and which of its branches have run
    topology              the graph of tf.data datasets
    stages, lines         the bytes that each stage and each line held (`StageUsage`, `LineUsage`)
    dataset_sizes         the sizes of datasets, from their shapes and arguments
    views                 what a stage's views keep alive, and where that levels off
    keepers               the Python objects that the surveys found keeping memory alive
    activities            calls that leak if a loop repeats them (`RepeatedCall`)
    libraries             the path that a call takes through libraries, below the user's line
    devices               TensorFlow's GPU pools, and which physical GPU each is on
    api, remedies         the job's API names, and the remedies that it already applies
    long_calls            tells a job that is computing from one that is stuck
    attached              trims a recording that began after its job did

Throughout, a variable named `at` is the index of a sample, and a list of frames has the innermost
first.
"""
