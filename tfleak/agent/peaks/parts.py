"""Gives each part of a moment its role, layer and line."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Iterator

from tfleak.agent.ledger import peaks
from tfleak.agent.ledger.library import FIRST_LINE, OTHER_STAGES, POOL_BOOKKEEPING, Ledger
from tfleak.agent.peaks import claims, xla
from tfleak.agent.peaks.found import Found, dtype_name
from tfleak.agent.peaks.layers import Layers, Place
from tfleak.agent.peaks.ops import Ops, Origin, Search
from tfleak.agent.peaks.weights import Variable

_ROLES = {
    peaks.GRADIENT: "gradients",
    peaks.OPTIMIZER: "workspace",
    peaks.INITIAL_VALUE: "workspace",
    peaks.OPTIMIZER_STATE: "workspace",
    peaks.ELEMENT: "input",
}
_WHILE_BEING_MADE = {peaks.INITIAL_VALUE: "weights", peaks.OPTIMIZER_STATE: "optimizer"}
_INPUTS = re.compile(
    r"SameWorkerRecvDone|_EagerConst|MakeIterator|\w+Dataset(V\d)?|.*IteratorGetNext\w*(/_\d+)?"
)
_SOURCES = re.compile(r"Fill|Range|\w*(Random|Truncated)\w+|(Zeros|Ones)Like")
_CALLS = re.compile(r"(.*/)?(\w*PartitionedCall|__inference|__forward|cluster_\d+/xla_run)[^/]*")
_NOWHERE = Origin(peaks.NO_PURPOSE, None, None)


class Reader:
    """For one moment."""

    def __init__(self, ledger: Ledger, layers: Layers, ops: Ops) -> None:
        self._ledger, self._layers, self._ops = ledger, layers, ops
        self._searches: dict[int, tuple[Place | None, Search]] = {}

    def parts(
        self, moment: peaks.Moment, variables: list[Variable], gone: list[Variable]
    ) -> list[Found]:
        native = moment.parts[: moment.count]
        wholes = [self._labelled(part.label, part.bytes) for part in native]
        results = [p.size for p in wholes if p.is_result for _ in range(p.bytes // p.size)]
        parts = [
            piece
            for whole, each in zip(wholes, native)
            for piece in self._split(whole, each.label.holder, results)
        ]
        parts += claims.take_variables(parts, variables, gone)
        claims.lend_layers(parts, [*variables, *gone])
        parts.append(Found(moment.bytes - sum(part.bytes for part in native), "other", kind="rest"))
        return [part for part in parts if part.bytes > 0]

    def request(self, label: peaks.Label, live: list[Found]) -> list[Found]:
        """A GPU's elementwise kernels ask for bare bytes, as many as their input has."""
        part = self._labelled(label, label.size)
        alike = {(each.shape, each.dtype) for each in live if each.size == part.size and each.shape}
        if part.shape is None and part.op and len(alike) == 1:
            [(part.shape, part.dtype)] = alike
            part.role = _ROLES.get(part.purpose, "activations")
        part.role = _WHILE_BEING_MADE.get(part.purpose, part.role)
        return list(self._split(part, label.holder, []))

    def _labelled(self, label: peaks.Label, held: int) -> Found:
        if label.holder == POOL_BOOKKEEPING:
            return Found(held, "other", kind="rounding")
        shape = tuple(label.dimensions[: label.rank]) if label.rank >= 0 else None
        op = label.op.decode("utf-8", "replace") or None
        part = Found(held, "other", label.size, op, shape, dtype_name(label.dtype))
        if OTHER_STAGES <= label.holder < FIRST_LINE:
            return replace(part, role="input", stage=label.holder)
        part.kind = "blocks" if label.purpose == peaks.NOT_A_TENSOR else None
        layer = self._layers.at(label.layer)
        place = layer.place if layer and label.layer_is_inner else None
        on_stack = Origin(label.purpose, layer.name if layer else None, place)
        part = self._placed(part, label.holder, on_stack)
        uses_xla = self._ops.uses_xla or "xla_run" in (op or "")
        if op and _CALLS.fullmatch(op):
            return _of_a_call(replace(part, op=None), label, uses_xla)
        # Some versions run XLA's programs under no name.
        if uses_xla and not op and _may_be_a_block(part):
            return _of_a_call(part, label, uses_xla)
        return part

    def _placed(self, part: Found, holder: int, on_stack: Origin) -> Found:
        if holder not in self._searches:
            path = self._ledger.path_of(holder) if holder >= FIRST_LINE else []
            line = (*path[0], "") if path else None
            self._searches[holder] = line, self._ops.search_from(line)
        caller, search = self._searches[holder]
        # An eager op is called by its type, which may also be the name of an op in a graph.
        is_eager = "/" not in (part.op or "") and on_stack != _NOWHERE
        traced = search.origin_of(part.op) if part.op and not is_eager else None
        purpose, layer, place = traced or on_stack
        part = replace(part, purpose=purpose, layer=layer, place=place or caller)
        if purpose == peaks.GRADIENT and _is_scratch_space(part):
            part.role = "workspace"
        else:
            part.role = _ROLES.get(purpose) or _role(part, is_traced=traced is not None)
        return part

    def _split(self, block: Found, holder: int, results: list[int]) -> Iterator[Found]:
        listed = xla.buffers_in(self._ledger.peaks, block.size) if block.kind == "xla" else []
        placed = [self._placed(buffer, holder, _NOWHERE) for buffer in listed]
        inside = xla.within_block(placed, block.size, results)
        copies = block.bytes // block.size if inside else 0
        for part in inside:
            role = "workspace" if part.role == "other" else part.role
            yield replace(part, bytes=part.bytes * copies, role=role, kind="in-xla")
        rest = block.bytes - copies * sum(part.bytes for part in inside)
        yield replace(block, bytes=rest, size=0, kind="xla-gaps") if inside else block


def _is_scratch_space(part: Found) -> bool:
    """Return whether it is a vector of bytes, which is how kernels ask for scratch space."""
    return part.shape is not None and len(part.shape) == 1 and part.dtype in ("uint8", "int8")


def _may_be_a_block(part: Found) -> bool:
    return part.shape is None and part.size >= xla.SMALLEST_BLOCK


def _of_a_call(part: Found, label: peaks.Label, uses_xla: bool) -> Found:
    """It has the name of a whole function, and not of an op."""
    if uses_xla and _may_be_a_block(part):
        return replace(part, role="workspace", kind="xla", is_result=True)
    if label.shaped_later:
        return replace(part, role="activations", is_result=True)
    # An argument that is copied to its GPU, or a constant that is folded before the first call.
    return replace(part, role="input" if label.device and part.shape else "workspace")


def _role(part: Found, is_traced: bool) -> str:
    if not part.op:
        return "other"
    if _INPUTS.fullmatch(part.op):
        return "input"
    is_in_model = bool(part.layer) or is_traced
    if part.shape is None or _is_scratch_space(part):
        return "workspace" if is_in_model else "other"
    return "other" if not is_in_model and _SOURCES.fullmatch(part.op) else "activations"
