"""Decides whether one trace of a function can stand in for many.

Tracing runs the function's Python code. So a function that is traced for each call also repeats its
Python side effects, reads the current value of each Python variable, and restarts each seeded
random op. Once it is traced only once, it does none of these.
"""

import re
from collections.abc import Collection

import libcst as cst

from tfleak.patches.program import Program
from tfleak.patches.tracing import changes
from tfleak.patches.tracing.api import builds_plain_ops, tensorflow_name
from tfleak.source import callers, definitions, index, writes
from tfleak.source.flow import call_that_takes, function_name
from tfleak.source.origins import origins_of
from tfleak.source.uses import Use, bindings_of, is_binding, where

_PURE_BUILTINS = writes.READING_BUILTINS | {
    *("list", "tuple", "dict", "enumerate", "zip", "reversed", "slice", "super")
}
_IMPURE_NUMPY = ("load", "save", "file", "txt", "copyto", "put", "place", "fill_diagonal")
_TENSORFLOW = ("tensorflow", "keras", "tf_keras")
_LIBRARIES_OF_CONSTANTS = (*_TENSORFLOW, "numpy", "math")
_PURE_METHODS = {
    *writes.READING_METHODS,
    *writes.VIEW_METHODS,
    *changes.VARIABLE_METHODS,
    *("get_shape", "set_shape", "stop_recording", "jacobian", "batch_jacobian", "lookup"),
    *("stack", "read", "compute_loss", "scale_loss", "get_scaled_loss", "get_unscaled_gradients"),
}
_RUNS_KERAS_CODE = ("apply_gradients", "apply", "update_state", "compute_loss")
_HOOKS = ("call", "__call__")  # the methods through which Keras runs the user's code
# Keras also runs the functions that are given to these, such as losses and regularizers.
_TAKE_FUNCTIONS = ("compile", "add_weight", "add_loss")
_RANDOM_LAYER = re.compile(r"[Dd]ropout|Gaussian|Random[A-Z]|applications|load_model")
_STATEFUL = (cst.Global, cst.Nonlocal, cst.Yield, cst.Await)

ARGUMENT = (
    "has no random ops or Python side effects, and the Python values that it reads stay fixed"
)


def find_risk(
    program: Program,
    function: Use,
    matters: changes.Matters,
    has_random_ops: bool | None,
    passed: Collection[str] = (),
) -> str | None:
    """Return a sentence on how reusing a trace may change the results, or None if it cannot.

    `function` is a `def`, a lambda, or an expression for a Keras model. `has_random_ops` is what
    was recorded of its graph. `passed` has the variables that are about to become its parameters.
    """
    if has_random_ops:
        return (
            "The function has random ops. With a seed, they restart in each new trace, so one trace"
            " draws other numbers."
        )
    reader = _Reader(program, matters, function, passed)
    risk = reader.read(function)
    if risk or not reader.runs_keras_code:
        return risk
    if has_random_ops is None:
        return "The function calls a model that may have random ops, which restart in each trace."
    if flag := _find_varying_mode(program, function):
        return (
            f"`training` at {where(program, flag)} may turn on random layers, which can restart in"
            " each trace."
        )
    if change := changes.find_change_of_layers(program, matters):
        return f"{where(program, change)} may change a layer, which an old trace would not notice."
    return next(filter(None, map(reader.read, _code_that_keras_runs(program))), None)


def _find_varying_mode(program: Program, function: Use) -> Use | None:
    """Return a `training` argument that may differ from that of the one trace that was recorded."""
    if not any(map(_RANDOM_LAYER.search, program.texts.values())):
        return None
    for call in index.find_all(function.node, cst.Call):
        if flag := index.keyword_argument(call, "training"):
            values = {origin.use.code for origin in origins_of(program, function.at(flag))}
            if flag.deep_equals(cst.Name("True")) or flag.deep_equals(cst.Name("False")):
                continue
            if values not in ({"True"}, {"False"}):
                return function.at(flag)
    return None


def code_run_by(program: Program, function: Use) -> list[Use]:
    """Return a function, and the user's other functions that tracing it may run.

    The list is complete only if `find_risk` finds nothing.
    """
    reader = _Reader(program, lambda _: False, function, ())
    reader.read(function)
    if reader.runs_keras_code:
        for code in _code_that_keras_runs(program):
            reader.read(code)
    return reader.functions


class _Reader:
    """Reads a function, and all of the user's code that it calls."""

    def __init__(
        self, program: Program, matters: changes.Matters, function: Use, passed: Collection[str]
    ) -> None:
        self._program = program
        self._matters = matters
        self._function = function
        self._passed = passed
        self.functions: list[Use] = []
        self.runs_keras_code = False

    def read(self, function: Use) -> str | None:
        if function in self.functions:
            return None
        self.functions.append(function)
        if not isinstance(function.node, changes.FUNCTIONS):
            return self._check_object(function, function)
        if isinstance(function.node, cst.FunctionDef):
            is_property = callers.decorator_names(function.node) == ["property"]
            if not (is_property or callers.is_transparent(function)):
                return f"A decorator at {self._where(function)} may run only in the first trace."
        body = function.at(function.node.body)
        for node in index.walk(body.node):
            if risk := self._check_effect(body.at(node), function):
                return risk
        for use in changes.names_read(body):
            if risk := self._check_value(use, function):
                return risk
        return None

    def _check_effect(self, use: Use, function: Use) -> str | None:
        node = use.node
        has_effect = isinstance(node, _STATEFUL)
        if isinstance(node, cst.Call):
            return self._check_call(use, function)
        if isinstance(node, cst.Attribute) and is_binding(use):
            has_effect = not changes.is_optimizers_rate(self._program, use)
        if isinstance(node, cst.Subscript) and is_binding(use):
            has_effect = not self._is_made_in(use.at(node.value), function)
        if has_effect:
            return f"{self._where(use)} changes Python state in each trace, and would do so once."
        return None

    def _check_call(self, call: Use, function: Use) -> str | None:
        node = call.node
        assert isinstance(node, cst.Call)
        called = index.called_name(node)
        if isinstance(call.parent, cst.Raise) or callers.record_fields(self._program, call):
            return None
        if called in _RUNS_KERAS_CODE:
            self.runs_keras_code = True
        if callees := callers.callees_of(self._program, call):
            if all(isinstance(callee.node, cst.FunctionDef) for callee in callees):
                return next(filter(None, map(self.read, callees)), None)
        elif name := function_name(call):
            if _is_pure(name, tensorflow_name(call)):
                return None
        elif not isinstance(node.func, cst.Attribute) or self._is_set_by_user(call.at(node.func)):
            return self._check_object(call.at(node.func), call)
        elif called in _PURE_METHODS or self._is_made_in(call.at(node.func.value), function):
            return None
        return self._call_risk(call)

    def _check_object(self, callee: Use, call: Use) -> str | None:
        """Check a call of something other than a named function, which is usually a layer."""
        self.runs_keras_code = True
        for origin in origins_of(self._program, callee):
            use = origin.use
            if isinstance(use.parent, cst.FunctionDef):
                use = use.at(use.parent)
            if isinstance(use.node, changes.FUNCTIONS):
                if risk := self.read(use):
                    return risk
            elif not self._may_be_layer(use):
                return self._call_risk(call)
            elif isinstance(use.node, cst.Call) and tensorflow_name(use) == "function":
                wrapped = index.positional_arguments(use.node)
                if risk := (self.read(use.at(wrapped[0])) if wrapped else self._call_risk(call)):
                    return risk
        return None

    def _may_be_layer(self, origin: Use) -> bool:
        """Return False for a function or object of another library, such as `np.random.rand`."""
        libraries = changes.libraries_of(self._program, origin)
        if not libraries:
            return not isinstance(origin.node, cst.Name) or is_binding(origin)  # `print` is not.
        is_made = isinstance(origin.node, cst.Call)
        is_plain = is_made or builds_plain_ops(index.last_name(origin.node) or "")
        return (
            is_plain
            and libraries <= set(_TENSORFLOW)
            and "random" not in origin.code.partition("(")[0]
        )

    def _check_value(self, use: Use, function: Use) -> str | None:
        name = index.last_name(use.node)
        if libraries := changes.libraries_of(self._program, use):
            is_part = isinstance(use.parent, cst.Attribute) or changes.is_called(use)
            if is_part or libraries <= set(_LIBRARIES_OF_CONSTANTS):
                return None
            return f"`{use.code}` at {self._where(use)} may change, and a trace reads it only once."

        bindings = bindings_of(self._program, use)
        if isinstance(use.node, cst.Attribute) and not (bindings or changes.is_called(use)):
            # It may be a property of a model, such as `trainable_variables`.
            self.runs_keras_code |= name not in ("shape", "dtype")
        for binding in bindings:
            if isinstance(binding.parent, cst.FunctionDef):  # a property, or a function handed on
                is_called = changes.is_called(use)
                if not is_called and (risk := self.read(binding.at(binding.parent))):
                    return risk
        if isinstance(use.node, cst.Name):
            is_passed = name in self._passed and function == self._function
            if is_passed or all(changes.contains(function, binding) for binding in bindings):
                return None
        if change := changes.find_change(self._program, use, self._matters_outside):
            return f"{self._where(change)} may change `{name}`, which a trace reads only once."
        return None

    def _matters_outside(self, use: Use) -> bool:
        """Return whether a change counts. What the traced code does is checked call by call."""
        is_traced = any(changes.contains(function, use) for function in self.functions)
        return not is_traced and self._matters(use)

    def _is_set_by_user(self, attribute: Use) -> bool:
        return bool(bindings_of(self._program, attribute))

    def _is_made_in(self, value: Use, function: Use) -> bool:
        """Return whether each trace makes a list, dict or `TensorArray` anew."""
        for origin in origins_of(self._program, value):
            is_new = not isinstance(origin.use.node, cst.Name | cst.Attribute)
            if not (is_new and changes.contains(function, origin.use)):
                return False
        return True

    def _call_risk(self, call: Use) -> str:
        name = index.called_name(call.node) or call.code
        return (
            f"`{name}` at {self._where(call)} may be random or have an effect in each trace, and"
            " would run in only one."
        )

    def _where(self, use: Use) -> str:
        return where(self._program, use)


def _is_pure(name: str, name_in_tensorflow: str | None) -> bool:
    if name_in_tensorflow is not None:
        return builds_plain_ops(name_in_tensorflow) or name_in_tensorflow in (
            *("name_scope", "device", "control_dependencies"),
        )
    module, _, function = name.rpartition(".")
    if module in ("numpy", "numpy.linalg"):
        return not any(word in function for word in _IMPURE_NUMPY)
    return module == "math" or name in _PURE_BUILTINS


def _takes_traced_functions(call: Use) -> bool:
    name = tensorflow_name(call) or ""
    is_keras = name.startswith(("keras.layers.", "keras.optimizers.", "keras.metrics."))
    return is_keras or index.called_name(call.node) in _TAKE_FUNCTIONS


def _code_that_keras_runs(program: Program) -> list[Use]:
    """Return the user's layers, losses and schedules, and the functions given to Keras."""
    found = []
    for document in map(program.document, program.texts):
        for node in document.find_all((cst.FunctionDef, cst.Arg)):
            use = Use(document, node)
            if isinstance(node, cst.FunctionDef):
                if node.name.value in (*_HOOKS, "update_state") and callers.class_of_method(use):
                    found.append(use)
                continue
            assert isinstance(node, cst.Arg)
            taker = call_that_takes(use.at(node.value))
            if taker and _takes_traced_functions(taker):
                given = definitions.resolve(program, document, node.value)
                if given and isinstance(given.node, changes.FUNCTIONS):
                    found.append(Use(given.document, given.node))
    return found
