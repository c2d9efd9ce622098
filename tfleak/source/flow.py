"""Follows a value forwards, to every expression in the program that may do something with it.

It goes through variables, attributes, containers, and the user's own calls and returns. It ignores
the order of statements. Whatever it does not understand is an "end", which its caller must judge.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import libcst as cst
from libcst import metadata

from tfleak.source import callers, definitions, index
from tfleak.source.origins import (
    ITEM,
    Held,
    Holder,
    Layer,
    Layers,
    is_slice,
    literal_key,
    made_by_factory,
    origins_of,
)
from tfleak.source.uses import (
    Sources,
    Use,
    is_binding,
    scope_that_owns,
    string_value,
    uses_of,
    uses_of_attribute,
)

_ANY_ITEM = Layer(Holder.UNKNOWN)

# What the methods of built-in containers do, by their names.
_STORES_ARGUMENT = ("append", "appendleft", "add", "insert", "put", "put_nowait", "setdefault")
_STORES_ITEMS = ("extend", "extendleft", "update")
_GIVES_ITEM = ("get", "get_nowait", "pop", "popleft", "setdefault")
_IGNORES_ITEMS = ("clear", "keys", "reverse", "qsize", "empty", *_STORES_ARGUMENT, *_STORES_ITEMS)

# What functions do with a container, by their full names.
_KEEPS_ITEMS = (
    *("list", "tuple", "sorted", "reversed", "iter", "collections.deque", "random.sample"),
    *("itertools.islice", "itertools.chain", "tqdm.tqdm", "tqdm.auto.tqdm"),
)
_PICKS_ITEM = ("next", "max", "min", "random.choice")


class Flow:
    """Where some values go."""

    def __init__(
        self,
        sources: Sources,
        starts: Iterable[Held],
        view_of: Callable[[Use], cst.CSTNode | None] | None = None,
    ) -> None:
        """Follow the values of `starts`. Raise Untraceable if a variable's uses are not known.

        For a value like an array, give `view_of`. It returns the expression around a use that
        shares the value's memory, if there is one. Slices and rows are then followed too.
        """
        self._sources = sources
        self._view_of = view_of
        self.reached: list[Held] = []  # each expression that may give the value, or is set to it
        self.ends: list[Held] = []  # those whose parent does something other than pass it on
        self._seen: set[Held] = set()
        for start in starts:
            if is_binding(start.use):
                self._assign(start.use, start.layers)
            else:
                self._reach(start.use, start.layers)
        for held in self.reached:  # It grows while it is read.
            if not self._pass_on(held):
                self.ends.append(held)

    def _reach(self, use: Use, layers: Layers) -> bool:
        held = Held(use, layers)
        if held not in self._seen:
            self._seen.add(held)
            self.reached.append(held)
        return True

    def _pass_on(self, held: Held) -> bool:
        """Follow a value one step. Return False if that does not account for all that happens."""
        use, layers = held.use, held.layers
        node, parent = use.node, use.parent
        if is_binding(use):
            return bool(layers) or not isinstance(parent, cst.AugAssign)
        if layers and is_only_tested(use):
            return True
        if not layers and self._view_of and (view := self._view_of(use)):
            return self._reach(use.at(view), ())

        match parent:
            case cst.Assign():
                followed = [self._assign(use.at(each.target), layers) for each in parent.targets]
                return all(followed)
            case cst.AnnAssign():
                return self._assign(use.at(parent.target), layers)
            case cst.NamedExpr():
                self._reach(use.at(parent), layers)
                return self._assign(use.at(parent.target), layers)
            case cst.Param():  # It is the default.
                return self._assign(use.at(parent.name), layers)
            case cst.AugAssign() if layers:
                return self._store_in(use.at(parent.target), _unordered(layers))
            case cst.BinaryOperation(operator=cst.Add() | cst.Multiply()) if layers:
                return self._reach(use.at(parent), _unordered(layers))
            case cst.IfExp() if parent.test is not node:
                return self._reach(use.at(parent), layers)
            case cst.BooleanOperation() | cst.Await():
                return self._reach(use.at(parent), layers)
            case cst.Return() | cst.Yield():
                return self._return(use, layers)
            case cst.Lambda():
                field = call_that_takes(use.at(parent))
                if field and made_by_factory(field.node) is node:
                    return self._reach(field, layers)
            case cst.For() | cst.CompFor():
                return self._iterate(held, lambda item: self._assign(use.at(parent.target), item))
            case cst.ListComp() | cst.GeneratorExp():
                return self._reach(use.at(parent), (ITEM, *layers))
            case cst.DictComp() if parent.value is node:
                return self._reach(use.at(parent), (Layer(Holder.MAPPING), *layers))
            case (
                cst.Element() | cst.StarredElement() | cst.DictElement() | cst.StarredDictElement()
            ):
                return parent.value is node and self._put_in_literal(held)
            case cst.Subscript():
                return self._take_item(held, parent)
            case cst.Attribute() if layers:
                return self._use_method(held, parent)
            case cst.Arg():
                return self._pass_as_argument(held, parent)
            case cst.ComparisonTarget(operator=cst.In() | cst.NotIn()) if layers:
                return layers[0].holder is Holder.MAPPING
            case cst.Expr():
                return isinstance(node, cst.Call)
        return False

    # Variables and containers

    def _assign(self, target: Use, layers: Layers) -> bool:
        node = target.node
        if isinstance(node, (cst.Name, cst.Attribute)):
            if Held(target, layers) not in self._seen:
                self._reach_all(uses_of(self._sources, target), layers)
            return True
        if isinstance(node, cst.Subscript):
            if is_slice(node):
                return not layers or self._store_in(target.at(node.value), _unordered(layers))
            layer = Layer(Holder.UNKNOWN, string_value(index.subscript_index(node)))
            return self._store_in(target.at(node.value), (layer, *layers))
        if not isinstance(node, (cst.Tuple, cst.List)) or not (layers or self._view_of):
            return False
        has_star = any(isinstance(element, cst.StarredElement) for element in node.elements)
        is_followed = True
        for position, element in enumerate(node.elements):
            if isinstance(element, cst.StarredElement):
                is_followed &= self._assign(target.at(element.value), (ITEM, *layers[1:]))
            elif not layers or layers[0].may_have(None if has_star else position):
                is_followed &= self._assign(target.at(element.value), layers[1:])
        return is_followed

    def _reach_all(self, mentions: list[Use], layers: Layers) -> None:
        for mention in mentions:
            self._reach(mention, layers)

    def _store_in(self, container: Use, layers: Layers) -> bool:
        """Follow a container from where it was made, and so under all of its names."""
        is_in_sight = True
        for origin in origins_of(self._sources, container, layers):
            if index.last_name(origin.use.node) == "None":
                continue
            if isinstance(origin.use.node, (cst.Name, cst.Attribute)) or is_binding(origin.use):
                self._assign(origin.use, origin.layers)
                is_in_sight &= isinstance(origin.use.parent, cst.AugAssign)
            else:
                self._reach(origin.use, origin.layers)
        return is_in_sight

    def _iterate(self, held: Held, take: Callable[[Layers], bool]) -> bool:
        """Call `take` with the layers of each item that iterating gives."""
        if not held.layers:
            return self._view_of is not None and take(())
        return held.layers[0].holder is Holder.MAPPING or take(held.layers[1:])

    def _put_in_literal(self, held: Held) -> bool:
        element = held.use.parent
        assert element
        literal = held.use.document.parent(element)
        if not isinstance(literal, (cst.Tuple, cst.List, cst.Dict)):
            return False
        outer = held.use.at(literal)
        if isinstance(element, cst.StarredElement):
            return self._iterate(held, lambda item: self._reach(outer, (ITEM, *item)))
        if isinstance(element, cst.StarredDictElement):
            return self._reach(outer, held.layers)
        layer = ITEM
        if isinstance(element, cst.DictElement):
            layer = Layer(Holder.MAPPING, string_value(element.key))
        elif isinstance(literal, cst.Tuple) and not index.find_all(literal, cst.StarredElement):
            layer = Layer(Holder.SEQUENCE, literal.elements.index(element))
        return self._reach(outer, (layer, *held.layers))

    def _take_item(self, held: Held, subscript: cst.Subscript) -> bool:
        item, layers = held.use.at(subscript), held.layers
        is_updated = isinstance(item.parent, cst.AugAssign)
        if is_binding(item) and not (layers and is_updated):
            return bool(layers)
        if not layers:
            return self._view_of is not None and self._reach(item, ())
        if is_slice(subscript):
            return self._reach(item, _unordered(layers))
        return not layers[0].may_have(literal_key(subscript)) or self._reach(item, layers[1:])

    def _use_method(self, held: Held, attribute: cst.Attribute) -> bool:
        """Follow the use of a method or attribute of a container that has the value."""
        name, inner = attribute.attr.value, held.layers[1:]
        if held.layers[0].holder is Holder.RECORD:
            return not name.startswith("_")  # Its fields are followed by their names.
        call = held.use.document.parent(attribute)
        if not isinstance(call, cst.Call):
            return False
        result = held.use.at(call)
        if name in _GIVES_ITEM:
            return self._reach(result, inner)
        if name == "values":
            return self._reach(result, (ITEM, *inner))
        if name == "items":
            return self._reach(result, (ITEM, Layer(Holder.SEQUENCE, 1), *inner))
        if name == "sort":
            self._store_in(held.use, _unordered(held.layers))
            return self._pass_to_key(result, inner)
        if name == "copy":
            return self._reach(result, held.layers)
        return name in _IGNORES_ITEMS

    # Calls

    def _return(self, value: Use, layers: Layers) -> bool:
        function = value.document.enclosing(value.node, (cst.FunctionDef, cst.Lambda))
        assert function
        if isinstance(value.parent, cst.Yield):
            layers = (ITEM, *layers)
        found = callers.callers_of(self._sources, value.at(function))
        self._reach_all(found.calls, layers)
        return found.is_complete

    def _pass_as_argument(self, held: Held, argument: cst.Arg) -> bool:
        node = held.use.document.parent(argument)
        if not isinstance(node, cst.Call):
            return False
        call = held.use.at(node)
        if argument.star:
            is_transposed = function_name(call) == "zip" and len(held.layers) > 1
            return is_transposed and self._reach(call, (held.layers[1], ITEM, *held.layers[2:]))
        if (fields := callers.record_fields(self._sources, call)) is not None:
            return self._put_in_record(held, call, argument, fields)
        callees = callers.callees_of(self._sources, call)
        entered = [self._enter(callee, node, argument, held.layers) for callee in callees]
        is_followed = all(entered)
        if not callees and (name := function_name(call)):
            return self._pass_to_library(held, call, argument, name)
        # The object may be a built-in container even if the user has a method of the same name.
        is_resolved = definitions.called_function(self._sources, call.document, node)
        if isinstance(node.func, cst.Attribute) and not (argument.keyword or is_resolved):
            receiver, method = call.at(node.func.value), node.func.attr.value
            if method in _STORES_ARGUMENT:
                return self._store_in(receiver, (_ANY_ITEM, *held.layers)) and is_followed
            if method in _STORES_ITEMS and (held.layers or self._view_of):
                return self._store_in(receiver, (_ANY_ITEM, *held.layers[1:])) and is_followed
        return bool(callees) and is_followed

    def _put_in_record(self, held: Held, call: Use, argument: cst.Arg, fields: list[str]) -> bool:
        assert isinstance(call.node, cst.Call)
        names = dict(zip(call.node.args, fields, strict=False))
        name = argument.keyword.value if argument.keyword else names.get(argument)
        if name is None:
            return False
        self._reach_all(uses_of_attribute(self._sources, name), held.layers)
        layer = Layer(Holder.RECORD, fields.index(name) if name in fields else None)
        return self._reach(call, (layer, *held.layers))

    def _enter(self, callee: Use, call: cst.Call, argument: cst.Arg, layers: Layers) -> bool:
        is_class = isinstance(callee.node, cst.ClassDef)
        function = callers.method_named(callee, "__init__") if is_class else callee
        if function is None:
            return False
        assert isinstance(function.node, cst.FunctionDef)
        parameter = callers.parameter_for(function, call, argument)
        if parameter is None or not callers.is_transparent(function):
            return False
        self._assign(function.at(parameter.name), layers)
        return True

    def _pass_to_library(self, held: Held, call: Use, argument: cst.Arg, name: str) -> bool:
        assert isinstance(call.node, cst.Call)
        if argument.keyword:
            layer = Layer(Holder.MAPPING, argument.keyword.value)
            return name == "dict" and self._reach(call, (layer, *held.layers))
        if name == "len":
            return bool(held.layers)
        if name in ("zip", "enumerate"):
            position = call.node.args.index(argument) if name == "zip" else 1
            pairs = (ITEM, Layer(Holder.SEQUENCE, position))
            return self._iterate(held, lambda item: self._reach(call, (*pairs, *item)))
        has_several = len(index.positional_arguments(call.node)) > 1
        if name == "sum" and len(held.layers) > 1:  # It joins lists.
            self._reach(call, _unordered(held.layers[1:]))
        if name not in (*_KEEPS_ITEMS, *_PICKS_ITEM):
            return False
        if name in ("max", "min") and has_several:
            self._reach(call, held.layers)
            return False
        around = (ITEM,) if name in _KEEPS_ITEMS else ()

        def take(item: Layers) -> bool:
            self._reach(call, (*around, *item))
            return name not in ("sorted", "max", "min") or self._pass_to_key(call, item)

        return self._iterate(held, take)

    def _pass_to_key(self, call: Use, item: Layers) -> bool:
        """Follow items into the `key` of a call that orders them. Without one, it compares them."""
        assert isinstance(call.node, cst.Call)
        key = index.keyword_argument(call.node, "key")
        if isinstance(key, cst.Lambda) and key.params.params:
            return self._assign(call.at(key.params.params[0].name), item)
        return False


def function_name(call: Use) -> str | None:
    """Return the full name of the imported or built-in function that a call names, as "numpy.sum".

    Return None for a method of any other object, and for a function of the file's own.
    """
    assert isinstance(call.node, cst.Call)
    root = call.node.func
    while isinstance(root, cst.Attribute):
        root = root.value
    if not isinstance(root, cst.Name):
        return None
    imported = call.document.imported_names(call.node.func)
    if imported:
        return next(iter(imported)) if len(imported) == 1 else None
    scope = scope_that_owns(call.at(root))
    is_builtin = all(isinstance(found, metadata.BuiltinAssignment) for found in scope[root.value])
    return root.value if root is call.node.func and is_builtin else None


def call_that_takes(use: Use) -> Use | None:
    """Return the call of which an expression is an argument."""
    call = use.document.parent(use.parent) if isinstance(use.parent, cst.Arg) else None
    return use.at(call) if isinstance(call, cst.Call) else None


def method_called_on(use: Use) -> cst.Call | None:
    """Return the call `x.method(...)` for the expression `x`."""
    if not isinstance(use.parent, cst.Attribute) or use.parent.value is not use.node:
        return None
    call = use.document.parent(use.parent)
    return call if isinstance(call, cst.Call) and call.func is use.parent else None


def is_only_tested(use: Use) -> bool:
    """Return whether all that matters of a value is its truth, or whether it is None."""
    parent = use.parent
    match parent:
        case cst.If() | cst.While() | cst.IfExp() | cst.Assert() | cst.CompIf():
            return parent.test is use.node
        case cst.UnaryOperation(operator=cst.Not()):
            return True
        case cst.BooleanOperation():
            return is_only_tested(use.at(parent))
        case cst.Comparison(comparisons=[cst.ComparisonTarget(cst.Is() | cst.IsNot(), other)]):
            return index.last_name(other) == "None"
    call = call_that_takes(use)
    return call is not None and function_name(call) == "bool"


def _unordered(layers: Layers) -> Layers:
    """Return the layers after the items of the outermost may have moved."""
    return (replace(layers[0], key=None), *layers[1:])
