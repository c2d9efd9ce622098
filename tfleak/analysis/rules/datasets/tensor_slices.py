"""TensorFlow's own copy of arrays that went into from_tensor_slices or from_tensors."""

import re
from statistics import median

from tfleak.analysis.model.arithmetic import SOURCES
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules.datasets._buffers import explain_buffer
from tfleak.analysis.rules.rule import Case, Explanation, rule
from tfleak.report import Kind
from tfleak.report.words import size

_STREAM = (
    "Stream the data instead: `from_generator` over the arrays, or over "
    '`np.load(path, mmap_mode="r")` to keep them on disk.'
)


@rule(
    Kind.TENSOR_SLICES,
    "TensorFlow's copy of arrays given to `from_tensor_slices`, `from_tensors` or Keras.",
    "Stream them.",
)
def tensor_slices(case: Case) -> Explanation | None:
    return explain_buffer(case, SOURCES, _advise)


def _advise(case: Case, usage: Usage) -> tuple[list[str], str]:
    data = data_name(usage)
    rows = usage.node.arguments.get("rows")
    shape = ""
    if rows and usage.element_bytes:
        shape = f": {rows:,} rows of {size(usage.element_bytes)}"

    if usage.node.data_origin == "fed":
        evidence = [
            f"It keeps a copy of the array that you feed to {data}, for as long as its iterator"
            " exists. The graph has none."
        ]
        fix = f"{_STREAM} If it all fits once, feed it once, `repeat()`, and `del` your array."
        return evidence, fix

    if usage.is_graph_constant:
        copies = _bytes_in_graphs(case)
        measured = f": TensorFlow holds {size(copies)} for the graph" if copies > usage.peak else ""
        evidence = [
            f"It embeds {data} in the graph as a constant{shape}.",
            f"The graph and the session each keep copies of that, beside your own array{measured}.",
        ]
        fix = (
            f"Build the dataset from a `{case.process.api.name('placeholder')}`, and feed the array"
            " when you run the iterator's initializer."
        )
        return evidence, fix

    if usage.node.data_origin in ("tensor", "variable"):
        kept = f"It keeps the whole of {data} alive for as long as the dataset exists{shape}."
        return [kept], _STREAM

    copied = f"It makes its own full copy of {data}{shape}."
    lifetime = "The copy lasts as long as any dataset or iterator made from it."
    if _original_was_freed(case.process, usage):
        return [copied, f"Your original has been freed. {lifetime}"], _STREAM
    doubled = (
        "While you still refer to the original, the data is in memory twice, "
        f"{size(2 * usage.peak)} in all. {lifetime}"
    )
    return [copied, doubled], f"{_STREAM} If it all fits once, `del` the original after this line."


def _bytes_in_graphs(case: Case) -> float:
    """Return TensorFlow's bytes on the job's lines, as a median over the run's second half."""
    return sum(
        (line.framework_share + line.tensor_share) * median(line.bytes[len(line.bytes) // 2 :])
        for line in case.account.space.lines
    )


def _original_was_freed(process: Process, usage: Usage) -> bool:
    """Return whether, at some sample, the copy existed and the user's array did not."""
    original_id = -usage.node.id  # The user's array is counted under the negated node id.
    if original_id not in process.timeline.censuses:
        return False
    samples = zip(process.timeline.alive(original_id), usage.bytes, strict=True)
    return any(not originals and copy_bytes > usage.peak / 2 for originals, copy_bytes in samples)


def data_name(usage: Usage) -> str:
    """Return the call's first argument as the user wrote it, or "the data" if that is unknown."""
    call = usage.stage.call
    if not call.frames or call.library is not None:
        return "the data"
    argument = _first_argument(call.frames[0].source, call.name)
    if not argument or len(argument) > 60:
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
