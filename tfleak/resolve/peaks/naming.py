"""Gives each tally of a peak or a shortage its role, layer and line.

A weight, and the optimizer's state for it, have the line that made its layer or variable. An
activation has that of its layer too, or of the call if the user's own layer calls the op. In a
graph, a gradient has the line of its forward op. In eager code it has that of `tape.gradient`,
unless it has the shape of one layer's weight.

A variable is matched to a tensor by its size, dtype and shape, and not by its address. A graph's op
is known only by its name. If two functions that one line calls disagree on a name, the tensor goes
to that line. Ops that XLA has fused have the name of one of them, and XLA's own shapes.
"""

import re
from collections.abc import Hashable
from dataclasses import replace

from tfleak.recording.events import Frame, Part, Peak, Shortage, UserText, raw
from tfleak.recording.streams import Stream
from tfleak.resolve.peaks import tensors
from tfleak.resolve.peaks.op_origins import OpOrigin, OpOrigins
from tfleak.resolve.peaks.tensors import Tensors
from tfleak.source.index import Sources

_MAX_PARTS = 250  # smaller ones are known only by their role
_SMALLEST_XLA_BLOCK = 1 << 20  # the ledger keeps no plan of a smaller one
# A new variable's first value is workspace, unless a variable claims it.
_ROLE_BY_PURPOSE: dict[str | None, str] = {
    "gradient": "gradients",
    "optimizer": "workspace",
    "initial-value": "workspace",
    "optimizer-state": "workspace",
    "element": "input",
}
# A request that fails leaves no variable behind to claim it.
_ROLE_OF_FAILED_REQUEST: dict[str | None, str] = {
    "initial-value": "weights",
    "optimizer-state": "optimizer",
}
_INPUT_OPS = re.compile(
    r"SameWorkerRecvDone|_EagerConst|MakeIterator|\w+Dataset(V\d)?|.*IteratorGetNext\w*(/_\d+)?"
)
_OPS_WITHOUT_INPUT = re.compile(r"Fill|Range|\w*(Random|Truncated)\w+|(Zeros|Ones)Like")
_FUNCTION_CALLS = re.compile(
    r"(.*/)?(\w*PartitionedCall|__inference|__forward|cluster_\d+/xla_run)[^/]*"
)


def name_tensors(stream: Stream, sources: Sources) -> None:
    """Fill in the parts of each Peak and Shortage from the Tallies that follow it."""
    for event, tallies in zip(stream.events, stream.events[1:], strict=False):
        if isinstance(event, Peak | Shortage) and isinstance(tallies, raw.Tallies):
            _fill(event, tallies)
    # A kill can come between the two events, and a peak without parts must not hide an earlier one.
    stream.events = [event for event in stream.events if not isinstance(event, Peak) or event.parts]


def _fill(event: Peak | Shortage, tallies: raw.Tallies) -> None:
    namer = _Namer(tallies)
    live = namer.live_tensors()
    event.parts = _to_parts(live, tallies.places, event.frames)
    if isinstance(event, Shortage) and tallies.request:
        requested = namer.requested_tensors(tallies.request, live)
        event.request = _to_parts(requested, tallies.places, event.frames)


class _Namer:
    """Names the tallies of one moment."""

    def __init__(self, tallies: raw.Tallies) -> None:
        self._tallies = tallies
        self._op_origins = OpOrigins(tallies)

    def live_tensors(self) -> list[Tensors]:
        tallies, variables = self._tallies.tallies, self._tallies.variables
        named = [self._name(tally) for tally in tallies]
        result_sizes = []
        for group in named:
            if group.is_result:
                result_sizes += [group.size] * (group.bytes // group.size)
        groups = []
        for group, tally in zip(named, tallies, strict=True):
            groups += self._split_xla_block(group, tally.caller, result_sizes)
        groups += tensors.extract_variables(groups, variables)
        tensors.infer_layers_from_shapes(groups, variables)
        untallied = self._tallies.bytes - sum(tally.bytes for tally in tallies)
        groups.append(Tensors(untallied, "other", kind="rest"))
        return [group for group in groups if group.bytes > 0]

    def requested_tensors(self, request: raw.Tally, live: list[Tensors]) -> list[Tensors]:
        """Name the request that a pool could not meet."""
        group = self._name(request)
        # A GPU's elementwise kernels ask for bare bytes, as many as their input has.
        alike = {(other.shape, other.dtype) for other in live if other.size == group.size}
        alike = {(shape, dtype) for shape, dtype in alike if shape}
        if group.shape is None and group.op and len(alike) == 1:
            [(group.shape, group.dtype)] = alike
            group.role = _ROLE_BY_PURPOSE.get(group.purpose, "activations")
        group.role = _ROLE_OF_FAILED_REQUEST.get(group.purpose, group.role)
        return self._split_xla_block(group, request.caller, [])

    def _name(self, tally: raw.Tally) -> Tensors:
        if tally.purpose == "rounding":
            return Tensors(tally.bytes, "other", kind="rounding")
        shape = None if tally.shape is None else tuple(tally.shape)
        group = Tensors(tally.bytes, "other", tally.size, tally.op, shape, tally.dtype)
        group.largest = tally.largest
        if tally.stage is not None:
            return replace(group, role="input", stage=tally.stage)
        if tally.purpose == "not-a-tensor":
            group.kind = "blocks"
        self._locate(group, tally.caller, OpOrigin(tally.purpose, tally.layer, tally.place))

        uses_xla = self._tallies.uses_xla or "xla_run" in (tally.op or "")
        may_be_xla_block = uses_xla and shape is None and tally.size >= _SMALLEST_XLA_BLOCK
        if tally.op and not _FUNCTION_CALLS.fullmatch(tally.op):
            return group
        if may_be_xla_block:  # even without an op: some versions run XLA's programs under no name
            return replace(group, op=None, role="workspace", kind="xla", is_result=True)
        if not tally.op:
            return group
        # From here on, it has the name of a whole function, and not of an op.
        if tally.shaped_later:
            return replace(group, op=None, role="activations", is_result=True)
        # It is an argument that is copied to its GPU, or a constant folded before the first call.
        is_argument = self._tallies.device != "host" and shape
        return replace(group, op=None, role="input" if is_argument else "workspace")

    def _locate(self, group: Tensors, caller: int | None, on_stack: OpOrigin) -> None:
        """Set a group's purpose, layer, line and role, from its op's trace or else the stack."""
        # An eager op is called by its type, which may also be the name of an op in a graph.
        is_eager = "/" not in (group.op or "") and on_stack != OpOrigin()
        traced = None
        if group.op and not is_eager:
            traced = self._op_origins.find(group.op, caller)
        group.purpose, group.layer, place = traced or on_stack
        group.place = caller if place is None else place
        group.role = _role(group, is_traced=traced is not None)

    def _split_xla_block(
        self, block: Tensors, caller: int | None, result_sizes: list[int]
    ) -> list[Tensors]:
        """Return the buffers in a block of XLA's and the gaps between them, or else the block."""
        if block.kind != "xla":
            return [block]
        buffers = tensors.planned_buffers(self._tallies.xla_plans, block.size)
        for buffer in buffers:
            self._locate(buffer, caller, OpOrigin())
        inside = tensors.buffers_inside_block(buffers, block.size, result_sizes)
        if not inside:
            return [block]
        for buffer in inside:
            buffer.bytes *= block.bytes // block.size  # there may be several such blocks
            buffer.kind = "in-xla"
            if buffer.role == "other":
                buffer.role = "workspace"
        gaps = block.bytes - sum(buffer.bytes for buffer in inside)
        return [*inside, replace(block, bytes=gaps, size=0, kind="xla-gaps")]


def _role(group: Tensors, is_traced: bool) -> str:
    if group.purpose == "gradient" and _is_scratch_space(group):
        return "workspace"
    if group.purpose in _ROLE_BY_PURPOSE:
        return _ROLE_BY_PURPOSE[group.purpose]
    if not group.op:
        return "other"
    if _INPUT_OPS.fullmatch(group.op):
        return "input"
    is_in_model = bool(group.layer) or is_traced
    if group.shape is None or _is_scratch_space(group):
        return "workspace" if is_in_model else "other"
    if not is_in_model and _OPS_WITHOUT_INPUT.fullmatch(group.op):
        return "other"
    return "activations"


def _is_scratch_space(group: Tensors) -> bool:
    """Return whether a group's tensors are vectors of bytes, as kernels ask for scratch space."""
    return group.shape is not None and len(group.shape) == 1 and group.dtype in ("uint8", "int8")


def _to_parts(groups: list[Tensors], places: list[Frame], frames: list[Frame]) -> list[Part]:
    """Return the groups as Parts, largest first, and add the lines that they use to `frames`."""
    ranked = _merge_alike(groups)
    smallest = [Tensors(group.bytes, group.role, kind="rest") for group in ranked[_MAX_PARTS:]]
    parts = []
    for group in ranked[:_MAX_PARTS] + _merge_alike(smallest):
        part = Part(group.bytes, group.role, dtype=group.dtype, stage=group.stage, kind=group.kind)
        part.largest = group.largest
        if group.size:
            part.count = group.bytes // group.size
        if group.layer:
            part.layer = UserText(group.layer)
        if group.op:
            part.op = UserText(group.op)
        if group.shape is not None:
            part.shape = list(group.shape)
        if group.place is not None:
            if places[group.place] not in frames:
                frames.append(places[group.place])
            part.frame = frames.index(places[group.place])
        parts.append(part)
    return parts


def _merge_alike(groups: list[Tensors]) -> list[Tensors]:
    """Merge like tensors of one layer and role, under the op that made the most. Largest first."""
    merged: dict[Hashable, Tensors] = {}
    for group in sorted(groups, key=lambda group: -group.bytes):
        owner = (group.role, group.layer, group.place, group.stage)
        tensor = (group.size, group.shape, group.dtype, group.kind)
        merged.setdefault((owner, tensor), replace(group, bytes=0)).bytes += group.bytes
    return sorted(merged.values(), key=lambda group: -group.bytes)
