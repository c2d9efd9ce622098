"""Reads the interpreter's state, and leaves no trace that the job could notice.

The stack and its code:

    frames.py       whose code a frame runs: the user's, TensorFlow's or a library's
    distributions.py  packages that are installed outside site-packages
    variables.py    a frame's variables, read without `f_locals`
    value_table.py  a bounded snapshot of what those variables lead to, called a table
    calls.py        the user's call that led into TensorFlow
    library_paths.py  the frames of libraries below the user's line, and their values
    bytecode.py     finds instructions and their lines
    cleanups.py     each `del` that has run
    edits.py        source files that have changed under the job
    dispatchers.py  servers and task runners, which call the user's functions

Loops:

    code_loops.py      finds the loops of a code object
    loop_variables.py  finds the variable that changes in each iteration
    loops.py           counts iterations, and gives each sample its phase
    loop_progress.py   records the values from which `resolve` tells how far each loop has come

Staying out of the job's way:

    collector.py  pauses the garbage collector, with the help of free_lists.py
    gil.py        pauses the other threads
    threads.py    the agent's timer thread and locks, built on the functions in originals.py
    files.py      reads files without giving up the GIL
    imports.py    calls back when a module has been imported
    rewriting.py  compiles a call of a listener into a method
"""
