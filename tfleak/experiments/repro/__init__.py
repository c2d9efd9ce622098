"""Generates a standalone script that has the same finding as a recording, without the user's code.

A recording may be untrusted, so only its integers reach the script. Every name in the script comes
from this package's own tables.
"""
