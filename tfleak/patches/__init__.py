"""Turns a finding into candidate edits of the user's source. It runs nothing and writes nothing.

    program.py     the text of the user's files
    candidate.py   an edit, with the argument for or against its being safe
    propose.py     asks each of the three packages below for candidates
    pipelines/     edits of tf.data pipelines
    tracing/       edits that stop retracing and the growth of graphs
    python/        edits of Python containers, caches and other objects
    diff.py        the unified diff between two versions of a program

`experiments/fix/` tests the candidates by running them.
"""
