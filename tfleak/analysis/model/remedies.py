"""Finds the remedies that the job already applies, so that no fix recommends them."""

from tfleak.analysis.model.process import Process
from tfleak.recording.events import Frame, Remedy


def clears_session(process: Process) -> Frame | None:
    """Return the line at which the job calls `clear_session` repeatedly, if it does."""
    for repeat in process.repeats:
        if repeat.kind == "clear_session" and repeat.count >= process.policy.again_and_again:
            return repeat.frame
    return None


def clear_session_would_work(process: Process) -> bool:
    """Return whether adding `clear_session` would free models that nothing refers to.

    It does in a TF1 graph and in Keras 3. In eager Keras 2, most of what each model leaves behind
    survives the call.
    """
    return (process.has_keras_3 or process.graph_grows) and not clears_session(process)


def advise_clear_session(process: Process) -> str:
    """Return the advice to call `clear_session`, with what else that call discards."""
    advice = "Call `keras.backend.clear_session()` and `gc.collect()` before you make each model."
    if process.has_keras_3:
        return f"{advice} That resets Keras's dtype policy, so set yours again after it."
    return f"{advice} That discards the graph, so build its other models and set its seed again."


def collects(process: Process) -> Frame | None:
    """Return the line of the job's `gc.collect` call, if several full collections have run."""
    counts = [sample.full_collections or 0 for sample in process.timeline.samples]
    has_run = counts[-1] - counts[0] >= process.policy.again_and_again
    return written(process, "gc.collect") if has_run else None


def written(process: Process, name: str) -> Frame | None:
    """Return the line at which the job's source has the remedy with this name, if it does."""
    for remedy in process.timeline.all(Remedy):
        if remedy.name == name:
            return remedy.frame
    return None


def has_set(process: Process, variable: str, value: str | None = None) -> bool:
    """Return whether an environment variable is set, and to `value` if that is given."""
    found = process.variables.get(variable)
    return found is not None and value in (None, found)


def applied(process: Process) -> list[str]:
    """Return the names of the remedies that the process applies."""
    signs = {
        "gc": collects(process),
        "clear-session": clears_session(process),
        "malloc-trim": written(process, "malloc_trim"),
        "arena-max": has_set(process, "MALLOC_ARENA_MAX"),
        "mmap-threshold": has_set(process, "MALLOC_MMAP_THRESHOLD_"),
        "tcmalloc": "tcmalloc" in process.malloc,
        "jemalloc": "jemalloc" in process.malloc,
    }
    return [name for name, sign in signs.items() if sign]


def in_vain(process: Process) -> list[str]:
    """Return evidence that the job's own `gc.collect` or `clear_session` cannot free a leak."""
    frames = {"gc.collect()": collects(process), "clear_session()": clears_session(process)}
    calls = [f"`{name}` at {process.places.line(frame)}" for name, frame in frames.items() if frame]
    if not calls:
        return []
    return [f"The job already calls {' and '.join(calls)}, which cannot free this."]
