"""The remedies that the job already applies, so that no fix recommends them."""

from tfleak.analysis.model.process import Process
from tfleak.recording.events import Frame, Remedy


def clears_session(process: Process) -> Frame | None:
    repeated = (r for r in process.repeats if r.count >= process.policy.again_and_again)
    return next((r.frame for r in repeated if r.kind == "clear_session"), None)


def clear_session_would_work(process: Process) -> bool:
    """For models that nothing refers to. It does in a TF1 graph and in Keras 3. In eager Keras 2,
    most of what each model leaves behind outlasts it."""
    return (process.has_keras_3 or process.graph_grows) and not clears_session(process)


def advise_clear_session(process: Process) -> str:
    """Return the advice to call `clear_session`, with what else that call discards."""
    advice = "Call `keras.backend.clear_session()` and `gc.collect()` before you make each model."
    if process.has_keras_3:
        return f"{advice} That resets Keras's dtype policy, so set yours again after it."
    return f"{advice} That discards the graph, so build its other models and set its seed again."


def collects(process: Process) -> Frame | None:
    counts = [sample.full_collections or 0 for sample in process.timeline.samples]
    has_run = counts[-1] - counts[0] >= process.policy.again_and_again
    return written(process, "gc.collect") if has_run else None


def written(process: Process, name: str) -> Frame | None:
    return next((each.frame for each in process.timeline.all(Remedy) if each.name == name), None)


def has_set(process: Process, variable: str, value: str | None = None) -> bool:
    found = process.variables.get(variable)
    return found is not None and value in (None, found)


def applied(process: Process) -> list[str]:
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
    """Evidence for a leak that neither of the folk remedies frees."""
    applied = {"gc.collect()": collects(process), "clear_session()": clears_session(process)}
    calls = [f"`{name}` at {process.places.line(at)}" for name, at in applied.items() if at]
    return (
        [f"The job already calls {' and '.join(calls)}, which cannot free this."] if calls else []
    )
