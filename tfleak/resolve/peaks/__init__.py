"""Turns the tallies of a peak or a shortage into parts that have a role, a layer and a line."""
