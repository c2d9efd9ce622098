"""Finds instructions in a code object, and their lines.

`dis.get_instructions` takes seconds on a long module, during which the job would stand still. So
the opcodes are searched as bytes. Each instruction is two bytes, an opcode and an argument:
https://docs.python.org/3/library/dis.html
"""

from __future__ import annotations

import bisect
import dis
import sys
from types import CodeType
from typing import Iterable, NamedTuple

_NAME_OPCODES = frozenset(dis.hasname)
# The low bits of these instructions' arguments are flags.
_FLAG_BITS = {
    "LOAD_GLOBAL": 1 if sys.version_info >= (3, 11) else 0,
    "LOAD_ATTR": 1 if sys.version_info >= (3, 12) else 0,
    "LOAD_SUPER_ATTR": 2,
}
NAME_OPNAMES = [dis.opname[opcode] for opcode in dis.hasname if opcode < 256]
_ABSOLUTE_JUMPS = frozenset(dis.opname[opcode] for opcode in dis.hasjabs)
JUMP_OPNAMES = _ABSOLUTE_JUMPS | {dis.opname[opcode] for opcode in dis.hasjrel}
_CAN_JUMP_BACKWARD = _ABSOLUTE_JUMPS | {name for name in JUMP_OPNAMES if "BACKWARD" in name}
_BYTES_PER_JUMP_UNIT = 2 if sys.version_info >= (3, 10) else 1
_VARIABLE_STORES = (
    "STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF", "STORE_FAST_STORE_FAST",
    "STORE_FAST_LOAD_FAST",
)  # fmt: skip
VARIABLE_LOADS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_CACHE = dis.opmap.get("CACHE")  # from 3.11, room that follows an instruction
_FILLERS = frozenset([_CACHE, dis.EXTENDED_ARG, dis.opmap.get("NOT_TAKEN")])


class Instruction(NamedTuple):
    """One bytecode instruction, with any EXTENDED_ARG prefixes folded into its argument."""

    offset: int
    opname: str
    argument: int
    start: int  # the offset of its first EXTENDED_ARG prefix, or else its own


def find(
    code: CodeType, opnames: Iterable[str], start: int = 0, stop: int | None = None
) -> list[Instruction]:
    """Return the instructions of these kinds between two offsets, in order."""
    bytecode = code.co_code
    opcodes = bytecode[start:stop:2]
    offsets = []
    for opname in opnames:
        opcode = dis.opmap.get(opname, 256)  # another version's, or one that only the compiler has
        position = opcodes.find(opcode) if opcode < 256 else -1
        while position >= 0:
            offsets.append(start + 2 * position)
            position = opcodes.find(opcode, position + 1)
    return [_decode(bytecode, offset) for offset in sorted(offsets)]


def between(code: CodeType, start: int, stop: int) -> list[Instruction]:
    """Return all the instructions between two offsets."""
    bytecode = code.co_code
    offsets = range(start, min(stop, len(bytecode)), 2)
    return [_decode(bytecode, offset) for offset in offsets if bytecode[offset] not in _FILLERS]


def at(code: CodeType, offset: int) -> Instruction:
    """Return the first instruction from an offset on, such as the target of a jump."""
    bytecode = code.co_code
    while bytecode[offset] in _FILLERS:
        offset += 2
    return _decode(bytecode, offset)


def after(code: CodeType, instruction: Instruction) -> Instruction:
    return at(code, instruction.offset + 2)


def before(code: CodeType, offset: int) -> Instruction:
    """Return the last instruction before an offset, which must not be that of the first."""
    bytecode = code.co_code
    offset -= 2
    while bytecode[offset] in _FILLERS:
        offset -= 2
    return _decode(bytecode, offset)


def jump_target(code: CodeType, jump: Instruction) -> int:
    distance = jump.argument * _BYTES_PER_JUMP_UNIT
    if jump.opname in _ABSOLUTE_JUMPS:
        return distance
    bytecode = code.co_code
    following = jump.offset + 2
    while following < len(bytecode) and bytecode[following] == _CACHE:
        following += 2
    return following - distance if "BACKWARD" in jump.opname else following + distance


def backward_jumps(code: CodeType) -> list[tuple[Instruction, int]]:
    """Return each jump to an earlier offset, with that offset."""
    jumps = [(jump, jump_target(code, jump)) for jump in find(code, _CAN_JUMP_BACKWARD)]
    return [(jump, target) for jump, target in jumps if target <= jump.offset]


def _decode(bytecode: bytes, offset: int) -> Instruction:
    argument = bytecode[offset + 1]
    start = offset
    while start >= 2 and bytecode[start - 2] == dis.EXTENDED_ARG:
        start -= 2
        argument |= bytecode[start + 1] << (4 * (offset - start))
    return Instruction(offset, dis.opname[bytecode[offset]], argument, start)


def name_of(code: CodeType, instruction: Instruction) -> str:
    """Return the variable or attribute that an instruction loads, stores or deletes."""
    if dis.opmap[instruction.opname] in _NAME_OPCODES:
        return code.co_names[instruction.argument >> _FLAG_BITS.get(instruction.opname, 0)]
    if sys.version_info >= (3, 11):
        slot = instruction.argument
        if instruction.opname.count("_FAST") == 2:  # two instructions in one, from 3.13
            slot >>= 4
        return str(code._varname_from_oparg(slot))  # type: ignore[attr-defined]
    if instruction.opname.endswith("_DEREF"):
        return (*code.co_cellvars, *code.co_freevars)[instruction.argument]
    return code.co_varnames[instruction.argument]


def names_of(code: CodeType, instruction: Instruction) -> list[str]:
    """Return the name that an instruction uses, or both if it is two instructions in one."""
    names = [name_of(code, instruction)]
    if instruction.opname.count("_FAST") == 2:
        names.append(code._varname_from_oparg(instruction.argument & 15))  # type: ignore[attr-defined]
    return names


def assigned_variables(code: CodeType, start: int, stop: int) -> set[str]:
    """Return the variables that are assigned between two offsets."""
    names = set()
    for store in find(code, _VARIABLE_STORES, start, stop):
        if store.opname == "STORE_FAST_LOAD_FAST":
            names.add(name_of(code, store))
        else:
            names.update(names_of(code, store))
    return names


def assigned_attributes(code: CodeType, start: int, stop: int) -> list[tuple[str, str]]:
    """Return ("a", "b") for each assignment to `a.b` between two offsets."""
    pairs = []
    for store in find(code, ["STORE_ATTR"], start, stop):
        load = before(code, store.start)
        if load.opname.startswith(VARIABLE_LOADS):
            pairs.append((names_of(code, load)[-1], name_of(code, store)))
    return pairs


class LineTable:
    """Gives the line of each offset in a code object."""

    def __init__(self, code: CodeType) -> None:
        self._offsets = [0]
        self._lines = [code.co_firstlineno]
        for offset, line in dis.findlinestarts(code):
            if line:
                self._offsets.append(offset)
                self._lines.append(line)

    def line_at(self, offset: int) -> int:
        return self._lines[max(bisect.bisect_right(self._offsets, offset) - 1, 0)]

    def lines_between(self, first: int, last: int) -> list[int]:
        """Return the lines of the instructions from one offset to another, inclusive."""
        start = max(bisect.bisect_right(self._offsets, first) - 1, 0)
        return self._lines[start : bisect.bisect_right(self._offsets, last)]
