"""Starts the job and watches it from outside."""
