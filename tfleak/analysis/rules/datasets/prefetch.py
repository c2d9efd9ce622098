"""A prefetch buffer, the user's own or the one that TensorFlow adds."""

from tfleak.analysis.model import effects
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules.datasets._buffers import describe_elements, explain_buffer
from tfleak.analysis.rules.rule import Case, Explanation, rule
from tfleak.report import Kind
from tfleak.report.words import size


@rule(Kind.PREFETCH_BUFFER, "A long prefetch, often of whole batches.", "`prefetch(2)`.")
def prefetch_buffer(case: Case) -> Explanation | None:
    return explain_buffer(case, ["Prefetch", "CopyToDevice"], _advise)


def _advise(case: Case, usage: Usage) -> tuple[list[str], str]:
    evidence = [
        f"It reads ahead until its buffer is full: {describe_elements(case.process, usage)}."
    ]
    if case.on_gpu:
        evidence.append("Its buffer is in GPU memory.")
    if case.process.arithmetic.batch_size(usage.node):
        evidence.append("After a batch, its size counts whole batches, not examples.")
    if usage.bound == "autotuned":
        evidence.append("With AUTOTUNE, TensorFlow enlarges it for as long as RAM looks free.")
    return evidence, _fix(usage)


def _fix(usage: Usage) -> str:
    elements = usage.peak_elements or 3  # If the count is unknown, assume more than two.
    if elements <= 2 * usage.copies:
        return (
            "The buffer is short but its elements are large. Prefetch while they are still small,"
            f" or make them smaller. {effects.SMALLER_BATCH_OR_DTYPE}"
        )
    cost = ""
    if usage.element_bytes:
        cost = f", which takes {size(2 * usage.element_bytes * usage.copies)}"
    if usage.stage.call.name == "prefetch_to_device":
        return f"Pass `buffer_size=2` to `prefetch_to_device`{cost}."
    if usage.stage.added_by_tensorflow:
        return f"End the pipeline with `.prefetch(2)`{cost}. TensorFlow then adds none of its own."
    return f"Use `prefetch(2)`{cost}. That is enough to prepare the next step during this one."
