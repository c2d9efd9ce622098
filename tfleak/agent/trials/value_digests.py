"""Computes a checksum of all the bits of a tensor, an array, or a nested structure of them."""

from __future__ import annotations

import sys
import zlib
from typing import Any, Iterator

from tfleak.agent.tensorflow.hooks import find

_SCALARS = (bool, int, float, complex, str, bytes)
_OPAQUE_DTYPES = ("resource", "variant")  # handles, such as that of a nested dataset


def digest(value: Any) -> int | None:
    """Return a checksum of the types, shapes and contents in `value`, or None if it has no data."""
    checksum = None
    for leaf in leaves(value):
        for chunk in _chunks(leaf):
            checksum = zlib.crc32(chunk, checksum or 0)
    return checksum


def leaves(value: Any) -> Iterator[Any]:
    """Yield what is inside tuples, lists and dicts, and inside ragged and sparse tensors."""
    if isinstance(value, dict):
        # TensorFlow treats dicts that differ only in their order as the same structure.
        keys = sorted(value) if all(type(key) is str for key in value) else list(value)
        parts: Any = [value[key] for key in keys]
    elif isinstance(value, (tuple, list)):
        parts = value
    elif _is_composite(value):
        parts = [value._type_spec._to_components(value)]
    elif type(value).__name__ == "RaggedTensorValue":  # as `Session.run` returns
        parts = [value.values, value.row_splits]
    else:
        yield value
        return
    for part in parts:
        yield from leaves(part)


def _is_composite(value: Any) -> bool:
    composite = find("framework.composite_tensor", "CompositeTensor")
    if composite is None or not isinstance(value, composite):
        return False
    # A variable is its own component, and to take a dataset or an iterator apart can run ops.
    is_variable = isinstance(value, find("ops.variables", "Variable"))
    return not is_variable and ".python.data." not in type(value._type_spec).__module__


def _chunks(leaf: Any) -> Iterator[Any]:
    """Yield the buffers that make up one value. Yield none if it is of an unknown type."""
    if type(leaf) is find("framework.ops", "EagerTensor"):
        if leaf.dtype.name in _OPAQUE_DTYPES:
            return
        leaf = leaf._numpy()  # unlike `numpy()`, this does not copy a tensor that is on the host
    numpy = sys.modules.get("numpy")
    if type(leaf) in _SCALARS:
        yield leaf if type(leaf) is bytes else ascii(leaf).encode()
        yield b";"
    elif numpy and isinstance(leaf, (numpy.ndarray, numpy.generic)):
        array = numpy.asarray(leaf)
        yield f"{array.dtype}{array.shape}".encode()
        if array.dtype.hasobject:
            for item in array.flat:
                yield from _chunks(item)
        else:
            yield numpy.ascontiguousarray(array).reshape(-1).view("uint8")
