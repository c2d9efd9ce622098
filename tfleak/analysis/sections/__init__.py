"""Builds the parts of a report other than its findings and its forecast."""
