"""Prints a report in the terminal, either in full or fitted to one screen.

The one-screen report is built as sections of parts, and each part has a priority. Parts are chosen
in order of priority while there is room, and are then shown in their original order.
"""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum, auto

from rich.console import Console
from rich.text import Text

from tfleak.render import outline, peaks, tables, wording
from tfleak.render.layout import Rows, print_rows, styled, table_rows, usable_width, wrap
from tfleak.render.tables import Table
from tfleak.render.wording import escape_unencodable, printable
from tfleak.report import Finding, Kind, Report
from tfleak.report.fixes import are_alike
from tfleak.report.notes import Note
from tfleak.report.words import counted, size, upper_first

# The outline's blocks are plain strings, so a heading is marked with a character that `printable`
# never lets through.
_HEADING_MARK = "\0"

_SCREEN_COLUMNS = 80
_SCREEN_ROWS = 23  # the 24th is for the prompt
_VERDICT_COLOURS = {"leak": "red", "retained": "yellow", "allocator": "yellow", "healthy": "green"}
_MAX_ITEMS = 3
_MAX_STAGES = 4
_MAX_RANKS = 6
_MIN_SOURCE_COLUMNS = 13  # less of a source line than this is not worth showing


def print_report(
    report: Report, console: Console, verbose: bool = False, closing: Sequence[str] = ()
) -> None:
    """Print the one-screen report, or the full one if `verbose`, and then the `closing` lines."""
    report, closing = escape_unencodable((report, closing), console.encoding)
    width = usable_width(console)
    if verbose:
        rows = _full_report_rows(report, width, closing)
    else:
        rows = _screen_rows(report, width, closing)
    print_rows(rows, console)


def _full_report_rows(report: Report, width: int, closing: Sequence[str]) -> Rows:
    style = _terminal_style(width)
    rows = _headline_rows(report, width)
    blocks = (*outline.answer_blocks(report, style), *outline.measurement_blocks(report, style))
    for block in filter(None, blocks):
        rows.append(Text())
        for line in block.split("\n"):
            rows += _wrap_line(line, width)
    if closing:
        rows.append(Text())
        rows += [styled(line) for line in closing]
    return rows


def _terminal_style(width: int) -> outline.Style:
    """Return the style of the verbose report: plain text, with its headings marked."""

    def heading(_level: int, text: str) -> str:
        return _HEADING_MARK + printable(text)

    def bullets(items: Sequence[str]) -> str:
        return "\n".join(f"- {printable(item)}" for item in items)

    def table(content: Table) -> str:
        return "\n".join(row.plain for row in table_rows(content, width, indent=2))

    return outline.Style(
        heading=heading,
        plain=printable,
        prose=printable,
        code=printable,
        bold=printable,
        bullets=bullets,
        table=table,
    )


def _wrap_line(line: str, width: int) -> Rows:
    """Wrap one line of a block, keeping its indentation and hanging the text of a bullet."""
    if line.startswith(_HEADING_MARK):
        return wrap(styled(line.removeprefix(_HEADING_MARK), "bold"), width)
    text = line.lstrip(" ")
    hanging = 2 if text.startswith("- ") else 0
    return wrap(text, width, indent=len(line) - len(text), hanging=hanging)


class _Priority(IntEnum):
    """The order in which parts get room. `max` of two priorities is the less important one."""

    ANSWER = auto()  # shown whether or not there is room
    REASON = auto()
    OTHER_LEAK = auto()
    PEAK = auto()
    EVIDENCE = auto()
    OTHER_FINDING = auto()
    ASSUMPTION = auto()
    BACKGROUND = auto()
    TABLE = auto()


_Part = tuple[_Priority, Rows]
_Section = list[_Part]  # sections are separated by an empty row


def _headline_rows(report: Report, width: int) -> Rows:
    colour = _VERDICT_COLOURS.get(report.verdict, "cyan")
    verdict = styled(report.verdict.upper(), f"bold {colour}")
    return wrap(Text.assemble(verdict, "  ", styled(report.headline, "bold")), width)


def _screen_rows(report: Report, width: int, closing: Sequence[str]) -> Rows:
    """Lay out the one-screen report, followed by the `closing` lines, which are never wrapped.

    A terminal narrower than 80 columns gets the same parts as one of 80, in more rows.
    """
    nominal_width = max(width, _SCREEN_COLUMNS)
    room = _SCREEN_ROWS
    for line in closing:
        room -= math.ceil(styled(line).cell_len / nominal_width)
    if len(report.findings) > 1:
        room -= 1  # for the line that counts the findings that were left out
    chosen = _choose_parts(_sections(report, nominal_width), room)

    shown_sections = []
    for section_index, section in enumerate(_sections(report, width)):
        rows = []
        for part_index, (_, part_rows) in enumerate(section):
            if (section_index, part_index) in chosen:
                rows += part_rows
        shown_sections.append(rows)

    footer = shown_sections[-1]
    left_out = shown_sections[1 : 1 + len(report.findings)].count([])
    if left_out:
        footer += wrap(f"The whole report has {counted(left_out, 'more finding')}.", width)
    footer += [styled(line) for line in closing]
    return _join_sections(shown_sections)


def _join_sections(sections: Sequence[Rows]) -> Rows:
    """Concatenate the sections, with a blank row between them."""
    joined: Rows = []
    for rows in sections:
        if joined and rows:
            joined.append(Text())
        joined += rows
    return joined


def _choose_parts(sections: Sequence[_Section], room: int) -> set[tuple[int, int]]:
    """Return the (section index, part index) of each part to show in `room` rows.

    Once a part does not fit, its section gets no more, so that no item appears without its title.
    """
    candidates = []
    for section_index, section in enumerate(sections):
        for part_index, (priority, rows) in enumerate(section):
            candidates.append((priority, section_index, part_index, len(rows)))

    chosen = set()
    # The first section needs no empty row before it, and the footer's is always reserved.
    started_sections = {0, len(sections) - 1}
    room -= 1
    closed_sections = set()
    for priority, section_index, part_index, height in sorted(candidates):
        if section_index not in started_sections:
            height += 1
        fits = height <= room and section_index not in closed_sections
        if fits or priority is _Priority.ANSWER:
            chosen.add((section_index, part_index))
            started_sections.add(section_index)
            room -= height
        else:
            closed_sections.add(section_index)
    return chosen


def _sections(report: Report, width: int) -> list[_Section]:
    """Return the opening, a section for each finding, the other sections and then the footer."""
    sections = [_opening(report, width)]
    if report.findings:
        first, *others = report.findings
        sections.append(_main_finding(first, width))
        sections += [_other_finding(finding, first, width) for finding in others]
    sections += [
        _patch_trials(report, width),
        _trials(report, width),
        _remarks(report, width),
        _stall(report, width),
        _ranks(report, width),
        _pipeline(report, width),
        _tensors(report, width),
        _ram_holders(report, width),
        _assumptions(report, width),
        _footer(report, width),
    ]
    return [list(section) for section in sections]


def _wrap_item(text: str, width: int) -> Rows:
    return wrap(text, width, indent=2, hanging=2)


def _titled_list(
    priority: _Priority, title: str, items: Sequence[str], width: int
) -> Iterator[_Part]:
    """Yield the title with the first item, then the others with the priority EVIDENCE at best."""
    if not items:
        return
    yield priority, wrap(styled(title, "bold"), width) + _wrap_item(items[0], width)
    for item in items[1:]:
        yield max(priority, _Priority.EVIDENCE), _wrap_item(item, width)


def _opening(report: Report, width: int) -> Iterator[_Part]:
    yield _Priority.ANSWER, _headline_rows(report, width)
    if report.run.ending:
        yield _Priority.ANSWER, wrap(report.run.ending, width)
    details = _without_asides(wording.details_before_findings(report))
    for line in wording.circumstance_lines(report) + details:
        yield _Priority.REASON, wrap(line, width)


def _remarks(report: Report, width: int) -> Iterator[_Part]:
    for line in _without_asides(wording.details_after_findings(report)):
        yield _Priority.REASON, wrap(line, width)


def _without_asides(notes: Sequence[Note]) -> list[str]:
    return [str(note) for note in notes if not note.is_aside]


def _main_finding(finding: Finding, width: int) -> Iterator[_Part]:
    if location := wording.location(finding):
        yield _Priority.ANSWER, _location_and_source(location, finding.source or "", width)
    if finding.called_from:
        yield _Priority.BACKGROUND, wrap(wording.callers_line(finding, _MAX_ITEMS), width, indent=2)
    if finding.library_path:
        yield _Priority.BACKGROUND, _library_path_rows(finding, width)
    if finding.growth:
        yield _Priority.ANSWER, wrap(upper_first(f"{finding.summary}."), width, indent=2)
    for index, sentence in enumerate(finding.evidence):
        priority = _Priority.REASON if index == 0 else _Priority.EVIDENCE
        yield priority, wrap(sentence, width, indent=2)
    yield _Priority.ANSWER, wrap(styled(f"Fix: {finding.fix}", "bold"), width, indent=2)


def _library_path_rows(finding: Finding, width: int) -> Rows:
    """Return one row for each of the innermost calls below the finding's line."""
    rows: Rows = []
    for call in finding.library_path[-_MAX_ITEMS:]:
        text = wording.truncate(f"> {wording.library_line(call)}", width - 2)
        rows += wrap(styled(text, "cyan"), width, indent=2)
    return rows


def _location_and_source(location: str, source: str, width: int) -> Rows:
    """Put the source code beside its location if both fit on one row, and otherwise below it."""
    location_text = styled(location, "bold")
    source_text = styled(source, "cyan")
    rows = wrap(Text.assemble(location_text, "   ", source_text), width)
    if len(rows) > 1:
        rows = wrap(location_text, width)
        if source:
            rows += wrap(source_text, width, indent=4)
    return rows


def _other_finding(finding: Finding, main_finding: Finding, width: int) -> Iterator[_Part]:
    if finding.growth:
        priority = _Priority.OTHER_LEAK
        label = "Also a leak"
        if finding.file:
            label += f" at {wording.location(finding)}"
    else:
        priority = _Priority.OTHER_FINDING
        label = f"Also {finding.verdict}"
    yield priority, wrap(styled(f"{label}: {wording.finding_summary(finding)}", "bold"), width)
    fix = "the same." if are_alike(finding.fixes, main_finding.fixes) else finding.fix
    yield _Priority.BACKGROUND, wrap(f"Fix: {fix}", width, indent=2)


def _trials(report: Report, width: int) -> Iterator[_Part]:
    results = [trial.text for trial in report.trials]
    return _titled_list(_Priority.REASON, "Tried with tfleak verify", results, width)


def _patch_trials(report: Report, width: int) -> Iterator[_Part]:
    return _titled_list(_Priority.REASON, "Tested with tfleak fix", report.patch_trials, width)


def _stall(report: Report, width: int) -> Iterator[_Part]:
    threads = report.stall.threads[:_MAX_ITEMS] if report.stall else []
    stacks = [f"{thread.name}: {', from '.join(thread.stack)}" for thread in threads]
    return _titled_list(_Priority.REASON, "Where it was stuck", stacks, width)


def _ranks(report: Report, width: int) -> Iterator[_Part]:
    """Yield a table of ranks if any differs from the others."""
    if any(row.differs for row in report.ranks):
        differing_first = sorted(report.ranks, key=lambda row: not row.differs)
        shown = sorted(differing_first[:_MAX_RANKS], key=lambda row: row.rank)
        yield _Priority.EVIDENCE, table_rows(tables.ranks(shown), width)


def _pipeline(report: Report, width: int) -> Iterator[_Part]:
    """Yield the largest stages of the main finding's pipeline, unless none has its own line."""
    if not report.findings:
        return
    finding = report.findings[0]
    pipeline = (finding.pid, finding.pipeline)
    stages = [stage for stage in report.stages if wording.pipeline_key(stage) == pipeline]
    if len(stages) < 2 or all(stage.added_by and not stage.library_line for stage in stages):
        return
    largest = sorted(stages, key=lambda stage: -(stage.peak_bytes or 0))[:_MAX_STAGES]
    shown = [stage for stage in stages if stage in largest]
    title = "pipeline stage" if shown == stages else "largest stages"
    table = tables.compact_stages(title, shown, finding.file)
    rows = table_rows(table, width, right_aligned=(2, 3, 4))
    if wording.has_estimates(shown):
        rows += wrap(styled(wording.ESTIMATE_LEGEND, "dim"), width)
    yield _Priority.TABLE, rows


def _tensors(report: Report, width: int) -> Iterator[_Part]:
    peak = peaks.peak_for_screen(report)
    if peak is None:
        return
    priority = _Priority.BACKGROUND if report.findings else _Priority.PEAK
    yield from _titled_list(priority, peaks.title(report, peak), [peaks.summary(peak)], width)
    for index, holder in enumerate(peaks.main_holders(peak)[:_MAX_ITEMS]):
        holder_priority = priority if index == 0 else _Priority.BACKGROUND
        yield holder_priority, _wrap_item(holder.phrase, width)
    for remark in peaks.remarks(peak):
        yield priority, _wrap_item(remark, width)


def _ram_holders(report: Report, width: int) -> Iterator[_Part]:
    """Yield a list of what held the peak RAM, which is the answer when there is no finding."""
    if not _should_list_ram_holders(report):
        return
    shares = peaks.largest_ram_shares(report, max_count=5, min_fraction=0.01)
    if not shares:
        return
    rows = wrap(styled(f"{_peak_ram_title(report, shares)}, held by", "bold"), width)
    for share in shares:
        rows += wrap(styled(f"{size(share.bytes):>8}  {share.name}"), width, hanging=10)
        room_for_source = width - rows[-1].cell_len - 3
        if share.source and room_for_source >= _MIN_SOURCE_COLUMNS:
            source = wording.truncate(share.source, room_for_source)
            rows[-1] += Text("   ") + styled(source, "cyan")
    yield _Priority.PEAK, rows


def _should_list_ram_holders(report: Report) -> bool:
    """Return False if findings, stuck threads or a peak of tensors need the room instead."""
    return not (report.findings or report.stall or peaks.peak_for_screen(report))


def _peak_ram_title(report: Report, shares: Sequence[peaks.RamShare]) -> str:
    title = f"Peak RAM {size(sum(share.bytes for share in shares))}"
    if report.shown_rank is not None:
        title += f" in rank {report.shown_rank}"
    return title


def _assumptions(report: Report, width: int) -> Iterator[_Part]:
    forecast = report.forecast
    if forecast and (forecast.peak_host_bytes or forecast.peak_gpu_bytes):
        assumptions = wording.forecast_assumptions(report)
        yield from _titled_list(_Priority.ASSUMPTION, "The forecast assumes", assumptions, width)


def _footer(report: Report, width: int) -> Iterator[_Part]:
    if peak_line := _peak_line(report):
        yield _Priority.PEAK, wrap(peak_line, width)
    for index, note in enumerate(_without_asides(report.notes)):
        priority = _Priority.ANSWER if index == 0 else _Priority.REASON
        yield priority, wrap(note, width)


def _peak_line(report: Report) -> str | None:
    """Summarize the peak of the main finding's device, unless another section already does."""
    if report.findings and report.findings[0].device != "host":
        if report.findings[0].kind == Kind.POOL_EXHAUSTED:
            return None
        gpus = wording.gpus_by_priority(report)
        return wording.gpu_line(gpus[0]) if gpus else None
    if _should_list_ram_holders(report):
        return None
    shares = peaks.largest_ram_shares(report, max_count=3, min_fraction=0.02)
    if not shares:
        return None
    listed = ", ".join(f"{share.name} ({size(share.bytes)})" for share in shares)
    return f"{_peak_ram_title(report, shares)}: {listed}."
