"""Shortens a report until its text fits in a ticket, such as a GitHub issue.

It removes parts of the Report and renders it again. Cutting the rendered text could break markup.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from tfleak.render import peaks, wording
from tfleak.render.wording import map_strings
from tfleak.report import Report, StageRow
from tfleak.report.notes import Remark
from tfleak.report.words import counted

# GitHub accepts 65,536 characters. The rest is left for the user's own words.
_MAX_LENGTH = 60_000

Row = TypeVar("Row")


class _Limits(NamedTuple):
    """The most that a shortened report may have of each thing."""

    characters: int  # in a string
    items: int  # in a list of strings
    rows: int  # in a table


# Each is tried only if those before it left the report too long.
_LIMITS = (
    _Limits(characters=1500, items=40, rows=16),
    _Limits(characters=600, items=12, rows=4),
    _Limits(characters=200, items=6, rows=1),
    _Limits(characters=60, items=3, rows=1),
    _Limits(characters=20, items=1, rows=1),
)


class _RowKind(NamedTuple):
    """A kind of row that can be left out of a report."""

    noun: str
    count_rows: Callable[[Report], int]
    keep_rows: Callable[[Report, int], Report]  # returns a copy with only that many


def render_within_limit(report: Report, render: Callable[[Report], str]) -> str:
    """Render the report, leaving out as little as is needed for the text to fit in a ticket."""
    text = render(report)
    shorter_reports = _shorter_reports(replace(report, history=None))
    while _submitted_length(text) > _MAX_LENGTH:
        text = render(next(shorter_reports))
    return text


def _submitted_length(text: str) -> int:
    """Return an upper bound on the length that a web form counts. It sends a newline as CRLF."""
    return len(text.encode()) + text.count("\n")


def _shorter_reports(original: Report) -> Iterator[Report]:
    """Yield ever shorter copies of the report, each with a notice of what was left out."""
    report = original
    is_clipped = False
    for limits in _LIMITS:
        clipped = _clip_strings(report, limits)
        if clipped != report:
            is_clipped = True
        report = clipped
        yield _add_notice(report, original, is_clipped)
        for kind in _ROW_KINDS:
            while kind.count_rows(report) > limits.rows:
                half = kind.count_rows(report) // 2
                report = kind.keep_rows(report, max(half, limits.rows))
                yield _add_notice(report, original, is_clipped)


def _clip_strings(report: Report, limits: _Limits) -> Report:
    def clip(text: str) -> str:
        if len(text) <= limits.characters:
            return text
        return text[: limits.characters - 3] + "..."

    environment = dict(list(report.environment.items())[: 5 * limits.items])
    return map_strings(replace(report, environment=environment), clip, limits.items)


def _add_notice(report: Report, original: Report, is_clipped: bool) -> Report:
    omitted = []
    for kind in _ROW_KINDS:
        missing = kind.count_rows(original) - kind.count_rows(report)
        if missing:
            omitted.append(counted(missing, kind.noun))
    if is_clipped:
        omitted.append("the ends of long texts and lists")
    notice = f"Left out to fit a ticket: {', '.join(omitted)}. `report.json` has everything."
    return replace(report, details=[*report.details, Remark(notice)])


def _top_rows(rows: Sequence[Row], count: int, sort_key: Callable[[Row], Any]) -> list[Row]:
    """Return the `count` rows that sort first, in their original order."""
    ranked = sorted(range(len(rows)), key=lambda index: sort_key(rows[index]))
    return [rows[index] for index in sorted(ranked[:count])]


def _keep_stages(report: Report, count: int) -> Report:
    """Drop whole pipelines, least important first, then the smallest stages of the next one."""
    priority = {}
    for index, stages in enumerate(wording.pipelines_by_priority(report).values()):
        priority[wording.pipeline_key(stages[0])] = index

    def sort_key(stage: StageRow) -> tuple[int, bool, int]:
        return priority[wording.pipeline_key(stage)], not stage.grows, -(stage.peak_bytes or 0)

    return replace(report, stages=_top_rows(report.stages, count, sort_key))


def _keep_lines(report: Report, count: int) -> Report:
    kept = _top_rows(report.lines, count, lambda row: (not row.grows, -row.peak_bytes))
    return replace(report, lines=kept)


def _keep_ranks(report: Report, count: int) -> Report:
    return replace(report, ranks=_top_rows(report.ranks, count, lambda row: not row.differs))


def _keep_gpus(report: Report, count: int) -> Report:
    return replace(report, gpus=wording.gpus_by_priority(report)[:count])


def _keep_peaks(report: Report, count: int) -> Report:
    return replace(report, peaks=report.peaks[:count])


def _count_threads(report: Report) -> int:
    return len(report.stall.threads) if report.stall else 0


def _keep_threads(report: Report, count: int) -> Report:
    if report.stall is None:
        return report
    return replace(report, stall=replace(report.stall, threads=report.stall.threads[:count]))


def _keep_last_holders(report: Report, count: int) -> Report:
    return replace(report, last_holders=report.last_holders[:count])


def _keep_changes(report: Report, count: int) -> Report:
    return replace(report, run=replace(report.run, changes=report.run.changes[:count]))


def _keep_trials(report: Report, count: int) -> Report:
    return replace(report, trials=report.trials[:count])


def _keep_findings(report: Report, count: int) -> Report:
    return replace(report, findings=report.findings[:count])


# The least important come first, and are the first to be left out.
_ROW_KINDS = (
    _RowKind("GPU", lambda report: len(wording.relevant_gpus(report)), _keep_gpus),
    _RowKind("peak", lambda report: len(peaks.relevant_peaks(report)), _keep_peaks),
    _RowKind("rank", lambda report: len(report.ranks), _keep_ranks),
    _RowKind("line", lambda report: len(report.lines), _keep_lines),
    _RowKind("thread", _count_threads, _keep_threads),
    _RowKind("stage", lambda report: len(report.stages), _keep_stages),
    _RowKind("last holder", lambda report: len(report.last_holders), _keep_last_holders),
    _RowKind("tried change", lambda report: len(report.run.changes), _keep_changes),
    _RowKind("trial", lambda report: len(report.trials), _keep_trials),
    _RowKind("finding", lambda report: len(report.findings), _keep_findings),
)
