"""Lists the changes that would lower a peak, with what the tensors' shapes say each would save."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tfleak.analysis.model.process import Process
from tfleak.analysis.model.space import MemorySpace
from tfleak.recording.events import LayerTraits
from tfleak.report import PeakHolder, Role, Saving
from tfleak.report.fix_wording import describe_fixes
from tfleak.report.fixes import Advice, Effect
from tfleak.report.words import size

_BATCH_ROLES = (Role.ACTIVATIONS, Role.INTERMEDIATES, Role.GRADIENTS, Role.INPUT)
_COMPUTED_ROLES = (Role.ACTIVATIONS, Role.INTERMEDIATES, Role.GRADIENTS)
_ATTENTION_OP = re.compile(r"softmax|einsum|matmul|attention", re.IGNORECASE)
_RANDOM_OP = re.compile(r"dropout|random", re.IGNORECASE)  # such as `tf.nn.dropout`, in no layer
_RETUNE = "retune the learning rate"

_MIN_LAYERS = 9  # with fewer, the parts that recomputing keeps are most of the whole
# An optimizer has state for each weight if it holds at least this share of the weights' size.
_STATEFUL_OPTIMIZER_SHARE = 0.5
# The backward pass has begun if its gradients are above this share of the batch's tensors.
_BACKWARD_PASS_SHARE = 0.1

# What a step needs, as a multiple of what it had made when it ran out of memory.
_MARGIN_OF_WHOLE_STEP = 1.25
_MARGIN_BEFORE_BACKWARD_PASS = 3  # that pass needs about twice what the forward pass has made
_MARGIN_OF_PARTIAL_STEP = 2


class _Tensors(NamedTuple):
    """A holder of tensors whose shape is known."""

    holder: PeakHolder
    shape: list[int]


class _Scaling(NamedTuple):
    """Bytes that go with some power of a dimension, such as the batch size."""

    bytes: int
    power: int


def possible(
    space: MemorySpace,
    holders: Sequence[PeakHolder],
    room: int | None = None,
    is_whole: bool = True,
) -> list[Saving]:
    """Return the changes that would lower a peak with these holders, the largest saving first.

    If the holders did not fit, `room` is what there was, and a dimension is halved until they do.
    `is_whole` is false if the step ran out of memory before it had made all its tensors.
    """
    step = _Step(space, holders, room, is_whole)
    candidates = [
        _lower_batch_size(step),
        _shorten_sequences(step),
        _use_mixed_precision(step),
        _use_lighter_optimizer(step),
        _recompute_activations(step),
        _avoid_captured_copies(step),
    ]
    savings = [saving for saving in candidates if saving and saving.bytes > 0]
    return sorted(savings, key=lambda saving: -saving.bytes)


@dataclass(frozen=True)
class _Step:
    """The tensors that were live at a peak. The fields are the arguments of `possible`."""

    space: MemorySpace
    holders: Sequence[PeakHolder]
    room: int | None
    is_whole: bool

    @property
    def process(self) -> Process:
        return self.space.process

    def bytes_with_role(self, role: Role) -> int:
        return sum(holder.bytes for holder in self.holders if holder.role is role)

    @cached_property
    def batch_tensors(self) -> list[_Tensors]:
        """Return the tensors that are made for each batch, which a weight's gradient is not."""
        weight_shapes = [holder.shape for holder in self.holders if holder.role is Role.WEIGHTS]
        found = []
        for holder in self.holders:
            if holder.role not in _BATCH_ROLES or not holder.shape or holder.op == "MakeIterator":
                continue
            if holder.role is Role.GRADIENTS and holder.shape in weight_shapes:
                continue
            found.append(_Tensors(holder, holder.shape))
        return found

    @cached_property
    def is_training(self) -> bool:
        if self.bytes_with_role(Role.GRADIENTS) or self.bytes_with_role(Role.OPTIMIZER):
            return True
        return bool(self.process.timeline.samples[-1].updates)

    @cached_property
    def layer_traits(self) -> set[str] | None:
        """Return the traits of the job's Keras layers, or None if they were not recorded."""
        recorded = self.process.timeline.all(LayerTraits)
        return set(recorded[-1].traits) if recorded else None

    @cached_property
    def batch_size(self) -> int | None:
        """Return the likely batch size: the candidate that accounts for the most bytes.

        Layers may fold other dimensions into the batch, so a multiple of it counts too.
        """

        def bytes_with_batch(batch_size: int) -> tuple[int, int]:
            held = 0
            for holder, shape in self.batch_tensors:
                if shape[0] % batch_size == 0:
                    held += holder.bytes
            return held, batch_size

        candidates = [candidate for candidate in self._batch_size_candidates() if candidate > 1]
        return max(candidates, key=bytes_with_batch, default=None)

    def _batch_size_candidates(self) -> set[int]:
        nodes = self.process.topology.nodes.values()
        of_inputs = {node.arguments.get("batch_size") or 0 for node in nodes}
        of_any_tensor, of_layer_outputs = set(), set()
        for holder, shape in self.batch_tensors:
            if holder.role is Role.INPUT:
                of_inputs.add(shape[0])
            if len(shape) > 1:
                of_any_tensor.add(shape[0])
                # A layer's output has the batch first, unless XLA or a reshape has folded it.
                if holder.layer:
                    of_layer_outputs.add(shape[0])
        return (of_inputs & of_any_tensor) or of_layer_outputs or of_inputs

    def shrink(self, dimension: int, scalings: Sequence[_Scaling]) -> tuple[int, int]:
        """Return a smaller size for a dimension, and the bytes that it saves.

        That is half the size, or as small a part of it as the step needs to fit in its room.
        """

        def bytes_after(divisor: int) -> int:
            return sum(scaling.bytes // divisor**scaling.power for scaling in scalings)

        now = bytes_after(1)
        divisor = 2
        if self.room:
            fixed = sum(holder.bytes for holder in self.holders) - now
            available, margin = self.room - fixed, self._margin(now)
            while 0 < available < bytes_after(divisor) * margin and 2 * divisor <= dimension:
                divisor *= 2
        return dimension // divisor, now - bytes_after(divisor)

    def _margin(self, batch_bytes: int) -> float:
        if self.is_whole:
            return _MARGIN_OF_WHOLE_STEP
        is_in_backward_pass = (
            self.bytes_with_role(Role.GRADIENTS) > _BACKWARD_PASS_SHARE * batch_bytes
        )
        if self.is_training and not is_in_backward_pass:
            return _MARGIN_BEFORE_BACKWARD_PASS
        return _MARGIN_OF_PARTIAL_STEP


def _lower_batch_size(step: _Step) -> Saving | None:
    """Offer a smaller batch, which shrinks each tensor whose first dimension has the batch."""
    batch_size = step.batch_size
    if not batch_size:
        return None
    scalings = []
    for holder, shape in step.batch_tensors:
        if shape[0] % batch_size == 0:
            # A contrastive loss compares each example with each other one.
            is_pairwise = shape[1:2] == [batch_size] and not holder.layer
            scalings.append(_Scaling(holder.bytes, 2 if is_pairwise else 1))
    smaller, saved = step.shrink(batch_size, scalings)

    text = f"lower the batch size from {batch_size:,} to {smaller:,}"
    if step.space.pool and step.process.gpu_count > 1:
        text += " on each GPU"
    consequence = None
    if any(scaling.power > 1 for scaling in scalings):
        consequence = "each example is compared with fewer others"
    elif step.is_training:
        consequence = _RETUNE
    return _make_saving("batch", saved, text, consequence)


def _shorten_sequences(step: _Step) -> Saving | None:
    """Offer shorter sequences, if the peak has the score matrices of attention."""
    scores = _shape_of_attention_scores(step)
    if scores is None:
        return None
    length = scores[-1]
    tokens = length * (step.batch_size or 0)  # a dense layer folds the two dimensions into one
    scalings = []
    for holder, shape in step.batch_tensors:
        if length in shape[1:] or shape[0] == tokens:
            # A model may be as wide as it is long, so only the scores go with the square.
            is_scores = math.prod(shape) == math.prod(scores) and shape[-2:] == scores[-2:]
            scalings.append(_Scaling(holder.bytes, 2 if is_scores else 1))
    shorter, saved = step.shrink(length, scalings)
    text = f"shorten the sequences from {length:,} to {shorter:,}"
    return _make_saving("sequence", saved, text, "the model sees less context")


def _shape_of_attention_scores(step: _Step) -> list[int] | None:
    """Return the largest shape that ends with the same length twice, and comes from attention.

    A square image ends in the same way, but other ops make it.
    """
    shapes = []
    for holder, shape in step.batch_tensors:
        is_square = len(shape) > 2 and shape[-1] == shape[-2] and shape[-1] > 1
        if is_square and _ATTENTION_OP.search(holder.op or ""):
            shapes.append(shape)
    return max(shapes, key=math.prod, default=None)


def _use_mixed_precision(step: _Step) -> Saving | None:
    """Offer mixed precision, which halves the float32 tensors of the layers."""
    is_mixed = any(holder.dtype in ("float16", "bfloat16") for holder in step.holders)
    if is_mixed or not step.process.api.name("mixed_precision"):
        return None
    float32_bytes = 0
    for holder, _ in step.batch_tensors:
        if holder.layer and holder.role is not Role.INPUT and holder.dtype == "float32":
            float32_bytes += holder.bytes
    # Small float16 gradients become zero unless the loss is scaled. bfloat16 has float32's range.
    if not step.space.pool:
        dtype_policy, hardware = "mixed_bfloat16", ""
    elif step.is_training and not _keras_scales_the_loss(step):
        dtype_policy, hardware = "mixed_bfloat16", " (it needs an Ampere or later GPU)"
    else:
        dtype_policy, hardware = "mixed_float16", ""
    text = (
        f'call `keras.mixed_precision.set_global_policy("{dtype_policy}")` first{hardware}, and'
        ' give the last layer `dtype="float32"`'
    )
    return _make_saving("precision", float32_bytes // 2, text, "the arithmetic is less precise")


def _keras_scales_the_loss(step: _Step) -> bool:
    """Return whether all training is done by `fit`, with Keras's own `train_step`."""
    if step.layer_traits is None or "own-train-step" in step.layer_traits:
        return False
    if any(phase.trains and phase.kind != "fit" for phase in step.process.phases):
        return False
    return any(repeated.kind == "fit" for repeated in step.process.repeated_calls)


def _use_lighter_optimizer(step: _Step) -> Saving | None:
    state = step.bytes_with_role(Role.OPTIMIZER)
    if state < _STATEFUL_OPTIMIZER_SHARE * step.bytes_with_role(Role.WEIGHTS):
        return None
    lighter = "`Adafactor` or plain `SGD`" if step.process.api.name("Adafactor") else "plain `SGD`"
    text = f"use an optimizer with less state, such as {lighter}"
    return _make_saving("optimizer", state, text, _RETUNE)


def _recompute_activations(step: _Step) -> Saving | None:
    """Offer to recompute activations, where the job's layers are known to allow it.

    In the best split of n layers, the square root of n are kept and as many are made again.
    """
    # `tf.recompute_grad` raises in a functional or Sequential model. Its second forward pass draws
    # other random numbers, so that the gradients are wrong, and updates moving averages again.
    harmful = {"functional", "random", "batch-normalization"}
    if step.layer_traits is None or harmful & step.layer_traits:
        return None
    for holder in step.holders:
        if holder.role in _COMPUTED_ROLES and _RANDOM_OP.search(holder.op or ""):
            return None
    kept = [holder for holder in step.holders if holder.role is Role.ACTIVATIONS and holder.layer]
    layers = len({holder.layer for holder in kept})
    if not step.is_training or layers < _MIN_LAYERS:
        return None

    held = sum(holder.bytes for holder in kept)
    largest = kept[0].bytes  # which must still be live at some moment
    saved = min(int(held * (1 - 2 / math.sqrt(layers))), held - largest)
    text = (
        f"wrap blocks of about {round(math.sqrt(layers))} layers in `tf.recompute_grad`, at the"
        " cost of a second forward pass. A block that draws random numbers would change results"
    )
    return _make_saving("recompute", saved, text, effect=Effect.POSSIBLE)


def _avoid_captured_copies(step: _Step) -> Saving | None:
    """Offer a variable in place of a large value that a `map` function captures.

    A captured tensor is copied as the iterator starts. An array is copied into the graph before.
    """
    process = step.process
    nodes = process.topology.nodes.values()
    map_places = {
        process.locations.of_call(process.call_of(node)) for node in nodes if "Map" in node.op
    }
    if not map_places:
        return None
    # A source's data is copied too, which a variable would not change.
    source_rows = {node.arguments.get("rows") for node in nodes}
    saved = 0
    for holder in step.holders:
        if holder.op == "MakeIterator" and holder.shape and holder.shape[0] not in source_rows:
            saved += holder.bytes
        if holder.place in map_places and holder.role is Role.OTHER and holder.note:
            saved += holder.bytes
    text = (
        "if a `map` function uses a large array or tensor from outside itself, make that a"
        " `tf.Variable`, which is not copied for each `map`"
    )
    return _make_saving("captured", saved, text)


def _make_saving(
    change: str, saved: int, text: str, consequence: str | None = None, effect: Effect = Effect.NONE
) -> Saving:
    """Return a saving. `consequence` says how it changes the job's results, if it is sure to."""
    outcome = f"That saves about {size(saved)}"
    if consequence:
        outcome += f", but changes results: {consequence}"
        effect = Effect.OTHER
    fix = Advice(f"{text}. {outcome}.", saving=saved, effect=effect)
    return Saving(change=change, bytes=saved, text=describe_fixes([fix]), fix=fix)
