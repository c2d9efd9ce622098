"""Decides when to take a sample, and reads what goes into one."""
