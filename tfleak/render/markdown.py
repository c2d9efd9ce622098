"""report.md: the whole report, to paste into a ticket."""

import re
import shlex
from collections.abc import Iterator, Sequence

from tfleak.analysis.report import Finding, Report
from tfleak.analysis.words import counted, size
from tfleak.render import cells

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~#$@!]")


def render_markdown(report: Report) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def _plain(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", cells.printable(text))


def _code(text: str) -> str:
    text = cells.printable(text)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def _prose(text: str) -> str:
    """Sentences mark code with backticks. Either way round, no part can become markup."""
    parts = text.split("`")
    return "".join(
        _code(part) if i % 2 and part.strip() else _plain(part) for i, part in enumerate(parts)
    )


def _list(items: Sequence[str]) -> str:
    return "\n".join(f"- {_prose(item)}" for item in items)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_plain(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _blocks(report: Report) -> Iterator[str]:
    yield f"# tfleak: {report.verdict}"
    yield f"**{_plain(report.headline)}**"
    yield from (_prose(line) for line in (report.run.ending, *report.details) if line)
    for number, finding in enumerate(report.findings, start=1):
        yield from _finding(number, finding)
    if report.stages:
        yield "## Pipelines"
        estimated = f" {_plain(cells.ESTIMATED)}" if cells.has_estimates(report.stages) else ""
        yield f"Each stage at its peak.{estimated}"
    for label, stages in cells.pipelines(report).items():
        yield f"### {_plain(label)}"
        rows = [
            (
                cells.stage_title(row) + (", grows" if row.grows else ""),
                f"{row.file}:{row.line}" if row.file else "",
                *cells.stage_figures(row),
            )
            for row in stages
        ]
        yield _table(("stage", "line", *cells.STAGE_COLUMNS), rows)
    yield from _lines(report)
    yield from _memory(report)
    yield "## Run"
    if report.run.command:
        yield f"Command: {_code(shlex.join(report.run.command))}"
    yield _table(("", ""), [*_run_rows(report), *report.environment.items()])
    notes = [*map(cells.gpu_line, report.gpus), *report.notes]
    if notes:
        yield "## Notes"
        yield _list(notes)


def _finding(number: int, finding: Finding) -> Iterator[str]:
    title = _plain(cells.summary(finding).rstrip("."))
    yield f"## {number}. {finding.verdict.capitalize()}: {title}"
    where = cells.place(finding)
    if where:
        callers = "".join(f", called from {_code(caller)}" for caller in finding.called_from)
        yield f"At {_code(where)}{callers}:"
    if finding.source:
        yield f"    {cells.printable(finding.source)}"
    yield _list(finding.evidence)
    yield f"**Fix:** {_prose(finding.fix)}"


def _lines(report: Report) -> Iterator[str]:
    if report.lines:
        yield "## Lines"
        yield "The most that each line's allocations came to, outside any stage. All are measured."
        rows = [
            (
                ", from ".join([f"{row.file}:{row.line}", *row.called_from]),
                size(row.peak_bytes) + (", grows" if row.grows else ""),
                row.source,
            )
            for row in report.lines
        ]
        yield _table(("line", "holds", "source"), rows)


def _memory(report: Report) -> Iterator[str]:
    if report.memory:
        peak, growth = report.memory.peak, report.memory.growth
        yield "## Where the memory is"
        parts = zip(cells.split_parts(peak), cells.split_parts(growth), strict=True)
        rows = [
            (name, *map(cells.known_size, (at_peak, gained)))
            for (name, at_peak), (_, gained) in parts
        ]
        rows.append(("total", size(peak.total), size(growth.total)))
        yield _table(("", "at the highest sample", "since importing TensorFlow"), rows)


def _run_rows(report: Report) -> Iterator[tuple[str, str]]:
    run = report.run
    yield (
        "length",
        f"{counted(run.steps, 'step')}, {counted(run.epochs, 'epoch')}, {run.seconds or 0:.1f} s",
    )
    if run.end:
        yield "end", f"{run.end}, exit code {run.exit_code}"
    if run.peak_host_bytes:
        yield "peak host memory", size(run.peak_host_bytes)
    if run.limit_bytes:
        yield "memory limit", f"{size(run.limit_bytes)} ({run.limit_source})"
