"""Assigns each byte of the job's memory to one account, and classifies how each account changes."""
