"""Runs tfleak inside the process that it watches: `tfleak.watch()`, pytest and IPython.

A "block" is the code in one `with tfleak.watch():`, which `watching` implements. The pytest fixture
(`pytest_plugin`, `leak_check`) and the cell magic (`ipython`) each watch a block. `cells` gives
notebook cells their numbers.
"""
