"""Records what the job runs of each file that has been written since it began, as by `git pull`.

`resolve` compares that with the file, and shows no source from one that no longer matches.
"""

from __future__ import annotations

import os
import sys
from types import CodeType, FunctionType
from typing import Any, Iterable, Iterator

from tfleak.agent.python import bytecode, files, frames, gil
from tfleak.recording.events.raw import LoadedCode

_MAX_NAMES = 2000  # of one file
_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")


def written_since(began: float, namespaces: Iterable[dict[str, Any]]) -> list[LoadedCode]:
    """Describe the running code and these modules' functions, if their files have changed."""
    with gil.pause_other_threads():
        codes = []
        for innermost in sys._current_frames().values():
            codes += [frame.f_code for frame in frames.outward(innermost)]
        for namespace in namespaces:
            codes += _functions_in(namespace, depth=2)

    codes_by_file: dict[str, list[CodeType]] = {}
    for code in codes:
        if frames.is_users(code.co_filename) and not code.co_filename.startswith("<"):
            codes_by_file.setdefault(frames.absolute(code.co_filename), []).append(code)

    events = []
    for file, own_codes in codes_by_file.items():
        if not files.lines_in_memory(file) and _was_written_since(began, file):
            events.append(_describe(file, own_codes))
    return events


def _was_written_since(began: float, file: str) -> bool:
    try:
        return os.stat(file).st_ctime > began
    except OSError:
        return True


def _functions_in(namespace: Any, depth: int) -> Iterator[CodeType]:
    """Yield the code of a namespace's functions, and with a depth of 2, its classes' methods."""
    for value in list(namespace.values()):
        if type(value) is FunctionType:
            yield value.__code__
        elif issubclass(type(value), type) and depth > 1:
            yield from _functions_in(vars(type)["__dict__"].__get__(value), depth - 1)


def _describe(file: str, codes: list[CodeType]) -> LoadedCode:
    event = LoadedCode(frames.refer_to(file), lines=[], names=[])
    for code in codes:
        if len(event.names) >= _MAX_NAMES:
            break
        table = bytecode.LineTable(code)
        event.lines.append(code.co_firstlineno)
        event.names.append(code.co_name)
        for instruction in bytecode.find(code, _LOADS)[:_MAX_NAMES]:
            event.lines.append(table.line_at(instruction.offset))
            event.names.append(bytecode.name_of(code, instruction))
    return event
