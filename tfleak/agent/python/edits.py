"""Finds the user's files that are no longer what the job runs, as after a `git pull`."""

from __future__ import annotations

import contextlib
import dis
import os
import sys
from types import CodeType, FunctionType
from typing import Any, Hashable, Iterable, Iterator

from tfleak.agent.python import files, frames, gil, source


def since(began: float, namespaces: Iterable[dict[str, Any]]) -> set[str]:
    """Of the running code and these modules' functions: each file that has been written or removed
    since then, and whose lines are no longer those of the code."""
    with gil.pause_other_threads():
        stacks = map(frames.outward, sys._current_frames().values())
        codes = {frame.f_code for stack in stacks for frame in stack}
        codes.update(code for namespace in namespaces for code in _defined_in(namespace, 2))
    running: dict[str, set[Hashable]] = {}
    for code in codes:
        if frames.is_users(code.co_filename) and not code.co_filename.startswith("<"):
            running.setdefault(frames.absolute(code.co_filename), set()).add(_outline(code))
    return {
        file
        for file, outlines in running.items()
        if not files.lines_in_memory(file)
        if not os.path.exists(file) or os.stat(file).st_ctime > began
        if not outlines <= _outlines_on_disk(file)
    }


def _defined_in(namespace: Any, depth: int) -> Iterator[CodeType]:
    for value in list(namespace.values()) if depth else ():
        if type(value) is FunctionType:
            yield value.__code__
        elif issubclass(type(value), type):
            yield from _defined_in(vars(type)["__dict__"].__get__(value), depth - 1)


def _outline(code: CodeType) -> Hashable:
    lines = frozenset(line for _, line in dis.findlinestarts(code))
    return code.co_name, code.co_firstlineno, code.co_names, lines


def _outlines_on_disk(file: str) -> set[Hashable]:
    codes = []
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        codes.append(compile(source.parse(file), file, "exec", dont_inherit=True))
    for code in codes:
        codes += (each for each in code.co_consts if type(each) is CodeType)
    return {_outline(code) for code in codes}
