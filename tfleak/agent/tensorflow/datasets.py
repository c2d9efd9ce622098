"""Reads what a dataset object says about itself. It runs no op, and adds none to a graph.

Each dataset class keeps its arguments in private attributes. Most classes are in this folder:
https://github.com/tensorflow/tensorflow/tree/v2.15.1/tensorflow/python/data/ops
"""

from __future__ import annotations

import ctypes
import re
import sys
from typing import Any

from tfleak.agent.python.calls import plain_name
from tfleak.recording.events import Component, UserText
from tfleak.recording.events.kinds import DataOrigin

# Every version keeps a dataset's arguments under these names, with an underscore in front.
_ARGUMENTS = (
    "buffer_size", "batch_size", "count", "start", "stop", "step", "cycle_length", "block_length",
    "num_parallel_calls", "num_shards", "size", "shift", "drop_remainder", "expected_cardinality",
    "buffer_output_elements", "prefetch_input_elements",
)  # fmt: skip
_MAX_COMPONENTS = 512
_LAYOUTS = {"TensorSpec": "dense", "RaggedTensorSpec": "ragged", "SparseTensorSpec": "sparse"}
_NUMERIC_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex\d+")

_FUNCTION_ATTRIBUTES = ("_map_func", "_predicate", "_scan_func")
_RANDOM_OP = re.compile(r"Random|Rng|Multinomial|TruncatedNormal|SampleDistorted")
# These ops are marked as stateful, but give the same result for the same element.
_REPEATABLE_OP = re.compile(r"Dataset|LookupTable(Find|Size)|ReadFile|Assert|Print")
# These ops may be marked as stateless, but run Python or read files. The last are TensorFlow I/O's.
_OUTSIDE_OP = re.compile(r"PyFunc|ReadFile|MatchingFiles|^IO>")

# These datasets pass on their input's elements unchanged.
_PASS_THROUGH_OPS = (
    "Shuffle", "Repeat", "Shard", "Take", "Skip", "Options", "Prefetch", "DatasetV1Adapter",
)  # fmt: skip
_MAX_FILE_NAMES = 200_000  # copying more than this out of a tensor would hold up the job

# https://docs.python.org/3/c-api/buffer.html#c.Py_buffer
_PyBuffer = ctypes.c_void_p * 16  # room for a Py_buffer, whose first field is the address
_STRIDED_WITH_FORMAT = 0x1C  # PyBUF_STRIDES | PyBUF_FORMAT
# These are new prototypes, since setting `argtypes` on ctypes.pythonapi's would affect the job too.
_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))


def op_of(dataset: Any) -> str:
    """Return the short name of a dataset's class, such as "Shuffle" for `_ShuffleDataset`."""
    name = plain_name(type(dataset).__name__.lstrip("_"))
    return re.sub("Dataset$", "", name) or name


def element_of(dataset: Any) -> list[Component]:
    """Describe the tensors of one element of a dataset."""
    specs = _flatten(dataset.element_spec)[:_MAX_COMPONENTS]
    return [_component(spec) for spec in specs if type(spec).__name__ != "NoneTensorSpec"]


def _component(spec: Any) -> Component:
    """Describe one tensor of an element, from its TypeSpec."""
    layout = _LAYOUTS.get(type(spec).__name__)
    dtype = getattr(spec, "_dtype", None)
    if layout is None or dtype is None:
        return Component(type(spec).__name__, None, None, "other")
    item_bytes = None
    if dtype.name not in ("string", "variant", "resource"):
        item_bytes = int(dtype.size)
    shape = getattr(spec, "_shape", None)
    dimensions = None
    if shape is not None and shape.ndims is not None:
        dimensions = shape.as_list()
    return Component(dtype.name, item_bytes, dimensions, layout)


def arguments_of(dataset: Any, op: str) -> dict[str, int | None]:
    """Return a dataset's integer arguments. A value is None if only the running graph knows it."""
    attributes = vars(dataset)
    arguments: dict[str, int | None] = {}
    for name in _ARGUMENTS:
        given = attributes.get(f"_{name}", attributes.get(f"_{name}_t"))
        if given is not None:
            value = constant(given)
            arguments[name] = int(value) if isinstance(value, int) else None
    graph = _function_graph(dataset)
    if graph is not None:
        is_random = _draws_random_numbers(graph)
        arguments["is_random"] = None if is_random is None else int(is_random)
    if op == "Cache":
        filename = constant(attributes.get("_filename"))
        arguments["to_file"] = None if filename is None else int(bool(filename))
    if op == "Options":
        autotune = getattr(attributes.get("_options_attr"), "autotune", None)
        arguments["autotune"] = int(getattr(autotune, "enabled", None) is not False)
        arguments["ram_budget"] = getattr(autotune, "ram_budget", None) or 0
    if op == "TensorSlice":
        shape = source_tensors(dataset)[0].shape
        arguments["rows"] = shape.as_list()[0] if shape.ndims else None
    return arguments


def _function_graph(dataset: Any) -> Any:
    """Return the graph of the function that a dataset applies, or None if it has no function."""
    # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/data/ops/structured_function.py
    for attribute in _FUNCTION_ATTRIBUTES:
        function = getattr(vars(dataset).get(attribute), "_function", None)
        graph = getattr(function, "graph", None)
        if graph is not None:
            return graph
    return None


def _draws_random_numbers(graph: Any) -> bool | None:
    """Return whether a function draws random numbers, which a later cache would freeze.

    Return None if it has other state or runs Python code, so that there is no telling.
    """
    operations = graph.get_operations()
    # A call or a branch is stateful if anything inside it is.
    stateful = {op.type for op in operations if getattr(op, "_is_stateful", True)}
    if any(_RANDOM_OP.search(name) for name in stateful):
        return True
    # Keras's random layers give stateless ops a seed from a variable, which they then advance.
    if "AssignVariableOp" in stateful and any(_RANDOM_OP.search(op.type) for op in operations):
        return True
    if all(_REPEATABLE_OP.search(name) for name in stateful):
        return False
    return None


def stateful_ops(dataset: Any) -> list[UserText] | None:
    """Return the types of the ops with state in a dataset's functions, for `Node.stateful_ops`."""
    graphs = []
    for attribute in vars(dataset).values():
        if type(attribute).__name__ == "StructuredFunctionWrapper":
            graphs.append(getattr(attribute._function, "graph", None))
    types = set()
    for graph in graphs:  # The list grows as called functions are found.
        if graph is None:
            return None
        for op in graph.get_operations():
            if getattr(op, "_is_stateful", True) or _OUTSIDE_OP.search(op.type):
                types.add(UserText(op.type))
        for function in graph._functions.values():
            called = _existing_graph(function)
            if called not in graphs:
                graphs.append(called)
    return sorted(types)


def _existing_graph(function: Any) -> Any:
    """Return the graph of a function that another calls, or None if it would have to be rebuilt."""
    # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/eager/polymorphic_function/atomic_function.py
    if hasattr(function, "_cached_graph"):
        return function._cached_graph
    return getattr(function, "graph", None)


def source_tensors(dataset: Any) -> list[Any]:
    """Return the tensors that `from_tensor_slices` or `from_tensors` keeps."""
    return list(vars(dataset).get("_tensors") or ())


def file_names(dataset: Any) -> list[bytes]:
    """Return the strings that a dataset yields, if they come from a constant list. Otherwise []."""
    while op_of(dataset) in _PASS_THROUGH_OPS:
        adapted = vars(dataset).get("_dataset")  # only a DatasetV1Adapter has this
        dataset = dataset._inputs()[0] if adapted is None else adapted
    tensors = source_tensors(dataset)
    if len(tensors) != 1 or tensors[0].dtype.name != "string":
        return []
    names = tensors[0]
    while not is_eager(names) and names.op.type in ("Reshape", "Identity"):
        names = names.op.inputs[0]
    if not 0 < (names.shape.num_elements() or 0) <= _MAX_FILE_NAMES:
        return []
    if is_eager(names):
        return list(sys.modules["numpy"].ravel(names._numpy()))
    if names.op.type == "Const":
        return list(names.op.get_attr("value").string_val)
    return []


def gpu_of(tensors: list[Any]) -> str | None:
    """Return the name of the GPU that has the largest of these tensors, if it is on one."""
    eager_tensors = [tensor for tensor in tensors if is_eager(tensor)]
    if not eager_tensors:
        return None
    largest = max(eager_tensors, key=lambda tensor: tensor._num_elements())
    match = re.search(r"GPU:\d+$", largest.backing_device)
    return match[0] if match else None


def origin_of(data: Any) -> DataOrigin:
    """Return what kind of data the job gave to a source dataset, for `Node.data_origin`."""
    parts = _flatten(data)
    if any(hasattr(part, "__array_interface__") and not _is_tensor(part) for part in parts):
        return "array"
    tensors = [part for part in parts if _is_tensor(part)]
    if any(not is_eager(tensor) and _op_type(tensor) == "Placeholder" for tensor in tensors):
        return "fed"
    if any(type(tensor).__name__.endswith("Variable") for tensor in tensors):
        return "variable"
    return "tensor" if tensors else "list"


def arrays_in(data: Any) -> list[Any]:
    """Return the NumPy arrays in a nested structure."""
    array_class = getattr(sys.modules.get("numpy"), "ndarray", None)
    return [part for part in _flatten(data) if type(part) is array_class]


def is_eager(tensor: Any) -> bool:
    return type(tensor).__name__ == "EagerTensor"


def host_address(tensor: Any) -> int | None:
    """Return the address of an eager tensor's bytes, or None if finding it would make a copy."""
    if not is_eager(tensor) or "CPU" not in tensor.backing_device:
        return None
    if not _NUMERIC_DTYPE.fullmatch(tensor.dtype.name):
        return None
    view = _PyBuffer()
    if _get_buffer(tensor, view, _STRIDED_WITH_FORMAT):
        return None
    address: int | None = view[0]
    _release_buffer(view)
    return address


def constant(value: Any) -> Any:
    """Return a scalar tensor's value, or None if it is not constant. Other values pass through."""
    if is_eager(value):
        if value.shape.ndims != 0:
            return None
        value = value.numpy()
    elif _is_tensor(value):
        # `constant_value()` is avoided, since it would forbid the job to feed this tensor.
        if _op_type(value) != "Const" or value.shape.ndims != 0:
            return None
        tensor_util = sys.modules["tensorflow.python.framework.tensor_util"]
        value = tensor_util.MakeNdarray(value.op.get_attr("value"))
    return value.item() if hasattr(value, "item") else value


def _flatten(structure: Any) -> list[Any]:
    """Return a structure's leaves as tf.data sees them: dicts and tuples nest, and lists do not."""
    if isinstance(structure, dict):
        structure = tuple(dict.values(structure))
    if not isinstance(structure, tuple):
        return [structure]
    leaves = []
    for part in structure:
        leaves += _flatten(part)
    return leaves


def _is_tensor(value: Any) -> bool:
    return type(value).__module__.startswith("tensorflow")


def _op_type(tensor: Any) -> str | None:
    return getattr(getattr(tensor, "op", None), "type", None)
