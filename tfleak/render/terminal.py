"""The one-screen answer."""

from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tfleak.analysis.report import Finding, Report, StageRow
from tfleak.analysis.words import counted
from tfleak.render import cells

_COLOURS = {"leak": "red", "retained": "yellow", "allocator": "yellow", "healthy": "green"}
_MOST_FINDINGS = 4
_MOST_STAGE_ROWS = 14
_WIDEST = 110


def print_report(report: Report, console: Console) -> None:
    for part in _parts(report):
        console.print(part, width=min(console.width, _WIDEST))


def _text(text: str, style: str = "") -> Text:
    return Text(cells.printable(text), style=style, overflow="fold")


def _parts(report: Report) -> Iterator[RenderableType]:
    colour = _COLOURS.get(report.verdict, "cyan")
    yield Text.assemble(
        (report.verdict.upper(), f"bold {colour}"), "  ", _text(report.headline, "bold")
    )
    for line in filter(None, (report.run.ending, *report.details)):
        yield _text(line)
    if report.findings:
        yield ""
        yield from _in_full(report.findings[0])
    for finding in report.findings[1:_MOST_FINDINGS]:
        yield ""
        where = cells.place(finding)
        also = f"Also {finding.verdict}" + (f" at {where}" if where and finding.growth else "")
        yield _text(f"{also}: {cells.summary(finding)}", "bold")
        yield _indented(f"Fix: {finding.fix}")
    yield from _pipelines(report)
    closing = [*map(cells.gpu_line, report.gpus), *report.notes]
    if len(report.findings) > _MOST_FINDINGS:
        more = counted(len(report.findings) - _MOST_FINDINGS, "more finding")
        closing.insert(0, f"{more} in report.md.")
    if closing:
        yield ""
        yield from (_text(line) for line in closing)


def _indented(text: str, style: str = "") -> RenderableType:
    return Padding(_text(text, style), (0, 0, 0, 2), expand=False)


def _in_full(finding: Finding) -> Iterator[RenderableType]:
    where = cells.place(finding)
    if where:
        yield Text.assemble(_text(where, "bold"), "   ", _text(finding.source or "", "cyan"))
    if finding.called_from:
        yield _indented("Called from " + ", from ".join(finding.called_from[:3]) + ".")
    if finding.growth:
        yield _indented(finding.summary[0].upper() + finding.summary[1:] + ".")
    yield from map(_indented, finding.evidence)
    yield _indented(f"Fix: {finding.fix}", "bold")


def _pipelines(report: Report) -> Iterator[RenderableType]:
    """Those that matter most, for as long as they fit."""
    blamed = report.findings[0].pipeline if report.findings else None
    ranked = sorted(
        cells.pipelines(report).items(),
        key=lambda entry: (
            entry[1][0].pipeline != blamed,
            -sum(r.peak_bytes or 0 for r in entry[1]),
        ),
    )
    room = _MOST_STAGE_ROWS
    shown: list[StageRow] = []
    for position, (label, rows) in enumerate(ranked):
        if position and len(rows) + 2 > room:
            break
        largest = sorted(rows, key=lambda row: -(row.peak_bytes or 0))[:room]
        fitting = [row for row in rows if any(row is kept for kept in largest)]
        yield ""
        yield _table(label, fitting)
        shown += fitting
        room -= len(fitting) + 2
    if cells.has_estimates(shown):
        yield _text(cells.ESTIMATED, "dim")
    if len(shown) < len(report.stages):
        yield _text(
            f"{counted(len(report.stages) - len(shown), 'more stage')} in report.md.", "dim"
        )


def _table(label: str, rows: list[StageRow]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column(_text(f"Pipeline {label}"), overflow="fold")
    table.add_column("line", overflow="fold")
    for title in cells.STAGE_COLUMNS:
        table.add_column(title, justify="right", overflow="fold")
    table.add_column()
    for row in rows:
        same_file = label.startswith(f"{row.file}:")
        line = f"{'' if same_file else row.file}:{row.line}" if row.file else ""
        texts = (f"  {cells.stage_title(row)}", line, *cells.stage_figures(row))
        table.add_row(*map(_text, texts), Text("<- grows" if row.grows else "", style="red"))
    return table
