"""Writes the answer to each family's question, using only the figures that its runs measured."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tfleak.experiments.scenarios.results import Result
from tfleak.report.words import MIB, size

# The arrays count as off the GPU once this share of the bytes that they take there is gone.
_FREED_SHARE = 0.5


@dataclass(frozen=True)
class _Runs:
    """A family's successful results by variant name. Any other name raises KeyError."""

    results: Mapping[str, Result]
    data: float  # the size of the scripts' data in bytes

    def __getitem__(self, name: str) -> Result:
        return self.results[name]

    def late(self, name: str) -> int:
        """Return the bytes that a variant had added to the process late in its run."""
        return self[name].added_late or 0

    def peak(self, name: str) -> int:
        """Return the bytes that a variant had added to the process at its peak."""
        return self[name].added_at_peak or 0

    def size_and_ratio(self, added: float) -> str:
        """Format a size together with its ratio to the size of the data."""
        return f"{size(added)} ({added / self.data:.1f} times the data)"

    def seconds(self, name: str) -> float:
        return self[name].seconds_per_epoch or 0

    def growth(self, name: str) -> str:
        """Return a verb phrase that says whether a variant leaks, and how fast."""
        finding = self[name].finding
        if finding and finding.growth:
            return f"leaks {size(finding.growth.bytes)} per {finding.growth.per}"
        if finding or self[name].is_clean:
            return "does not leak"
        return "was too short to judge"

    def holds(self, name: str) -> str:
        """Return a verb phrase that says how much memory a variant holds or leaks."""
        finding = self[name].finding
        if not finding:
            return f"adds only {size(self.late(name))} in all"
        if finding.growth:
            return self.growth(name)
        return f"holds {size(self[name].held)}"

    def leaks(self, name: str) -> bool:
        return self[name].report.verdict == "leak"


def lesson(family: str, results: Sequence[Result], size_mib: float) -> list[str]:
    """Return a family's answer, up to the first sentence that needs a variant that did not run."""
    runs = _Runs({result.variant.name: result for result in results if result.ran}, size_mib * MIB)
    sentences = []
    try:
        for sentence in _LESSONS[family](runs):
            sentences.append(sentence)
    except KeyError as missing:
        sentences.append(f"No more can be said without a run of {missing.args[0]}.")
    return sentences


# There is one function for each family, with its name. It yields the sentences of the answer.


def _reinit(runs: _Runs) -> Iterator[str]:
    why = ": the graph keeps every array as a constant" if runs.leaks("rebuild") else ""
    yield (
        f"With {size(runs.data)} of new data, rebuilding the iterator"
        f" {runs.growth('rebuild')}{why}."
    )
    no_cure = ", so that is no cure" if runs.leaks("rebuild-and-collect") else ""
    yield f"With `del` and `gc.collect()` it {runs.growth('rebuild-and-collect')}{no_cure}."
    clean = []
    for name, result in runs.results.items():
        if not result.variant.is_trap and result.is_clean:
            clean.append(name)
    if clean:
        fastest, smallest = min(clean, key=runs.seconds), min(clean, key=runs.peak)
        yield (
            f"These stay flat: {', '.join(clean)}. The fastest is {fastest}"
            f" ({runs.seconds(fastest):.2f} s an epoch, against {runs.seconds('rebuild'):.2f} s),"
            f" and the smallest is {smallest} ({size(runs.peak(smallest))} at its peak)."
        )


def _feeding(runs: _Runs) -> Iterator[str]:
    smallest = min(("constant", "placeholder", "variable", "repeat"), key=runs.late)
    yield (
        f"As a constant, the array costs {runs.size_and_ratio(runs.late('constant'))}, and"
        f" {size(runs.peak('constant'))} at the peak. Fed to a placeholder it costs"
        f" {runs.size_and_ratio(runs.late('placeholder'))}. The least is {smallest}, with"
        f" {runs.size_and_ratio(runs.late(smallest))}."
    )
    yield (
        f"As a constant, strings cost {runs.size_and_ratio(runs.late('strings-constant'))};"
        f" fed, they cost {runs.size_and_ratio(runs.late('strings-placeholder'))}."
    )
    for kind, prefix in (("numbers", ""), ("strings", "strings-")):
        fed, once = runs.seconds(prefix + "placeholder"), runs.seconds(prefix + "repeat")
        cost = f"costs {(fed - once) * 1000:.0f} ms" if fed > 1.1 * once else "costs no clear time"
        yield (
            f"Feeding {kind} again in each epoch {cost}: {fed:.3f} s an epoch, against"
            f" {once:.3f} s with `repeat()`."
        )
    if runs["repeat"].losses == runs["placeholder"].losses:
        yield (
            f"With `repeat()` there is still a loss for each of the {runs['repeat'].losses} epochs:"
            " count the steps of one pass, in place of waiting for OutOfRangeError."
        )


def _tensor_slices(runs: _Runs) -> Iterator[str]:
    report = runs["arrays"].report
    data = 1.25 * runs.data  # the training and validation arrays together
    stage_peaks = sorted((row.peak_bytes or 0 for row in report.stages), reverse=True)
    copy = sum(stage_peaks[:2])  # the sources of the training data and of the validation data
    sentence = (
        f"{size(data)} of training and validation arrays add {size(runs.peak('arrays'))} at the"
        f" peak, {runs.peak('arrays') / data:.1f} times their size. You have the arrays, and"
        f" from_tensor_slices keeps a copy of {size(copy)}."
    )
    rest = runs.peak("arrays") - data - copy
    if rest > data / 2:
        slack = report.memory.growth.allocator_slack if report.memory else None
        if (slack or 0) < rest / 2:
            why = "passing copies, made as the dataset and its first iterator are built"
        else:
            why = "freed copies that the allocator keeps"
        sentence += f" The other {size(rest)} is mostly {why}."
    yield sentence

    freed_by_arrays = runs.late("arrays") - runs.late("delete-arrays")
    freed_by_all = runs.late("arrays") - runs.late("delete-all")
    if freed_by_all - freed_by_arrays > data / 4:
        more = f"Deleting the datasets too frees {size(freed_by_all)}"
    else:
        more = "Deleting the datasets too gives no more back to the system"
    yield (
        "`del` of the arrays, `gc.collect()` and `clear_session()` free"
        f" {size(max(freed_by_arrays, 0))}. {more}. Neither lowers the peak of training."
    )
    yield (
        f"The flat_map workaround {runs.holds('flat-map')}. Pinned to the CPU, the dataset"
        f" {runs.holds('pinned-to-cpu')}: that only keeps the copy off a GPU."
    )
    memory = runs["memmap"].report.memory
    droppable = f", of which the kernel can drop {size(memory.growth.files)}" if memory else ""
    yield (
        f"A generator makes no copy, and the job peaks at {size(runs.peak('generator'))}. Over a"
        f" memmap it peaks at {size(runs.peak('memmap'))}{droppable}."
    )


def _cache_prefetch(runs: _Runs) -> Iterator[str]:
    def stage_peak(name: str, stage: str) -> str:
        rows = runs[name].report.stages
        return size(max((row.peak_bytes or 0 for row in rows if row.name == stage), default=0))

    yield (
        f"A cache holds {stage_peak('cache-after-map', 'cache')} after the map that enlarges the"
        f" images, {stage_peak('cache-before-map', 'cache')} before it, and"
        f" {stage_peak('cache-to-file', 'cache')} as a file. Epochs take"
        f" {runs.seconds('cache-after-map'):.2f}, {runs.seconds('cache-before-map'):.2f} and"
        f" {runs.seconds('cache-to-file'):.2f} s."
    )
    yield f"After `repeat()`, the cache {runs.growth('cache-after-repeat')}."
    yield (
        f"A prefetch holds {stage_peak('prefetch-one', 'prefetch')} for one batch,"
        f" {stage_peak('prefetch-many', 'prefetch')} for a whole epoch, and"
        f" {stage_peak('prefetch-autotune', 'prefetch')} with AUTOTUNE. Epochs take"
        f" {runs.seconds('prefetch-one'):.2f}, {runs.seconds('prefetch-many'):.2f} and"
        f" {runs.seconds('prefetch-autotune'):.2f} s."
    )


def _records(runs: _Runs) -> Iterator[str]:
    def in_memory(name: str) -> str:
        count = runs[name].in_flight
        held = size(sum(row.peak_bytes or 0 for row in runs[name].report.stages))
        return held if count is None else f"{count:,} records ({held})"

    yield (
        f"The files have {size(runs.data)}, but only what the buffers hold is in memory. Shuffled"
        f" raw and decoded afterwards, that is {in_memory('shuffle-raw')}."
    )
    yield f"With the same shuffle after decoding, it is {in_memory('shuffle-decoded')}."
    yield (
        "After `batch`, a buffer counts batches: the same shuffle there makes it"
        f" {in_memory('shuffle-batches')}, and a long prefetch {in_memory('prefetch-batches')}."
    )


def _episodes(runs: _Runs) -> Iterator[str]:
    yield (
        f"The buffer has room for {size(runs.data)} of frames. Cut by `from_tensor_slices`, they"
        f" add {runs.size_and_ratio(runs.peak('slices'))} to the process."
    )
    yield f"After `tf.identity`, they add {runs.size_and_ratio(runs.peak('identity'))}."
    yield (
        "Cut by `from_tensors(episode).unbatch()`, which copies them, they add"
        f" {runs.size_and_ratio(runs.peak('unbatch'))}."
    )


def _stale_samples(runs: _Runs) -> Iterator[str]:
    def stale(name: str) -> int:
        return runs[name].stale_samples or 0

    yield f"With `batch(32).prefetch(4)`, {stale('prefetch')} stale samples arrived."
    flows = runs["no-prefetch"].report.in_flight
    is_injected = any(stage.added_by == "TensorFlow" for flow in flows for stage in flow.stages)
    why = ", because TensorFlow adds a prefetch of its own" if is_injected else ""
    yield f"With no `prefetch` call, {stale('no-prefetch') or 'none'} did{why}."
    yield (
        f"With `inject_prefetch = False`, {stale('no-injection') or 'none'} did. With a new"
        f" iterator after the change, {stale('new-iterator') or 'none'} did, and the prefetch can"
        " stay."
    )


def _retracing(runs: _Runs) -> Iterator[str]:
    why = ""
    if runs.leaks("python-number"):
        why = ": each new value is traced, and each trace is kept"
    yield f"Given a Python number, the function {runs.growth('python-number')}{why}."
    yield (
        f"Given a tensor, it {runs.growth('tensor')}, and an epoch takes"
        f" {runs.seconds('tensor'):.3f} s in place of {runs.seconds('python-number'):.3f} s."
    )


def _keras_loop(runs: _Runs) -> Iterator[str]:
    yield f"A search that keeps its models {runs.growth('keep-models')}."
    why = ": it cannot free a model that you refer to" if runs.leaks("clear-session") else ""
    yield f"With `clear_session()` it {runs.growth('clear-session')}{why}."
    yield (
        f"Resetting one model {runs.growth('reuse-model')}, and a round takes"
        f" {runs.seconds('reuse-model'):.2f} s in place of {runs.seconds('keep-models'):.2f} s."
    )


def _serving(runs: _Runs) -> Iterator[str]:
    yield f"A server that keeps every answer of {size(runs.data)} {runs.growth('answer-log')}."
    why = ", as its function is traced for each" if runs.leaks("any-length") else ""
    yield f"One that takes requests of any length {runs.growth('any-length')}{why}."
    yield f"With a `deque(maxlen=4)` and an `input_signature`, it {runs.growth('bounded')}."


def _allocator(runs: _Runs) -> Iterator[str]:
    kept = runs["fragmented"].report.verdict == "allocator"
    why = ": malloc cannot give back the gaps between blocks that are still in use" if kept else ""
    yield (
        f"After {size(runs.data)} of arrays are freed, the process is still"
        f" {size(runs.late('fragmented'))} larger than at its start{why}."
    )
    yield f"After `malloc_trim(0)`, it is {size(runs.late('trimmed'))} larger."


_LESSONS: dict[str, Callable[[_Runs], Iterator[str]]] = {
    "reinit": _reinit,
    "feeding": _feeding,
    "tensor-slices": _tensor_slices,
    "cache-prefetch": _cache_prefetch,
    "records": _records,
    "episodes": _episodes,
    "stale-samples": _stale_samples,
    "retracing": _retracing,
    "keras-loop": _keras_loop,
    "serving": _serving,
    "allocator": _allocator,
}


def gpu_lesson(results: Sequence[Result]) -> list[str]:
    """Return a sentence for each tensor-slices variant that was measured on a GPU."""
    runs = {}
    for result in results:
        if result.ran and result.gpu_early.live is not None and result.gpu_late.live is not None:
            runs[result.variant.name] = result
    if "arrays" not in runs:
        return []
    return list(_gpu_sentences(runs))


def _gpu_sentences(runs: dict[str, Result]) -> Iterator[str]:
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
