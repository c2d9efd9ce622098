"""The wording that all the formats share."""

import re
import unicodedata
from collections.abc import Sequence

from tfleak.report import (
    Band,
    Finding,
    GpuRow,
    History,
    InFlight,
    LineRow,
    Memory,
    RankRow,
    Report,
    StageRow,
    Stall,
    ThreadRow,
)
from tfleak.report.locations import at
from tfleak.report.words import counted, device_name, duration, size

STAGE_COLUMNS = ("holds", "elements", "can reach")
RANK_COLUMNS = ("rank", "host", "verdict", "steps", "peak", "end", "")
NATIVE_STACK = "The native code that allocated it, innermost first:"
ESTIMATED = "~ marks an estimate; other figures are measured."
_BOUNDS = {None: "-", "none": "no limit", "autotuned": "autotuned"}
PARTS = {
    "imports": "imports",
    "pool_index": "TensorFlow's index of its GPU pool",
    "stages": "tf.data stages",
    "lines": "lines of your code",
    "allocator_slack": "freed but kept for reuse",
    "files": "libraries and mapped files",
    "other_processes": "the job's other processes",
    "unexplained": "not traced to a line",
}


def printable(text: str) -> str:
    """A file name or source line must not be able to steer the terminal or break a line."""
    if text.isprintable():
        return text
    return "".join(
        (
            character.encode("unicode_escape").decode()
            if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
            or character in "\ufffe\uffff"  # which XML forbids
            else character
        )
        for character in text.replace("\t", " ")
    )


def shortened(text: str, width: int) -> str:
    """Cut after a whole word, to leave room for even the widest characters."""
    room = width if text.isascii() else width // 2
    text = printable(text)
    return text if len(text) <= room else re.sub(r"\W*\w*$", "", text[: room - 3]) + "..."


def opening(report: Report) -> list[str]:
    """What comes between the headline and the findings."""
    tried = []
    for each in report.run.changes:
        outcome = (
            "was applied" if each.applied else "never took effect: check its name, file and line"
        )
        tried.append(
            f"--try {each.change} {f'failed with {each.error}' if each.error else outcome}."
        )
    stall = stall_line(report.stall) if report.stall else None
    return [*filter(None, [report.run.ending, stall]), *tried, *report.details]


def assumptions(report: Report) -> list[str]:
    """Those of a forecast that is more than a measurement."""
    forecast = report.forecast
    is_worked_out = forecast and (forecast.ahead or forecast.gpu_method == "estimated")
    return forecast.assumptions if forecast and is_worked_out else []


def run_line(report: Report) -> str:
    run, version = report.run, report.environment.get("tensorflow")
    facts = (
        counted(run.steps, "step") if run.steps else None,
        counted(run.epochs, "epoch") if run.epochs else None,
        duration(run.seconds) if run.seconds else None,
        f"peak {size(run.peak_host_bytes)}" if run.peak_host_bytes else None,
        f"TensorFlow {version}" if version else None,
    )
    return ", ".join(filter(None, facts))


def pipelines(report: Report) -> dict[str, list[StageRow]]:
    several = len({row.pid for row in report.stages}) > 1
    grouped: dict[str, list[StageRow]] = {}
    for row in report.stages:
        grouped.setdefault(row.pipeline + (f" (pid {row.pid})" if several else ""), []).append(row)
    return grouped


def pipelines_by_weight(report: Report) -> dict[str, list[StageRow]]:
    """Those with a finding come first, worst first, and then those that hold the most."""
    blamed = {each.pipeline: n for n, each in reversed(list(enumerate(report.findings)))}

    def order(entry: tuple[str, list[StageRow]]) -> tuple[int, int]:
        rows = entry[1]
        held = sum(row.peak_bytes or 0 for row in rows)
        return blamed.get(rows[0].pipeline, len(report.findings)), -held

    return dict(sorted(pipelines(report).items(), key=order))


def pipeline_of(row: StageRow | InFlight) -> tuple[int, str]:
    return row.pid, row.pipeline


def flights(report: Report) -> dict[tuple[int, str], InFlight]:
    return {pipeline_of(flight): flight for flight in report.in_flight}


def flight_text(flight: InFlight) -> str:
    return f"{flight.summary} {flight.flush}" if flight.flush else flight.summary


def stage_figures(row: StageRow) -> tuple[str, str, str]:
    holds = "unknown" if row.peak_bytes is None else "-"
    if row.peak_bytes:
        holds = ("~" if row.method == "estimated" else "") + size(row.peak_bytes)
        holds += "" if row.device == "host" else f" on {device_name(row.device)}"
    elements = "-" if row.peak_elements is None else f"{row.peak_elements:,}"
    if row.capacity_elements is not None:
        elements += f"/{row.capacity_elements:,}"
    if row.ceiling_bytes is not None:
        return holds, elements, size(row.ceiling_bytes)
    return holds, elements, _BOUNDS.get(row.bound, "unknown")


def stage_extent(row: StageRow) -> str:
    """Its elements and ceiling, where there are no columns to say what they are."""
    _, elements, ceiling = stage_figures(row)
    parts = [f"{elements} element{'' if elements == '1' else 's'}"] if elements != "-" else []
    if row.ceiling_bytes is not None:
        parts.append(f"can reach {ceiling}")
    elif ceiling != "-":
        parts.append("its limit is unknown" if ceiling == "unknown" else ceiling)
    return ", ".join(parts)


def has_estimates(rows: Sequence[StageRow]) -> bool:
    return any(row.method == "estimated" and row.peak_bytes for row in rows)


def place(row: Finding | StageRow | Band) -> str | None:
    return at(row.file, row.line) if row.file else None


def sources(report: Report) -> dict[tuple[str | None, int | None], str | None]:
    rows: list[StageRow | LineRow] = [*report.stages, *report.lines]
    return {(row.file, row.line): row.source for row in rows}


def band_name(band: Band, history: History) -> str:
    if where := place(band):
        return f"{band.stage} at {where}" if band.stage else where
    is_remainder = any(each.file and each.part == band.part for each in history.bands)
    name = PARTS.get(band.part, band.part)
    return f"other {name}" if is_remainder and band.part in ("stages", "lines") else name


def callers(finding: Finding, most: int | None = None) -> str:
    return f"Called from {', from '.join(finding.called_from[:most])}."


def native_stack(finding: Finding) -> list[str]:
    return [f"{frame.function}  ({frame.library})" for frame in finding.native_stack or ()]


def summary(finding: Finding) -> str:
    text = finding.summary
    if finding.growth:
        text += f": {size(finding.growth.bytes)} per {finding.growth.per}"
        text += f", {size(finding.held_bytes or 0)} so far"
    mark = ["estimated"] if finding.method == "estimated" else []
    remarks = ", ".join([*mark, *_whose(finding)])
    return f"{text} ({remarks})." if remarks else f"{text}."


def as_title(finding: Finding, text: str) -> str:
    """A leak's summary starts with a word, and any other's may start with a name."""
    return text[:1].upper() + text[1:] if finding.growth else text


def known_size(count: int | None) -> str:
    return "unknown" if count is None else size(count)


def gpu_title(gpu: GpuRow) -> str:
    title = f"TensorFlow's {gpu.tensorflow_name}" if gpu.index is None else f"GPU {gpu.index}"
    title = title if gpu.rank is None else f"Rank {gpu.rank}, {title}"
    model = gpu.name or ("not matched to a card" if gpu.index is None else "unknown model")
    return f"{title} ({model}{', a MIG instance' if gpu.is_mig_instance else ''})"


def gpu_line(gpu: GpuRow) -> str:
    line = (
        f"{gpu_title(gpu)} at its peak: "
        f"whole device {known_size(gpu.peak_device_bytes)} of {known_size(gpu.total_bytes)}, "
        f"this job {known_size(gpu.peak_process_bytes)}, "
        f"of which tensors in use {known_size(gpu.peak_live_bytes)}."
    )
    if gpu.peak_workspace_bytes:
        line += (
            f" Beside those, ops took up to {size(gpu.peak_workspace_bytes)} of optional workspace,"
            " which they do without if there is no room."
        )
    return line


def gpus_of_interest(report: Report) -> list[GpuRow]:
    """Those that the job is known to use, or else those that it may."""
    used = [gpu for gpu in report.gpus if gpu.tensorflow_name or gpu.peak_process_bytes]
    return used or [gpu for gpu in report.gpus if gpu.in_use]


def gpus_by_weight(report: Report) -> list[GpuRow]:
    """Those with a finding come first, and then those of the rank that is shown."""
    blamed = {(rank, f.device) for f in report.findings for rank in (f.rank, *f.ranks)}
    return sorted(
        gpus_of_interest(report),
        key=lambda gpu: (
            (report.run.rank if gpu.rank is None else gpu.rank, f"gpu:{gpu.index}") not in blamed,
            gpu.rank != report.shown_rank,
        ),
    )


def cgroup_line(report: Report) -> str | None:
    cgroup = report.cgroup
    if cgroup is None or report.run.limit_source != "cgroup":
        return None
    return (
        f"The job's container (cgroup) at its peak: own memory {size(cgroup.anonymous_bytes)},"
        f" shared memory {size(cgroup.shared_bytes)}, cached files {size(cgroup.file_bytes)}. The"
        " kernel drops cached files before it kills."
    )


def stall_line(stall: Stall) -> str:
    last = f"last {duration(stall.seconds)}"
    text = (
        f"The job made no progress in its {last}, after step {stall.step:,}."
        if stall.step
        else f"tfleak saw no step or turn of a loop in the job's {last}. It was stuck, or at work "
        "out of sight."
    )
    if stall.waiting_on:
        text += f" It was waiting for {stall.waiting_on}."
    if stall.holds_gil:
        text += " One call kept Python's lock all that time."
    return text + (f" {size(stall.swap_bytes)} of it is in swap." if stall.swap_bytes else "")


def thread_title(thread: ThreadRow) -> str:
    return f"Thread {thread.name} in process {thread.pid}, innermost first:"


def holders_title(report: Report) -> str:
    return f"Largest holders {'now' if report.run.is_running else 'at the end'}"


def rank_cells(row: RankRow) -> tuple[str, ...]:
    figures = (row.verdict, f"{row.steps:,}", known_size(row.peak_host_bytes), row.end or "-")
    return str(row.rank), row.host or "-", *figures, "<- differs" if row.differs else ""


def _whose(finding: Finding) -> list[str]:
    """Such as "in rank 1" and "on GPU 0". Nothing for a job's only host."""
    ranks = ", ".join(map(str, finding.ranks[:8])) + (", ..." if len(finding.ranks) > 8 else "")
    parts = [f"in rank{'s' if len(finding.ranks) > 1 else ''} {ranks}"] if ranks else []
    return parts + ([f"on {finding.place_of_memory}"] if finding.device != "host" else [])


def pinned_line(memory: Memory) -> str:
    if not memory.pinned_bytes:
        return ""
    return f"{size(memory.pinned_bytes)} of that is pinned for copies to and from a GPU."
