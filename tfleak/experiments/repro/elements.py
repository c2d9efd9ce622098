"""Describes synthetic dataset elements that match recorded ones, and writes code to create them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from tfleak.experiments.repro.script import CannotRebuild
from tfleak.recording.events import Component

_STRING_HEADER = 24
_ITEM_BYTES = {
    "bool": 1, "int8": 1, "uint8": 1, "int16": 2, "uint16": 2, "float16": 2, "bfloat16": 2,
    "int32": 4, "uint32": 4, "float32": 4, "int64": 8, "uint64": 8, "float64": 8,
    "complex64": 8, "complex128": 16, "string": _STRING_HEADER,
}  # fmt: skip
_MAX_DIMENSIONS = 16
_UNMEASURED_BYTES = 1024  # the bytes assumed for a tensor whose size is unknown and unmeasured


@dataclass(frozen=True)
class SyntheticTensor:
    """One tensor of an element, with a fully known dtype and shape."""

    dtype: str
    shape: tuple[int, ...]
    layout: str = "dense"
    length: int = 0  # of each string

    @property
    def bytes(self) -> int:
        index = 8 * len(self.shape) if self.layout == "sparse" else 0
        return math.prod(self.shape) * (_ITEM_BYTES[self.dtype] + self.length + index)

    def stacked(self, rows: int) -> "SyntheticTensor":
        return replace(self, shape=(rows, *self.shape))


Element = tuple[SyntheticTensor, ...]
INDEX: Element = (SyntheticTensor("int64", ()),)


def bytes_of(element: Element) -> int:
    return max(sum(part.bytes for part in element), 1)


def stacked(element: Element, rows: int) -> Element:
    """Return the element that results from batching `rows` of these."""
    return tuple(part.stacked(rows) for part in element)


def sliced(element: Element) -> Element:
    """Return one row of a batched element."""
    return tuple(replace(part, shape=part.shape[1:]) for part in element)


def is_fixed(component: Component) -> bool:
    """Return whether a component's size follows from its dtype and shape alone."""
    known = component.shape is not None and None not in component.shape
    return known and component.dtype in _ITEM_BYTES and component.dtype != "string"


def fit_element(
    components: Sequence[Component], measured: int | None, batch: int | None
) -> Element:
    """Choose the unknown sizes of an element so that it takes about `measured` bytes.

    The bytes that the fixed-size tensors do not account for are shared among the others.
    """
    shapes = [_shape(component, batch) for component in components]
    parts = [
        _smallest_part(component, shape)
        for component, shape in zip(components, shapes, strict=True)
    ]
    # Strings grow only if every shape is known. Next to a tensor of unknown shape, a string is
    # usually just a name.
    resizable = [i for i, shape in enumerate(shapes) if None in shape]
    if not resizable:
        resizable = [i for i, part in enumerate(parts) if part.dtype == "string"]
    fixed_bytes = sum(part.bytes for i, part in enumerate(parts) if i not in resizable)

    # If every tensor has one unknown length, it is usually the same one, as in tokens and a mask.
    if all(shapes[i].count(None) == 1 and parts[i].dtype != "string" for i in resizable):
        weights = {i: max(parts[i].bytes, 1) for i in resizable}
    else:
        weights = dict.fromkeys(resizable, 1)

    for i, weight in weights.items():
        share: float = _UNMEASURED_BYTES
        if measured:
            share = (measured - fixed_bytes) * weight / sum(weights.values())
        parts[i] = _grow_part(parts[i], shapes[i], max(share, 1))
    return tuple(parts) or INDEX


def _shape(component: Component, batch: int | None) -> list[int | None]:
    """Return a component's validated shape, with None for each length that is unknown."""
    if component.shape is None:
        return [] if component.dtype == "string" else [None]
    shape = [None if n is None or n < 0 else int(n) for n in component.shape]
    if len(shape) > _MAX_DIMENSIONS or math.prod(filter(None, shape)) >= 1 << 62:
        raise CannotRebuild("an element has a shape that no tensor could have")
    if batch and batch > 0 and shape[:1] == [None]:
        shape[0] = int(batch)
    return shape


def _smallest_part(component: Component, shape: list[int | None]) -> SyntheticTensor:
    """Return the smallest tensor for a component, using 1 for each unknown length.

    For a sparse tensor, this also marks the last axis of `shape` as unknown, in place.
    """
    dtype = component.dtype if component.dtype in _ITEM_BYTES else "uint8"
    layout = "dense"
    if component.layout == "ragged" and len(shape) > 1:
        layout = "ragged"
    elif component.layout == "sparse" and shape and dtype != "string":
        layout = "sparse"
        shape[-1] = None  # the dense shape says nothing of how many values there are
    smallest_shape = tuple(1 if n is None else n for n in shape)
    string_length = 1 if dtype == "string" else 0
    return SyntheticTensor(dtype, smallest_shape, layout, string_length)


def _grow_part(part: SyntheticTensor, shape: list[int | None], wanted: float) -> SyntheticTensor:
    """Enlarge a tensor's strings, or its unknown axes evenly, to take about `wanted` bytes."""
    if part.dtype == "string":
        length = wanted / max(math.prod(part.shape), 1) - _STRING_HEADER
        return replace(part, length=max(round(length), 1))
    unknown = [axis for axis, n in enumerate(shape) if n is None]
    sizes, factor = list(part.shape), wanted / max(part.bytes, 1)
    for done, axis in enumerate(unknown):
        sizes[axis] = max(round(factor ** (1 / (len(unknown) - done))), 1)
        factor /= sizes[axis]
    return replace(part, shape=tuple(sizes))


def as_tensors(element: Element) -> str:
    """Return code that allocates the element anew each time a dataset's function runs."""

    def make(part: SyntheticTensor) -> str:
        if part.dtype == "string":
            return _apply_layout(part, f"text({list(part.shape)}, {part.length})")
        dtype = "" if part.dtype == "float32" else f", tf.{part.dtype}"
        return _apply_layout(part, f"fresh({list(part.shape)}{dtype})")

    return _join_parts(element, make)


def as_arrays(element: Element) -> str:
    """Return code that creates the element from NumPy arrays."""

    def make(part: SyntheticTensor) -> str:
        if part.dtype == "string":
            array = f'np.full({list(part.shape)}, b"x" * {part.length}, object)'
        else:
            special = {"bool": "bool", "bfloat16": "tf.bfloat16.as_numpy_dtype"}
            array = f"np.ones({list(part.shape)}, {special.get(part.dtype, 'np.' + part.dtype)})"
        return _apply_layout(part, array)

    return _join_parts(element, make)


def as_specs(element: Element) -> str:
    return _join_parts(element, lambda part: f"tf.TensorSpec({list(part.shape)}, tf.{part.dtype})")


def as_dtypes(element: Element) -> str:
    return _join_parts(element, lambda part: f"tf.{part.dtype}")


def as_shapes(element: Element) -> str:
    return _join_parts(element, lambda part: f"tf.TensorShape({list(part.shape)})")


def as_placeholders(element: Element) -> str:
    return _join_parts(element, lambda part: f"tf.placeholder(tf.{part.dtype}, {list(part.shape)})")


def _apply_layout(part: SyntheticTensor, dense: str) -> str:
    """Wrap the code for a dense tensor in a conversion, if the part is ragged or sparse."""
    wrappers = {"ragged": "tf.RaggedTensor.from_tensor", "sparse": "tf.sparse.from_dense"}
    return f"{wrappers[part.layout]}({dense})" if part.layout in wrappers else dense


def _join_parts(element: Element, make: Callable[[SyntheticTensor], str]) -> str:
    """Return the code for an element's only part, or for a tuple of all its parts."""
    if len(element) == 1:
        return make(element[0])
    items = []
    for code, same in groupby(map(make, element)):
        count = len(list(same))
        if count < 3:
            items += [code] * count
        else:
            items.append(f"*({code} for _ in range({count}))")
    if len(items) == 1:
        return f"({items[0]},)"
    return f"({', '.join(items)})"
