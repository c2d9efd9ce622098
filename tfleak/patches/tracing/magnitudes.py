"""Estimates how large the integers can get that a traced function computes from a number.

Python's integers are exact at any size. Those in a tensor are rounded, or overflow.
"""

import math

import libcst as cst

from tfleak.patches.program import Program
from tfleak.patches.tracing import changes
from tfleak.patches.tracing.number_uses import NumberUses, has_operator
from tfleak.source import index
from tfleak.source.flow import function_name
from tfleak.source.origins import origins_of
from tfleak.source.uses import Use

_LARGEST_EXACT = 2**53  # A float64 has every integer up to this one.
_LARGEST_COUNT = 2**31  # No job counts more steps than an int32 holds.
_LARGEST_SETTING = 2**20  # for a factor that the source does not give, such as a batch size


def find_large_product(program: Program, uses: NumberUses, largest_seen: int) -> Use | None:
    """Return a product or power of integers that may be too large to be exact in a tensor."""
    remainders = [use for use in uses.arithmetic if has_operator(use, cst.Modulo)]
    for use in uses.arithmetic:
        if not has_operator(use, cst.Multiply, cst.Power):
            continue
        # A product of which only the remainder is used may be a hash, with factors of any size.
        is_hash = any(changes.contains(remainder, use) for remainder in remainders)
        setting = math.inf if is_hash else _LARGEST_SETTING
        bound = _Bounds(program, uses, max(largest_seen, _LARGEST_COUNT), setting).of(use)
        if bound is not None and bound > _LARGEST_EXACT:
            return use
    return None


class _Bounds:
    def __init__(self, program: Program, uses: NumberUses, count: int, setting: float) -> None:
        self._program = program
        self._reached = uses.reached
        self._count = count
        self._setting = setting

    def of(self, use: Use, visiting: frozenset[Use] = frozenset()) -> float | None:
        """Return the largest absolute value of an integer, or None if the value is a float."""
        node = use.node
        if use in visiting:
            return math.inf
        visiting |= {use}
        if isinstance(node, cst.Integer):
            return node.evaluated_value
        if isinstance(node, cst.Float) or _gives_float(use):
            return None
        if isinstance(node, cst.UnaryOperation):
            return self.of(use.at(node.expression), visiting)
        if isinstance(node, cst.BinaryOperation):
            left, right = (self.of(use.at(side), visiting) for side in (node.left, node.right))
            return None if left is None or right is None else _combine(node, left, right)

        is_reached = use in self._reached
        if isinstance(node, cst.Call) and function_name(use) in ("min", "max", "abs"):
            parts = [use.at(argument.value) for argument in node.args]
        else:
            parts = [origin.use for origin in origins_of(self._program, use)]
            if is_reached:
                parts = [part for part in parts if part in self._reached]
        if not parts or use in parts:
            return self._count if is_reached else self._setting
        bounds = [self.of(part, visiting) for part in parts]
        return max((bound for bound in bounds if bound is not None), default=None)


def _combine(operation: cst.BinaryOperation, left: float, right: float) -> float | None:
    match operation.operator:
        case cst.Divide():
            return None
        case cst.Add() | cst.Subtract():
            return left + right
        case cst.Multiply():
            return left * right
        case cst.Modulo():
            return right
        case cst.FloorDivide():
            return left
        case cst.Power() if left <= 1:
            return 1
        case cst.Power() if right * math.log2(left) <= math.log2(_LARGEST_EXACT):
            return math.pow(left, right)
    return math.inf


def _gives_float(use: Use) -> bool:
    if isinstance(use.node, cst.Attribute):
        return use.node.attr.value in ("pi", "e")
    return index.called_name(use.node) in ("float", "sqrt", "exp", "log", "cos", "sin")
