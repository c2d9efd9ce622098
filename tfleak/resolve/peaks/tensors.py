"""Groups of like tensors, and how variables and XLA's buffers are found among them."""

import enum
import math
import re
from collections import defaultdict
from dataclasses import dataclass

from tfleak.recording.events import LargeAllocation, raw

# These match XLA's listing of a block. See `BufferAssignment::ToVerboseString` in
# https://github.com/tensorflow/tensorflow/blob/v2.15.0/third_party/xla/xla/service/buffer_assignment.cc
_XLA_BUFFER = "\n\tBuffer "
_XLA_OP = re.compile(r'op_name="([^"]*)"')
_XLA_SHAPE = re.compile(r"\n\s*Shape: (?P<type>[a-z]+?)(?P<bits>\d*)\[(?P<dimensions>[\d,]*)\]")
_XLA_TYPES = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex", "pred": "bool"}
_TINY_RESULT = 4096  # a smaller result of a step has no tally


@dataclass
class Tensors:
    """A group of like tensors. It becomes a Part, and most fields mean what they do there."""

    bytes: int
    role: str
    size: int = 0  # of each tensor, or 0 if they are not alike
    op: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    layer: str | None = None
    place: int | None = None  # an index into `Tallies.places`
    stage: int | None = None
    kind: str | None = None
    purpose: str | None = None  # as in `raw.Tally`
    is_result: bool = False  # of a whole function
    largest: LargeAllocation | None = None


class _Match(enum.IntEnum):
    """The reasons to take a tensor for a variable's value, strongest first."""

    MADE_FOR_A_VARIABLE = enum.auto()
    SAME_LINE = enum.auto()
    SAME_SHAPE = enum.auto()
    MADE_IN_A_STEP = enum.auto()


def extract_variables(groups: list[Tensors], variables: list[raw.VariableTally]) -> list[Tensors]:
    """Take the variables' bytes out of the groups, and return them as groups of their own.

    A variable takes over the tensor that it is given, which keeps the label of the op that made it.
    So each variable claims one live tensor of its size, the likeliest first.
    """
    by_size = defaultdict(list)
    for group in groups:
        if group.stage is None and group.kind != "in-xla" and group.purpose != "element":
            by_size[group.size].append(group)
    present = [variable for variable in variables if not variable.is_doubtful]
    doubtful = [variable for variable in variables if variable.is_doubtful]
    # One that may have died before the moment does not claim a step's tensor.
    strong_matches = [_Match.MADE_FOR_A_VARIABLE, _Match.SAME_LINE, _Match.SAME_SHAPE]
    return _claim(present, by_size, list(_Match)) + _claim(doubtful, by_size, strong_matches)


def _claim(
    variables: list[raw.VariableTally], by_size: dict[int, list[Tensors]], matches: list[_Match]
) -> list[Tensors]:
    claimed = []
    waiting = [variable.count for variable in variables]
    for match in matches:
        for position, variable in enumerate(variables):
            for group in by_size.get(variable.size, ()):
                count = min(waiting[position], group.bytes // variable.size)
                if count and _match(group, variable) is match:
                    waiting[position] -= count
                    group.bytes -= count * variable.size
                    claimed.append(_values_of(variable, count))
    return claimed


def _match(group: Tensors, variable: raw.VariableTally) -> _Match | None:
    if group.dtype not in (None, variable.dtype):
        return None
    if group.purpose in ("initial-value", "optimizer-state"):
        return _Match.MADE_FOR_A_VARIABLE
    if not group.purpose and group.place is not None and group.place == variable.made_at:
        return _Match.SAME_LINE
    if group.shape not in (None, tuple(variable.shape)):
        return None
    if group.role in ("gradients", "activations"):
        return _Match.MADE_IN_A_STEP
    return _Match.SAME_SHAPE


def _values_of(variable: raw.VariableTally, count: int) -> Tensors:
    return Tensors(
        bytes=count * variable.size,
        role=variable.role,
        size=variable.size,
        shape=tuple(variable.shape),
        dtype=variable.dtype,
        layer=variable.layer,
        place=variable.place,
    )


def infer_layers_from_shapes(groups: list[Tensors], variables: list[raw.VariableTally]) -> None:
    """Give a layer to each gradient or temporary that has the shape of only that layer's weight."""
    owners: dict[object, set[tuple[str | None, int | None]]] = defaultdict(set)
    for variable in variables:
        if variable.role == "weights":
            owners[tuple(variable.shape)].add((variable.layer, variable.place))
    for group in groups:
        lacks_layer = group.purpose and group.role != "input" and not group.layer
        if lacks_layer and len(owners[group.shape]) == 1:
            [(group.layer, group.place)] = owners[group.shape]


def planned_buffers(plans: list[str], block_size: int) -> list[Tensors]:
    """Return the buffers that XLA lists for a block of this size, or [] if no plan is for one.

    They are those that are live when the block is fullest, and also the step's results.
    """
    plan = next((plan for plan in plans if raw.is_plan_for(plan, block_size)), "")
    buffers = []
    for entry in plan.split(_XLA_BUFFER)[1:]:
        shape, op = _XLA_SHAPE.search(entry), _XLA_OP.search(entry)
        if not shape or shape["type"] not in _XLA_TYPES or "XLA Label: constant" in entry:
            continue
        dimensions = tuple(int(length) for length in shape["dimensions"].split(",") if length)
        size = math.prod(dimensions) * int(shape["bits"] or 8) // 8
        name = op[1] if op and op[1] else None
        dtype = _XLA_TYPES[shape["type"]] + shape["bits"]
        buffers.append(Tensors(size, "other", size, name, dimensions, dtype))
    return buffers


def buffers_inside_block(
    buffers: list[Tensors], block_size: int, result_sizes: list[int]
) -> list[Tensors]:
    """Return XLA's buffers without the step's results and the variables' new values.

    XLA lists those too, but they are outside the block. Return [] if the rest still does not fit.
    """
    excess = sum(buffer.size for buffer in buffers) - block_size
    results = list(result_sizes)

    def likeliest_outside_first(buffer: Tensors) -> tuple[bool, bool]:
        return buffer.size not in result_sizes, buffer.purpose != "optimizer"

    inside = []
    for buffer in sorted(buffers, key=likeliest_outside_first):
        is_result = buffer.size in results and buffer.size < block_size
        may_be_outside = is_result or buffer.purpose == "optimizer" or buffer.size < _TINY_RESULT
        if excess > 0 and may_be_outside:
            excess -= buffer.size
            if is_result:
                results.remove(buffer.size)
        else:
            inside.append(buffer)
    return inside if excess <= 0 else []
