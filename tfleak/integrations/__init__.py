"""Runs tfleak inside the process that it watches: `tfleak.watch()`, pytest and IPython."""
