"""Records the raw facts that show what the job's own code does to free memory."""

from __future__ import annotations

from types import CodeType, FrameType
from typing import List, Tuple

from tfleak.agent.python import bytecode, frames, variables
from tfleak.recording.events import Event
from tfleak.recording.events.raw import ClearedVariable, RunningFunction

_MAX_FUNCTIONS = 500
_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
_DELETES = ("DELETE_FAST", "DELETE_NAME", "DELETE_GLOBAL", "DELETE_DEREF")
_COPIES = ("COPY", "DUP_TOP")  # as in `a = b = None`

_Clearings = List[Tuple[int, str]]  # the line and the variable of each


class CleanupWatcher:
    """Notices each function that runs, and each `del` or `= None` that it has passed."""

    def __init__(self) -> None:
        # For each function that has been seen, the clearings that it has not passed yet.
        self._pending: dict[tuple[str, int, str], _Clearings] = {}

    def events(self, innermost: FrameType | None) -> list[Event]:
        """Return the functions on this stack that are new, and the clearings newly passed."""
        events: list[Event] = []
        for frame in frames.outward(innermost):
            if frames.owner(frame) != frames.USER:
                continue
            code = frame.f_code
            key = (code.co_filename, code.co_firstlineno, code.co_name)
            if key not in self._pending and len(self._pending) < _MAX_FUNCTIONS:
                self._pending[key] = _find_clearings(code)
                events.append(RunningFunction(frames.refer_to(key[0]), code.co_firstlineno))
            if self._pending.get(key):
                events += _take_passed(frame, self._pending[key])
        return events


def _take_passed(frame: FrameType, clearings: _Clearings) -> list[ClearedVariable]:
    """Remove the clearings that a frame has passed from the list, and return their events."""
    events = []
    current_line = frame.f_lineno or 0
    for line, name in clearings[:]:
        if line < current_line and variables.read(frame, name) is None:
            clearings.remove((line, name))
            file = frames.refer_to(frame.f_code.co_filename)
            events.append(ClearedVariable(name, file, line, frame.f_code.co_name))
    return events


def _find_clearings(code: CodeType) -> _Clearings:
    """Return where the code deletes a variable that it has assigned, or sets it to None."""
    found: list[tuple[bytecode.Instruction, str]] = []
    assigned = set()
    after_none = -1  # the offset of the instruction that would take a None from the stack
    for instruction in bytecode.find(code, (*_STORES, *_DELETES, *_COPIES, "LOAD_CONST")):
        takes_none = instruction.start == after_none
        if instruction.opname == "LOAD_CONST":
            if code.co_consts[instruction.argument] is None:
                after_none = instruction.offset + 2
            continue
        if takes_none:
            after_none = instruction.offset + 2
        if instruction.opname in _COPIES:
            continue
        name = bytecode.name_of(code, instruction)
        if instruction.opname in _STORES and not takes_none:
            assigned.add(name)
        elif instruction.opname in _DELETES and takes_none and found and found[-1][1] == name:
            found.pop()  # the compiler's own `error = None; del error`, after an `except ... as`
        elif name in assigned:
            found.append((instruction, name))
    if not found:
        return []
    table = bytecode.LineTable(code)
    return list(dict.fromkeys((table.line_at(at.offset), name) for at, name in found))
