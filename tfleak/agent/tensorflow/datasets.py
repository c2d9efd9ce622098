"""Reads a dataset object's description. It runs no op and adds none to a graph."""

from __future__ import annotations

import ctypes
import re
import sys
from typing import Any

from tfleak.agent.python.calls import plain_name
from tfleak.agent.tensorflow import randomness
from tfleak.recording.events import Component

# Under these names, with an underscore in front, every version keeps a dataset's arguments.
_ARGUMENTS = (
    "buffer_size", "batch_size", "count", "start", "stop", "step", "cycle_length", "block_length",
    "num_parallel_calls", "num_shards", "size", "shift", "drop_remainder", "expected_cardinality",
    "buffer_output_elements", "prefetch_input_elements",
)  # fmt: skip
_MAX_COMPONENTS = 512
_View = ctypes.c_void_p * 16  # room for a Py_buffer, which begins with the address
_LAYOUTS = {"TensorSpec": "dense", "RaggedTensorSpec": "ragged", "SparseTensorSpec": "sparse"}


def op_of(dataset: Any) -> str:
    name = plain_name(type(dataset).__name__.lstrip("_"))
    return re.sub("Dataset$", "", name) or name


def element_of(dataset: Any) -> list[Component]:
    specs = leaves(dataset.element_spec)[:_MAX_COMPONENTS]
    return [_component(spec) for spec in specs if type(spec).__name__ != "NoneTensorSpec"]


def _component(spec: Any) -> Component:
    layout = _LAYOUTS.get(type(spec).__name__, "other")
    dtype, shape = getattr(spec, "_dtype", None), getattr(spec, "_shape", None)
    if layout == "other" or dtype is None:
        return Component(type(spec).__name__, None, None, "other")
    fixed = dtype.name not in ("string", "variant", "resource")
    dimensions = None if shape is None or shape.ndims is None else shape.as_list()
    return Component(dtype.name, int(dtype.size) if fixed else None, dimensions, layout)


def arguments_of(dataset: Any, op: str) -> dict[str, int | None]:
    """A value is None where only the running graph knows it."""
    attributes = vars(dataset)
    arguments: dict[str, int | None] = {}
    for name in _ARGUMENTS:
        given = attributes.get(f"_{name}", attributes.get(f"_{name}_t"))
        if given is not None:
            value = constant(given)
            arguments[name] = int(value) if isinstance(value, int) else None
    arguments.update(randomness.describe(dataset))
    if op == "Cache":
        filename = constant(attributes.get("_filename"))
        arguments["to_file"] = None if filename is None else int(bool(filename))
    if op == "Options":
        tuning = getattr(attributes.get("_options_attr"), "autotune", None)
        arguments["autotune"] = int(getattr(tuning, "enabled", None) is not False)
        arguments["ram_budget"] = getattr(tuning, "ram_budget", None) or 0
    if op == "TensorSlice":
        shape = source_tensors(dataset)[0].shape
        arguments["rows"] = shape.as_list()[0] if shape.ndims else None
    return arguments


def source_tensors(dataset: Any) -> list[Any]:
    """The data that `from_tensor_slices` or `from_tensors` keeps."""
    return list(vars(dataset).get("_tensors") or ())


def device_of(tensors: list[Any]) -> str | None:
    """The GPU that has the most of a source's data."""
    largest = max(filter(is_eager, tensors), key=lambda t: t._num_elements(), default=None)
    found = None if largest is None else re.search(r"GPU:(\d+)$", largest.backing_device)
    return f"GPU:{found[1]}" if found else None


def origin_of(data: Any) -> str:
    """What the bulk of a source's data was before TensorFlow took it."""
    parts = leaves(data)
    if any(hasattr(part, "__array_interface__") and not _is_tensor(part) for part in parts):
        return "array"
    tensors = [part for part in parts if _is_tensor(part)]
    if any(not is_eager(tensor) and _op_type(tensor) == "Placeholder" for tensor in tensors):
        return "fed"
    if any(type(tensor).__name__.endswith("Variable") for tensor in tensors):
        return "variable"
    return "tensor" if tensors else "list"


def arrays_in(data: Any) -> list[Any]:
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    return [part for part in leaves(data) if type(part) is array]


def is_eager(tensor: Any) -> bool:
    return type(tensor).__name__ == "EagerTensor"


def host_address(tensor: Any) -> int | None:
    """Where an eager tensor's bytes are, if finding out costs no copy."""
    if not is_eager(tensor) or "CPU" not in tensor.backing_device or not _is_plain(tensor.dtype):
        return None
    view = _View()
    if _get_buffer(tensor, view, _STRIDED_WITH_FORMAT):
        return None
    address: int | None = view[0]
    _release_buffer(view)
    return address


_STRIDED_WITH_FORMAT = 0x1C
# Prototypes of our own: setting argtypes on ctypes.pythonapi's would change them for the job too.
_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))


def leaves(structure: Any) -> list[Any]:
    """As tf.data sees a structure: dicts and tuples nest, and a list is one tensor."""
    if isinstance(structure, dict):
        structure = tuple(dict.values(structure))
    if isinstance(structure, tuple):
        return [leaf for part in structure for leaf in leaves(part)]
    return [structure]


def _is_plain(dtype: Any) -> bool:
    return bool(re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex\d+", dtype.name))


def _is_tensor(value: Any) -> bool:
    return type(value).__module__.startswith("tensorflow")


def _op_type(tensor: Any) -> str | None:
    return getattr(getattr(tensor, "op", None), "type", None)


def constant(value: Any) -> Any:
    if is_eager(value):
        value = value.numpy() if value.shape.ndims == 0 else None
    elif _is_tensor(value):
        # Not constant_value(), which would forbid the job to feed this tensor.
        if _op_type(value) != "Const" or value.shape.ndims != 0:
            return None
        tensor_util = sys.modules["tensorflow.python.framework.tensor_util"]
        value = tensor_util.MakeNdarray(value.op.get_attr("value"))
    return value.item() if hasattr(value, "item") else value
