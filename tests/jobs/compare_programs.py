"""Runs pairs of programs, and prints the names of those whose two outputs differ.

The first argument is a folder with NAME.before.py and NAME.after.py. If the second is "graph", each
runs in a TF1 graph of its own.
"""

import contextlib
import glob
import io
import os
import runpy
import sys

import tensorflow.compat.v1 as tf


def output_of(path):
    output = io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(output))
        if sys.argv[2] == "graph":
            stack.enter_context(tf.Graph().as_default())
            tf.set_random_seed(1)
        runpy.run_path(path)
    assert output.getvalue(), path
    return output.getvalue()


if sys.argv[2] == "graph":
    tf.disable_eager_execution()
for before in sorted(glob.glob(os.path.join(sys.argv[1], "*.before.py"))):
    is_same = output_of(before) == output_of(before.replace(".before.py", ".after.py"))
    print("same" if is_same else "different", os.path.basename(before).split(".")[0])
