"""Publishes a running job's memory to Prometheus and TensorBoard, from tfleak's own process.

targets.py       where the user wants the figures, and the checks on that
figures.py       what is published, from the supervisor's polls and the latest redacted report
exporter.py      `Exporter` hands the figures to each destination, on a thread of its own
prometheus.py    the gauges, and the file that holds them
server.py        the gauges over HTTP
event_files.py   TensorBoard's scalars

The last three import third-party libraries, so each is imported only if its option is given.
"""
