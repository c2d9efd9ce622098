"""Runs the example scripts: families of classic memory traps and their remedies.

`catalogue` lists each `Family` and its variants, and `running` runs them to get a `Result` for
each. `summary` makes a table of those, and `lessons` answers the family's question from them.
"""
