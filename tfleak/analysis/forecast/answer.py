"""Decides whether a projection fits its limit, and says so in a sentence."""

from dataclasses import dataclass

from tfleak.analysis.forecast.basis import Basis
from tfleak.analysis.forecast.projection import Projection, Range
from tfleak.analysis.model.phases import CLOCKS
from tfleak.report.words import duration, roughly, size


@dataclass(frozen=True)
class Answer:
    """Whether the job fits on one device. `fits` and `peak` are None where they are unknown."""

    fits: bool | None = None
    summary: str = ""
    peak: Range | None = None


@dataclass(frozen=True)
class Limit:
    """A device's memory limit, with the words that a sentence uses for it."""

    bytes: int | None
    name: str  # follows the size, as "limit" does in "the 8 GiB limit"
    where: str  # follows "Fits", as " on the GPU" does. It is empty if there is only one device

    @property
    def phrase(self) -> str:
        return f"the {size(self.bytes or 0)} {self.name}"


def judge_finished_job(peak: float, limit: Limit) -> Answer:
    """Answer for a job that ran to its end, and whose peak was therefore measured."""
    exactly = Range(peak, peak, peak)
    if not limit.bytes:
        return Answer(peak=exactly)
    peaked = f"the job peaked at {size(peak)}"
    if peak > limit.bytes:
        return Answer(False, f"Will not fit{limit.where}: {peaked}, above {limit.phrase}.", exactly)
    return Answer(True, f"Fits{limit.where}: {peaked} of {limit.phrase}.", exactly)


def judge_projection(projection: Projection, peak: Range, basis: Basis, limit: Limit) -> Answer:
    """Answer for a job whose peak is forecast. It fits only if the whole range of `peak` does."""
    known_peak = peak if basis.has_peak else None
    if not limit.bytes:
        if known_peak is None:
            return Answer()
        return Answer(None, f"It will peak at {_describe_range(peak)}{limit.where}.", peak)

    at_least = known_peak.low if known_peak else projection.certain_peak()
    if at_least > limit.bytes:
        return _judge_excess(projection, known_peak, at_least, basis, limit)

    when = _describe_time_to_limit(projection, limit, basis.unit)
    if known_peak is None:
        if when:
            reached = f"At this rate, {limit.phrase}{limit.where} is reached {when}."
            return Answer(None, f"The job has no known end. {reached}")
        return Answer(None, _cannot_tell(basis, limit) if basis.unknowns else "")

    will_peak = f"it will peak at {_describe_range(peak)}"
    if peak.high > limit.bytes:
        summary = f"May not fit{limit.where}: {will_peak}, against {limit.phrase}."
        if basis.early_end and when:
            summary += f" Unless it ends early, that is reached {when}."
        if basis.pending:
            summary += f" Besides, {basis.pending[0].reason.clause()}."
        return Answer(None, summary, peak)
    if basis.unknowns:
        summary = f"{_cannot_tell(basis, limit)} Apart from that, {will_peak} of {limit.phrase}."
        return Answer(None, summary, peak)
    return Answer(True, f"Fits{limit.where}: {will_peak} of {limit.phrase}.", peak)


def _judge_excess(
    projection: Projection, peak: Range | None, at_least: float, basis: Basis, limit: Limit
) -> Answer:
    """Answer for a job that needs `at_least` bytes to run in full, which is above its limit."""
    assert limit.bytes
    when = _describe_time_to_limit(projection, limit, basis.unit)
    above = f"above {limit.phrase}."
    if when:
        above += f" That is reached {when}."
    needs = _describe_range(peak) if peak else f"at least {size(at_least)}"

    if basis.early_end:
        in_any_case = max(projection.at(basis.early_end.soonest).low, projection.peak)
        if in_any_case <= limit.bytes:
            summary = (
                f"May not fit{limit.where}: {basis.early_end.loop} can end early. If it does not,"
                f" it needs {needs}, {above}"
            )
            return Answer(None, summary, peak)
        needs = f"at least {size(min(in_any_case, at_least))}"
    return Answer(False, f"Will not fit{limit.where}: it needs {needs}, {above}", peak)


def judge_job_that_ran_out(
    projected: Answer, known_need: float, is_other_machine: bool, where: str
) -> Answer:
    """Correct the `projected` answer for a job that ran out of memory.

    Unless its growth takes it past the bytes that it is known to have needed, there is no telling
    how much more it wanted.
    `is_other_machine` means that the question is about a given limit, and not the one that it hit.
    """
    peak = projected.peak
    is_explained = peak is not None and peak.low > known_need
    if is_other_machine:
        if is_explained or projected.fits is False:
            return projected
        return Answer(None, "Can't tell if it fits there, as it ran out of memory here first.")
    if peak and is_explained:
        summary = f"It did not fit{where}. To finish, it needs {_describe_range(peak)}."
        return Answer(False, summary, peak)
    return Answer(False, f"It did not fit{where}.")


def _cannot_tell(basis: Basis, limit: Limit) -> str:
    return f"Can't tell if it fits{limit.where}, as {basis.unknowns[0].clause()}."


def _describe_range(peak: Range) -> str:
    return f"about {size(peak.likely)} ({size(peak.low)} to {size(peak.high)})"


def _describe_time_to_limit(projection: Projection, limit: Limit, unit: str) -> str:
    """Return a phrase such as "near epoch 40, in about 3 hours", or "" if that is unknown."""
    progress = projection.progress
    if progress is None or not limit.bytes or projection.peak >= limit.bytes:
        return ""
    ahead = projection.distance_to(limit.bytes)
    if ahead is None:
        return ""

    parts = []
    count = 0 if unit in CLOCKS else round(projection.count_at(unit, ahead))
    if count:
        parts.append(f"near {unit} {roughly(count):,}")
    pace = progress.pace("second")
    if pace:
        parts.append(f"in about {duration(ahead * pace)}")
    return ", ".join(parts)
