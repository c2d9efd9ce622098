"""Renders the comparison of two runs, for the terminal and as Markdown.

templates/comparison.html uses the same sentences and tables.
"""

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from tfleak.render import markdown, wording
from tfleak.render.layout import print_rows, styled, table_rows, usable_width, wrap
from tfleak.render.tables import Table
from tfleak.render.wording import escape_unencodable
from tfleak.report import Finding
from tfleak.report.comparison import Comparison, FindingChange, HigherPeak, HolderChange
from tfleak.report.words import size

_STATUS_COLOURS = {"fixed": "green", "new": "red", "still-there": "yellow"}
_MAX_ROWS_ON_SCREEN = 6
_MAX_NAME_WIDTH = 40


def print_comparison(comparison: Comparison, console: Console) -> None:
    """Print the headline, each finding's status, and the holders and settings that changed."""
    comparison = escape_unencodable(comparison, console.encoding)
    width = usable_width(console)
    rows = wrap(styled(comparison.headline, "bold"), width)
    for note in notes(comparison):
        rows += wrap(note, width)
    for change in comparison.findings:
        colour = _STATUS_COLOURS.get(change.status, "")
        status = styled(change.status.replace("-", " ").upper(), f"bold {colour}")
        rows.append(Text())
        rows += wrap(Text.assemble(status, "  ", styled(summary(change))), width)
        rows += wrap(_before_and_after(change), width, indent=2)
    for table in holder_tables(comparison):
        rows.append(Text())
        rows += table_rows(Table(table.header, table.rows[:_MAX_ROWS_ON_SCREEN]), width)
    rows.append(Text())
    if comparison.environment:
        rows += table_rows(environment_table(comparison), width)
    else:
        rows += wrap("The environments do not differ.", width)
    print_rows(rows, console)


def comparison_as_markdown(comparison: Comparison) -> str:
    blocks = ["# tfleak: comparison", markdown.bold(comparison.headline)]
    blocks += [markdown.prose(note) for note in notes(comparison)]
    findings = []
    for change in comparison.findings:
        status = change.status.replace("-", " ").capitalize()
        findings.append(f"{status}: {summary(change)}. {_before_and_after(change)}")
    if findings:
        blocks.append(markdown.bullets(findings))
    blocks += [markdown.table(table) for table in holder_tables(comparison)]
    if comparison.environment:
        blocks.append(markdown.table(environment_table(comparison)))
    return "\n\n".join(blocks) + "\n"


def notes(comparison: Comparison) -> list[str]:
    return comparison.notes + [_describe_higher_peak(peak) for peak in comparison.higher_peaks]


def _describe_higher_peak(peak: HigherPeak) -> str:
    grown = [
        f"`{holder.name}` at {holder.after_place}, from {size(holder.before_bytes or 0)} to"
        f" {size(holder.after_bytes or 0)}"
        for holder in peak.grown
    ]
    causes = "; ".join(grown) or "no layer, stage or line by much, so compare the environments"
    subject = "The peak on the GPU" if peak.device == "gpu" else "The peak"
    rise = peak.after_bytes / peak.before_bytes - 1
    return f"{subject} rose by {rise:.0%}, to {size(peak.after_bytes)}. What grew: {causes}."


def summary(change: FindingChange) -> str:
    finding = change.after or change.before
    assert finding
    return finding.summary


def _before_and_after(change: FindingChange) -> str:
    return f"{amount_and_location(change.before)} -> {amount_and_location(change.after)}"


def amount_and_location(finding: Finding | None) -> str:
    if finding is None:
        return "none"
    if finding.growth:
        text = f"{size(finding.growth.bytes)} per {finding.growth.per}"
    else:
        text = wording.size_or_unknown(finding.held_bytes)
    if finding.file:
        text += f" at {wording.location(finding)}"
    return text


def holder_tables(comparison: Comparison) -> Iterator[Table]:
    for title, changes in (("stage", comparison.stages), ("line", comparison.lines)):
        if changes:
            header = (title, "before", "at", "after", "at")
            yield Table(header, [_holder_row(change) for change in changes])


def _holder_row(change: HolderChange) -> tuple[str, ...]:
    return (
        wording.truncate(change.name, _MAX_NAME_WIDTH),
        "-" if change.before_bytes is None else size(change.before_bytes),
        change.before_place or "",
        "-" if change.after_bytes is None else size(change.after_bytes),
        change.after_place or "",
    )


def environment_table(comparison: Comparison) -> Table:
    rows = []
    for name, (before, after) in comparison.environment.items():
        rows.append((name, before or "-", after or "-"))
    return Table(("environment", "before", "after"), rows)
