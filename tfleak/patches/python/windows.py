"""Works out how many items at the end of a list its uses need, and writes that as source text."""

from dataclasses import dataclass

import libcst as cst
from libcst import metadata

from tfleak.patches.program import Program
from tfleak.patches.python import keepers
from tfleak.source import callers, index, statements, writes
from tfleak.source.document import CannotEdit
from tfleak.source.flow import call_that_takes, function_name, is_only_tested, method_called_on
from tfleak.source.origins import Held, literal_key, origins_of, trail_of
from tfleak.source.uses import (
    Use,
    assigned_value,
    bindings_of,
    is_binding,
    scope_that_owns,
    uses_of,
    where,
)


@dataclass(frozen=True)
class Need:
    """A use of a list that needs its last `count + extra` items, or just `extra` of them."""

    reader: Use  # the expression for the list
    count: cst.BaseExpression | None
    extra: int = 0


def needs_of(use: Use) -> list[Need] | None:
    """Return what a use of a list needs of its end, or None if it may need more than that."""
    parent = use.parent
    if is_only_tested(use):
        return [Need(use, None, 1)]
    if isinstance(parent, cst.AugAssign) and isinstance(parent.operator, cst.AddAssign):
        return [] if parent.target is use.node else None
    if index.called_name(method_called_on(use)) in ("append", "extend", "clear"):
        return []
    if isinstance(parent, cst.Subscript) and len(parent.slice) == 1:
        is_deleted = isinstance(use.document.parent(parent), cst.Del)
        return None if is_deleted else _needs_of_subscript(use, parent.slice[0].slice)
    length = call_that_takes(use)
    if length and function_name(length) == "len":
        return _needs_of_length(use, length)
    return None


def _needs_of_subscript(use: Use, part: cst.BaseSlice) -> list[Need] | None:
    if isinstance(part, cst.Index):
        # With a variable, `-0` would be the first item.
        count = _negated(part.value)
        is_positive = isinstance(count, cst.Integer) and count.evaluated_value > 0
        return [Need(use, count)] if is_positive else None
    assert isinstance(part, cst.Slice)
    count = _negated(part.lower)
    is_forward = part.step is None or isinstance(part.step, cst.Integer)
    ends_from_end = part.upper is None or _negated(part.upper) is not None
    is_read = not is_binding(use.at(use.parent or use.node))
    return [Need(use, count)] if count and is_forward and ends_from_end and is_read else None


def _needs_of_length(use: Use, length: Use) -> list[Need] | None:
    """Handle `if len(x)`, `len(x) >= n` and `min(len(x), n)`, which a long enough end satisfies."""
    parent = length.parent
    if is_only_tested(length):
        return [Need(use, None, 1)]
    if isinstance(parent, cst.Comparison) and len(parent.comparisons) == 1:
        operator, count = parent.comparisons[0].operator, parent.comparisons[0].comparator
        if isinstance(operator, (cst.GreaterThanEqual, cst.LessThan)):
            return [Need(use, count)]
        if isinstance(operator, (cst.GreaterThan, cst.LessThanEqual, cst.Equal, cst.NotEqual)):
            return [Need(use, count, 1)]
    comparison = use.document.parent(parent) if parent else None
    if isinstance(parent, cst.ComparisonTarget) and isinstance(comparison, cst.Comparison):
        is_alone = len(comparison.comparisons) == 1
        if is_alone and isinstance(parent.operator, (cst.LessThanEqual, cst.GreaterThan)):
            return [Need(use, comparison.left)]
    least = call_that_takes(length)
    if least and isinstance(least.node, cst.Call) and function_name(least) == "min":
        others = [argument.value for argument in least.node.args if argument is not parent]
        return [Need(use, others[0])] if len(others) == 1 else None
    return None


def _negated(node: cst.CSTNode | None) -> cst.BaseExpression | None:
    """Return `n` for `-n`, or a new node such as `2 * n` for `-2 * n` and `n + 1` for `-n - 1`."""
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Subtract):
        left = _negated(node.left)
        return node.with_changes(left=left, operator=cst.Add()) if left else None
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Multiply):
        left = _negated(node.left)
        return node.with_changes(left=left) if left else None
    is_negative = isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Minus)
    return node.expression if is_negative and isinstance(node, cst.UnaryOperation) else None


def window_at(program: Program, store: Use, needs: list[Need]) -> str:
    """Return an operand for a number of items that meets every need, to be written beside `store`.

    Raise CannotEdit if no expression there is sure to give one.
    """
    least = 1
    named: dict[str, tuple[Use, int]] = {}
    for need in needs:
        if need.count is None:
            least = max(least, need.extra)
            continue
        for count, text in _spellings(program, need.reader.at(need.count), need.reader, store):
            if isinstance(need.reader.parent, cst.Subscript):
                _check_counts_from_end(program, count)
            if isinstance(count.node, cst.Integer):
                least = max(least, count.node.evaluated_value + need.extra)
            else:
                named[text] = count, max(need.extra, named.get(text, (count, 0))[1])

    terms = [f"{text} + {extra}" if extra else text for text, (_, extra) in named.items()]
    if least > 1 or not terms:
        terms.append(str(least))
    if terms == list(named)[:1] or not named:
        return terms[0]
    # `x[-0:]` is the whole list. `del x[:-0]` keeps it, but a sum or a maximum would not.
    for count, _ in named.values():
        if not _is_positive(program, count):
            raise CannotEdit(f"`{count.code}` may be zero")
    return f"max({', '.join(terms)})" if len(terms) > 1 else f"({terms[0]})"


def _check_counts_from_end(program: Program, count: Use) -> None:
    """Raise CannotEdit if `x[-count:]` is seen to start from the front, or to vary by itself."""
    is_zero = isinstance(count.node, cst.Integer) and count.node.evaluated_value == 0
    for origin in origins_of(program, count):
        node = origin.use.node
        if is_zero or (isinstance(node, cst.UnaryOperation) and not origin.layers):
            raise CannotEdit(f"the number of items at {where(program, origin.use)} is not positive")
        if index.called_name(node) == "Variable":
            raise CannotEdit(f"the number of items at {where(program, origin.use)} may vary")


def _spellings(program: Program, count: Use, reader: Use, store: Use) -> list[tuple[Use, str]]:
    """Return each value that a count may have, with the text that gives it beside the store."""
    if text := _spelling(program, count, reader, store):
        return [(count, text)]
    varies = f"the number of items that {where(program, reader)} reads may vary"
    if any(_may_be_set_unseen(program, step) for step in trail_of(program, count)):
        raise CannotEdit(varies)
    spellings = []
    for origin in origins_of(program, count):
        text = None if origin.layers else _spelling(program, origin.use, None, store)
        if text is None:
            raise CannotEdit(varies)
        value = origin.use
        if isinstance(value.parent, cst.Assign):  # Use a constant's name, and not its value.
            name = value.at(value.parent.targets[0].target)
            if isinstance(name.node, cst.Name) and _is_constant_at(program, name, store):
                value, text = name, name.node.value
        spellings.append((value, text))
    if not spellings:
        raise CannotEdit(f"the number of items that {where(program, reader)} reads is not known")
    return spellings


def _may_be_set_unseen(program: Program, value: Use) -> bool:
    """Return whether an attribute may have a value besides those that are assigned by its name."""
    if not isinstance(value.node, cst.Attribute) or not bindings_of(program, value):
        return False
    if writes.find_unnamed_setting(program, value):
        return True
    return any(  # A library makes the object, as `parse_args` does.
        isinstance(origin.use.node, cst.Call) and not callers.callees_of(program, origin.use)
        for origin in origins_of(program, value.at(value.node.value))
    )


def _spelling(program: Program, count: Use, reader: Use | None, store: Use) -> str | None:
    node = count.node
    if isinstance(node, cst.Integer):
        return node.value
    if isinstance(node, cst.BinaryOperation):
        left = _spelling(program, count.at(node.left), reader, store)
        right = _spelling(program, count.at(node.right), reader, store)
        operator = {cst.Add: "+", cst.Multiply: "*"}.get(type(node.operator))
        return f"({left} {operator} {right})" if left and right and operator else None
    if isinstance(node, (cst.Name, cst.Attribute)) and _is_optional(program, count):
        return None
    if isinstance(node, cst.Subscript) and isinstance(literal_key(node), str):
        settings = _spelling(program, count.at(node.value), reader, store)
        if settings and writes.has_fixed_items(program, count.at(node.value)):
            return f"{settings}[{count.at(node.slice[0].slice).code}]"
        return None
    if isinstance(node, cst.Attribute):
        if writes.find_rebinding(program, count):
            return None
        if reader and _is_owner(program, count.at(node.value), reader, store):
            attribute = keepers.root_of(store.node)
            assert isinstance(attribute, cst.Attribute)
            return f"{store.at(attribute.value).code}.{node.attr.value}"
        owner = _spelling(program, count.at(node.value), reader, store)
        return f"{owner}.{node.attr.value}" if owner else None
    if isinstance(node, cst.Name) and _is_constant_at(program, count, store):
        return node.value
    return None


def _is_optional(program: Program, count: Use) -> bool:
    """Return whether the program tests a value before it uses it, so that it may be None."""
    return any(map(is_only_tested, uses_of(program, count)))


def _is_owner(program: Program, value: Use, reader: Use, store: Use) -> bool:
    """Return whether a value is the object that has the list, as `self` has `self.losses`."""
    read, stored = keepers.root_of(reader.node), keepers.root_of(store.node)
    if not (isinstance(read, cst.Attribute) and isinstance(stored, cst.Attribute)):
        return False
    if read.attr.value != stored.attr.value or not index.is_same(value.node, read.value):
        return False
    # Objects with other windows share the list, unless each is given one that is made for it.
    makers = []
    for binding in bindings_of(program, reader.at(read)):
        statement = binding.at(statements.statement_of(binding.document, binding.node))
        if isinstance(binding.node, cst.Name) and "default_factory" not in statement.code:
            return False
        if isinstance(statement.node, cst.Assign) and len(statement.node.targets) > 1:
            return False
        makers.append(statement.node)
        given = assigned_value(binding)
        if isinstance(given, (cst.Name, cst.Attribute)) and index.last_name(given) != "None":
            return False
    return all(
        statements.statement_of(origin.use.document, origin.use.node) in makers
        for origin in origins_of(program, store)
    )


def _is_constant_at(program: Program, name: Use, store: Use) -> bool:
    """Return whether a variable is set once, before the store runs, and is visible from there."""
    assert isinstance(name.node, cst.Name)
    bindings = bindings_of(program, name)
    scope = store.document.scope_of(store.node)
    if len(bindings) != 1 or scope is None or writes.find_rebinding(program, name):
        return False
    owner = scope_that_owns(name)
    if {assignment.scope for assignment in scope[name.node.value]} != {owner}:
        return False
    # A list that outlives a call may meet other values of that call's variables.
    if not isinstance(owner, metadata.GlobalScope):
        for origin in origins_of(program, store):
            if origin.use.document.scope_of(origin.use.node) is not owner:
                return False
    if bindings[0].document is not name.document:  # It is imported.
        return isinstance(owner, metadata.GlobalScope)
    statement = statements.statement_of(name.document, bindings[0].node)
    block = name.document.enclosing(statement, (cst.BaseSuite, cst.Module))
    if isinstance(statement, cst.FunctionDef):  # It is a parameter.
        block = statement
    return block in list(store.document.ancestors(store.node)) and bindings[0].line < store.line


def _is_literal_around(origin: Held) -> bool:
    """Return whether an origin is a dict that is written out, whose values are origins too."""
    return bool(origin.layers) and isinstance(origin.use.node, cst.Dict)


def _is_positive(program: Program, count: Use) -> bool:
    if isinstance(count.node, cst.BinaryOperation):  # It is a sum or a product.
        parts = (count.node.left, count.node.right)
        return all(_is_positive(program, count.at(part)) for part in parts)
    origins = [origin for origin in origins_of(program, count) if not _is_literal_around(origin)]
    return bool(origins) and all(
        isinstance(origin.use.node, cst.Integer) and origin.use.node.evaluated_value > 0
        for origin in origins
    )
