"""Rules about TensorFlow's copy of the arrays given to `from_tensor_slices` or `from_tensors`."""

import re
from functools import partial
from statistics import median

from tfleak.analysis.model.devices import DevicePool
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.rules.datasets._stages import explain_buffer
from tfleak.analysis.rules.rule import (
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    rule,
    stage_site,
)
from tfleak.recording.events.pipelines import SOURCES
from tfleak.report import Kind
from tfleak.report.fixes import Advice, BuildOnCpu, Effect, FeedPlaceholder, Fix, StreamData, either
from tfleak.report.words import size

# An argument of more characters than this is too long to quote in a sentence.
_LONGEST_NAME = 60

# On the host


@rule(
    Kind.TENSOR_SLICES,
    cause="`from_tensor_slices`, `from_tensors` or Keras copies your arrays.",
    fix="Stream the data.",
)
def tensor_slices(case: Case) -> Explanation | None:
    return explain_buffer(case, SOURCES, _advise_on_copy)


def _advise_on_copy(case: Case, usage: StageUsage) -> tuple[list[str], list[Fix]]:
    """Return the evidence and the fixes, which depend on how the data reached the dataset."""
    data = data_name(usage)
    site = stage_site(case.process, usage.node)
    stream = StreamData(site=site, saving=round(usage.peak))
    rows = usage.node.arguments.get("rows")
    shape = ""
    if rows and usage.element_bytes:
        shape = f": {rows:,} rows of {size(usage.element_bytes)}"

    if usage.node.data_origin == "fed":
        evidence = [
            f"It keeps a copy of the array that you feed to {data}, for as long as its iterator"
            " exists. The graph has none."
        ]
        feed_once = Advice(
            "If one copy fits in memory, feed the array once, add `repeat()`, and `del` your array."
        )
        return evidence, [stream, feed_once]

    if usage.is_graph_constant:
        copies = _bytes_in_graphs(case)
        measured = f": TensorFlow holds {size(copies)} for the graph" if copies > usage.peak else ""
        evidence = [
            f"It embeds {data} in the graph as a constant{shape}.",
            f"The graph and the session each keep copies of that, beside your own array{measured}.",
        ]
        placeholder = case.process.api.name("placeholder") or "placeholder"
        return evidence, [FeedPlaceholder(site=site, placeholder=placeholder)]

    if usage.node.data_origin in ("tensor", "variable"):
        kept = f"It keeps the whole of {data} alive for as long as the dataset exists{shape}."
        return [kept], [stream]

    copied = f"TensorFlow makes a full copy of {data}{shape}."
    lifetime = "The copy lasts as long as any dataset or iterator made from it."
    if _original_was_freed(case.process, usage):
        return [copied, f"Your original has been freed. {lifetime}"], [stream]
    doubled = (
        "While you still refer to the original, the data is in memory twice, "
        f"{size(2 * usage.peak)} in all. {lifetime}"
    )
    delete = Advice("If one copy fits in memory, `del` the original after this line.")
    return [copied, doubled], [stream, delete]


def _bytes_in_graphs(case: Case) -> float:
    """Return TensorFlow's bytes on the job's lines, as a median over the run's second half."""
    return sum(
        (line.framework_share + line.tensor_share) * median(line.bytes[len(line.bytes) // 2 :])
        for line in case.account.space.lines
    )


def _original_was_freed(process: Process, usage: StageUsage) -> bool:
    """Return whether, at some sample, the copy existed and the user's array did not."""
    original_id = -usage.node.id  # The user's array is counted under the negated node id.
    if original_id not in process.timeline.censuses:
        return False
    samples = zip(process.timeline.alive(original_id), usage.bytes, strict=True)
    return any(not originals and copy_bytes > usage.peak / 2 for originals, copy_bytes in samples)


def data_name(usage: StageUsage) -> str:
    """Return the call's first argument as the user wrote it, or "the data" if that is unknown."""
    call = usage.stage.call
    if not call.frames or call.library is not None:
        return "the data"
    argument = _first_argument(call.frames[0].source, call.name)
    if not argument or len(argument) > _LONGEST_NAME:
        return "the data"
    return f"`{argument}`"


def _first_argument(source: str, function: str) -> str | None:
    """Return the text of the function's first argument, if it ends within this line of source."""
    opening = re.search(rf"\b{re.escape(function)}\(", source)
    if not opening:
        return None
    text = source[opening.end() :]
    depth = 0
    for position, character in enumerate(text):
        if character in "([{":
            depth += 1
        elif character in ")]}":
            depth -= 1
        if depth < 0 or (depth == 0 and character == ","):
            return text[:position]
    return None


# On a GPU

# If the line ends with less than this share of its peak, the data has left the GPU.
_IN_USE_SHARE = 0.5


@rule(
    Kind.GPU_TENSOR_SLICES,
    cause="`from_tensor_slices` copies your arrays to the GPU.",
    fix='Build the dataset under `tf.device("CPU")`.',
)
def gpu_tensor_slices(case: Case) -> Explanation | None:
    account, pool = case.account, case.account.space.pool
    if pool is None or case.shape.grows:
        return None
    for usage in account.space.stages.values():
        if usage.node.device != pool.name:
            continue
        is_own_stage = account.stage and account.stage.stage is usage.stage
        if is_own_stage or _line_holds_stage(case, usage):
            describe = partial(_describe_gpu_copy, usage, pool)
            return Explanation(Strength.OWN_CALL, describe, group_keys=[usage.stage.id])
    return None


def _line_holds_stage(case: Case, usage: StageUsage) -> bool:
    """Return whether the account's line built the stage, and most of its memory is the stage's."""
    line, frames = case.account.line, usage.stage.call.frames
    if not line or not frames or line.place != place_of(frames[0]):
        return False
    # The same line may also train, and then its account includes the step's tensors.
    return usage.peak >= case.policy.cause_share * case.account.peak


def _describe_gpu_copy(usage: StageUsage, pool: DevicePool, footprint: Footprint) -> Description:
    case = footprint.main_case
    series = case.account.bytes
    call = usage.stage.call
    reserved = pool.states[-1].reserved
    # The job's exit frees everything, so look a little before that.
    peak_sample = series.index(max(series))
    bytes_near_end = series[max(len(series) - 2, peak_sample)]
    if bytes_near_end >= _IN_USE_SHARE * max(series):
        status = (
            "That memory is in use: the dataset, or something made from it, still refers to the"
            " tensor."
        )
    else:
        status = "That tensor has since been freed, and TensorFlow's pool can reuse its memory."
    evidence = [
        f"TensorFlow makes a tensor of {data_name(usage)} on the GPU before it slices it.",
        status,
        "The pool never gives memory back, so `del`, `gc.collect()` and `clear_session()` do not"
        " lower `nvidia-smi`.",
    ]
    if reserved and pool.grows_on_demand:
        evidence.append(
            f"The pool grows by doubling, so {size(pool.peak)} in use shows as {size(reserved)}."
        )
    location = case.process.locations.of_call(call)
    return Description(
        summary=f"{call.name} at {location} puts {size(footprint.held)} on the GPU",
        starts_with_name=True,
        evidence=evidence,
        fixes=_fixes_for_gpu_copy(case.process, usage, footprint.held),
        states_size=True,
        call=call,
        stage=usage,
    )


def _fixes_for_gpu_copy(process: Process, usage: StageUsage, held: int) -> list[Fix]:
    library_call = usage.stage.call.library_call
    if library_call:
        text = (
            f"Give `{library_call}` a dataset in place of the arrays, and build it under"
            ' `with tf.device("CPU"):`, which keeps the data on the host. For `fit`, that changes'
            " results unless the dataset shuffles every row."
        )
        return [Advice(text, effect=Effect.POSSIBLE)]
    site = stage_site(process, usage.node)
    return either(BuildOnCpu(site=site, saving=held), StreamData(site=site, saving=held))
