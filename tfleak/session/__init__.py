"""Handles one run, from starting the job to writing its report."""
