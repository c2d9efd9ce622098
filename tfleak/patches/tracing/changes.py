"""Finds code that may change a Python value while a trace or an op still has its old value.

A change is harmless before the first call of a traced function, and after the last. So each search
is given a test of whether some code may run at a time that matters.
"""

from collections.abc import Callable, Collection, Iterable, Iterator

import libcst as cst
from libcst import metadata

from tfleak.patches.program import Program
from tfleak.patches.tracing.api import tensorflow_name
from tfleak.source import callers, definitions, index, writes
from tfleak.source.flow import call_that_takes, method_called_on
from tfleak.source.origins import Held, origins_of
from tfleak.source.uses import (
    Use,
    assigned_value,
    bindings_of,
    is_binding,
    uses_of,
    uses_of_attribute,
)

Matters = Callable[[Use], bool]

FUNCTIONS = (cst.FunctionDef, cst.Lambda)
_LOOPS = (cst.For, cst.While, cst.BaseComp)
_CONSTRUCTORS = ("__init__", "__post_init__", "build")
# These read or change what is inside variables, which a graph reads anew in each run.
VARIABLE_METHODS = (
    *("assign", "assign_add", "assign_sub", "scatter_add", "scatter_sub", "scatter_update"),
    *("scatter_nd_add", "scatter_nd_sub", "scatter_nd_update", "read_value", "watch", "gradient"),
    *("apply_gradients", "apply", "update_state", "result", "reset_state", "reset_states"),
)
_CHANGE_CONTAINERS = (
    *("append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse", "update"),
    *("setdefault", "popitem"),
)
_RATES = ("learning_rate", "lr")
_SESSION_METHODS = ("run", "eval", "load")
# These change which layers or losses a Keras model has, or how they compute.
_RESTRUCTURING_METHODS = ("add", "pop", "compile", "add_loss", "quantize", "enable_lora")


def mentions_of(program: Program, definition: Use) -> list[Use]:
    """Return the expressions that refer to a `def`, or to what `tf.function` makes of it.

    A constructor is referred to through its class. A lambda is its own only mention.
    """
    node = definition.node
    found = [definition]
    if isinstance(node, cst.FunctionDef):
        cls = callers.class_of_method(definition)
        if cls and isinstance(cls.node, cst.ClassDef) and node.name.value in _CONSTRUCTORS:
            return callers.callers_of(program, cls).calls
        if cls:
            found = uses_of_attribute(program, node.name.value)
        else:
            found = uses_of(program, definition.at(node.name))
    mentions = []
    for use in found:  # It grows while it is read.
        taker = call_that_takes(use)
        target = target_of(taker) if taker and tensorflow_name(taker) == "function" else None
        if target:
            found += [other for other in uses_of(program, target) if other not in found]
        elif not is_binding(use):
            mentions.append(use)
    return mentions


def target_of(value: Use) -> Use | None:
    """Return the `x` of `x = value`, if it is the statement's only target."""
    statement = value.parent
    if isinstance(statement, cst.Assign) and len(statement.targets) == 1:
        target = statement.targets[0].target
        if isinstance(target, cst.Name | cst.Attribute):
            return value.at(target)
    return None


def is_called(mention: Use) -> bool:
    """Return whether a mention of a function runs it there and then. `mentions_of` gives these."""
    parent = mention.parent
    is_callee = isinstance(parent, cst.Call) and parent.func is mention.node
    return is_callee or isinstance(mention.node, cst.Call)


def contains(outer: Use, inner: Use) -> bool:
    return outer.node is inner.node or outer.node in inner.document.ancestors(inner.node)


def function_around(use: Use) -> Use | None:
    """Return the `def` or lambda whose calls run a node, or None at the top level of a file."""
    node = use.parent if isinstance(use.parent, cst.FunctionDef) else use.node
    assert node
    outer = use.document.enclosing(node, FUNCTIONS)
    return use.at(outer) if outer else None


def _known_calls(program: Program, function: Use) -> list[Use] | None:
    """Return the mentions that run a function, or None if it may be run from anywhere."""
    mentions = mentions_of(program, function)
    is_hook = isinstance(function.node, cst.FunctionDef) and callers.class_of_method(function)
    if is_hook and (not mentions or index.last_name(mentions[0].node) in ("call", "__call__")):
        return None
    return mentions if all(map(is_called, mentions)) else None


def may_run_within(program: Program, blocks: Collection[Use], use: Use) -> bool:
    """Return whether a node is in one of these statements, or in a function that they may call."""
    pending = [use]
    for current in pending:  # It grows while it is read.
        if any(contains(block, current) for block in blocks):
            return True
        if function := function_around(current):
            calls = _known_calls(program, function)
            if calls is None:
                return True
            pending += [call for call in calls if call not in pending]
    return False


class Period:
    """The time from the first run of some code to its last, in any run of the program."""

    def __init__(self, program: Program, code: Iterable[Use]) -> None:
        """`code` is statements, calls, or mentions of a function."""
        self._program = program
        self._anchors = list(code)  # what runs that code, directly or through other functions
        self._has_no_end = False  # A function that leads to it is handed to other code.
        for anchor in self._anchors:  # It grows while it is read.
            if isinstance(anchor.node, cst.BaseExpression) and not is_called(anchor):
                self._has_no_end = True
            function = function_around(anchor)
            if function is None:
                continue
            mentions = mentions_of(program, function)
            if _known_calls(program, function) is None:
                self._has_no_end = True
                if cls := callers.class_of_method(function):
                    mentions += callers.callers_of(program, cls).calls
            self._anchors += [use for use in mentions if use not in self._anchors]

    def includes(self, use: Use) -> bool:
        """Return whether a node may run between two runs of the code."""
        has_begun, goes_on = self._position(use)
        return has_begun and (goes_on or self._has_no_end)

    def has_begun(self, use: Use) -> bool:
        """Return whether a node may run after the first run of the code."""
        return self._position(use)[0]

    def _position(self, use: Use) -> tuple[bool, bool]:
        """Return whether the code may run before a node, and whether it may run after it."""
        before = after = False
        pending = [use]
        for current in pending:  # It grows while it is read.
            function = function_around(current)
            for anchor in self._anchors:
                if anchor.document is not current.document or function_around(anchor) != function:
                    continue
                if _share_loop(anchor, current, function):
                    return True, True
                if anchor != current:
                    is_earlier = anchor.line <= _end_of_statement(current)
                    before = before or (is_earlier and not _is_argument_of(anchor, current))
                    after = after or current.line <= _end_of_statement(anchor)
            if function is None or (current is use and _sets_own_variable(use, function)):
                continue
            calls = _known_calls(self._program, function)
            if calls is None:
                return True, True
            pending += [call for call in calls if call not in pending]
        return before, after


def _end_of_statement(use: Use) -> int:
    statement = use.document.enclosing(use.node, cst.BaseSmallStatement)
    return use.document.position(statement or use.node).end.line


def _is_argument_of(function: Use, use: Use) -> bool:
    call = function.parent
    is_call = isinstance(call, cst.Call) and call.func is function.node
    return is_call and call in list(use.document.ancestors(use.node))


def _share_loop(one: Use, other: Use, function: Use | None) -> bool:
    for outer in (one.node, *one.document.ancestors(one.node)):
        if function and outer is function.node:
            break
        if isinstance(outer, _LOOPS) and contains(one.at(outer), other):
            return True
    return False


def _sets_own_variable(use: Use, function: Use) -> bool:
    """Return whether a node sets a function's local variable, which each call makes anew."""
    if not (isinstance(use.node, cst.Name) and is_binding(use)):
        return False
    for declaration in index.find_all(function.node, cst.NameItem):
        if declaration.name.value == use.node.value:
            return False  # It is declared `global` or `nonlocal`.
    return True


# What may change a value


def find_rebinding(program: Program, use: Use, matters: Matters) -> Use | None:
    """Return code that may give a variable or attribute another value at a time that matters."""
    for binding in bindings_of(program, use):
        if not _initialises_object(binding) and matters(binding):
            return binding
    return None


def find_change(program: Program, use: Use, matters: Matters) -> Use | None:
    """Return code that may set a variable or attribute again, or change its array or container."""
    use = _as_variable_of_module(program, use) or use
    change = find_rebinding(program, use, matters) or find_write(program, use, matters)
    if change or not isinstance(use.node, cst.Attribute) or is_called(use):
        return change
    if libraries_of(program, use):
        return None
    return next(filter(matters, _indirect_changes(program, use.node.attr.value)), None)


def _indirect_changes(program: Program, attribute: str) -> Iterator[Use]:
    """Yield code that may change an attribute which the program never assigns to by its name.

    Such are `setattr(args, key, 1)`, `vars(args).update(new)` and `args.sizes.pop()`.
    """
    yield from filter(_is_changed_in_place, uses_of_attribute(program, attribute))
    for word in ("setattr", "vars", "__dict__"):
        for document in program.documents_mentioning(word):
            for node in document.find_all((cst.Call, cst.Attribute)):
                use = Use(document, node)
                name = index.called_name(node) or index.last_name(node)
                if name == word and (word == "setattr" or _is_changed_in_place(use)):
                    yield use


def _is_changed_in_place(container: Use) -> bool:
    parent = container.parent
    if isinstance(parent, cst.Subscript) and parent.value is container.node:
        return is_binding(container.at(parent))
    return index.called_name(method_called_on(container)) in _CHANGE_CONTAINERS


def find_write(program: Program, use: Use, matters: Matters) -> Use | None:
    """Return code that may change an array or container in place, at a time that matters."""
    if libraries_of(program, use):
        return None
    origins = origins_of(program, use)
    if imported := _imported_value(program, use):
        origins.append(Held(imported))
    mutable = [origin for origin in origins if _may_be_array_or_container(program, origin)]
    for write in writes.possible_writes(program, mutable):
        if matters(write) and not _concerns_variables(write):
            return write
    return None


def find_change_of_layers(program: Program, matters: Matters) -> Use | None:
    """Return code that may change how a Keras object computes, such as `layer.trainable = True`."""
    for document in map(program.document, program.texts):
        for node in document.find_all((cst.Attribute, cst.Call)):
            use = Use(document, node)
            if _may_change_layers(program, use) and matters(use):
                return use
    return None


def _may_change_layers(program: Program, use: Use) -> bool:
    node = use.node
    if isinstance(node, cst.Call):
        name = index.called_name(node) or ""
        if isinstance(node.func, cst.Attribute) and name in _RESTRUCTURING_METHODS:
            origins = origins_of(program, use.at(node.func.value))
            return any(is_tensorflow_object(program, origin.use) for origin in origins)
        return name in ("setattr", "set_global_policy", "set_floatx", "set_learning_phase")
    assert isinstance(node, cst.Attribute)
    if not is_binding(use) or _initialises_object(use):
        return False
    if node.attr.value in _RATES:
        return False  # Keras assigns it to a variable.
    if node.attr.value == "trainable" or not isinstance(node.value, cst.Name):
        return True
    # The attributes of the user's own objects are searched for where they are read.
    origins = origins_of(program, use.at(node.value))
    is_own = all(
        _is_users_object(program, origin.use) and not is_tensorflow_object(program, origin.use)
        for origin in origins
    )
    return not (is_own or node.value.value == "self")


def is_optimizers_rate(program: Program, target: Use) -> bool:
    """Return whether a target is an optimizer's learning rate, which Keras keeps in a variable."""
    node = target.node
    if not isinstance(node, cst.Attribute) or node.attr.value not in _RATES:
        return False
    owner = target.at(node.value)
    owners = [owner, *(origin.use for origin in origins_of(program, owner))]
    return not any(_is_users_object(program, one) for one in owners)


def is_tensorflow_object(program: Program, value: Use) -> bool:
    """Return whether a call makes a tensor, variable or layer, or a subclass of a Keras class."""
    if not isinstance(value.node, cst.Call):
        return False
    if tensorflow_name(value) or index.called_name(value.node) == "add_weight":
        return True
    made = definitions.resolve(program, value.document, value.node.func)
    if not (made and isinstance(made.node, cst.ClassDef)):
        return False
    bases = [name for base in made.node.bases for name in made.document.imported_names(base.value)]
    return any(name.startswith(("tensorflow.", "keras.", "tf_keras.")) for name in bases)


def is_object(program: Program, value: Use) -> bool:
    """Return whether a value is a tensor, a layer or one of the user's objects, and so no array."""
    if isinstance(value.node, cst.ListComp):
        return is_tensorflow_object(program, value.at(value.node.elt))
    return is_tensorflow_object(program, value) or _is_users_object(program, value)


def _is_users_object(program: Program, value: Use) -> bool:
    """Return whether a value is an instance of the user's class, or a namespace of settings."""
    if not isinstance(value.node, cst.Call):
        return index.last_name(value.node) == "self"
    if index.called_name(value.node) in ("parse_args", "SimpleNamespace", "Namespace"):
        return True
    made = definitions.resolve(program, value.document, value.node.func)
    return made is not None and isinstance(made.node, cst.ClassDef)


def _may_be_array_or_container(program: Program, origin: Held) -> bool:
    use = origin.use
    if origin.layers:
        return True
    if isinstance(use.node, cst.Attribute) or isinstance(use.parent, cst.ImportAlias):
        return False  # It belongs to a library, or is a setting from the command line.
    if isinstance(use.node, cst.Lambda) or isinstance(use.parent, cst.FunctionDef | cst.ClassDef):
        return False
    return not (_is_immutable(program, use) or _is_users_object(program, use))


def _is_immutable(program: Program, use: Use) -> bool:
    """Return whether an expression gives a number, a string, or one of TensorFlow's objects."""
    node = use.node
    match node:
        case cst.BinaryOperation():
            # An operator gives a tensor if either side is one.
            sides = [use.at(node.left), use.at(node.right)]
            has_tensor = any(tensorflow_name(side) for side in sides)
            return has_tensor or all(_is_immutable(program, side) for side in sides)
        case cst.UnaryOperation():
            return _is_immutable(program, use.at(node.expression))
        case cst.Name() if not is_binding(use):
            values = [(binding, assigned_value(binding)) for binding in bindings_of(program, use)]
            return all(
                value and binding.line < use.line and _is_immutable(program, binding.at(value))
                for binding, value in values
            )
        case cst.Call(func=cst.Name("int" | "float" | "str" | "bool" | "len")):
            return True
        case cst.Call():
            is_path = index.called_name(node) in ("join", "mkdtemp", "Path")
            is_op = index.called_name(node) in ("minimize", "get_next", *VARIABLE_METHODS)
            return is_path or is_op or is_tensorflow_object(program, use)
    return isinstance(node, cst.BaseNumber | cst.BaseString)


def libraries_of(program: Program, use: Use) -> set[str]:
    """Return the installed packages that a name, or the function of a call, is imported from."""
    root = use.node
    while isinstance(root, cst.Attribute | cst.Call):
        root = root.func if isinstance(root, cst.Call) else root.value
    if not isinstance(root, cst.Name) or definitions.resolve(program, use.document, root):
        return set()
    names = use.document.imported_names(root)
    own = {path.rpartition("/")[2].removesuffix(".py") for path in program.texts}
    return {name.partition(".")[0] for name in names if own.isdisjoint(name.split(".")[:-1])}


def _as_variable_of_module(program: Program, use: Use) -> Use | None:
    """Return the variable `GAIN` in the user's `settings.py`, for `settings.GAIN`."""
    if not isinstance(use.node, cst.Attribute):
        return None
    module = definitions.resolve(program, use.document, use.node.value)
    if module is None or not isinstance(module.node, cst.Module):
        return None
    for name in index.find_all(module.node, cst.Name, skip=(*FUNCTIONS, cst.ClassDef)):
        variable = Use(module.document, name)
        if name.value == use.node.attr.value and is_binding(variable):
            return variable
    return None


def _imported_value(program: Program, use: Use) -> Use | None:
    """Return the value of a name that is imported from another of the user's files."""
    if not use.document.imported_names(use.node):
        return None
    found = definitions.resolve(program, use.document, use.node)
    if found and isinstance(found.node, cst.BaseExpression):
        return Use(found.document, found.node)
    return None


def _initialises_object(binding: Use) -> bool:
    """Return whether a constructor or a class's body sets an attribute."""
    if not isinstance(binding.node, cst.Attribute):
        scope = binding.document.scope_of(binding.node)
        return isinstance(scope, metadata.ClassScope)
    function = binding.document.enclosing(binding.node, cst.FunctionDef)
    is_own = index.last_name(binding.node.value) == "self"
    return is_own and function is not None and function.name.value in _CONSTRUCTORS


def _concerns_variables(use: Use) -> bool:
    """Return whether a use is the object or an argument of a call such as `assign` or `run`."""
    taker = call_that_takes(use)
    call = method_called_on(use) or (taker.node if taker else None)
    is_key = isinstance(use.parent, cst.DictElement) and use.parent.key is use.node
    is_deleted = isinstance(use.node, cst.Name) and use.document.enclosing(use.node, cst.Del)
    if is_deleted and is_binding(use):
        return True
    return is_key or index.called_name(call) in (*VARIABLE_METHODS, *_SESSION_METHODS)


def names_read(code: Use) -> Iterator[Use]:
    """Yield each variable and attribute that some code reads."""
    for node in index.walk(code.node, skip=(cst.Annotation, cst.Decorator)):
        use = code.at(node)
        parent = use.parent
        if not isinstance(node, cst.Name | cst.Attribute) or is_binding(use):
            continue
        is_keyword = isinstance(parent, cst.Arg) and parent.keyword is node
        if not (is_keyword or (isinstance(parent, cst.Attribute) and parent.attr is node)):
            yield use
