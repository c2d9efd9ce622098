"""Runs the example scripts: families of classic memory traps and their remedies."""
