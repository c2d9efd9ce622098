"""The sections of the full report, in order.

Markdown, plain text and the verbose terminal report share them, and differ only in their `Style`.
"""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tfleak.render import peaks, tables, wording
from tfleak.report import Finding, InFlight, Report, StageRow
from tfleak.report.fixes import are_alike
from tfleak.report.words import MIB, counted


@dataclass(frozen=True)
class Style:
    """The functions with which an output format writes each kind of block."""

    heading: Callable[[int, str], str]
    plain: Callable[[str], str]
    prose: Callable[[str], str]  # sentences, with code in backticks
    code: Callable[[str], str]
    bold: Callable[[str], str]
    bullets: Callable[[Sequence[str]], str]
    table: Callable[[tables.Table], str]


def answer_blocks(report: Report, style: Style) -> Iterator[str]:
    """Yield the blocks that follow the headline: the opening, findings, trials and remarks."""
    yield from map(style.prose, wording.opening_lines(report))
    for index, finding in enumerate(report.findings):
        yield from _finding(finding, report.findings[:index], style)
    if report.patch_trials:
        yield style.heading(2, "Tested with tfleak fix")
        yield style.bullets(report.patch_trials)
    if report.trials:
        yield style.heading(2, "Tried with tfleak verify")
        yield style.bullets([trial.text for trial in report.trials])
    if remarks := wording.remark_lines(report):
        yield style.heading(2, "Also seen")
        yield style.bullets(remarks)


def measurement_blocks(report: Report, style: Style) -> Iterator[str]:
    """Yield the blocks that follow the answer: what was measured, the run and the notes."""
    for section in (_forecast, _peaks, _last_moment, _ranks, _pipelines, _memory, _gpus):
        yield from section(report, style)
    yield style.heading(2, "Run")
    if report.run.command:
        yield f"Command: {style.code(shlex.join(report.run.command))}"
    yield style.table(tables.run(report))
    if report.notes:
        yield style.heading(2, "Notes")
        yield style.bullets([str(note) for note in report.notes])


def _finding(finding: Finding, earlier: Sequence[Finding], style: Style) -> Iterator[str]:
    """Yield the blocks of one finding: its title, line, evidence, fix and native stack."""
    title = f"{len(earlier) + 1}. {finding.verdict.capitalize()}"
    if earlier or finding.growth:
        title += f": {wording.finding_title(finding)}"
    else:  # The headline has just given its summary.
        title += f": {finding.kind}{wording.finding_qualifiers(finding)}"
    yield style.heading(2, title)
    where = wording.location(finding)
    if where:
        callers = "".join(f", called from {style.code(caller)}" for caller in finding.called_from)
        yield f"At {style.code(where)}{callers}:"
    if finding.source:
        yield _verbatim([finding.source])
    if finding.library_path:
        yield wording.LIBRARY_PATH_TITLE
        yield _verbatim(wording.library_path_lines(finding))
    yield style.bullets(finding.evidence)
    yield f"{style.bold('Fix:')} {style.prose(_fix_text(finding, earlier))}"
    if finding.native_stack:
        yield wording.NATIVE_STACK_TITLE
        yield _verbatim(wording.native_stack_lines(finding))


def _fix_text(finding: Finding, earlier: Sequence[Finding]) -> str:
    """Return the finding's fix, or refer to an earlier finding that has the same one."""
    for number, other in enumerate(earlier, start=1):
        if are_alike(finding.fixes, other.fixes):
            return f"the same as for finding {number}."
    return finding.fix


def _verbatim(lines: Sequence[str]) -> str:
    """Indent the lines as a code block."""
    return "\n".join(f"    {wording.printable(line)}" for line in lines)


def _forecast(report: Report, style: Style) -> Iterator[str]:
    if assumptions := wording.forecast_assumptions(report):
        yield style.heading(2, "What the forecast assumes")
        yield style.bullets(assumptions)
    if report.forecast and report.forecast.batches:
        yield style.heading(2, "Batch sizes")
        yield style.table(tables.batches(report.forecast))


def _peaks(report: Report, style: Style) -> Iterator[str]:
    for number, peak in enumerate(peaks.relevant_peaks(report)):
        yield style.heading(2, peaks.title(report, peak))
        yield style.plain(wording.paragraph(peaks.summary(peak), peaks.footnote(peak)))
        yield style.table(peaks.table(peak))
        if number == 0:
            yield style.plain(peaks.ABOUT)
        if advice := peaks.advice(peak):
            yield "To lower it:"
            yield style.bullets(advice)


def _last_moment(report: Report, style: Style) -> Iterator[str]:
    if report.last_holders:
        yield style.heading(2, wording.last_holders_title(report))
        yield style.table(tables.last_holders(report))
    if report.stall and report.stall.threads:
        yield style.heading(2, "Where it was stuck")
        for thread in report.stall.threads:
            yield style.plain(wording.thread_title(thread))
            yield _verbatim(thread.stack)


def _ranks(report: Report, style: Style) -> Iterator[str]:
    if report.ranks:
        yield style.heading(2, "Ranks")
        yield style.table(tables.ranks(report.ranks))
    if report.ranks and report.shown_rank is not None:
        yield f"The pipelines, lines and run below are those of rank {report.shown_rank}."


def _pipelines(report: Report, style: Style) -> Iterator[str]:
    if report.stages:
        yield style.heading(2, "Pipelines")
        caption = "Each stage is shown at its peak."
        if wording.has_estimates(report.stages):
            caption += f" {wording.ESTIMATE_LEGEND}"
        yield style.plain(caption)
    in_flight_by_pipeline = wording.in_flight_by_pipeline(report)
    left_out = 0
    first_with_advice: dict[str | None, InFlight] = {}  # Exact repeats of advice are dropped.
    for label, stages in wording.pipelines(report).items():
        in_flight = in_flight_by_pipeline.get(wording.pipeline_key(stages[0]))
        if _is_library_detail(stages) and not in_flight:
            left_out += 1
            continue
        yield style.heading(3, label)
        yield style.table(tables.stages(stages))
        if in_flight:
            is_first = first_with_advice.setdefault(in_flight.flush, in_flight) is in_flight
            yield style.prose(wording.in_flight_text(in_flight) if is_first else in_flight.summary)
    if left_out:
        pipelines = counted(left_out, "small pipeline")
        yield style.prose(f"`report.json` also has {pipelines} that a library built.")


def _is_library_detail(stages: Sequence[StageRow]) -> bool:
    """Return whether a library built all of a pipeline, and it is known to hold next to nothing."""
    for stage in stages:
        if not stage.added_by or stage.peak_bytes is None or stage.peak_bytes >= MIB:
            return False
    return True


def _memory(report: Report, style: Style) -> Iterator[str]:
    if report.lines:
        yield style.heading(2, "Lines of your code")
        yield tables.ABOUT_LINES
        yield style.table(tables.lines(report))
    if report.memory:
        yield style.heading(2, "Where the memory is")
        yield style.table(tables.memory(report))
        yield style.plain(
            wording.paragraph(wording.pinned_line(report.memory), tables.ABOUT_MEMORY)
        )
    if cgroup := wording.cgroup_line(report):
        yield cgroup


def _gpus(report: Report, style: Style) -> Iterator[str]:
    gpus = wording.relevant_gpus(report)
    if gpus:
        yield style.heading(2, "GPUs")
        yield tables.ABOUT_GPUS
    for gpu in gpus:
        yield style.plain(wording.gpu_line(gpu))
        if steps := tables.gpu_steps(gpu):
            yield style.table(steps)
