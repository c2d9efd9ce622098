"""Frozen facts about a job: its processes, spaces, phases, pipelines, lines and keepers."""
