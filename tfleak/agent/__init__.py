"""Runs inside the job. Standard library only, Python 3.7 and later."""
