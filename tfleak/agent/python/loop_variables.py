"""Finds, in a loop's bytecode, a variable that shows when an iteration has passed.

Each reader returns the variable's name, or None, and whether it goes up by exactly one.
`tfleak.source.loops.counter_of` answers the same question from the source.
"""

from __future__ import annotations

from types import CodeType
from typing import Iterator

from tfleak.agent.python import bytecode
from tfleak.agent.python.bytecode import Instruction
from tfleak.recording.events.progress import COUNTING_CALLS

_LONGEST_BODY_READ = 100_000  # bytes, or more than a thousand lines
_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
_LOADS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
_LOADS_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_UNPACKS = ("UNPACK_SEQUENCE", "UNPACK_EX")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD")
_BOOKKEEPING = (
    "NOP", "RESUME", "PUSH_NULL", "PRECALL", "SETUP_LOOP", "SETUP_ANNOTATIONS", "GET_ITER",
)  # fmt: skip
# The arguments of BINARY_OP for `+=` and for `^=`. The other in-place operators lie between them.
# https://github.com/python/cpython/blob/v3.11.0/Include/opcode.h
_INPLACE_ADD, _INPLACE_XOR = 13, 25


def read_for(code: CodeType, start: int, head: int) -> tuple[str | None, bool]:
    """Return the first name that a `for` assigns, and whether its iterable counts by one."""
    store = bytecode.after(code, bytecode.at(code, head))
    while store.opname in _UNPACKS:
        store = bytecode.after(code, store)
    variable = bytecode.name_of(code, store) if store.opname.startswith(_STORES) else None
    header = bytecode.between(code, start, head)
    return variable, _counts_by_one(code, [i for i in header if i.opname not in _BOOKKEEPING])


def _counts_by_one(code: CodeType, header: list[Instruction]) -> bool:
    """Return whether the header calls one of COUNTING_CALLS, perhaps as the argument of `tqdm`."""
    calls = [position for position, i in enumerate(header) if i.opname in _CALLS]
    if not calls or calls[-1] != len(header) - 1:
        return False
    jumps = [i for i in header if i.opname in bytecode.JUMP_OPNAMES]
    if any(bytecode.jump_target(code, jump) > header[-1].offset for jump in jumps):
        return False  # the call is only the last alternative of a conditional expression
    names = _leading_names(code, header)
    name = next(names, None)
    if name == "tqdm":
        # Which of the other calls is that of its argument is not known, so all must qualify.
        name, calls = next(names, None), calls[:-1]
    else:
        calls = calls[-1:]
    if name not in COUNTING_CALLS or not calls:
        return False
    return all(_positional_arguments(code, header, call) <= COUNTING_CALLS[name] for call in calls)


def _leading_names(code: CodeType, header: list[Instruction]) -> Iterator[str]:
    """Yield the last name of each dotted name that the header begins with."""
    name = None
    for instruction in header:
        is_attribute = instruction.opname in _LOADS_OF_ATTRIBUTES
        if name and not is_attribute:
            yield name
        if not is_attribute and not instruction.opname.startswith(_LOADS):
            return
        name = bytecode.name_of(code, instruction)


def _positional_arguments(code: CodeType, header: list[Instruction], position: int) -> int:
    call, before = header[position], header[position - 1]
    if call.opname.endswith("_KW") or before.opname == "KW_NAMES":
        return call.argument - len(code.co_consts[before.argument])
    return call.argument


def read_while(
    code: CodeType, lines: bytecode.LineTable, head: int, end: int
) -> tuple[str | None, bool]:
    """Return the first variable that each iteration adds one to, or else that it assigns."""
    body = bytecode.between(code, head, min(end + 2, head + _LONGEST_BODY_READ))
    assigned = None
    for position in _run_in_every_iteration(code, lines, body):
        store, before = body[position], body[position - 1]
        if position < 1 or not store.opname.startswith(_STORES):
            continue
        if position >= 2 and _adds_in_place(before) and _loads_one(code, body[position - 2]):
            return bytecode.name_of(code, store), True
        if assigned is None and not _is_in_place(before):
            assigned = bytecode.name_of(code, store)
    return assigned, False


def _run_in_every_iteration(
    code: CodeType, lines: bytecode.LineTable, body: list[Instruction]
) -> list[int]:
    """Return the positions of the instructions that are in no branch and in no inner loop."""
    head, end = body[0].start, body[-1].offset
    positions: list[int] = []
    skipped_until = 0
    for position, instruction in enumerate(body):
        if instruction.offset >= skipped_until:
            positions.append(position)
        if instruction.opname not in bytecode.JUMP_OPNAMES:
            continue
        target = bytecode.jump_target(code, instruction)
        if instruction.offset < target <= end:
            skipped_until = max(skipped_until, target)
        elif head < target <= instruction.offset:
            positions = [earlier for earlier in positions if body[earlier].offset < target]
        elif target == head and not _begins_line(lines, instruction):
            break  # it is not a `continue` statement, so the rest is one branch of a final `if`
    return positions


def _begins_line(lines: bytecode.LineTable, instruction: Instruction) -> bool:
    return lines.line_at(instruction.offset) != lines.line_at(instruction.start - 2)


def _is_in_place(instruction: Instruction) -> bool:
    if instruction.opname == "BINARY_OP":
        return _INPLACE_ADD <= instruction.argument <= _INPLACE_XOR
    return instruction.opname.startswith("INPLACE_")


def _adds_in_place(instruction: Instruction) -> bool:
    if instruction.opname == "BINARY_OP":
        return instruction.argument == _INPLACE_ADD
    return instruction.opname == "INPLACE_ADD"


def _loads_one(code: CodeType, instruction: Instruction) -> bool:
    if instruction.opname == "LOAD_SMALL_INT":
        return instruction.argument == 1
    if instruction.opname != "LOAD_CONST":
        return False
    constant = code.co_consts[instruction.argument]
    return type(constant) is int and constant == 1
