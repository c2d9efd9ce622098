"""Recognises the large peaks whose cause the recording proves."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tfleak.analysis.accounts.account import Account, Holder
from tfleak.analysis.arbiter.peaks import LargePeak
from tfleak.analysis.large_peaks.moment import (
    Moment,
    describe_origin,
    origin_of,
    total_bytes,
)
from tfleak.analysis.model.libraries import without_install_folder
from tfleak.analysis.model.lines import call_at, place_of
from tfleak.analysis.rules.rule import Description
from tfleak.analysis.sections.peaks import role_of
from tfleak.recording.events import Frame, Part, RepeatedOps
from tfleak.report import Kind, Role
from tfleak.report.fixes import Advice, Effect, either
from tfleak.report.words import counted, size


def find(moment: Moment) -> list[LargePeak]:
    """Return a candidate for each known cause of a large share of the peak."""
    return [*_predict_outputs(moment), *_histograms(moment), *_unrolled_loops(moment)]


def _is_allocated_in(part: Part, file: str, function: str) -> bool:
    """Return whether a part was allocated under a library's function. `file` is a pattern."""
    return any(
        frame.function == function and re.search(file, without_install_folder(frame.file))
        for frame in origin_of(part)
    )


# `predict` keeps each batch's output, and joins them at the end. See
# https://github.com/keras-team/keras/blob/v3.16.0/keras/src/backend/tensorflow/trainer.py

# The tensors are only a part of the line's peak, which also has their NumPy copy.
_LEAST_TENSOR_SHARE = 0.4
# The last batch may be smaller than the others, and is then counted apart from them.
_SAME_SIZE_TOLERANCE = 0.1


def _predict_outputs(moment: Moment) -> list[LargePeak]:
    """Return the `predict` that was joining its outputs at the peak, or else collecting them."""
    return list(_joining_outputs(moment)) or list(_collecting_outputs(moment))


def _joining_outputs(moment: Moment) -> Iterator[LargePeak]:
    parts = moment.recorded.parts
    lines = {part.frame for part in parts if _is_allocated_in(part, "keras/", "predict")}
    joined = [
        part for part in parts if part.frame in lines and part.op == "ConcatV2" and not part.layer
    ]
    copies = [part for part in parts if any(_is_copy(part, output) for output in joined)]
    held = total_bytes(copies)
    frame = moment.frame_of(joined[0]) if joined else None
    if frame and moment.is_large(held):
        listed = moment.list_main_parts(copies)
        yield _predict_candidate(moment, frame, held, f"At that moment it had {listed}.")


def _collecting_outputs(moment: Moment) -> Iterator[LargePeak]:
    for account, held in _collected_bytes(moment).items():
        if account.line and moment.is_large(held):
            fact = "This line's memory grew by that much as the batches ran."
            yield _predict_candidate(moment, account.line.frames[0], round(held), fact)


def _collected_bytes(moment: Moment) -> dict[Account, float]:
    """Map the account of each `predict` outside any loop to what it gained as its batches ran."""
    samples = moment.process.timeline.samples
    collected = {}
    for phase in moment.process.phases:
        during = range(phase.indices[0], phase.indices[-1] + 1)
        at_batches = [index for index in during if samples[index].at_step]
        if not (phase.code and phase.kind == "predict" and at_batches):
            continue
        for account in moment.lines_at(place_of(phase.code.frame)):
            if account.line and account.line.tensor_share >= _LEAST_TENSOR_SHARE:
                collected[account] = account.bytes[at_batches[-1]] - account.bytes[at_batches[0]]
    return collected


def _is_copy(part: Part, joined: Part) -> bool:
    """Return whether a part is a joined output of `predict`, its batches, or its NumPy copy."""
    if part.kind == "blocks":
        return part.frame == joined.frame and _is_allocated_in(part, "keras/", "predict")
    if not part.shape or not joined.shape or role_of(part) in (Role.WEIGHTS, Role.INPUT):
        return False
    # A batch has the shape in which it was allocated, and may have been reshaped since.
    is_as_large = math.isclose(part.bytes, joined.bytes, rel_tol=_SAME_SIZE_TOLERANCE)
    return part.dtype == joined.dtype and (part.shape[1:] == joined.shape[1:] or is_as_large)


def _predict_candidate(moment: Moment, frame: Frame, held: int, fact: str) -> LargePeak:
    advice = Advice(
        "Call `predict_on_batch` on one batch at a time, and write out or reduce each result before"
        " the next. It runs no callbacks, so do their work in that loop."
    )
    description = Description(
        summary=f"`predict` collects all of its outputs, which takes {size(held)}",
        evidence=[
            f"{moment.describe_share(held)} {fact}",
            "`predict` keeps every batch's output until the last, joins them into one tensor and"
            " returns that as an array, whether or not the result is used.",
        ],
        fixes=[advice],
        call=moment.call_at(frame),
    )
    collected = _collected_bytes(moment)
    own = [account for account in moment.lines_at(place_of(frame)) if account in collected]
    return replace(moment.candidate(Kind.PREDICT_OUTPUTS, description, held), explained=own)


# A histogram counts its values by making a one-hot row for each. See `_buckets` in
# https://github.com/tensorflow/tensorboard/blob/2.15.2/tensorboard/plugins/histogram/summary_v2.py

# In a graph only the op's scopes are known. They are so long that its own name may be cut off.
_HISTOGRAM_SCOPES = re.compile(r"\bwrite_summary/(.*/)?buckets/")


def _histograms(moment: Moment) -> Iterator[LargePeak]:
    one_hots = [part for part in moment.recorded.parts if _is_one_hot_of_a_histogram(part)]
    held = total_bytes(one_hots)
    if not one_hots or not moment.is_large_waste(held):
        return
    largest = one_hots[0]
    frame = moment.frame_of(largest)
    assert largest.shape
    values, buckets = largest.shape

    sample = "`tf.reshape(values, [-1])[::100]`, which changes only what is logged"
    fixes = either(Advice(f"Give `tf.summary.histogram` a sample of the values, such as {sample}."))
    if _is_allocated_in(largest, "keras/", "_log_weights"):
        fixes = either(
            Advice("Pass `histogram_freq=0` to the `TensorBoard` callback, to log no histograms."),
            Advice(f"call `tf.summary.histogram` yourself on a sample, such as {sample}."),
        )
    description = Description(
        summary=f"a TensorBoard histogram takes {size(held)} while it is computed",
        evidence=[
            moment.describe_share(held),
            f"To count {counted(values, 'value')} into {counted(buckets, 'bucket')}, TensorBoard"
            f" makes a one-hot row for each: {moment.describe_tensors(largest)}.",
            *describe_origin(largest),
        ],
        fixes=fixes,
        call=moment.call_at(frame) if frame else None,
    )
    yield moment.candidate(Kind.SUMMARY_HISTOGRAM, description, held)


def _is_one_hot_of_a_histogram(part: Part) -> bool:
    if len(part.shape or ()) != 2 or not part.op:
        return False
    if part.op == "OneHot":
        return _is_allocated_in(part, "tensorboard/plugins/histogram/", "_buckets")
    return part.dtype == "float64" and bool(_HISTOGRAM_SCOPES.search(part.op))


# A Python loop runs while its function is traced, and each pass adds its ops to the graph.

# An op costs tens of KiB, with its copies and its kernel. Far more than that has another cause.
_MOST_BYTES_PER_OP = 256 << 10
# In training, the gradients of the loop's ops are most of the graph, and are on no line of it.
_LEAST_SHARE_OF_OPS = 0.2


def _unrolled_loops(moment: Moment) -> Iterator[LargePeak]:
    timeline = moment.process.timeline
    latest = {repeated.id: repeated for repeated in timeline.all(RepeatedOps)}
    unrolled = [repeated for repeated in latest.values() if repeated.loop]
    for repeated in sorted(unrolled, key=lambda repeated: -repeated.ops):
        if repeated.ops < _LEAST_SHARE_OF_OPS * repeated.graph_ops:
            continue
        # A function can be traced more than once, and its graphs are then on the same lines.
        ops = sum(other.graph_ops for other in unrolled if other.loop == repeated.loop)
        lines = _lines_under_trace(moment, repeated)
        seen_at = next(at for at, one in timeline.indexed(RepeatedOps) if one.loop == repeated.loop)
        held = _growth_of_graphs(lines, since=max(seen_at - 1, 0))
        if moment.is_large_waste(held) and held <= _MOST_BYTES_PER_OP * ops:
            description = _describe_unrolled_loop(moment, repeated, held)
            candidate = moment.candidate(Kind.UNROLLED_LOOP, description, held)
            yield replace(candidate, explained=_growth_within_the_call(moment, repeated, lines))


def _lines_under_trace(moment: Moment, repeated: RepeatedOps) -> list[Account]:
    """Return the accounts of the call that traced a function, and of the lines below it."""
    places = {place_of(frame) for frame in (*repeated.frames, *repeated.callers[:1])}
    return [account for account in moment.lines if account.line and account.line.places & places]


def _growth_of_graphs(accounts: Sequence[Account], since: int) -> float:
    """Return the most that TensorFlow added on these lines after a sample, other than tensors."""
    graphs = []
    for account in accounts:
        assert account.line
        graphs.append([held * account.line.framework_share for held in account.resident[since:]])
    totals = [sum(sizes) for sizes in zip(*graphs, strict=True)]
    return max(totals) - totals[0] if totals else 0


def _growth_within_the_call(
    moment: Moment, repeated: RepeatedOps, lines: Sequence[Account]
) -> list[Account]:
    """Return the accounts that rose only while the function was traced and first run.

    The loop's passes look like a job's steps, and the growth then looks like a leak. What
    TensorFlow's own threads allocate for the new graph may be on no line.
    """
    samples = moment.process.timeline.samples
    traced_loop = place_of(repeated.loop) if repeated.loop else None
    traced = {traced_loop, *map(place_of, repeated.frames)}
    unattributed = [one for one in moment.breakdown.accounts if one.holder is Holder.UNEXPLAINED]
    accounts = []
    for account in (*lines, *unattributed):
        shape = account.shape
        code = shape.phase.code if shape.phase else None
        is_in_another_loop = code is not None and place_of(code.frame) not in traced
        if not is_in_another_loop and samples[shape.end].steps - samples[shape.onset].steps <= 1:
            accounts.append(account)
    return accounts


def _describe_unrolled_loop(moment: Moment, repeated: RepeatedOps, held: float) -> Description:
    assert repeated.loop
    advice = Advice(
        "Loop directly over `tf.range(n)` or a `tf.data.Dataset`, with no generator or list in"
        " between, in a `for` statement that AutoGraph converts. Its body is then traced once, so"
        " use `tf.print` and `tf.TensorArray` in place of `print` and lists. Or move the loop out"
        " of the traced function, and leave only its body there. Either can change results if the"
        " body draws random numbers.",
        effect=Effect.POSSIBLE,
    )
    return Description(
        summary=f"a Python loop is unrolled while its function is traced, which takes {size(held)}",
        evidence=[
            f"Within one trace, the same calls in this loop ran at least {repeated.repeats:,}"
            f" times, and added their ops each time. The graph has {repeated.graph_ops:,} ops.",
            (
                f"The call took {size(held)} inside TensorFlow, not counting tensors. The whole"
                f" job grew by {size(moment.peak_bytes - moment.bytes_after_imports)} after its"
                " imports."
            ),
        ],
        fixes=[advice],
        call=call_at([repeated.loop, *repeated.callers]),
    )
