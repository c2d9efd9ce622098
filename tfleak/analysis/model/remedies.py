"""Finds the remedies that the job already applies, so that no fix recommends them."""

from tfleak.analysis.model.process import Process
from tfleak.recording.events import Frame, Remedy
from tfleak.report.fixes import InsertCall, NewCall, Site

# A job may clear its session once at the start and once at the end. More often, it is in a loop.
_MIN_CLEARS = 3


def find_clear_session_call(process: Process) -> Frame | None:
    """Return the line at which the job calls `clear_session` repeatedly, if it does."""
    for repeated in process.repeated_calls:
        if repeated.kind == "clear_session" and repeated.count >= _MIN_CLEARS:
            return repeated.frame
    return None


def clear_session_would_work(process: Process) -> bool:
    """Return whether adding `clear_session` would free models that nothing refers to.

    It does in a TF1 graph and in Keras 3. In eager Keras 2, most of what each model leaves behind
    survives the call. With `gc.collect()` after each model of six dense layers, the call cut that
    from 1.3 MiB to 0.01 MiB on TensorFlow 2.22, but only from 6.1 MiB to 4.6 MiB on 2.15.
    """
    return (process.has_keras_3 or process.graph_grows) and not find_clear_session_call(process)


def clear_session_before(process: Process, site: Site) -> InsertCall:
    """Return the fix that calls `clear_session` before the model at `site` is built."""
    if process.has_keras_3:
        warning = "That resets Keras's dtype policy, so set yours again after it."
    else:
        warning = "That discards the graph, so build its other models and set its seed again."
    return InsertCall(site=site, call=NewCall.CLEAR_SESSION, remark=warning)


def find_gc_call(process: Process) -> Frame | None:
    """Return the line of the job's `gc.collect` call, if several full collections have run."""
    counts = [sample.full_collections or 0 for sample in process.timeline.samples]
    has_run = counts[-1] - counts[0] >= process.policy.fewest_collections
    return find_in_source(process, "gc.collect") if has_run else None


def find_in_source(process: Process, name: str) -> Frame | None:
    """Return the line at which the job's source has the remedy with this name, if it does."""
    for remedy in process.timeline.all(Remedy):
        if remedy.name == name:
            return remedy.frame
    return None


def has_set(process: Process, variable: str, value: str | None = None) -> bool:
    """Return whether an environment variable is set, and to `value` if that is given."""
    found = process.environment.get(variable)
    return found is not None and value in (None, found)


def applied(process: Process) -> list[str]:
    """Return the names of the remedies that the process applies."""
    signs = {
        "gc": find_gc_call(process),
        "clear-session": find_clear_session_call(process),
        "malloc-trim": find_in_source(process, "malloc_trim"),
        "arena-max": has_set(process, "MALLOC_ARENA_MAX"),
        "mmap-threshold": has_set(process, "MALLOC_MMAP_THRESHOLD_"),
        "tcmalloc": "tcmalloc" in process.malloc,
        "jemalloc": "jemalloc" in process.malloc,
    }
    return [name for name, sign in signs.items() if sign]


def describe_useless_calls(process: Process) -> list[str]:
    """Return evidence that the job's own `gc.collect` or `clear_session` did not free a leak."""
    frames = {
        "gc.collect()": find_gc_call(process),
        "clear_session()": find_clear_session_call(process),
    }
    calls = [
        f"`{name}` at {process.locations.line(frame)}" for name, frame in frames.items() if frame
    ]
    if not calls:
        return []
    return [f"The job already calls {' and '.join(calls)}, which did not free this."]
