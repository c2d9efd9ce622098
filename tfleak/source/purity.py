"""Decides whether some code gives the same result each time, and does nothing else."""

from collections.abc import Collection

import libcst as cst
from libcst import metadata

from tfleak.source import callers, definitions, index, writes
from tfleak.source.flow import function_name, method_called_on
from tfleak.source.origins import Held, origins_of
from tfleak.source.uses import (
    Sources,
    Use,
    assigned_value,
    bindings_of,
    is_binding,
    is_variable,
    scope_that_owns,
    string_value,
    uses_of,
    where,
)

_PURE_FUNCTIONS = writes.READING_BUILTINS | {
    *("list", "tuple", "dict", "set", "frozenset", "bytearray", "complex", "chr", "ord"),
    *("enumerate", "zip", "reversed", "slice", "time.sleep", "collections.Counter"),
}
_PURE_MODULES = (
    *("math", "cmath", "itertools", "statistics", "zlib", "hashlib", "struct", "re", "string"),
    *("numpy", "numpy.linalg", "numpy.fft", "scipy.signal", "scipy.ndimage", "scipy.fft"),
    *("scipy.special", "scipy.linalg", "scipy.signal.windows", "scipy.spatial.distance"),
    *("numpy.add", "numpy.subtract", "numpy.multiply", "numpy.maximum", "numpy.minimum"),
    "tensorflow.image.ResizeMethod",
    *("tensorflow", "tensorflow.math", "tensorflow.linalg", "tensorflow.signal", "tensorflow.nn"),
    *("tensorflow.image", "tensorflow.strings", "tensorflow.bitwise", "tensorflow.sparse"),
)
# Within those modules, a function whose name has one of these has state, or uses the outside world.
_IMPURE_WORDS = (
    *("random", "dropout", "sample", "load", "save", "file", "txt", "memmap", "print", "set"),
    *("variable", "timestamp", "py_func", "numpy_function", "datetime", "device", "placeholder"),
    *("truncated_normal", "multinomial", "fractional", "initializer", "assign"),
)
# A generator that is made from a seed gives the same numbers each time.
_SEEDED_GENERATORS = (
    *("numpy.random.default_rng", "numpy.random.RandomState", "numpy.random.Generator"),
    *("numpy.random.PCG64", "numpy.random.Philox", "numpy.random.SeedSequence", "random.Random"),
    "tensorflow.random.Generator.from_seed",
)
_LEAVES_FUNCTION = (cst.Yield, cst.Await, cst.Global, cst.Nonlocal)
_MUTABLE_DEFAULTS = (cst.List, cst.Dict, cst.Set, cst.Call)


def why_impure(
    sources: Sources,
    code: Use,
    inputs: Collection[str] = (),
    ignored: Collection[cst.CSTNode] = (),
) -> str | None:
    """Return a clause on why a `def`, lambda or block may not be pure, or None if it is pure.

    Pure code depends only on its parameters, on the variables named in `inputs` and on constants.
    It is not checked for writing to an array that it is given. The `ignored` nodes are skipped.
    Raise Untraceable if the uses of a variable are not known.
    """
    return _Checker(sources, ignored).check(code, inputs)


class _Checker:
    def __init__(self, sources: Sources, ignored: Collection[cst.CSTNode]) -> None:
        self._sources = sources
        self._ignored = ignored
        self._checked: set[Use] = set()

    def check(self, code: Use, inputs: Collection[str] = ()) -> str | None:
        if code in self._checked:
            return None
        self._checked.add(code)
        for node in index.walk(code.node, skip=(cst.Decorator, cst.Annotation)):
            use = code.at(node)
            if node in self._ignored:
                continue
            reason = None
            if isinstance(node, _LEAVES_FUNCTION):
                reason = f"{where(self._sources, use)} keeps state between calls"
            elif isinstance(node, cst.Call):
                reason = self._check_call(use, code)
            elif isinstance(node, cst.Param) and isinstance(node.default, _MUTABLE_DEFAULTS):
                writers = writes.possible_writes(self._sources, [Held(use.at(node.default))])
                reason = self._describe(next(writers, None), use.at(node.name))
            elif isinstance(node, cst.Attribute):
                reason = self._check_attribute(use, code)
            elif isinstance(node, cst.Name) and is_variable(use) and node.value not in inputs:
                reason = self._check_variable(use, code)
            if reason:
                return reason
        return None

    def _check_call(self, call: Use, code: Use) -> str | None:
        node = call.node
        assert isinstance(node, cst.Call)
        called = index.called_name(node) or "a function"
        doubt = f"`{called}` at {where(self._sources, call)} may be random or have other effects"
        if isinstance(call.parent, cst.Raise):
            return None
        if callers.record_fields(self._sources, call):
            return doubt if self._runs_code_when_made(call) else None
        if callees := callers.callees_of(self._sources, call):
            for callee in callees:
                if not (
                    isinstance(callee.node, cst.FunctionDef) and callers.is_transparent(callee)
                ):
                    return doubt
                if reason := self.check(callee):
                    return reason
            return None
        if name := function_name(call):
            is_pure = self._is_seeded(call) if name in _SEEDED_GENERATORS else _is_pure(name)
            return None if is_pure else doubt
        if isinstance(node.func, cst.Attribute):
            is_reading = called in writes.READING_METHODS | writes.VIEW_METHODS
            is_reading = is_reading or call.at(node.func).code == "int.from_bytes"
            if is_reading or self._is_made_within(call.at(node.func.value), code):
                return None
        return doubt

    def _runs_code_when_made(self, record: Use) -> bool:
        classes = callers.callees_of(self._sources, record)
        names = {name.value for cls in classes for name in index.find_all(cls.node, cst.Name)}
        return not names.isdisjoint(("__post_init__", "default_factory"))

    def _may_be_unset_option(self, value: Use) -> bool:
        """Return whether a value is a command-line option that is None unless it is given."""
        if not isinstance(value.node, cst.Attribute):
            return False
        for document in self._sources.documents_mentioning("add_argument"):
            for call in document.find_all(cst.Call):
                flags = [string_value(flag) or "" for flag in index.positional_arguments(call)]
                names = [flag[2:].replace("-", "_") for flag in flags if flag.startswith("--")]
                if value.node.attr.value in names:
                    default = index.keyword_argument(call, "default")
                    return default is None or index.last_name(default) == "None"
        return False

    def _is_seeded(self, call: Use) -> bool:
        """Return whether a generator gets a seed, and not None or a generator that is shared."""
        assert isinstance(call.node, cst.Call)
        if not call.node.args:
            return False
        for origin in origins_of(self._sources, call.at(call.node.args[0].value)):
            node = origin.use.node
            is_generator = (
                isinstance(node, cst.Call) and function_name(origin.use) in _SEEDED_GENERATORS
            )
            if index.last_name(node) == "None" or self._may_be_unset_option(origin.use):
                return False
            if isinstance(origin.use.parent, cst.Param) and is_binding(origin.use):
                return False  # Code that is out of sight passes it.
            if is_generator and not _is_within(origin.use, call):
                return False
        return True

    def _is_made_within(self, value: Use, code: Use) -> bool:
        """Return whether each run of the code makes an object anew, so that its state is local."""
        for origin in origins_of(self._sources, value):
            is_new = not isinstance(origin.use.node, (cst.Name, cst.Attribute))
            if not (is_new and _is_within(origin.use, code)):
                return False
        return True

    def _check_attribute(self, use: Use, code: Use) -> str | None:
        assert isinstance(use.node, cst.Attribute)
        is_called = isinstance(use.parent, cst.Call) and use.parent.func is use.node
        if is_binding(use) and use.node.attr.value == "writeable":
            return None  # It protects an array.
        if is_binding(use):
            return f"{where(self._sources, use)} sets `{use.node.attr.value}`"
        if is_called:
            return None
        imported = use.document.imported_names(use.node)
        if imported and not definitions.resolve(self._sources, use.document, _root(use.node)):
            return self._check_library_name(use, imported)
        for document in self._sources.documents_mentioning(use.node.attr.value):
            for method in document.find_all(cst.FunctionDef):  # It may be a property.
                is_same_name = method.name.value == use.node.attr.value
                if is_same_name and callers.class_of_method(Use(document, method)):
                    return self.check(Use(document, method))
        owner = use.at(use.node.value)
        if bindings_of(self._sources, use) or writes.is_settings(self._sources, owner):
            return self._check_constant(use)
        # The attribute is a library's, such as `shape`, so it is as constant as its object.
        if use.node.attr.value in writes.PLAIN_ATTRIBUTES or self._is_made_within(owner, code):
            return None
        if not isinstance(owner.node, (cst.Name, cst.Attribute)):
            return f"`{use.code}` at {where(self._sources, use)} may change"
        return self._describe(self._find_change(owner), owner)

    def _check_library_name(self, use: Use, imported: Collection[str]) -> str | None:
        """Check a library's name that is not called, such as `np.float32` or `os.environ`."""
        is_called = isinstance(use.parent, cst.Call) and use.parent.func is use.node
        if is_called or isinstance(use.parent, cst.Attribute):
            return None  # The longer expression is checked.
        if all(_is_pure(name) for name in imported):
            return None
        return f"`{use.code}` at {where(self._sources, use)} may change"

    def _check_variable(self, use: Use, code: Use) -> str | None:
        assert isinstance(use.node, cst.Name)
        if isinstance(code.node, cst.FunctionDef) and use.node is code.node.name:
            return None
        found = definitions.resolve(self._sources, use.document, use.node)
        if found and isinstance(found.node, (cst.ClassDef, cst.Module)):
            return None
        if found and isinstance(found.node, cst.FunctionDef):
            return self.check(Use(found.document, found.node))
        imported = use.document.imported_names(use.node)
        if imported and not any(map(assigned_value, bindings_of(self._sources, use))):
            return self._check_library_name(use, imported)
        if use.node.value not in scope_that_owns(use).assignments:
            return None  # It is built in.
        if all(_is_within(other, code) for other in uses_of(self._sources, use)):
            return None
        if is_binding(use):
            return f"{where(self._sources, use)} sets `{use.node.value}`"
        is_local = not isinstance(scope_that_owns(use), metadata.GlobalScope)
        if is_local and not isinstance(code.node, (cst.FunctionDef, cst.Lambda)):
            # The block may run in many calls of its function, each with other values.
            return f"`{use.node.value}` at {where(self._sources, use)} may differ between calls"
        return self._check_constant(use)

    def _check_constant(self, use: Use) -> str | None:
        if isinstance(use.parent, cst.Attribute) and not method_called_on(use):
            # Only the attribute is read, and that is checked by itself.
            change = writes.find_rebinding(self._sources, use)
        else:
            change = self._find_change(use)
        return self._describe(change, use)

    def _find_change(self, use: Use) -> Use | None:
        return writes.find_change(self._sources, use) or writes.find_live_state(self._sources, use)

    def _describe(self, change: Use | None, use: Use) -> str | None:
        if change is None:
            return None
        return f"{where(self._sources, change)} may change `{index.last_name(use.node)}`"


def _root(node: cst.CSTNode) -> cst.CSTNode:
    while isinstance(node, cst.Attribute):
        node = node.value
    return node


def _is_within(use: Use, code: Use) -> bool:
    return code.node in use.document.ancestors(use.node)


def _is_pure(name: str) -> bool:
    module, _, function = name.rpartition(".")
    if module.startswith("tensorflow.") and function.startswith("stateless_"):
        return True
    has_state = any(word in function.lower() for word in _IMPURE_WORDS)
    return name in _PURE_FUNCTIONS or (module in _PURE_MODULES and not has_state)
