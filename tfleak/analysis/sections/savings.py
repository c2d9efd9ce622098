"""The changes that would lower a peak, each with the bytes that the shapes say it would save."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tfleak.analysis.model.space import Space
from tfleak.recording.events import LayerTraits
from tfleak.report import PeakHolder, Role, Saving
from tfleak.report.fix_wording import describe_fixes
from tfleak.report.fixes import Advice, Effect
from tfleak.report.words import size

_OF_A_BATCH = (Role.ACTIVATIONS, Role.GRADIENTS, Role.INPUT)
_ATTENTION = re.compile(r"softmax|einsum|matmul|attention", re.IGNORECASE)
_OF_LAYERS = (Role.ACTIVATIONS, Role.GRADIENTS)
_RANDOM_OP = re.compile(r"dropout|random", re.IGNORECASE)  # such as `tf.nn.dropout`, in no layer
_RETUNE = "retune the learning rate"
_FEWEST_LAYERS = 9  # with fewer, the parts that recomputing keeps are most of the whole
_FORWARD_SHARE = 3  # a backward pass needs about twice again what the forward pass has made


def possible(
    space: Space, holders: Sequence[PeakHolder], room: int | None = None, is_whole: bool = True
) -> list[Saving]:
    """Largest first. With `room`, the holders did not fit in it, and half may not be enough."""
    step = _Step(space, holders, room, is_whole)
    changes = (_batch, _sequence, _precision, _optimizer, _recompute, _captured)
    found = (saving for change in changes for saving in change(step) if saving.bytes > 0)
    return sorted(found, key=lambda saving: -saving.bytes)


@dataclass(frozen=True)
class _Step:
    space: Space
    holders: Sequence[PeakHolder]
    room: int | None
    is_whole: bool  # and not a step that stopped on the way

    def total(self, role: Role) -> int:
        return sum(each.bytes for each in self.holders if each.role is role)

    def has(self, feature: str) -> bool:
        return bool(self.space.process.api.name(feature))

    @cached_property
    def flowing(self) -> list[tuple[PeakHolder, list[int]]]:
        """The tensors that a batch brings, as opposed to a weight's gradient."""
        weights = [each.shape for each in self.holders if each.role is Role.WEIGHTS]
        return [
            (each, each.shape)
            for each in self.holders
            if each.role in _OF_A_BATCH and each.shape and each.op != "MakeIterator"
            if each.role is not Role.GRADIENTS or each.shape not in weights
        ]

    @cached_property
    def is_training(self) -> bool:
        samples = self.space.process.timeline.samples
        return bool(self.total(Role.GRADIENTS) or self.total(Role.OPTIMIZER) or samples[-1].updates)

    @cached_property
    def layer_traits(self) -> set[str] | None:
        """Return the traits of the job's Keras layers, or None if they were not recorded."""
        recorded = self.space.process.timeline.all(LayerTraits)
        return set(recorded[-1].traits) if recorded else None

    @cached_property
    def batch(self) -> int | None:
        """A size that the input has, which leads the most bytes. Layers may fold other dimensions
        into it."""
        nodes = self.space.process.topology.nodes.values()
        sizes = {node.arguments.get("batch_size") or 0 for node in nodes}
        sizes |= {shape[0] for each, shape in self.flowing if each.role is Role.INPUT}
        leading = {shape[0] for _, shape in self.flowing if len(shape) > 1}
        in_layers = [shape for each, shape in self.flowing if each.layer and len(shape) > 1]
        # A layer's output has the batch first, unless XLA or a reshape has folded it.
        sizes = (sizes & leading) or {shape[0] for shape in in_layers} or sizes

        def led(batch: int) -> tuple[int, int]:
            return sum(h.bytes for h, shape in self.flowing if shape[0] % batch == 0), batch

        return max((each for each in sizes if each > 1), key=led, default=None)

    def shrunk(self, powers: list[tuple[int, int]], most: int) -> tuple[int, int]:
        """By what factor to divide a dimension, and what that saves of these bytes, each of which
        goes with some power of it."""

        def left(factor: int) -> int:
            return sum(held // factor**power for held, power in powers)

        policy = self.space.process.policy
        factor, whole = 2, sum(each.bytes for each in self.holders)
        spare = self.room - (whole - left(1)) if self.room else 0
        has_turned = self.total(Role.GRADIENTS) > policy.minor * left(1)
        to_come: float = _FORWARD_SHARE if self.is_training and not has_turned else 2
        to_come = 1 + policy.tolerance if self.is_whole else to_come
        while spare > 0 and left(factor) * to_come > spare and 2 * factor <= most:
            factor *= 2
        return factor, left(1) - left(factor)


def _batch(step: _Step) -> Iterator[Saving]:
    if batch := step.batch:
        powers = [
            (each.bytes, 2 if shape[1:2] == [batch] and not each.layer else 1)
            for each, shape in step.flowing
            if shape[0] % batch == 0
        ]
        factor, saved = step.shrunk(powers, batch)
        each = " on each GPU" if step.space.pool and step.space.process.pools > 1 else ""
        text = f"lower the batch size from {batch:,} to {batch // factor:,}{each}"
        effect = None
        if any(power > 1 for _, power in powers):
            effect = "fewer pairs of examples meet"
        elif step.is_training:
            effect = _RETUNE
        yield _saving("batch", saved, text, effect)


def _sequence(step: _Step) -> Iterator[Saving]:
    """Attention's scores have the length twice. An image's two sides are not in such an op."""
    squares = (
        shape
        for each, shape in step.flowing
        if len(shape) > 2 and shape[-1] == shape[-2] > 1 and _ATTENTION.search(each.op or "")
    )
    if scores := max(squares, key=math.prod, default=None):
        length = scores[-1]
        tokens = length * (step.batch or 0)  # a dense layer folds the two
        # A model may be as wide as it is long, so only the scores go with the square.
        powers = [
            (each.bytes, 1 + (math.prod(shape) == math.prod(scores) and shape[-2:] == scores[-2:]))
            for each, shape in step.flowing
            if length in shape[1:] or shape[0] == tokens
        ]
        factor, saved = step.shrunk(powers, length)
        text = f"shorten the sequences from {length:,} to {length // factor:,}"
        yield _saving("sequence", saved, text, "the model sees less context")


def _precision(step: _Step) -> Iterator[Saving]:
    is_mixed = any(each.dtype in ("float16", "bfloat16") for each in step.holders)
    if is_mixed or not step.has("mixed_precision"):
        return
    in_layers = [each for each, _ in step.flowing if each.layer and each.role is not Role.INPUT]
    saved = sum(each.bytes for each in in_layers if each.dtype == "float32") // 2
    # Small float16 gradients become zero unless the loss is scaled. bfloat16 has float32's range.
    if not step.space.pool:
        policy, hardware = "mixed_bfloat16", ""
    elif step.is_training and not _keras_scales_the_loss(step):
        policy, hardware = "mixed_bfloat16", " (it needs an Ampere or later GPU)"
    else:
        policy, hardware = "mixed_float16", ""
    text = (
        f'call `keras.mixed_precision.set_global_policy("{policy}")` first{hardware}, and give the'
        ' last layer `dtype="float32"`'
    )
    yield _saving("precision", saved, text, "it rounds more")


def _keras_scales_the_loss(step: _Step) -> bool:
    """Return whether all training is done by `fit`, with Keras's own `train_step`."""
    process = step.space.process
    if step.layer_traits is None or "own-train-step" in step.layer_traits:
        return False
    if any(phase.trains and phase.kind != "fit" for phase in process.phases):
        return False
    return any(repeat.kind == "fit" for repeat in process.repeats)


def _optimizer(step: _Step) -> Iterator[Saving]:
    lighter = "`Adafactor` or plain `SGD`" if step.has("Adafactor") else "plain `SGD`"
    state = step.total(Role.OPTIMIZER)
    if state >= step.space.process.policy.most * step.total(Role.WEIGHTS):
        text = f"use an optimizer with less state, such as {lighter}"
        yield _saving("optimizer", state, text, _RETUNE)


def _recompute(step: _Step) -> Iterator[Saving]:
    """Offer to recompute activations, where the job's layers are known to allow it.

    In the best split of n layers, the square root of n are kept and as many are made again.
    """
    # `tf.recompute_grad` raises in a functional or Sequential model. Its second forward pass draws
    # other random numbers, so that the gradients are wrong, and updates moving averages again.
    harmful = {"functional", "random", "batch-normalization"}
    if step.layer_traits is None or harmful & step.layer_traits:
        return
    if any(_RANDOM_OP.search(each.op or "") for each in step.holders if each.role in _OF_LAYERS):
        return
    kept = [each for each in step.holders if each.role is Role.ACTIVATIONS and each.layer]
    layers = len({each.layer for each in kept})
    if step.is_training and layers >= _FEWEST_LAYERS:
        held = sum(each.bytes for each in kept)
        saved = min(int(held * (1 - 2 / math.sqrt(layers))), held - kept[0].bytes)
        text = (
            f"wrap blocks of about {round(math.sqrt(layers))} layers in `tf.recompute_grad`, at the"
            " cost of a second forward pass. A block that draws random numbers would change results"
        )
        yield _saving("recompute", saved, text)


def _captured(step: _Step) -> Iterator[Saving]:
    """A tensor is copied as the iterator starts. An array is copied into the graph already."""
    process = step.space.process
    calls = (process.call_of(n) for n in process.topology.nodes.values() if "Map" in n.op)
    maps = {process.places.of(call) for call in calls}
    # A source's data is copied too, which a variable would not change.
    rows = {node.arguments.get("rows") for node in process.topology.nodes.values()}
    started = (each for each in step.holders if each.op == "MakeIterator")
    copies = [each for each in started if each.shape and each.shape[0] not in rows]
    in_graph = [h for h in step.holders if h.place in maps and h.role is Role.OTHER and h.note]
    if maps:
        text = (
            "if a `map` function uses a large array or tensor from outside itself, make that a"
            " `tf.Variable`, which is not copied for each `map`"
        )
        yield _saving("captured", sum(each.bytes for each in (*copies, *in_graph)), text)


def _saving(change: str, saved: int, text: str, effect: str | None = None) -> Saving:
    """Return a Saving. `effect` says how it changes the job's results, if it does."""
    outcome = f"That saves about {size(saved)}"
    if effect:
        outcome += f", but changes results: {effect}"
    on_results = Effect.NONE
    if effect:
        on_results = Effect.OTHER
    elif change == "recompute":
        on_results = Effect.POSSIBLE
    fix = Advice(f"{text}. {outcome}.", saving=saved, effect=on_results)
    return Saving(change=change, bytes=saved, text=describe_fixes([fix]), fix=fix)
