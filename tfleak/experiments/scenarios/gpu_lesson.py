"""Explains what the tensor-slices family showed on a GPU, using only the measured figures."""

from collections.abc import Iterator, Sequence

from tfleak.experiments.scenarios.results import Result
from tfleak.report.words import size

# The arrays count as off the GPU once this share of the bytes that they take there is gone.
_FREED_SHARE = 0.5


def gpu_lesson(results: Sequence[Result]) -> list[str]:
    """Return a sentence for each relevant variant that ran and has GPU figures."""
    runs = {}
    for result in results:
        if result.ran and result.gpu_early.live is not None and result.gpu_late.live is not None:
            runs[result.variant.name] = result
    if "arrays" not in runs:
        return []
    return list(_sentences(runs))


def _sentences(runs: dict[str, Result]) -> Iterator[str]:
    held = runs["arrays"].gpu_early.live or 0
    yield f"With from_tensor_slices, {size(held)} is in use on the GPU during training."
    for name, what in (("delete-arrays", "the arrays"), ("delete-all", "the datasets too")):
        if name in runs:
            yield f"After `del` of {what}, {_describe_effect_of_del(runs[name], held)}"
    if "pinned-to-cpu" in runs:
        pinned = runs["pinned-to-cpu"].gpu_early.live or 0
        why = ": the arrays stay off the GPU" if pinned < _FREED_SHARE * held else ""
        yield f'Under `tf.device("CPU")`, {size(pinned)} is in use{why}.'


def _describe_effect_of_del(result: Result, held: int) -> str:
    """Finish a sentence on what `del` freed of the `held` bytes on the GPU."""
    early, late = result.gpu_early, result.gpu_late
    before, after = early.live or 0, late.live or 0
    if before - after < _FREED_SHARE * held:
        return f"{size(after)} is in use during inference: that does not free the GPU's copy."
    fall = f"the tensors in use fall from {size(before)} to {size(after)}"
    if early.shown is None or late.shown is None:
        return f"{fall}."
    if late.shown < early.shown:
        return f"{fall}, and nvidia-smi shows {size(early.shown - late.shown)} less."
    return (
        f"{fall}, but nvidia-smi still shows {size(late.shown)}: TensorFlow's pool keeps"
        " what is freed, even through `gc.collect()` and `clear_session()`."
    )
