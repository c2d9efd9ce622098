"""Turns the agent's raw facts into the events that the analysis reads. It runs outside the job."""
