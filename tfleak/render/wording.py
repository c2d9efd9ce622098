"""The sentences, labels and orderings that all the output formats share, and safe text for them."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from typing import Any, TypeVar

from tfleak.report import (
    Band,
    ChangeRow,
    Finding,
    GpuRow,
    History,
    InFlight,
    LibraryLine,
    LineRow,
    Memory,
    Report,
    StageRow,
    Stall,
    ThreadRow,
)
from tfleak.report.notes import HeadlineNote, Note
from tfleak.report.words import device_name, duration, format_location, size

LIBRARY_PATH_TITLE = "The calls below that line, innermost last:"
NATIVE_STACK_TITLE = "The native code that allocated it, innermost first:"
ESTIMATE_LEGEND = "~ marks an estimate; other figures are measured."
# The label of each field of `Split`.
PART_LABELS = {
    "imports": "imports",
    "pool_index": "TensorFlow's index of its GPU pool",
    "stages": "tf.data stages",
    "lines": "lines of your code",
    "allocator_slack": "freed but kept for reuse",
    "files": "libraries and mapped files",
    "other_processes": "the job's other processes",
    "unexplained": "not traced to a line",
}
_BOUND_LABELS = {None: "-", "none": "no limit", "autotuned": "autotuned"}
_MAX_RANKS_LISTED = 8
# Control and format characters, surrogates, and line and paragraph separators.
_UNSAFE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
_FORBIDDEN_IN_XML = "\ufffe\uffff"

T = TypeVar("T")


def log_prefix(rank: int | None) -> str:
    """Return the name that starts each line of tfleak's in a log that ranks may share."""
    return "tfleak" if rank is None else f"tfleak (rank {rank})"


def printable(text: str) -> str:
    """Escape the characters with which a user's text could control the terminal or end a line."""
    if text.isprintable():
        return text
    characters = []
    for character in text.replace("\t", " "):
        if unicodedata.category(character) in _UNSAFE_CATEGORIES or character in _FORBIDDEN_IN_XML:
            character = character.encode("unicode_escape").decode()
        characters.append(character)
    return "".join(characters)


def truncate(text: str, width: int) -> str:
    """Return printable text that fits in `width` columns, cut after a whole word if necessary."""
    # A character outside ASCII may be two columns wide.
    max_length = width if text.isascii() else width // 2
    text = printable(text)
    if len(text) <= max_length:
        return text
    return re.sub(r"\W*\w*$", "", text[: max_length - 3]) + "..."


def map_strings(root: T, transform: Callable[[str], str], max_items: int | None = None) -> T:
    """Return a copy of nested dataclasses and containers with `transform` applied to each string.

    Each list of strings or notes is also cut to `max_items`. Enum members are left as they are.
    """

    def copy(value: Any) -> Any:
        if isinstance(value, str) and not isinstance(value, Enum):
            return transform(value)
        if isinstance(value, list):
            if value and isinstance(value[0], (str, Note)):
                value = value[:max_items]
            return [copy(item) for item in value]
        if isinstance(value, tuple):
            return tuple(copy(item) for item in value)
        if isinstance(value, dict):
            return {copy(key): copy(item) for key, item in value.items()}
        if is_dataclass(value) and not isinstance(value, type):
            copies = {field.name: copy(getattr(value, field.name)) for field in fields(value)}
            return replace(value, **copies)
        return value

    result: T = copy(root)
    return result


def escape_unencodable(root: T, encoding: str) -> T:
    """Replace the characters that `encoding` lacks with backslash escapes.

    Call this before laying out columns, because an escape is wider than its character.
    """
    if encoding.lower().startswith("utf"):
        return root

    def escape(text: str) -> str:
        return text.encode(encoding, "backslashreplace").decode(encoding)

    return map_strings(root, escape)


def size_or_unknown(byte_count: int | None) -> str:
    return "unknown" if byte_count is None else size(byte_count)


def location(row: Finding | StageRow | Band) -> str | None:
    """Return the file and line as text, or None if the row has no file."""
    return format_location(row.file, row.line) if row.file else None


def paragraph(*sentences: str) -> str:
    """Join the sentences that are not empty."""
    return " ".join(sentence for sentence in sentences if sentence)


# The run


def opening_lines(report: Report) -> list[str]:
    """Return the sentences that come between the headline and the findings."""
    ending = [report.run.ending] if report.run.ending else []
    return [*ending, *circumstance_lines(report), *map(str, details_before_findings(report))]


def remark_lines(report: Report) -> list[str]:
    """Return the sentences on what else the run showed, which come after the findings."""
    return [str(detail) for detail in details_after_findings(report)]


def details_before_findings(report: Report) -> list[Note]:
    """Return the details that complete the headline, or all of them if there is no finding."""
    if not report.findings:
        return report.details
    return [detail for detail in report.details if isinstance(detail, HeadlineNote)]


def details_after_findings(report: Report) -> list[Note]:
    if not report.findings:
        return []
    return [detail for detail in report.details if not isinstance(detail, HeadlineNote)]


def circumstance_lines(report: Report) -> list[str]:
    """Return the sentences on a stall, and on each change that `--try` made."""
    lines = []
    if report.stall:
        lines.append(stall_line(report.stall))
    return lines + [_change_line(change) for change in report.run.changes]


def _change_line(change: ChangeRow) -> str:
    if change.error:
        outcome = f"failed with {change.error}"
    elif change.applied:
        outcome = "was applied"
    else:
        outcome = "never took effect: check its name, file and line"
    return f"--try {change.change} {outcome}."


def forecast_assumptions(report: Report) -> list[str]:
    """Return the forecast's assumptions, or none if the forecast only repeats a measurement."""
    forecast = report.forecast
    if forecast and (forecast.ahead or forecast.gpu_method == "estimated"):
        return forecast.assumptions
    return []


def run_line(report: Report) -> str:
    """Summarize the run's duration, peak and TensorFlow version, leaving out what is unknown."""
    run = report.run
    facts = []
    if run.seconds:
        facts.append(duration(run.seconds))
    if run.peak_host_bytes:
        facts.append(f"peak {size(run.peak_host_bytes)}")
    if version := report.environment.get("tensorflow"):
        facts.append(f"TensorFlow {version}")
    return ", ".join(facts)


def stall_line(stall: Stall) -> str:
    """Return sentences on how long the job was stuck, and on what."""
    period = f"last {duration(stall.seconds)}"
    if stall.step:
        text = f"The job spent its {period} without getting past step {stall.step:,}."
    else:
        text = (
            f"tfleak saw no step or loop iteration in the job's {period}. It was stuck, or doing"
            " work that tfleak cannot see."
        )
    if stall.waiting_on:
        text += f" It was waiting for {stall.waiting_on}."
    if stall.holds_gil:
        text += " One call held the GIL all that time."
    if stall.swap_bytes:
        text += f" {size(stall.swap_bytes)} of it is in swap."
    return text


def thread_title(thread: ThreadRow) -> str:
    return f"The stack of {thread.name} in process {thread.pid}, innermost first:"


# Findings


def finding_summary(finding: Finding) -> str:
    return f"{finding_title(finding)}."


def finding_title(finding: Finding, opens_sentence: bool = False) -> str:
    """Return the finding's summary with its growth rate, ranks and device, and no full stop."""
    text = finding.opening if opens_sentence else finding.summary
    if finding.growth:
        text += f": {size(finding.growth.bytes)} per {finding.growth.per}"
        text += f", {size(finding.held_bytes or 0)} so far"
    return text + finding_qualifiers(finding)


def finding_qualifiers(finding: Finding) -> str:
    """Return text such as " (estimated, on GPU 0)", or "" for a measured finding in RAM."""
    remarks = []
    if finding.method == "estimated":
        remarks.append("estimated")
    if finding.ranks:
        remarks.append(f"in {_rank_list(finding.ranks)}")
    if finding.device != "host":
        remarks.append(f"on {finding.device_in_words}")
    return f" ({', '.join(remarks)})" if remarks else ""


def _rank_list(ranks: Sequence[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    numbers = ", ".join(map(str, ranks[:_MAX_RANKS_LISTED]))
    if len(ranks) > _MAX_RANKS_LISTED:
        numbers += ", ..."
    return f"{noun} {numbers}"


def callers_line(finding: Finding, max_callers: int | None = None) -> str:
    return f"Called from {', from '.join(finding.called_from[:max_callers])}."


def library_path_lines(finding: Finding) -> list[str]:
    """Return the calls below the finding's line, each followed by its conditions and values."""
    lines = []
    for call in finding.library_path:
        lines.append(library_line(call))
        for condition in call.conditions:
            outcome = "true" if condition.outcome else "false"
            values = f"; {_assignments(condition.values)}" if condition.values else ""
            lines.append(
                f"    because {condition.source} is {outcome}  (line {condition.line}{values})"
            )
        if call.values:
            lines.append(f"    with {_assignments(call.values)}")
    return lines


def library_line(call: LibraryLine) -> str:
    function = f" in {call.function}" if call.function else ""
    return f"{format_location(call.file, call.line)}{function}   {call.source}".rstrip()


def _assignments(values: dict[str, str]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in values.items())


def native_stack_lines(finding: Finding) -> list[str]:
    return [f"{frame.function}  ({frame.library})" for frame in finding.native_stack or ()]


# Pipelines


def pipelines(report: Report) -> dict[str, list[StageRow]]:
    """Group the stages by their pipeline's label, which has the pid if there are several."""
    has_several_processes = len({row.pid for row in report.stages}) > 1
    grouped: dict[str, list[StageRow]] = {}
    for row in report.stages:
        label = row.pipeline
        if has_several_processes:
            label += f" (pid {row.pid})"
        grouped.setdefault(label, []).append(row)
    return grouped


def pipelines_by_priority(report: Report) -> dict[str, list[StageRow]]:
    """Return the pipelines that have a finding, worst first, and then the others, largest first."""
    first_finding: dict[str | None, int] = {}
    for index, finding in enumerate(report.findings):
        first_finding.setdefault(finding.pipeline, index)

    def sort_key(entry: tuple[str, list[StageRow]]) -> tuple[int, int]:
        _, stages = entry
        total_bytes = sum(stage.peak_bytes or 0 for stage in stages)
        return first_finding.get(stages[0].pipeline, len(report.findings)), -total_bytes

    return dict(sorted(pipelines(report).items(), key=sort_key))


def pipeline_key(row: StageRow | InFlight) -> tuple[int, str]:
    return row.pid, row.pipeline


def in_flight_by_pipeline(report: Report) -> dict[tuple[int, str], InFlight]:
    return {pipeline_key(in_flight): in_flight for in_flight in report.in_flight}


def in_flight_text(in_flight: InFlight) -> str:
    if in_flight.flush:
        return f"{in_flight.summary} {in_flight.flush}"
    return in_flight.summary


def stage_peak(stage: StageRow) -> str:
    """Format the most memory that the stage held, with its device unless that is the host."""
    if stage.peak_bytes is None:
        return "unknown"
    if not stage.peak_bytes:
        return "-"
    text = size(stage.peak_bytes)
    if stage.method == "estimated":
        text = f"~{text}"
    if stage.device != "host":
        text += f" on {device_name(stage.device)}"
    return text


def stage_elements(stage: StageRow) -> str:
    """Format the most elements that the stage buffered and its capacity, such as "8/64"."""
    text = "-" if stage.peak_elements is None else f"{stage.peak_elements:,}"
    if stage.capacity_elements is not None:
        text += f"/{stage.capacity_elements:,}"
    return text


def stage_ceiling(stage: StageRow) -> str:
    """Format the size that the stage can reach or, if that is unknown, the kind of its bound."""
    if stage.ceiling_bytes is not None:
        return size(stage.ceiling_bytes)
    return _BOUND_LABELS.get(stage.bound, "unknown")


def stage_caption(stage: StageRow) -> str:
    """Describe the stage's elements and ceiling in words, for use outside a table."""
    parts = []
    elements = stage_elements(stage)
    if elements == "1":
        parts.append("1 element")
    elif elements != "-":
        parts.append(f"{elements} elements")

    ceiling = stage_ceiling(stage)
    if stage.ceiling_bytes is not None:
        parts.append(f"can reach {ceiling}")
    elif ceiling == "unknown":
        parts.append("its limit is unknown")
    elif ceiling != "-":
        parts.append(ceiling)
    return ", ".join(parts)


def has_estimates(stages: Sequence[StageRow]) -> bool:
    return any(stage.method == "estimated" and stage.peak_bytes for stage in stages)


# Host memory


def source_by_location(report: Report) -> dict[tuple[str | None, int | None], str | None]:
    """Map the (file, line) of each stage and line to its source code."""
    rows: list[StageRow | LineRow] = [*report.stages, *report.lines]
    return {(row.file, row.line): row.source for row in rows}


def band_label(band: Band, history: History) -> str:
    """Name a band of the memory chart after its stage, its line or its part of memory."""
    if where := location(band):
        return f"{band.stage} at {where}" if band.stage else where
    label = PART_LABELS.get(band.part, band.part)
    is_remainder = any(other.file and other.part == band.part for other in history.bands)
    if is_remainder and band.part in ("stages", "lines"):
        return f"other {label}"
    return label


def last_holders_title(report: Report) -> str:
    when = "now" if report.run.is_running else "at the end"
    return f"Largest holders {when}"


def pinned_line(memory: Memory) -> str:
    if not memory.pinned_bytes:
        return ""
    return f"{size(memory.pinned_bytes)} of that is pinned for copies to and from a GPU."


def cgroup_line(report: Report) -> str | None:
    """Describe the cgroup's peak usage, or return None if the cgroup is not the job's limit."""
    cgroup = report.cgroup
    if cgroup is None or report.run.limit_source != "cgroup":
        return None
    return (
        f"The job's container (cgroup) at its peak: own memory {size(cgroup.anonymous_bytes)},"
        f" shared memory {size(cgroup.shared_bytes)}, cached files {size(cgroup.file_bytes)}. The"
        " kernel drops cached files before it kills."
    )


# GPUs


def gpu_title(gpu: GpuRow) -> str:
    if gpu.index is None:
        title = f"TensorFlow's {gpu.tensorflow_name}"
        model = gpu.name or "not matched to a card"
    else:
        title = f"GPU {gpu.index}"
        model = gpu.name or "unknown model"
    if gpu.rank is not None:
        title = f"Rank {gpu.rank}, {title}"
    if gpu.is_mig_instance:
        model += ", a MIG instance"
    return f"{title} ({model})"


def gpu_line(gpu: GpuRow) -> str:
    line = (
        f"{gpu_title(gpu)} at its peak: whole device {size_or_unknown(gpu.peak_device_bytes)}"
        f" of {size_or_unknown(gpu.total_bytes)},"
        f" this job {size_or_unknown(gpu.peak_process_bytes)},"
        f" of which tensors in use {size_or_unknown(gpu.peak_live_bytes)}."
    )
    if gpu.peak_workspace_bytes:
        line += (
            f" Beside those, ops took up to {size(gpu.peak_workspace_bytes)} of optional workspace,"
            " which they do without if there is no room."
        )
    return line


def relevant_gpus(report: Report) -> list[GpuRow]:
    """Return the GPUs that the job is known to use or, if there are none, those that it may use."""
    used = [gpu for gpu in report.gpus if gpu.tensorflow_name or gpu.peak_process_bytes]
    return used or [gpu for gpu in report.gpus if gpu.in_use]


def gpus_by_priority(report: Report) -> list[GpuRow]:
    """Return the relevant GPUs: first those with a finding, then those of the rank on show."""
    with_findings = set()
    for finding in report.findings:
        for rank in (finding.rank, *finding.ranks):
            with_findings.add((rank, finding.device))

    def sort_key(gpu: GpuRow) -> tuple[bool, bool]:
        rank = report.run.rank if gpu.rank is None else gpu.rank
        has_finding = (rank, f"gpu:{gpu.index}") in with_findings
        return not has_finding, gpu.rank != report.shown_rank

    return sorted(relevant_gpus(report), key=sort_key)
