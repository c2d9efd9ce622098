"""Finds the name by which the user's own code knows a repeated call.

The agent records the first function that ran below the user's line. That is often not what the line
says: calling a `tf.function` runs `_call`, and calling a layer runs `build` or `call`.
"""

import builtins
import keyword
import re

from tfleak.recording.events import Frame

_CALLED = re.compile(r"([A-Za-z_][\w.]*)\(")
# A call such as `tf.eye(n)` would have been recorded under its own name, so it is an argument.
_MODULES = ("tf.", "np.")


def name_in_source(frame: Frame, recorded: str) -> str:
    """Return the name of the call as the frame's line has it, or "" if that cannot be told."""
    source = frame.source
    if recorded and re.search(rf"\b{re.escape(recorded)}\b", source):
        return recorded
    if not _is_whole_statement(source):
        return "" if recorded.startswith("_") else recorded
    candidates: set[str] = set()
    for called in _CALLED.findall(source):
        is_part_of_python = hasattr(builtins, called) or keyword.iskeyword(called)
        if not is_part_of_python and not called.startswith(_MODULES):
            candidates.add(called)
    # In `make(f)(x)`, the function that is called last has no name.
    if len(candidates) != 1 or ")(" in source:
        return ""
    return candidates.pop()


def _is_whole_statement(source: str) -> bool:
    """Return whether a line seems to be all of its statement, so that every call is on it."""
    return bool(source) and source.count("(") == source.count(")") and not source.endswith(",")
