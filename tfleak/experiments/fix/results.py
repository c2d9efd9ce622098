"""Decides whether a patched job computes what the original does.

Both must have been run with `Options.records_results`. Runs that were cut short are compared over
their common part.
"""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from tfleak.experiments.fix import printed_output
from tfleak.experiments.fix.printed_output import Line, Variation
from tfleak.experiments.rerun import Rerun
from tfleak.recording import digests
from tfleak.recording.digests import BATCH, STEP_RESULT, Record, Snapshot
from tfleak.recording.events import Ended, Exit
from tfleak.session import folders

# A run that got less far than this share of the other says too little about it.
_MIN_COMMON_SHARE = 0.5
_PLURALS = {BATCH: "batches", STEP_RESULT: "step results", "line of output": "lines of output"}


class Agreement(Enum):
    SAME = auto()
    DIFFERENT = auto()
    NOT_REPEATABLE = auto()  # the original differs from itself
    NOTHING_COMPARED = auto()


@dataclass(frozen=True)
class ResultComparison:
    """Whether two runs agree, and a sentence about it that has none of the job's data."""

    agreement: Agreement
    description: str


@dataclass(frozen=True)
class Results:
    """What one run computed and printed, and how it ended."""

    ended: Ended
    ordered: list[Record]  # the batches and step results of the first process's main thread
    unordered: Counter[tuple[str, int]]  # the (kind, digest) of those of all other threads
    snapshots: list[Snapshot]
    lines: list[Line]
    failure: str | None = None  # the error that kept some result from being recorded
    uncaught: str | None = None  # the type of the exception that ended the job

    @property
    def was_stopped(self) -> bool:
        """Return whether tfleak stopped the job at a limit."""
        return self.ended.end == "limit"

    @property
    def was_killed(self) -> bool:
        return self.ended.end == "oom-killed" or self.ended.signal == "SIGKILL"

    @property
    def is_complete(self) -> bool:
        return not (self.was_stopped or self.was_killed)

    @property
    def digest_count(self) -> int:
        return len(self.ordered) + self.unordered.total()


def compare_results(
    original: Rerun, patched: Rerun, repeat: Rerun | None = None
) -> ResultComparison:
    """Compare two runs. `repeat` is a second run of the original, which shows what varies."""
    return compare(read(original), read(patched), read(repeat) if repeat else None)


def read(run: Rerun) -> Results:
    """Read a run's results, leaving out what the job did after it was told to stop."""
    recording = str(run.folder / folders.RECORDING)
    ended = run.recording.last(Ended)
    assert ended
    output = Path(digests.stdout_path(recording)).read_bytes()
    ordered: list[Record] = []
    unordered: Counter[tuple[str, int]] = Counter()
    snapshots: list[Snapshot] = []
    failure = None
    for records in digests.read(recording):
        pauses = [index for index, record in enumerate(records) if record.kind == digests.PAUSE]
        if ended.end == "limit" and pauses:
            output = output[: records[pauses[-1]].value]
            records = records[: pauses[-1]]
        is_first = not (ordered or snapshots)
        for record in records:
            if record.kind == digests.FAILURE:
                failure = record.value
            elif record.kind == digests.VARIABLES and is_first:
                snapshots.append(Snapshot(*record.value))
            elif record.kind in (BATCH, STEP_RESULT):
                if is_first and record.is_main_thread:
                    ordered.append(record)
                else:
                    unordered[record.kind, record.value] += 1
    lines = printed_output.split_lines(output, is_complete=ended.end == "exited")
    exceptions = [found.exception for found in run.recording.all(Exit) if found.exception]
    uncaught = exceptions[0] if exceptions else None
    return Results(ended, ordered, unordered, snapshots, lines, failure, uncaught)


def compare(original: Results, patched: Results, repeat: Results | None = None) -> ResultComparison:
    """Compare results that have been read, as `compare_results` does."""
    variation = Variation()
    if repeat:
        # A line that varies may be a real result, unless the digests show that those are steady.
        if original.digest_count or original.snapshots:
            end_alike = _end_alike(original, repeat)
            variation = Variation.between(original.lines, repeat.lines, end_alike=end_alike)
        difference = _first_difference(original, repeat, variation)
        if difference:
            text = f"Two seeded runs of the original job do not agree: {difference}."
            return ResultComparison(Agreement.NOT_REPEATABLE, text)

    difference = _first_difference(original, patched, variation)
    if difference:
        return ResultComparison(Agreement.DIFFERENT, f"The results change: {difference}.")
    compared = _list_compared(original, patched, variation)
    obstacle = _obstacle(original, patched, compared)
    if obstacle:
        return ResultComparison(Agreement.NOTHING_COMPARED, obstacle)
    text = f"Same {_join(compared)}"
    if not (original.is_complete and patched.is_complete):
        text += ", as far as both runs went"
    varying = sum(map(variation.affects, original.lines))
    if varying:
        text += f", apart from what varies from run to run in {_count(varying, 'line')}"
    return ResultComparison(Agreement.SAME, text + ".")


def _end_alike(first: Results, second: Results) -> bool:
    """Return whether two runs of one program ended at the same point of it."""
    if first.is_complete and second.is_complete:
        return True
    are_at_step_limit = first.ended.limit == second.ended.limit == "steps"
    return are_at_step_limit and 0 < len(first.ordered) == len(second.ordered)


def _first_difference(first: Results, second: Results, variation: Variation) -> str | None:
    """Return a clause that says how two runs differ, or None if they do not."""
    return (
        _ending_difference(first, second)
        or _ordered_difference(first, second)
        or _unordered_difference(first, second)
        or _variable_difference(first, second)
        or _output_difference(first, second, variation)
    )


def _ending_difference(first: Results, second: Results) -> str | None:
    """Compare the endings. The first run may have been killed for the memory that a patch saves."""
    if second.was_stopped or (not first.is_complete and second.ended.exit_code == 0):
        return None
    if _ending(first) != _ending(second):
        return f"the first run {_ending(first)}, and the second {_ending(second)}"
    if first.ended.exit_code and first.uncaught != second.uncaught:
        return "the runs ended with different exceptions"
    return None


def _ending(run: Results) -> str:
    if run.was_stopped:
        return "reached its limit"
    if run.ended.signal:
        return f"died of {run.ended.signal}"
    return f"exited with status {run.ended.exit_code}"


def _ordered_difference(first: Results, second: Results) -> str | None:
    seen: Counter[str] = Counter()
    for one, other in zip(first.ordered, second.ordered, strict=False):
        seen[one.kind] += 1
        if one != other:
            return f"{one.kind} {seen[one.kind]:,} is the first that differs"
    counts = (len(first.ordered), len(second.ordered))
    return _count_difference(first, second, counts, "batches and step results")


def _unordered_difference(first: Results, second: Results) -> str | None:
    if first.unordered - second.unordered and second.unordered - first.unordered:
        return "the batches or step results of other threads or processes differ"
    counts = (first.unordered.total(), second.unordered.total())
    return _count_difference(first, second, counts, "results in other threads or processes")


def _count_difference(
    first: Results, second: Results, counts: tuple[int, int], things: str
) -> str | None:
    """Return a clause if a run has fewer of something, though it went to its own end."""
    in_first, in_second = counts
    shorter = first if in_first < in_second else second
    if in_first == in_second or not shorter.is_complete:
        return None
    return (
        f"the number of {things} is {in_first:,} in the first run and {in_second:,} in the second"
    )


def _variable_difference(first: Results, second: Results) -> str | None:
    for one, other in _common_snapshots(first, second):
        _, differing = _compare_variables(one, other)
        if differing:
            verb = "differs" if differing == 1 else "differ"
            return f"{_count(differing, 'variable')} {verb}{_moment(one, first)}"
    return None


def _common_snapshots(first: Results, second: Results) -> list[tuple[Snapshot, Snapshot]]:
    """Pair the snapshots that were taken at the same point of both runs, earliest first."""
    firsts, seconds = _by_moment(first.snapshots), _by_moment(second.snapshots)
    return [(snapshot, seconds[moment]) for moment, snapshot in firsts.items() if moment in seconds]


def _by_moment(snapshots: list[Snapshot]) -> dict[tuple[int, str, int], Snapshot]:
    seen: Counter[tuple[int, str]] = Counter()
    found = {}
    for snapshot in snapshots:
        key = (snapshot.position, snapshot.occasion)
        seen[key] += 1
        found[(*key, seen[key])] = snapshot
    return found


def _compare_variables(first: Snapshot, second: Snapshot) -> tuple[int, int]:
    """Return how many variables are the same, and how many differ.

    A variable that is alive in only one run is neither, since a patch may free or hoist it.
    """
    if first.created == second.created:
        common = first.digests.keys() & second.digests.keys()
        same = sum(first.digests[number] == second.digests[number] for number in common)
        return same, len(common) - same
    # Their numbers do not correspond. A change leaves each run a value that the other lacks.
    firsts, seconds = Counter(first.digests.values()), Counter(second.digests.values())
    differing = min(len(firsts.keys() - seconds.keys()), len(seconds.keys() - firsts.keys()))
    return (firsts & seconds).total(), differing


def _moment(snapshot: Snapshot, run: Results) -> str:
    """Say when a snapshot was taken, unless that was after the run's last batch and step."""
    if snapshot.position >= len(run.ordered):
        return ""
    if not snapshot.position:
        return " before the first step"
    earlier = run.ordered[: snapshot.position]
    kind = earlier[-1].kind
    return f" at {kind} {sum(record.kind == kind for record in earlier):,}"


def _output_difference(first: Results, second: Results, variation: Variation) -> str | None:
    firsts, seconds = variation.remove_from(first.lines), variation.remove_from(second.lines)
    for (number, one), (_, other) in zip(firsts, seconds, strict=False):
        if one != other:
            return f"line {number:,} of the output is the first that differs"
    return _count_difference(first, second, (len(firsts), len(seconds)), "lines of output")


def _list_compared(first: Results, second: Results, variation: Variation) -> list[str]:
    """Return a phrase for each kind of result that two agreeing runs both have."""
    counts = Counter(record.kind for record in first.ordered[: len(second.ordered)])
    for (kind, _), count in (first.unordered & second.unordered).items():
        counts[kind] += count
    phrases = [_count(counts[kind], kind) for kind in (BATCH, STEP_RESULT) if counts[kind]]
    for one, other in reversed(_common_snapshots(first, second)):
        same, _ = _compare_variables(one, other)
        if same:
            phrases.append(_count(same, "variable") + _moment(one, first))
            break
    lines = min(len(variation.remove_from(run.lines)) for run in (first, second))
    if lines:
        phrases.append(_count(lines, "line of output"))
    return phrases


def _obstacle(original: Results, patched: Results, compared: list[str]) -> str | None:
    """Return why the lack of a difference does not show that the results are the same, or None."""
    failure = original.failure or patched.failure
    if failure:
        return f"The results could not be compared, because tfleak failed to read one ({failure})."
    if not compared:
        return "The runs have no batch, step result, variable or line of output to compare."
    if original.digest_count:
        share = patched.digest_count / original.digest_count
    else:
        share = len(patched.lines) / len(original.lines) if original.lines else 1
    if share < _MIN_COMMON_SHARE and not patched.is_complete:
        return "The patched job was stopped too early for its results to be compared."
    return None


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {_PLURALS.get(noun, noun + 's')}"


def _join(phrases: list[str]) -> str:
    if len(phrases) == 1:
        return phrases[0]
    return f"{', '.join(phrases[:-1])} and {phrases[-1]}"
