"""Finds the `for` and `while` statements that a frame is in, from its code object alone.

A loop is the target of a backward jump. Only the jumps of a code object are read in full, and a
loop's other instructions are read when a frame is first seen near it. The layouts that matter:

- A `for` jumps back to its FOR_ITER, which is followed by the store of its variable.
- From 3.10 to 3.13, a `while` has its test twice. The second copy follows the body and jumps back
  to the start of the body, while `continue` jumps to the first copy.
- In 3.8 and 3.9, `while True:` has no instruction, so its first line is taken to be its body's.
- From 3.12, exception handlers are moved to the end of the code, and jump back from there.

See `compiler_for` and `compiler_while` in https://github.com/python/cpython/blob/v3.12.0/Python/compile.c
and `push_cold_blocks_to_end` in https://github.com/python/cpython/blob/v3.12.0/Python/flowgraph.c
"""

from __future__ import annotations

import bisect
import sys
import weakref
from types import CodeType, FrameType
from typing import NamedTuple

from tfleak.agent.python import bytecode, loop_variables
from tfleak.agent.python.bytecode import Instruction

_MAX_CACHED_CODES = 1024
_REPEATS_WHILE_TEST = (3, 10) <= sys.version_info < (3, 14)
_MOVES_HANDLERS = sys.version_info >= (3, 12)
_HANDLER_STARTS = ("PUSH_EXC_INFO", "END_ASYNC_FOR", "CLEANUP_THROW")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_ADDS_TO_COMPREHENSION = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_ENDS_OF_ITERATION = ("JUMP_BACKWARD", "END_FOR", "POP_TOP", "POP_ITER")
_AWAITS = ("SEND", "GET_ANEXT")
_LONGEST_END_OF_COMPREHENSION = 64  # bytes


class CodeLoop(NamedTuple):
    """One `for` or `while` statement. `start`, `head` and `end` are offsets in its bytecode."""

    start: int  # of its header
    head: int  # where each iteration begins
    end: int  # of its last instruction, apart from handlers that were moved away
    first_line: int
    last_line: int
    is_while: bool
    variable: str | None  # one that changes in every iteration
    counts_by_one: bool  # that variable goes up by exactly one


def loops_at(frame: FrameType) -> list[CodeLoop]:
    """Return the loops of the frame's own code that it is inside, outermost first."""
    code = frame.f_code
    # Hashing a code object reads all of its constants, so the cache goes by identity.
    cached = _finders.get(id(code))
    if cached is None or cached[0]() is not code:
        if len(_finders) >= _MAX_CACHED_CODES:
            _finders.clear()
        cached = _finders[id(code)] = (weakref.ref(code), LoopFinder(code))
    return cached[1].loops_at(code, frame.f_lasti)


class _Cycle:
    """The backward jumps to one offset. They may turn out to be no statement, as in an `await`."""

    def __init__(self, head: int, is_for: bool) -> None:
        self.head = self.end = head
        self.is_for = is_for
        self.last_jump = head  # beyond `end` only if it is in a moved handler


class LoopFinder:
    """Knows the loops of one code object. Each method takes the code, so as not to keep it."""

    def __init__(self, code: CodeType) -> None:
        self._loops: dict[int, CodeLoop | None] = {}  # by the head of their cycle
        self._answers: dict[int, list[CodeLoop]] = {}  # by offset
        self._handlers: list[int] = []  # the offsets of those that were moved
        self._cycles: list[_Cycle] = []
        self._jumps_from_handlers: list[tuple[int, int]] = []  # the target and offset of each
        if code.co_name in _COMPREHENSIONS:
            return
        jumps, iterations = bytecode.backward_jumps(code), bytecode.find(code, ["FOR_ITER"])
        if not jumps and not iterations:
            return
        self._lines = bytecode.LineTable(code)
        if _MOVES_HANDLERS:
            self._handlers = [start.offset for start in bytecode.find(code, _HANDLER_STARTS)]
        self._cycles = _nested(self._find_cycles(code, jumps, iterations))
        self._jumps_from_handlers = sorted(
            (target, jump.offset)
            for jump, target in jumps
            if self._is_moved_away(jump.offset, target)
        )

    def loops_at(self, code: CodeType, offset: int) -> list[CodeLoop]:
        """Return the loops that contain an offset, outermost first."""
        if offset not in self._answers:
            self._answers[offset] = self._search(code, offset)
        return self._answers[offset]

    def _search(self, code: CodeType, offset: int) -> list[CodeLoop]:
        """Work out which loops contain an offset, reading each loop when it is first needed."""
        found = []
        for cycle in self._cycles:
            if offset > cycle.end and not self._may_be_in_moved_part(offset, cycle):
                continue
            if cycle.head not in self._loops:
                self._loops[cycle.head] = self._read_loop(code, cycle)
            loop = self._loops[cycle.head]
            if loop is None:
                continue
            if offset < loop.start:
                break
            is_on_its_lines = loop.first_line <= self._lines.line_at(offset) <= loop.last_line
            if offset <= loop.end or is_on_its_lines:
                found.append(loop)
        return found

    def _find_cycles(
        self, code: CodeType, jumps: list[tuple[Instruction, int]], iterations: list[Instruction]
    ) -> list[_Cycle]:
        """Return a cycle for each FOR_ITER, and for each other target of the jumps."""
        cycles = {iteration.start: _Cycle(iteration.start, True) for iteration in iterations}
        for jump, target in jumps:
            is_for = target in cycles and cycles[target].is_for
            if not is_for and self._only_leaves_handler(code, jump, target):
                continue
            cycle = cycles.setdefault(target, _Cycle(target, False))
            cycle.last_jump = jump.offset
            if not self._is_moved_away(jump.offset, target):
                cycle.end = max(cycle.end, jump.offset)
        for iteration in iterations:
            # A body that ends with `break` goes on after its last jump, if it has any. Before 3.11,
            # the exit may have been redirected to beyond the next statement.
            cycle, exit_offset = cycles[iteration.start], bytecode.jump_target(code, iteration)
            is_exit_needed = sys.version_info >= (3, 11) or cycle.end == cycle.head
            if is_exit_needed and not self._is_moved_away(exit_offset, cycle.head):
                cycle.end = max(cycle.end, exit_offset - 2)
        return [cycles[head] for head in sorted(cycles)]

    def _is_moved_away(self, offset: int, head: int) -> bool:
        return bool(self._handlers) and head < self._handlers[0] <= offset

    def _may_be_in_moved_part(self, offset: int, cycle: _Cycle) -> bool:
        # If a `while` repeats only from a handler, the end of its body is not known either.
        return self._is_moved_away(offset, cycle.head) or cycle.last_jump > cycle.end

    def _only_leaves_handler(self, code: CodeType, jump: Instruction, target: int) -> bool:
        """Return whether a jump goes on after a `try` or `with`, and does not repeat a `while`."""
        if jump.opname == "JUMP_BACKWARD_NO_INTERRUPT":
            return True
        if not self._handlers or jump.offset < self._handlers[0]:
            return False
        jump_line, target_line = self._lines.line_at(jump.offset), self._lines.line_at(target)
        if not _REPEATS_WHILE_TEST:
            # An earlier line can also be the end of an outer loop, or the exit of a `with`.
            ends_block = bytecode.at(code, target).opname in ("JUMP_BACKWARD", "LOAD_CONST")
            return target_line > jump_line or ends_block
        # The jump of a `while` has the line of its header, whose first copy precedes the target.
        before = bytecode.before(code, target)
        follows_test = before.opname == "NOP" or before.opname.startswith("POP_JUMP")
        is_on_header = jump_line == self._lines.line_at(before.offset) < target_line
        return not (follows_test and is_on_header)

    def _lines_of_handlers(self, start: int, end: int) -> list[int]:
        """Return the lines of the moved handlers that jump back to between two offsets."""
        lines = []
        first = bisect.bisect_left(self._jumps_from_handlers, (start, 0))
        last = bisect.bisect_left(self._jumps_from_handlers, (end + 1, 0))
        for _, jump in self._jumps_from_handlers[first:last]:
            handler = self._handlers[bisect.bisect_right(self._handlers, jump) - 1]
            # A handler's first instruction has no line, and would be given that of other code.
            lines += self._lines.lines_between(handler, jump)[1:]
        return lines

    def _read_loop(self, code: CodeType, cycle: _Cycle) -> CodeLoop | None:
        """Return the statement that makes a cycle, or None if it is no plain `for` or `while`."""
        if _is_comprehension_or_await(code, cycle):
            return None
        first_line = self._first_line(code, cycle)
        start = cycle.head
        if cycle.is_for or _REPEATS_WHILE_TEST or sys.version_info < (3, 8):
            while start > 0 and self._lines.line_at(start - 2) >= first_line:
                start -= 2

        lines = self._lines.lines_between(cycle.head, cycle.end)
        lines += self._lines_of_handlers(start, cycle.end)

        if cycle.is_for:
            variable, counts = loop_variables.read_for(code, start, cycle.head)
        else:
            variable, counts = loop_variables.read_while(code, self._lines, cycle.head, cycle.end)
        is_while = not cycle.is_for
        return CodeLoop(
            start, cycle.head, cycle.end, first_line, max(lines), is_while, variable, counts
        )

    def _first_line(self, code: CodeType, cycle: _Cycle) -> int:
        """Return the line of a loop's header, which each version of Python records differently."""
        line_at = self._lines.line_at
        if sys.version_info < (3, 8):
            return line_at(bytecode.find(code, ["SETUP_LOOP"], 0, cycle.head)[-1].offset)
        if cycle.is_for:  # FOR_ITER may have the line of the iterable, which can be a later one
            store = bytecode.after(code, bytecode.at(code, cycle.head))
            return min(line_at(cycle.head), line_at(store.offset))
        if _REPEATS_WHILE_TEST:
            test_line = line_at(cycle.head - 2)
            repeated = [*self._lines.lines_between(cycle.head, cycle.end), line_at(cycle.last_jump)]
            if test_line in repeated:
                return min(test_line, line_at(cycle.last_jump))
        return line_at(cycle.head)


_finders: dict[int, tuple[weakref.ref[CodeType], LoopFinder]] = {}  # by the id of the code


def _nested(cycles: list[_Cycle]) -> list[_Cycle]:
    """Return the cycles, changed so that any two are either apart or one inside the other."""
    nested: list[_Cycle] = []
    around: list[_Cycle] = []
    for cycle in cycles:
        around = [outer for outer in around if outer.end >= cycle.head]
        if around and around[-1].end < cycle.end and _REPEATS_WHILE_TEST and not around[-1].is_for:
            nested.remove(around.pop())  # it was only this loop's `continue` statements
        for outer in around:  # the inner loop's exit may be the outer loop's last jump
            outer.end = max(outer.end, cycle.end)
        nested.append(cycle)
        around.append(cycle)
    return nested


def _is_comprehension_or_await(code: CodeType, cycle: _Cycle) -> bool:
    """Return whether a backward jump belongs to something other than a loop statement."""
    if not cycle.is_for:
        first = bytecode.at(code, cycle.head)
        if first.opname in ("SETUP_EXCEPT", "SETUP_FINALLY"):  # `async for` before 3.11
            first = bytecode.after(code, first)
        return first.opname in _AWAITS
    after_head = bytecode.after(code, bytecode.at(code, cycle.head))
    if after_head.opname in ("TO_BOOL", "LIST_APPEND"):  # 3.14 inlines `any`, `all` and `tuple`
        return True
    # From 3.12, a comprehension is part of the code around it. Its last act is to add an item.
    start = max(cycle.head, cycle.end - _LONGEST_END_OF_COMPREHENSION)
    for instruction in reversed(bytecode.between(code, start, cycle.end + 2)):
        if instruction.opname not in _ENDS_OF_ITERATION:
            return instruction.opname in _ADDS_TO_COMPREHENSION
    return False
