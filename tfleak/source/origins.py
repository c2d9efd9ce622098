"""Traces an expression back to the expressions that may have made its value.

`flow.py` goes the other way. From the origins, it finds every name that the same object has.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import libcst as cst

from tfleak.source import callers, index
from tfleak.source.uses import (
    Sources,
    Untraceable,
    Use,
    assigned_value,
    bindings_of,
    string_value,
)

# A recursive function can wrap a value ever more deeply. Real data is not nested this far.
_MAX_LAYERS = 8

_INNER_SCOPES = (cst.FunctionDef, cst.ClassDef, cst.Lambda)


class Holder(Enum):
    SEQUENCE = auto()
    MAPPING = auto()  # The value is one of its values, and not a key.
    RECORD = auto()  # a dataclass, named tuple or namespace
    UNKNOWN = auto()  # any of those, or an array of which the value is a part


@dataclass(frozen=True)
class Layer:
    """A container around a value, and the value's position or key in it if that is known."""

    holder: Holder
    key: int | str | None = None

    def may_have(self, key: int | str | None) -> bool:
        return self.key is None or key is None or self.key == key


ITEM = Layer(Holder.SEQUENCE)
Layers = tuple[Layer, ...]


@dataclass(frozen=True)
class Held:
    """An expression that gives a value, or containers around it. The outermost is first."""

    use: Use
    layers: Layers = ()

    def __post_init__(self) -> None:
        if len(self.layers) > _MAX_LAYERS:
            raise Untraceable("a value is nested too deeply to be followed")


def origins_of(sources: Sources, use: Use, layers: Layers = ()) -> list[Held]:
    """Return where a value may come from, through variables, items, parameters and returns.

    Where the trail ends at a mention that `is_binding`, such as a parameter of a callback, or at an
    attribute, the value comes from code that is out of sight.
    """
    return _trace(sources, Held(use, layers))[0]


def trail_of(sources: Sources, use: Use) -> list[Use]:
    """Return each expression that a value may pass through on its way from its origins."""
    return [held.use for held in _trace(sources, Held(use))[1]]


def _trace(sources: Sources, start: Held) -> tuple[list[Held], list[Held]]:
    """Return the origins of a value, and all the steps back to them."""
    origins = []
    seen: dict[Held, None] = {}
    pending = [start]
    while pending:
        held = pending.pop()
        if held in seen:
            continue
        seen[held] = None
        for earlier, is_origin in _step_back(sources, held):
            if is_origin and earlier not in origins:
                origins.append(earlier)
            elif not is_origin:
                pending.append(earlier)
    return origins, list(seen)


def literal_key(subscript: cst.Subscript) -> int | str | None:
    """Return the key in `x[0]` or `x["name"]`, or None for any other."""
    key = index.subscript_index(subscript)
    return key.evaluated_value if isinstance(key, cst.Integer) else string_value(key)


def is_slice(subscript: cst.Subscript) -> bool:
    return len(subscript.slice) == 1 and isinstance(subscript.slice[0].slice, cst.Slice)


def made_by_factory(node: cst.CSTNode | None) -> cst.BaseExpression | None:
    """Return `value` for a dataclass's `field(default_factory=lambda: value)`."""
    if not isinstance(node, cst.Call) or index.called_name(node) != "field":
        return None
    factory = index.keyword_argument(node, "default_factory")
    return factory.body if isinstance(factory, cst.Lambda) else None


def returned_values(function: Use) -> list[Use]:
    assert isinstance(function.node, cst.FunctionDef)
    returns = index.find_all(function.node.body, cst.Return, skip=_INNER_SCOPES)
    return [function.at(found.value) for found in returns if found.value]


# Each step gives earlier expressions, each with whether the trail ends there.
_Steps = Iterator[tuple[Held, bool]]


def _step_back(sources: Sources, held: Held) -> _Steps:
    use, layers = held.use, held.layers
    node = use.node

    def back(earlier: cst.CSTNode, *around: Layer) -> tuple[Held, bool]:
        return Held(use.at(earlier), (*around, *layers)), False

    match node:
        case cst.Name() | cst.Attribute():
            bindings = bindings_of(sources, use)
            if not bindings:
                yield held, True
            for binding in bindings:
                yield from _values_bound_to(sources, binding, layers)
        case cst.Subscript() if is_slice(node):
            yield back(node.value)
        case cst.Subscript():
            yield back(node.value, Layer(Holder.UNKNOWN, literal_key(node)))
        case cst.IfExp():
            yield from (back(node.body), back(node.orelse))
        case cst.BooleanOperation():
            yield from (back(node.left), back(node.right))
        case cst.Call(func=cst.Attribute(attr=cst.Name("get" | "setdefault" | "pop"))):
            assert isinstance(node.func, cst.Attribute)
            yield back(node.func.value, Layer(Holder.UNKNOWN))
            yield from (back(default.value) for default in node.args[1:])
        case cst.Call() if (made := made_by_factory(node)) is not None:
            yield back(made)
        case cst.Call():
            yield from _results_of(sources, held)
        case cst.Tuple() | cst.List() | cst.Dict() if layers:
            yield held, True
            for position, element in enumerate(node.elements):
                key = string_value(element.key) if isinstance(element, cst.DictElement) else None
                if layers[0].may_have(position if isinstance(node, cst.Tuple) else key):
                    yield Held(use.at(element.value), layers[1:]), False
        case _:
            yield held, True


def _results_of(sources: Sources, call: Held) -> _Steps:
    results = []
    for callee in callers.callees_of(sources, call.use):
        if isinstance(callee.node, cst.FunctionDef) and callers.is_transparent(callee):
            results += [Held(value, call.layers) for value in returned_values(callee)]
            for found in index.find_all(callee.node.body, cst.Yield, skip=_INNER_SCOPES):
                if call.layers and isinstance(found.value, cst.BaseExpression):
                    results.append(Held(callee.at(found.value), call.layers[1:]))
    if not results:
        yield call, True
    for result in results:
        yield result, False


def _values_bound_to(sources: Sources, binding: Use, layers: Layers) -> _Steps:
    parent = binding.parent
    value = assigned_value(binding)
    if isinstance(parent, cst.AnnAssign) and callers.class_of_method(binding):
        yield from _values_of_field(sources, binding, layers)
    if value:
        yield Held(binding.at(value), layers), False
    elif isinstance(parent, cst.Param):
        yield from _arguments_for(sources, binding, layers)
    elif isinstance(parent, (cst.For, cst.CompFor)):
        yield Held(binding.at(parent.iter), (ITEM, *layers)), False
    elif isinstance(parent, cst.Element):
        targets = binding.document.parent(parent)
        assert isinstance(targets, (cst.Tuple, cst.List))
        has_star = any(isinstance(element, cst.StarredElement) for element in targets.elements)
        layer = Layer(Holder.SEQUENCE, None if has_star else targets.elements.index(parent))
        yield from _values_bound_to(sources, binding.at(targets), (layer, *layers))
    elif not isinstance(parent, cst.AnnAssign):  # An annotation alone gives no value.
        yield Held(binding, layers), True


def _arguments_for(sources: Sources, name: Use, layers: Layers) -> _Steps:
    parameter = name.parent
    outer = name.document.enclosing(name.node, (cst.FunctionDef, cst.Lambda))
    assert isinstance(parameter, cst.Param) and outer
    function = name.at(outer)
    found = callers.callers_of(sources, function)
    is_known = found.is_complete and not parameter.star
    for call in found.calls:
        if not isinstance(call.node, cst.Call):
            continue
        passed = [
            argument
            for argument in call.node.args
            if callers.parameter_for(function, call.node, argument) is parameter
        ]
        if passed:
            yield Held(call.at(passed[0].value), layers), False
        elif parameter.default and not any(argument.star for argument in call.node.args):
            yield Held(name.at(parameter.default), layers), False
        else:
            is_known = False
    if not is_known:
        yield Held(name, layers), True


def _values_of_field(sources: Sources, field: Use, layers: Layers) -> _Steps:
    """Yield what the constructor of a dataclass, or `replace`, may be given for a field."""
    name, cls = index.last_name(field.node), callers.class_of_method(field)
    assert name and cls
    makers = callers.callers_of(sources, cls)
    is_known = makers.is_complete
    for call in makers.calls:
        assert isinstance(call.node, cst.Call)
        fields = callers.record_fields(sources, call)
        if fields is None or any(argument.star for argument in call.node.args):
            is_known = is_known and not call.node.args
            continue
        by_position = dict(zip(fields, index.positional_arguments(call.node), strict=False))
        if value := by_position.get(name) or index.keyword_argument(call.node, name):
            yield Held(call.at(value), layers), False
    for document in sources.documents_mentioning("replace"):
        for node in document.find_all(cst.Call):
            if index.called_name(node) in ("replace", "_replace"):
                is_known = is_known and not any(argument.star for argument in node.args)
                if value := index.keyword_argument(node, name):
                    yield Held(Use(document, value), layers), False
    if not is_known:
        yield Held(field, layers), True
