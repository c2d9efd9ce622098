"""Finds out whether a program may change an object in place, or give a name another value.

Only uses that are known to read an array, tensor, string or container count as harmless.
"""

from collections.abc import Iterable, Iterator

import libcst as cst
from libcst import metadata

from tfleak.source import callers, definitions, index
from tfleak.source.flow import (
    Flow,
    call_that_takes,
    function_name,
    is_only_tested,
    method_called_on,
)
from tfleak.source.origins import Held, origins_of
from tfleak.source.uses import Sources, Use, bindings_of, is_binding, scope_that_owns, uses_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Methods that change nothing, and whose result may share the object's memory.
VIEW_METHODS = _names(
    "reshape ravel squeeze transpose swapaxes view diagonal conj get values items numpy"
)
# Methods that change nothing, and whose result is new.
READING_METHODS = _names(
    "all any argmax argmin argsort astype clip copy cumprod cumsum dot flatten item max mean"
    " min nonzero prod repeat round std sum take tobytes tolist trace var as_list keys count index"
    " decode encode endswith find format hex join lower lstrip replace rstrip split"
    " splitlines startswith strip upper zfill"
)
# Methods of any object that only read their arguments, such as those of a Keras model or a file.
_READ_ARGUMENTS = _names(
    "predict predict_on_batch fit evaluate train_on_batch test_on_batch update_state assign"
    " assign_add assign_sub write format join dot imshow plot hist scatter debug info warning error"
    " reshape astype"
)
PLAIN_ATTRIBUTES = _names("shape dtype size ndim nbytes itemsize")
# These show how an array is laid out, or hand out its memory.
_LOW_LEVEL_ATTRIBUTES = _names("base flags strides ctypes data")

READING_BUILTINS = _names(
    "abs all any bool bytes divmod float format hash int isinstance len max min pow range repr"
    " round set frozenset sorted str sum type"
)
_READING_MODULES = (
    "tensorflow.",
    "keras.",
    "math.",
    "statistics.",
    "zlib.",
    "hashlib.",
    "logging.",
    "matplotlib.pyplot.",
    "scipy.signal.",
    "scipy.spatial.",
    "scipy.stats.",
    "sklearn.metrics.",
)
# Within those modules, these hand an array to other code, or scale it in place.
_NOT_READING = ("numpy_function", "py_func", ".nest.", "preprocess_input")
_OVERWRITES = ("overwrite_data", "overwrite_x", "out")
_READING_FUNCTIONS = (
    *("print", "pickle.dump", "pickle.dumps", "json.dump", "json.dumps", "time.sleep"),
    *("numpy.savez", "numpy.savez_compressed", "numpy.random.default_rng"),
)
_MAKE_ITERATORS = ("iter", "zip", "map", "filter", "enumerate", "reversed", "open")

_NUMPY_VIEWS = _names(
    "asarray asanyarray ascontiguousarray asfortranarray asmatrix require reshape ravel squeeze"
    " expand_dims transpose permute_dims swapaxes moveaxis rollaxis flip fliplr flipud rot90 split"
    " array_split hsplit vsplit dsplit unstack broadcast_to broadcast_arrays atleast_1d atleast_2d"
    " atleast_3d diag diagonal real imag frombuffer einsum trim_zeros"
)
_NUMPY_NOT_READING = _names(
    "copyto put put_along_axis putmask place fill_diagonal nditer apply_along_axis apply_over_axes"
    " shares_memory may_share_memory"
)
# These have no `out` parameter, so they only read each of their arguments.
_NUMPY_WITHOUT_OUTPUT = _names(
    "arange linspace logspace geomspace zeros ones eye tri roll tile repeat pad resize kron cross"
    " meshgrid histogram digitize polyval polyfit savetxt take_along_axis average gradient diff"
)
# How many leading arguments are inputs. A later one may be `out`. Other functions have one.
_NUMPY_INPUTS = {
    **dict.fromkeys(
        _names(
            "add subtract multiply divide power mod maximum minimum dot vdot matmul inner outer"
            " tensordot allclose isclose array_equal equal append convolve correlate corrcoef cov"
            " save full full_like take searchsorted isin logical_and logical_or hypot arctan2"
            " percentile quantile"
        ),
        2,
    ),
    **dict.fromkeys(("where", "clip", "interp"), 3),
}

_DATA_MODULES = ("numpy.", "math.", "json.", "string.")
_STATEFUL_IN_TENSORFLOW = ("variable", "keras", "lookup", "queue", "generator", "train", "load")
DRAWING_METHODS = _names(
    "random rand randn randint normal standard_normal uniform integers permutation"
)

_MAKE_TENSORS_OF_RESULTS = ("from_generator", "numpy_function", "py_function")

_CONSTRUCTORS = ("__init__", "__post_init__")


def possible_writes(sources: Sources, starts: Iterable[Held]) -> Iterator[Use]:
    """Yield each use of these values, or of a view of one, that is not known only to read it.

    A use that depends on the object's identity is among them.
    """
    for end in Flow(sources, starts, view_of).ends:
        if not _only_reads(sources, end):
            yield end.use


def find_rebinding(sources: Sources, use: Use) -> Use | None:
    """Return a statement that may give a variable or attribute a second value, if there is one.

    An attribute may be set by its class and by constructors. A local variable counts as set once
    if it is set once in each call.
    """
    bindings = bindings_of(sources, use)
    is_of_module = any(_is_global(binding) for binding in bindings)
    if isinstance(use.node, cst.Attribute) and not is_of_module:
        if not bindings and not is_settings(sources, use.at(use.node.value)):
            return use  # A library sets it.
        later = [binding for binding in bindings if not _is_initial(binding)]
        return later[0] if later else find_unnamed_setting(sources, use)
    for binding in bindings:
        loop_or_function = (cst.For, cst.While, cst.CompFor, cst.FunctionDef, cst.Lambda)
        outer = binding.document.enclosing(binding.node, loop_or_function)
        is_definition = outer is binding.parent and isinstance(outer, cst.FunctionDef)
        if outer is None or is_definition:
            continue
        if is_of_module or not isinstance(outer, (cst.FunctionDef, cst.Lambda)):
            return binding
    return bindings[1] if len(bindings) > 1 else None


def find_unnamed_setting(sources: Sources, attribute: Use) -> Use | None:
    """Return code that may set an attribute without naming it, as `setattr(x, name, value)` may."""
    assert isinstance(attribute.node, cst.Attribute)
    owner = attribute.at(attribute.node.value)
    for target in _objects_set_by_name(sources):
        if index.last_name(target.node) == index.last_name(owner.node):
            return target
        objects = set(origins_of(sources, target))
        cls = target.document.enclosing(target.node, cst.ClassDef)
        if cls and index.last_name(target.node) == "self":
            objects.update(map(Held, callers.callers_of(sources, target.at(cls)).calls))
        if not objects.isdisjoint(origins_of(sources, owner)):
            return target
    return None


def _objects_set_by_name(sources: Sources) -> Iterator[Use]:
    """Yield each object that is given to `setattr`, or whose dict of attributes is changed."""
    for word in ("setattr", "vars", "__dict__"):
        for document in sources.documents_mentioning(word):
            for node in document.find_all(cst.Call):
                is_named = index.called_name(node) == word and node.args
                if is_named and (word == "setattr" or _sets_items(Use(document, node))):
                    yield Use(document, node.args[0].value)
            for attribute in document.find_all(cst.Attribute):
                if attribute.attr.value == word and _sets_items(Use(document, attribute)):
                    yield Use(document, attribute.value)


def _sets_items(mapping: Use) -> bool:
    if isinstance(mapping.parent, cst.Subscript):
        return is_binding(mapping.at(mapping.parent))
    return index.called_name(method_called_on(mapping)) == "update"


def has_fixed_items(sources: Sources, mapping: Use) -> bool:
    """Return whether a dict's keys keep their values, though those may change within themselves."""
    origins = origins_of(sources, mapping)
    if any(isinstance(origin.use.node, (cst.Name, cst.Attribute)) for origin in origins):
        return False
    for end in Flow(sources, origins).ends:
        is_lookup = isinstance(end.use.parent, cst.Subscript) and not _sets_items(end.use)
        is_view = index.called_name(method_called_on(end.use)) in VIEW_METHODS
        is_unpacked = isinstance(end.use.parent, cst.Arg) and end.use.parent.star
        if not (is_lookup or is_view or is_unpacked or _only_reads(sources, end)):
            return False
    return True


def is_iterator(use: Use) -> bool:
    """Return whether an expression makes something that is used up when it is read."""
    if not isinstance(use.node, cst.Call):
        return isinstance(use.node, cst.GeneratorExp)
    name = function_name(use) or ""
    return name in _MAKE_ITERATORS or name.startswith("itertools.")


def find_change(sources: Sources, use: Use) -> Use | None:
    """Return code that may set a variable or attribute again, or change its object in place."""
    if rebinding := find_rebinding(sources, use):
        return rebinding
    origins = origins_of(sources, use)
    objects = [origin for origin in origins if not _is_immutable(sources, origin.use)]
    return next(possible_writes(sources, objects), None)


def find_live_state(sources: Sources, use: Use) -> Use | None:
    """Return an origin of a value that a library may update, as it does a model's weights."""
    for origin in origins_of(sources, use):
        node = origin.use.node
        is_option = isinstance(node, cst.Attribute) and not find_rebinding(sources, origin.use)
        is_fixed = is_option or _is_immutable(sources, origin.use)
        if not (is_fixed or _makes_plain_data(sources, origin.use)):
            return origin.use
    return None


def is_settings(sources: Sources, use: Use) -> bool:
    """Return whether an expression gives parsed options or a record, which only the user sets."""
    origins = [origin.use for origin in origins_of(sources, use)]
    return bool(origins) and all(
        index.called_name(origin.node) in ("parse_args", "parse_known_args")
        or (
            isinstance(origin.node, cst.Call) and callers.record_fields(sources, origin) is not None
        )
        for origin in origins
    )


def _makes_plain_data(sources: Sources, use: Use) -> bool:
    """Return whether an expression makes an object that no library holds on to and updates."""
    node = use.node
    if isinstance(node, (cst.Name, cst.Attribute)):
        return any(name.startswith(_DATA_MODULES) for name in use.document.imported_names(node))
    if is_iterator(use):
        return False
    if not isinstance(node, cst.Call) or callers.record_fields(sources, use) is not None:
        return True
    name = function_name(use)
    if name == "numpy.memmap" or index.keyword_argument(node, "mmap_mode"):
        return False  # It shows what is later written to its file.
    if name is None:
        return index.called_name(node) in READING_METHODS | VIEW_METHODS | DRAWING_METHODS
    if name.startswith("tensorflow."):
        return not any(word in name.lower() for word in _STATEFUL_IN_TENSORFLOW)
    return "." not in name or name.startswith(_DATA_MODULES)


def view_of(use: Use) -> cst.CSTNode | None:
    """Return the expression around a use that may share its memory, such as `x.reshape(-1)`."""
    if call := method_called_on(use):
        may_not_copy = index.keyword_argument(call, "copy")
        return call if index.called_name(call) in VIEW_METHODS or may_not_copy else None
    parent = use.parent
    if isinstance(parent, cst.Attribute) and parent.value is use.node:
        is_part = parent.attr.value not in PLAIN_ATTRIBUTES | _LOW_LEVEL_ATTRIBUTES
        return parent if is_part and not is_binding(use.at(parent)) else None
    taker = call_that_takes(use)
    if taker and isinstance(taker.node, cst.Call):
        module, _, name = (function_name(taker) or "").rpartition(".")
        is_view = name in _NUMPY_VIEWS or (name == "array" and has_output(taker.node))
        if module == "numpy" and is_view:
            return taker.node
    return None


def _is_global(use: Use) -> bool:
    is_name = isinstance(use.node, cst.Name)
    return is_name and isinstance(scope_that_owns(use), metadata.GlobalScope)


def _is_initial(binding: Use) -> bool:
    function = binding.document.enclosing(binding.node, cst.FunctionDef)
    if not isinstance(binding.node, cst.Attribute):
        return not isinstance(binding.parent, cst.FunctionDef)  # A property may give any value.
    is_own = index.last_name(binding.node.value) == "self"
    return is_own and function is not None and function.name.value in _CONSTRUCTORS


def _is_immutable(sources: Sources, value: Use) -> bool:
    """Return whether an expression is made of nothing but numbers and strings."""
    parts = [value]
    for part in parts:  # It grows while it is read.
        node = part.node
        inner: list[Use] = []
        match node:
            case cst.Tuple():
                inner = [part.at(element.value) for element in node.elements]
            case cst.UnaryOperation():
                inner = [part.at(node.expression)]
            case cst.BinaryOperation():
                inner = [part.at(node.left), part.at(node.right)]
            case cst.Call(func=cst.Name("int" | "float" | "str" | "bool" | "len")):
                pass
            case cst.Name("None" | "True" | "False") | cst.BaseNumber() | cst.BaseString():
                pass
            case cst.Name() if not is_binding(part):
                inner = [origin.use for origin in origins_of(sources, part)]
                if part in inner or not inner:
                    return False
            case _:
                return False
        parts += [use for use in inner if use not in parts]
    return True


def _only_reads(sources: Sources, end: Held) -> bool:
    use = end.use
    parent = use.parent
    if is_only_tested(use):
        return True
    match parent:
        case cst.AugAssign():
            return parent.value is use.node
        case cst.Comparison():
            return not any(map(_compares_identity, parent.comparisons))
        case cst.ComparisonTarget():
            return not _compares_identity(parent)
        case cst.BinaryOperation() | cst.UnaryOperation() | cst.FormattedStringExpression():
            return True
        case cst.Index() | cst.Slice() | cst.Expr():
            return True
        case cst.Attribute():
            if call := method_called_on(use):
                is_known = parent.attr.value in READING_METHODS and not has_output(call)
                return is_known and not callers.callees_of(sources, use.at(call))
            return parent.attr.value in PLAIN_ATTRIBUTES and not is_binding(use.at(parent))
        case cst.Return() | cst.Yield():
            function = use.document.enclosing(use.node, (cst.FunctionDef, cst.Lambda))
            return function is not None and _only_feeds_tensorflow(sources, use.at(function))
        case cst.Lambda():
            taker = call_that_takes(use.at(parent))
            return taker is not None and index.called_name(taker.node) in _MAKE_TENSORS_OF_RESULTS
        case cst.Arg():
            taker = call_that_takes(use)
            return taker is not None and _only_reads_argument(sources, taker, parent)
    return False


def _only_feeds_tensorflow(sources: Sources, function: Use) -> bool:
    """Return whether a function is either called in sight, or run by TensorFlow to make tensors."""
    node = function.node
    if not isinstance(node, cst.FunctionDef) or not callers.is_transparent(function):
        return False
    if node.name.value.startswith("__"):
        return False
    takers = []
    for use in uses_of(sources, function.at(node.name)):
        is_called = isinstance(use.parent, cst.Call) and use.parent.func is use.node
        if not is_called and not is_binding(use):
            taker = call_that_takes(use)
            takers.append(index.called_name(taker.node) if taker else None)
    return bool(takers) and all(name in _MAKE_TENSORS_OF_RESULTS for name in takers)


def has_output(call: cst.Call) -> bool:
    """Return whether a call has one of NumPy's keywords that make it work in place."""
    keywords = {argument.keyword.value for argument in call.args if argument.keyword}
    return not keywords.isdisjoint(("out", "overwrite_input", "copy"))


def _compares_identity(comparison: cst.ComparisonTarget) -> bool:
    return isinstance(comparison.operator, (cst.Is, cst.IsNot))


def _only_reads_argument(sources: Sources, call: Use, argument: cst.Arg) -> bool:
    assert isinstance(call.node, cst.Call)
    if callers.callees_of(sources, call):
        return False  # The flow could not follow it there.
    name = function_name(call)
    if name is None:
        is_method = isinstance(call.node.func, cst.Attribute)
        is_known = index.called_name(call.node) in _READ_ARGUMENTS
        if is_method and (is_known or _draws_with(call.node, argument)):
            return True
        return _is_tensorflow_object(sources, call.at(call.node.func))
    if name in READING_BUILTINS or name in _READING_FUNCTIONS or name.startswith(_READING_MODULES):
        is_in_place = any(index.keyword_argument(call.node, word) for word in _OVERWRITES)
        return not is_in_place and not any(word in name for word in _NOT_READING)
    module, _, function = name.rpartition(".")
    if module in ("numpy.linalg", "numpy.fft") or _draws_with(call.node, argument):
        return True
    if module != "numpy" or function in _NUMPY_NOT_READING:
        return False
    if argument.keyword:
        return argument.keyword.value != "out"
    if function in _NUMPY_WITHOUT_OUTPUT:
        return True
    is_input = call.node.args.index(argument) < _NUMPY_INPUTS.get(function, 1)
    keywords = {other.keyword.value for other in call.node.args if other.keyword}
    return is_input and keywords.isdisjoint(("overwrite_input", "copy"))


def _draws_with(call: cst.Call, argument: cst.Arg) -> bool:
    """Return whether an argument is a size or a bound of random numbers."""
    return index.called_name(call) in DRAWING_METHODS and index.last_name(argument.keyword) != "out"


def _is_tensorflow_object(sources: Sources, callee: Use) -> bool:
    """Return whether what is called is a model, layer or function that makes tensors of arrays."""
    if not isinstance(callee.node, (cst.Name, cst.Attribute, cst.Call)):
        return False
    origins = origins_of(sources, callee)
    for origin in origins:
        document, node = origin.use.document, origin.use.node
        if not isinstance(node, cst.Call):
            return False
        names = set(document.imported_names(node))
        made = definitions.resolve(sources, document, node.func)
        if made and isinstance(made.node, cst.ClassDef):
            for base in made.node.bases:
                names.update(name for name in made.document.imported_names(base.value))
            names = {name for name in names if name.endswith((".Model", ".Layer"))}
        if not any(name.startswith(("tensorflow.", "keras.")) for name in names):
            return False
    return bool(origins)
