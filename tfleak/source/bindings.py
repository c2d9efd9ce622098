"""Expressions together with what their names stand for.

In a function that a loop calls, a parameter stands for the caller's argument. After
`is_due = step % 100 == 0`, the name `is_due` stands for that comparison. An `Expression` sees
through both, so it can be taken apart, and evaluated at any sample, as if it stood in the loop.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import libcst as cst

from tfleak.source import evaluate, index
from tfleak.source.evaluate import UNKNOWN, JobObject, Text, ValueTable


@dataclass(frozen=True, eq=False)
class Bindings:
    """What the names mean at one point of a function."""

    # How many times the function's code assigns each of its local variables.
    assignment_counts: Mapping[str, int] = field(default_factory=dict)
    aliases: Mapping[str, "Expression"] = field(default_factory=dict)
    # A helper is a function that the recorded frame calls. Its own variables are not recorded.
    is_helper: bool = False
    # This gives the function whose globals and closure the other names refer to. If it is None,
    # they refer to the recorded frame.
    function: "Expression | None" = None

    def bind(self, node: cst.CSTNode) -> "Expression":
        """Return the expression that a node stands for here."""
        if isinstance(node, cst.NamedExpr):
            return self.bind(node.value)
        if isinstance(node, cst.Name):
            if node.value in self.aliases:
                return self.aliases[node.value]
            if self.is_helper and node.value in self.assignment_counts:
                return UNREADABLE
        return Expression(node, self)


@dataclass(frozen=True, eq=False)
class Expression:
    """A node of the user's source, with what its names stand for at that point."""

    node: cst.CSTNode
    bindings: Bindings

    @classmethod
    def of_integer(cls, number: int) -> "Expression":
        return cls(cst.parse_expression(str(number)), Bindings())

    def part(self, node: cst.CSTNode) -> "Expression":
        """Return the expression for one of this expression's own nodes."""
        return self.bindings.bind(node)

    def children(self) -> list["Expression"]:
        if isinstance(self.node, cst.Attribute | cst.Arg):
            return [self.part(self.node.value)]  # an attribute's name or a keyword is no variable
        return [self.part(child) for child in index.children(self.node)]

    def walk(self) -> Iterator["Expression"]:
        """Yield this expression and all of its parts."""
        pending = [self]
        while pending:
            expression = pending.pop()
            yield expression
            pending += reversed(expression.children())

    def attribute(self, name: str) -> "Expression":
        """Return an expression for an attribute of this one's value."""
        assert isinstance(self.node, cst.BaseExpression)
        return Expression(cst.Attribute(self.node, cst.Name(name)), self.bindings)

    def item(self, position: int) -> "Expression":
        """Return an expression for an item of this one's value."""
        assert isinstance(self.node, cst.BaseExpression)
        element = cst.SubscriptElement(cst.Index(cst.Integer(str(position))))
        return Expression(cst.Subscript(self.node, [element]), self.bindings)

    @property
    def key(self) -> str | None:
        """The name by which a variable is matched: "step" for `self.step` or `state["step"]`."""
        return variable_key(self.node)

    @property
    def base(self) -> "Expression | None":
        """The `a` of `a.b` or `a[b]`."""
        if isinstance(self.node, cst.Attribute | cst.Subscript):
            return self.part(self.node.value)
        return None

    @property
    def callee(self) -> "Expression | None":
        """The `a.b` of `a.b(c)`."""
        return self.part(self.node.func) if isinstance(self.node, cst.Call) else None

    @property
    def called_name(self) -> str | None:
        """The "b" of `a.b(c)` or `b(c)`."""
        callee = self.callee
        return index.last_name(callee.node) if callee else None

    @property
    def receiver(self) -> "Expression | None":
        """The `a` of `a.b(c)`."""
        callee = self.callee
        if callee and isinstance(callee.node, cst.Attribute):
            return callee.base
        return None

    @property
    def arguments(self) -> list["Expression"]:
        """The arguments of a call that have no keyword."""
        if not isinstance(self.node, cst.Call):
            return []
        return [self.part(argument.value) for argument in self.node.args if not argument.keyword]

    def is_same(self, other: "Expression") -> bool:
        """Return whether two expressions are the same literal, or are written alike."""
        literal = evaluate.constant(self.node)
        if literal is not UNKNOWN:
            return bool(literal == evaluate.constant(other.node))
        return index.is_same(self.node, other.node)

    def value(self, table: ValueTable) -> Any:
        return _BoundScope(self.bindings, table, {}).value(self.node)

    def number(self, table: ValueTable, assumed: Mapping[str, Any] | None = None) -> float | None:
        """Return the value if it is a number. `assumed` replaces some of the frame's variables."""
        return _BoundScope(self.bindings, table, assumed or {}).number(self.node)

    def is_integer(self, table: ValueTable) -> bool:
        return type(self.number(table)) is int


# This stands for a value that is not recorded, such as that of a helper's local variable.
UNREADABLE = Expression(cst.Ellipsis(), Bindings())


def variable_key(node: cst.CSTNode) -> str | None:
    """Return "step" for each of `step`, `self.step` and `state["step"]`.

    Variables are matched by this key, since two functions often reach one by different paths.
    """
    if isinstance(node, cst.Subscript):
        key = evaluate.constant(index.subscript_index(node))
        return key.literal if isinstance(key, Text) else None
    return index.last_name(node)


class _BoundScope(evaluate.Scope):
    def __init__(self, bindings: Bindings, table: ValueTable, assumed: Mapping[str, Any]) -> None:
        super().__init__(table.variable, assumed)
        self._names = bindings
        self._table = table
        self._assumed = assumed

    def variable(self, name: str) -> Any:
        names = self._names
        if name in names.aliases:
            return self._value_of(names.aliases[name])
        if names.is_helper and name in names.assignment_counts:
            return UNKNOWN
        if names.function is None:
            return super().variable(name)
        function = self._value_of(names.function)
        return function.variable(name) if isinstance(function, JobObject) else UNKNOWN

    def _value_of(self, expression: Expression) -> Any:
        return _BoundScope(expression.bindings, self._table, self._assumed).value(expression.node)
