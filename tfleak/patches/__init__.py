"""Turns a finding into candidate edits of the user's source. It runs nothing and writes nothing.

    program.py     the text of the user's files
    loading.py     finds those files, and checks that they are as the recorded run saw them
    notebooks.py   presents a notebook as one file
    candidate.py   an edit, with the argument for or against its being safe
    propose.py     asks each of the three packages below for candidates
    pipelines/     edits of tf.data pipelines
    tracing/       edits that stop retracing and the growth of graphs
    python/        edits of Python containers, caches and other objects
    diff.py        the unified diff between two versions of a program, and its application

`experiments/fix/` tests the candidates by running them.
"""
