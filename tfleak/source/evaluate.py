"""Evaluates the user's expressions against the values that the agent recorded.

A result is a number, a bool, None, a range, a tuple of results, a `Text`, a `JobObject`, or
`UNKNOWN`. None of the user's code runs, and an expression that cannot be worked out is `UNKNOWN`.
"""

import copy
import enum
import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import libcst as cst

from tfleak.recording.events import raw
from tfleak.recording.events.kinds import ValueKind
from tfleak.source import index


class _Unknown(enum.Enum):
    """The type of UNKNOWN, which unlike None is never a value of the job's."""

    UNKNOWN = enum.auto()


UNKNOWN = _Unknown.UNKNOWN
_PLAIN_KINDS = ("missing", "none", "bool", "int", "float", "str", "range")
_LARGEST_SHIFT = 256  # bits. A larger result is no count of anything, and slow to work out


@dataclass(frozen=True)
class Text:
    """A string, known only by its length and digest. Equal strings give equal Texts."""

    length: int
    digest: int
    literal: str | None = field(default=None, compare=False)  # if it stands in the source

    @classmethod
    def of(cls, literal: str) -> "Text":
        return cls(len(literal), raw.digest(literal), literal)


class ValueTable:
    """The agent's snapshot of what a frame's variables lead to, as it stood at one moment."""

    def __init__(self, values: raw.Values) -> None:
        self._values = values
        self._entries = values.entries
        self._changes: dict[int, raw.Value] = {}
        self._children: dict[int, dict[tuple[str, str], int]] = {}
        for position, entry in enumerate(values.entries):
            self._children.setdefault(entry.parent, {})[entry.access, entry.name] = position

    def at(self, changes: Sequence[raw.ChangedValue]) -> "ValueTable":
        """Return this table as it stood at the sample that recorded these changes."""
        later = copy.copy(self)
        later._changes = {change.entry: change.value for change in changes}
        return later

    def variable(self, name: str) -> Any:
        """Return a variable of the frame, or a global that the frame mentions."""
        return self.child(raw.ROOT, "variable", name)

    def has_variable(self, name: str) -> bool:
        """Return whether the frame has this variable, even if it has no value yet."""
        return ("variable", name) in self._children.get(raw.ROOT, {})

    def smallest_integers(self, position: int) -> list[int] | None:
        return self._entries[position].smallest_integers

    def child(self, parent: int, access: str, name: str) -> Any:
        """Return the value that is reached from an entry by one attribute, key or variable."""
        position = self._children.get(parent, {}).get((access, name))
        if position is None:
            return UNKNOWN
        value = self._changes.get(position, self._entries[position].value)
        if value.kind in _PLAIN_KINDS:
            return plain_value(value)
        return JobObject(self.first_entry(position), value, self)

    def key_matching(self, position: int, text: Text) -> str | None:
        """Return the recorded key of an entry's dict that equals a text, if there is one."""
        for access, name in self._children.get(position, {}):
            if access == "key" and Text.of(name) == text:
                return name
        return None

    def lacks_key(self, position: int, key: str) -> bool:
        """Return whether an entry's dict is known not to have a key that the code mentions.

        The agent records every such key, unless the table is full or the key was added later.
        """
        if not self._values.is_complete or position in self._changes:
            return False
        return ("key", key) not in self._children.get(position, {})

    def first_entry(self, position: int) -> int:
        """Return the first entry of the same object as this one, which is the object's identity."""
        same_as = self._entries[position].same_as if position < len(self._entries) else None
        return position if same_as is None else same_as


def plain_value(value: raw.Value) -> Any:
    """Return the number, bool, None, Text or range that was recorded, and UNKNOWN for all else."""
    if value.kind == "none":
        return None
    if value.kind == "bool":
        return bool(value.number)
    if value.kind in ("int", "float") and value.number is not None:
        return value.number
    if value.kind == "str":
        return Text(value.length or 0, value.digest or 0)
    if value.kind == "range" and value.bounds:
        return range(*value.bounds)
    return UNKNOWN


@dataclass(frozen=True)
class JobObject:
    """One of the job's objects that is not a plain value. Two are equal if they were the same."""

    entry: int
    value: raw.Value = field(compare=False)
    table: ValueTable = field(compare=False)

    @property
    def kind(self) -> ValueKind:
        return self.value.kind

    @property
    def is_users_function(self) -> bool:
        return self.value.file is not None

    def class_object(self) -> "JobObject | None":
        found = self.table.child(self.entry, "class", "")
        return found if isinstance(found, JobObject) else None

    def own_attribute(self, name: str) -> Any:
        """Return an attribute of the object itself, and not one of its class."""
        return self.table.child(self.entry, "attribute", name)

    def attribute(self, name: str) -> Any:
        """Return an attribute. A method is returned as its function."""
        if name == "shape" and self.value.shape is not None:
            return tuple(self.value.shape)
        found = self.own_attribute(name)
        class_object = self.class_object()
        if found is UNKNOWN and class_object:
            found = class_object.own_attribute(name)
        if found is UNKNOWN:  # many classes of settings offer a dict's keys as attributes
            found = self.item(Text.of(name))
        return found

    def item(self, key: Any) -> Any:
        if isinstance(key, Text):
            name = key.literal or self.table.key_matching(self.entry, key)
            return UNKNOWN if name is None else self.table.child(self.entry, "key", name)
        if type(key) is not int:
            return UNKNOWN
        if key < 0 and self.kind != "dict":
            key += self.value.length or 0
        return self.table.child(self.entry, "index", str(key))

    def items(self) -> tuple[Any, ...] | None:
        """Return the items of a list or tuple, or None if it was too long to be recorded."""
        if self.kind not in ("list", "tuple") or (self.value.length or 0) > raw.MAX_ITEMS:
            return None
        return tuple(self.item(position) for position in range(self.value.length or 0))

    def smallest_integers(self) -> list[int] | None:
        """Return the smallest integers among a container's members, or None if that is unknown."""
        items = self.items()
        if items is not None:
            return [item for item in items if type(item) is int]
        if self.kind in ("set", "dict") and self.value.length == 0:
            return []
        return self.table.smallest_integers(self.entry)

    def variable(self, name: str) -> Any:
        """Return a global, a closure variable or a parameter's default of a user's function."""
        return self.table.child(self.entry, "variable", name)


class Scope:
    """Evaluates expressions as one function of the job would see them.

    `look_up` gives the value of a name, such as `Table.variable` for the recorded frame or
    `JobObject.variable` for a function. `bindings` take precedence, as a function's arguments do.
    A subclass can override `value` to treat some nodes in its own way, at any depth.
    """

    def __init__(
        self, look_up: Callable[[str], Any], bindings: Mapping[str, Any] | None = None
    ) -> None:
        self._look_up = look_up
        self._bindings = bindings or {}

    def variable(self, name: str) -> Any:
        if name in self._bindings:
            return self._bindings[name]
        return self._look_up(name)

    def value(self, node: cst.CSTNode | None) -> Any:
        try:
            return self._evaluate(node)
        except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError):
            return UNKNOWN

    def number(self, node: cst.CSTNode | None) -> float | None:
        """Return an expression's value if it is a finite int or float."""
        found = self.value(node)
        if type(found) is int or (type(found) is float and math.isfinite(found)):
            return found
        return None

    def integer(self, node: cst.CSTNode | None) -> int | None:
        """Return an expression's value, rounded towards zero, if it is a number."""
        found = self.number(node)
        return None if found is None else int(found)

    def _evaluate(self, node: cst.CSTNode | None) -> Any:
        """Return a node's value. `value` turns the errors that this raises into UNKNOWN."""
        if isinstance(node, cst.Name) and node.value not in _NAMED_CONSTANTS:
            return self.variable(node.value)
        if isinstance(node, cst.Attribute):
            return attribute(self.value(node.value), node.attr.value)
        if isinstance(node, cst.Subscript):
            return item(self.value(node.value), self.value(index.subscript_index(node)))
        if isinstance(node, cst.BinaryOperation):
            apply = _ARITHMETIC[type(node.operator)]
            return apply(self._operand(node.left), self._operand(node.right))
        if isinstance(node, cst.UnaryOperation):
            return self._unary_operation(node)
        if isinstance(node, cst.BooleanOperation):
            return self._boolean_operation(node)
        if isinstance(node, cst.Comparison):
            return self._comparison(node)
        if isinstance(node, cst.IfExp):
            is_true = truth(self.value(node.test))
            if is_true is None:
                return UNKNOWN
            return self.value(node.body if is_true else node.orelse)
        if isinstance(node, cst.Call):
            return self._call(node)
        if isinstance(node, cst.Tuple | cst.List | cst.Set):
            if any(isinstance(element, cst.StarredElement) for element in node.elements):
                return UNKNOWN
            return tuple(self.value(element.value) for element in node.elements)
        return constant(node)

    def _operand(self, node: cst.CSTNode) -> Any:
        found = self.value(node)
        if type(found) not in (int, float, bool):
            raise TypeError("The operand is not a known number.")
        return found

    def _unary_operation(self, node: cst.UnaryOperation) -> Any:
        if isinstance(node.operator, cst.Not):
            is_true = truth(self.value(node.expression))
            return UNKNOWN if is_true is None else not is_true
        if isinstance(node.operator, cst.Minus):
            return -self._operand(node.expression)
        return UNKNOWN

    def _boolean_operation(self, node: cst.BooleanOperation) -> Any:
        left = self.value(node.left)
        is_true = truth(left)
        if is_true is None:
            return UNKNOWN
        if is_true == isinstance(node.operator, cst.Or):
            return left
        return self.value(node.right)

    def _comparison(self, node: cst.Comparison) -> Any:
        left = self.value(node.left)
        for comparison in node.comparisons:
            right = self.value(comparison.comparator)
            result = compare(left, comparison.operator, right)
            if result is not True:
                return result
            left = right
        return True

    def _call(self, call: cst.Call) -> Any:
        """Return the result of a clock, `len`, `dict.get` or one of `_FUNCTIONS`."""
        name = index.called_name(call) or ""
        function = self.value(call.func)
        arguments = index.positional_arguments(call)
        if isinstance(function, JobObject) and function.kind == "clock":
            return function.value.number
        if isinstance(function, JobObject) and function.is_users_function:
            return UNKNOWN  # even if it has the name of a built-in function
        if not arguments:
            return UNKNOWN
        if name == "len":
            found = length(self.value(arguments[0]))
            return UNKNOWN if found is None else found
        if name == "get" and isinstance(call.func, cst.Attribute):
            return self._dict_get(call.func.value, arguments)
        return _FUNCTIONS[name](*map(self._operand, arguments))

    def _dict_get(self, owner: cst.CSTNode, arguments: list[cst.BaseExpression]) -> Any:
        mapping, key = self.value(owner), self.value(arguments[0])
        if not (isinstance(mapping, JobObject) and mapping.kind == "dict"):
            return UNKNOWN
        literal = key.literal if isinstance(key, Text) else None
        if literal is not None and mapping.table.lacks_key(mapping.entry, literal):
            return self.value(arguments[1]) if len(arguments) > 1 else None
        return mapping.item(key)


def constant(node: cst.CSTNode | None) -> Any:
    """Return the value of a literal, and UNKNOWN for any other expression."""
    if isinstance(node, cst.Name):
        return _NAMED_CONSTANTS.get(node.value, UNKNOWN)
    if isinstance(node, cst.Integer | cst.Float):
        return node.evaluated_value
    if isinstance(node, cst.SimpleString):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about an invalid escape, which the job has reported
            text = node.evaluated_value
        return Text.of(text) if isinstance(text, str) else UNKNOWN
    return UNKNOWN


def attribute(owner: Any, name: str) -> Any:
    return owner.attribute(name) if isinstance(owner, JobObject) else UNKNOWN


def item(owner: Any, key: Any) -> Any:
    if isinstance(owner, JobObject):
        return owner.item(key)
    if type(owner) is tuple and type(key) is int and -len(owner) <= key < len(owner):
        return owner[key]
    return UNKNOWN


def length(value: Any) -> int | None:
    if isinstance(value, JobObject):
        return value.value.length
    if isinstance(value, Text):
        return value.length
    if isinstance(value, range):
        return max(-((value.start - value.stop) // value.step), 0)  # `len` overflows on a long one
    if isinstance(value, tuple):
        return len(value)
    return None


def truth(value: Any) -> bool | None:
    """Return what `if value:` would decide, or None if that is not known."""
    if value is UNKNOWN or (isinstance(value, JobObject) and value.kind == "array"):
        return None
    if length(value) is not None:
        return length(value) != 0
    return bool(value)


def compare(left: Any, sign: cst.BaseCompOp, right: Any) -> Any:
    """Return the result of one comparison, which is a bool or UNKNOWN."""
    if left is UNKNOWN or right is UNKNOWN:
        return UNKNOWN
    if isinstance(sign, cst.Is | cst.IsNot):
        return (type(left) is type(right) and left == right) == isinstance(sign, cst.Is)
    if isinstance(sign, cst.In | cst.NotIn):
        members = right.items() if isinstance(right, JobObject) else right
        if not isinstance(members, tuple | range) or isinstance(left, JobObject):
            return UNKNOWN
        if isinstance(members, range) and type(left) is not int:
            return UNKNOWN  # Python would compare it with every member
        if isinstance(members, tuple) and UNKNOWN in members and left not in members:
            return UNKNOWN
        return (left in members) == isinstance(sign, cst.In)
    if isinstance(left, JobObject) or isinstance(right, JobObject):
        return UNKNOWN  # its class may define the comparison
    try:
        return _COMPARISONS[type(sign)](left, right)
    except TypeError:
        return UNKNOWN


def _power(base: Any, exponent: Any) -> Any:
    math.pow(base, exponent)  # raises OverflowError where the exact result would take long
    return base**exponent


def _shift_left(number: int, bits: int) -> int:
    if bits > _LARGEST_SHIFT:
        raise OverflowError(bits)
    return number << bits


_NAMED_CONSTANTS = {"True": True, "False": False, "None": None}
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    cst.Add: operator.add, cst.Subtract: operator.sub, cst.Multiply: operator.mul,
    cst.Divide: operator.truediv, cst.FloorDivide: operator.floordiv, cst.Modulo: operator.mod,
    cst.Power: _power, cst.LeftShift: _shift_left, cst.RightShift: operator.rshift,
}  # fmt: skip
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    cst.Equal: operator.eq, cst.NotEqual: operator.ne, cst.LessThan: operator.lt,
    cst.LessThanEqual: operator.le, cst.GreaterThan: operator.gt, cst.GreaterThanEqual: operator.ge,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min, "max": max, "abs": abs, "int": int, "float": float, "round": round,
    "ceil": math.ceil, "floor": math.floor, "range": range, "trange": range,
}  # fmt: skip
