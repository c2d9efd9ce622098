"""Finds the largest buffer or batch size at which a job fits under a memory limit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tfleak.experiments.compare import NOISE_BYTES
from tfleak.experiments.fix.testing import Attempt, Tester
from tfleak.experiments.rerun import Rerun, exited_normally
from tfleak.patches.candidate import Candidate
from tfleak.patches.pipelines.sizes import resized
from tfleak.patches.program import Program
from tfleak.report import Report
from tfleak.report.fixes import Site
from tfleak.source.document import CannotEdit

# The stages whose buffers can be lowered, the least harmful first.
BUFFERS = ("prefetch", "shuffle")

# Two runs of one job differ, so a size is chosen to need about this share of the limit, and is
# accepted up to the second.
_TARGET_SHARE = 0.95
_FULLEST_SHARE = 0.98
_MAX_RUNS = 4  # for each size
_SAME_SIZE_SHARE = 0.1  # a size this close to one that was tried would show nothing new
_SMALLEST_SHUFFLE_SHARE = 0.01  # of its length. Below this, a shuffle hardly mixes anything
_SIGNIFICANT_DIGITS = 2


@dataclass(frozen=True)
class AdjustableSize:
    """A size argument of the job's that its memory depends on."""

    sites: Sequence[Site]  # the calls that have it
    size: int
    smallest: int
    bytes_each: float | None  # what one more would cost, if that is known without a rerun

    @property
    def name(self) -> str:
        return self.sites[0].name

    @property
    def most_saved(self) -> float:
        return (self.size - self.smallest) * (self.bytes_each or 0)


def need(report: Report) -> int:
    """Return the memory that the whole job needs: its forecast peak, or else the measured one."""
    forecast = report.forecast.peak_host_bytes if report.forecast else None
    return max(forecast or 0, report.run.peak_host_bytes or 0)


def excess(report: Report, limit: int) -> float:
    """Return the bytes that a job should lose to fit safely."""
    return need(report) - _TARGET_SHARE * limit


def fits(report: Report, limit: int) -> bool:
    """Return whether nothing that is known takes the job over the limit."""
    return need(report) <= limit and not grows_without_end(report)


def grows_without_end(report: Report) -> bool:
    """Return whether a job leaked until it was stopped, and has no planned end to forecast."""
    leaks = any(finding.growth and finding.device == "host" for finding in report.findings)
    has_forecast = report.forecast is not None and report.forecast.peak_host_bytes is not None
    return leaks and not exited_normally(report) and not has_forecast


def buffer_sizes(run: Rerun, program: Program) -> list[AdjustableSize]:
    """Return the large buffers that the job's own code sizes, the least harmful to lower first."""
    found = []
    for row in run.report.stages:
        if row.name not in BUFFERS or row.added_by or row.device != "host":
            continue
        if not row.peak_bytes or not row.peak_elements:
            continue
        bytes_each = row.peak_bytes / row.peak_elements
        full_bytes = max(row.ceiling_bytes or 0, row.peak_bytes)
        length = round(full_bytes / bytes_each)
        smallest = 1
        if row.name == "shuffle":
            smallest = max(round(_SMALLEST_SHUFFLE_SHARE * length), 2)
        size = AdjustableSize([Site(row.file, row.line, row.name)], length, smallest, bytes_each)
        if size.most_saved >= NOISE_BYTES and _can_edit(size, program):
            found.append(size)
    return sorted(found, key=lambda size: (BUFFERS.index(size.name), -size.most_saved))


def batch_size(run: Rerun, program: Program) -> AdjustableSize | None:
    """Return the job's batch size, if its own code sets one above 1."""
    sizing = run.analysis.batch_sizing()
    if sizing is None or sizing.batch.size == 1:
        return None
    sites = [Site(frame.file, frame.line, name) for name, frame in sizing.batch.calls]
    size = AdjustableSize(sites, sizing.batch.size, smallest=1, bytes_each=None)
    return size if _can_edit(size, program) else None


def lower(size: AdjustableSize, tester: Tester, limit: int) -> Attempt | None:
    """Return the attempt at the largest value that fits or, if none does, at the smallest tried.

    Return None if lowering the size fails or saves nothing.
    """
    needs = {size.size: need(tester.current.run.report)}
    attempts: dict[int, Attempt] = {}
    for _ in range(_MAX_RUNS):
        value = next_value(size, needs, limit)
        if value is None:
            break
        attempt = tester.attempt(_candidate(size, tester.current.version.program, value))
        if tester.why_it_failed(attempt):
            break
        attempts[value] = attempt
        needs[value] = need(attempt.run.report)
    fitting = [value for value in attempts if needs[value] <= _FULLEST_SHARE * limit]
    if fitting:
        return attempts[max(fitting)]
    if attempts and needs[size.size] - needs[min(attempts)] >= NOISE_BYTES:
        return attempts[min(attempts)]
    return None


def next_value(size: AdjustableSize, needs: dict[int, int], limit: int) -> int | None:
    """Return the value to try next, given the need at each so far, or None if there is no better.

    It is where a straight line through the two nearest measurements meets the target.
    """
    too_large = min(value for value in needs if needs[value] > _FULLEST_SHARE * limit)
    fitting = [value for value in needs if value < too_large]
    other = max(fitting, default=size.size)
    if other == too_large:  # only the job's own size has run
        slope = size.bytes_each
    else:
        slope = (needs[too_large] - needs[other]) / (too_large - other)

    if slope is None:
        ideal = too_large / 2
    elif slope <= 0:
        return None
    else:
        ideal = too_large - (needs[too_large] - _TARGET_SHARE * limit) / slope
    value = max(_round_down(ideal), size.smallest)
    if value >= too_large or any(value <= (1 + _SAME_SIZE_SHARE) * one for one in fitting):
        return None
    return value


def _round_down(value: float) -> int:
    """Return a number that a person would write, such as 4,300 for 4,371."""
    whole = max(int(value), 0)
    unit: int = 10 ** max(len(str(whole)) - _SIGNIFICANT_DIGITS, 0)
    return whole // unit * unit


def _candidate(size: AdjustableSize, program: Program, value: int) -> Candidate:
    """Return one candidate that sets the size in each of its calls."""
    # An edit may join lines, so the last call is changed first.
    parts = []
    edited = program
    for site in sorted(size.sites, key=lambda site: site.line or 0, reverse=True):
        parts.append(resized(edited, site, value))
        edited = edited.with_texts(parts[-1].texts)
    summary = " ".join(part.summary for part in reversed(parts))
    return replace(parts[-1], summary=summary, texts=edited.changes_from(program))


def _can_edit(size: AdjustableSize, program: Program) -> bool:
    try:
        _candidate(size, program, size.smallest)
    except CannotEdit:
        return False
    return True
