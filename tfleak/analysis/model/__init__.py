"""Builds an immutable model of a job from its recording: processes, phases, stages and lines."""
