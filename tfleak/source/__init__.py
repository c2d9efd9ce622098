"""Answers questions about the user's source text, with LibCST. It never runs inside the job.

The foundations:

    index.py     `SourceFile`, which parses only the statements that are asked for
    evaluate.py  evaluates an expression against a `ValueTable`, the agent's snapshot of variables
    calls.py     finds calls and assignments
    guards.py    finds the conditions under which a library's line runs

What a loop will do:

    loops.py       its counter, and the tests that end it
    branches.py    its costly branches, early exits and later work, from the next four files
    reachable.py   the statements that it can run, following calls of the user's functions
    bindings.py    what the names in those statements stand for
    conditions.py  when each statement runs
    costs.py       whether it may take much memory
    keras_fit.py   writes Keras's `fit` as a plain loop, to be read in the same way

What the job does with a container:

    containers.py  where it is added to, read and joined
    trims.py       the statements that limit its length
    capacity.py    how many items those allow

For patches:

    document.py    `Document`, a whole file with its scopes, whose nodes can be replaced
    edits.py       small edits, such as setting an argument
    imports.py   the name that a file has for a module, or a new import
    definitions.py  the `def` that a call runs, in any of the files
    statements.py  adds and removes statements

For arguments about every run of a program:

    uses.py     each mention of a variable or attribute
    callers.py  all that a call may run, and all the calls of a function
    origins.py  where a value may come from
    flow.py     where a value may go
    writes.py   whether an object may be changed, or a name set again
    purity.py   whether code gives the same result each time, and does nothing else
"""
