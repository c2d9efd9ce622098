"""Finds, in a loop's bytecode, a variable that shows when an iteration has passed.

Each reader returns the variable's name, or None, and whether it goes up by exactly one.
`tfleak.source.loops.counter_of` answers the same question from the source.
"""

from __future__ import annotations

import dis
import sys
from types import CodeType
from typing import NamedTuple

from tfleak.agent.python import bytecode
from tfleak.agent.python.bytecode import Instruction
from tfleak.recording.events.progress import COUNTING_CALLS

_LONGEST_BODY_READ = 100_000  # bytes, or more than a thousand lines
_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
_LOADS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
_LOADS_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_UNPACKS = ("UNPACK_SEQUENCE", "UNPACK_EX")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD")
_IGNORED = ("NOP", "RESUME", "SETUP_LOOP", "SETUP_ANNOTATIONS")
# The arguments of BINARY_OP for `+=` and for `^=`. The other in-place operators lie between them.
# https://github.com/python/cpython/blob/v3.11.0/Include/opcode.h
_INPLACE_ADD, _INPLACE_XOR = 13, 25


def read_for(code: CodeType, start: int, head: int) -> tuple[str | None, bool]:
    """Return the first name that a `for` assigns, and whether its iterable counts by one."""
    store = bytecode.after(code, bytecode.at(code, head))
    while store.opname in _UNPACKS:
        store = bytecode.after(code, store)
    variable = bytecode.name_of(code, store) if store.opname.startswith(_STORES) else None
    header = [step for step in bytecode.between(code, start, head) if step.opname not in _IGNORED]
    call = _leading_call(code, header)
    if call is None or call.position != len(header) - 2:  # only GET_ITER may follow it
        return variable, False
    if call.name == "tqdm":
        call = _leading_call(code, header[call.first_argument : call.position])
    if call is None or call.name not in COUNTING_CALLS:
        return variable, False
    return variable, call.positional_arguments <= COUNTING_CALLS[call.name]


class _Call(NamedTuple):
    name: str  # "c" for `a.b.c(...)`
    first_argument: int  # this and `position` are indexes into a list of instructions
    position: int
    positional_arguments: int


def _leading_call(code: CodeType, instructions: list[Instruction]) -> _Call | None:
    """Return the call of a dotted name that these instructions begin with, if they do."""
    name, first_argument = _leading_name(code, instructions)
    if name is None:
        return None
    # The call is the first that leaves one value on the stack. One path through the arguments is
    # as good as another, so each forward jump is taken.
    depth = skipped_until = 0
    for position, instruction in enumerate(instructions):
        if instruction.offset < skipped_until:
            continue
        if instruction.opname in bytecode.JUMP_OPNAMES:
            skipped_until = bytecode.jump_target(code, instruction)
        depth += _stack_effect(instruction)
        if instruction.opname in _CALLS and depth == 1:
            keywords = _count_keywords(code, instructions[max(position - 2, 0) : position + 1])
            return _Call(name, first_argument, position, instruction.argument - keywords)
    return None


def _leading_name(code: CodeType, instructions: list[Instruction]) -> tuple[str | None, int]:
    """Return the last part of the dotted name that is loaded first, and the position after it."""
    name = None
    for position, instruction in enumerate(instructions):
        if instruction.opname == "PUSH_NULL":
            # It precedes the function in 3.11 and 3.12, and follows it from 3.13.
            if name is not None and sys.version_info < (3, 13):
                return name, position
        elif instruction.opname.startswith(_LOADS if name is None else _LOADS_OF_ATTRIBUTES):
            name = bytecode.name_of(code, instruction)
        else:
            return name, position
    return None, 0


def _stack_effect(instruction: Instruction) -> int:
    """Return the change in the depth of the stack. A jump is assumed to be taken."""
    opcode = dis.opmap[instruction.opname]
    argument = instruction.argument if opcode >= dis.HAVE_ARGUMENT else None
    if sys.version_info < (3, 8):
        return dis.stack_effect(opcode, argument)
    return dis.stack_effect(opcode, argument, jump=True)


def _count_keywords(code: CodeType, ending_in_call: list[Instruction]) -> int:
    """Return the number of a call's keyword arguments, whose names are loaded just before it."""
    if ending_in_call[-1].opname.endswith("_KW"):
        return len(code.co_consts[ending_in_call[-2].argument])
    for instruction in reversed(ending_in_call[:-1]):
        if instruction.opname == "KW_NAMES":
            return len(code.co_consts[instruction.argument])
        if instruction.opname != "PRECALL":
            break
    return 0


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
