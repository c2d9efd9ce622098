"""Reads from a running loop's source what the job has yet to do, and whether it can end early."""
