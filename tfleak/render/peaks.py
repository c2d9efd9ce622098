"""Describes what a job's peaks are made of: the live tensors of each device, and its peak RAM."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tfleak.render import wording
from tfleak.render.tables import Table
from tfleak.render.wording import paragraph
from tfleak.report import History, Kind, Memory, Peak, PeakHolder, Report, Role, Saving
from tfleak.report.peaks import BLOCKS, XLA_BLOCK, by_role, roles_in_words
from tfleak.report.words import MIB, counted, device_name, size, upper_first

ABOUT = (
    "The table shows what was in use at that peak. Activations are the layers' outputs, which"
    " training keeps for the backward pass. Intermediates are the results of other ops. Workspace"
    " is scratch space and an optimizer's temporaries."
)
_MIN_PEAK_BYTES = 16 * MIB
_MAX_PEAKS = 4
_MAX_TABLE_ROWS = 12
_MAX_BARS = 12
_MAX_SAVINGS = 3

_MIN_SHARE_BYTES = 4 * MIB
# Pages of libraries are still read in after the imports. If mapped files grow by more than this,
# the growth is taken to be the job's data.
_MAX_LATE_LIBRARY_BYTES = 64 * MIB
# The least shares of a peak at which a holder is named, gets a bar, and gets a row.
_MIN_MAIN_HOLDER_SHARE = 0.01
_MIN_BAR_SHARE = 0.005
_MIN_ROW_SHARE = 0.001


@dataclass(frozen=True)
class Bar:
    """The bytes of one layer or line at the peak, by role."""

    label: str
    place: str | None
    roles: dict[Role, int]

    @property
    def bytes(self) -> int:
        return sum(self.roles.values())


def relevant_peaks(report: Report) -> list[Peak]:
    """Return the peaks worth showing: not small, and at least a tenth of the largest."""
    largest = max((peak.live_bytes for peak in report.peaks), default=0)
    min_bytes = max(largest / 10, _MIN_PEAK_BYTES)
    return [peak for peak in report.peaks if peak.live_bytes >= min_bytes][:_MAX_PEAKS]


def peak_for_screen(report: Report) -> Peak | None:
    """Return the largest peak that matters, unless a finding already explains it.

    A peak on the host matters only if it is more than a fifth of the job's peak RAM.
    """
    peak_ram = report.run.peak_host_bytes or 0
    for peak in relevant_peaks(report):
        if peak.device != "host" or peak.live_bytes > peak_ram / 5:
            return None if _is_explained_by_finding(report, peak) else peak
    return None


def _is_explained_by_finding(report: Report, peak: Peak) -> bool:
    holders = main_holders(peak)
    for finding in report.findings:
        if finding.device != peak.device:
            continue
        if finding.growth or finding.kind == Kind.POOL_EXHAUSTED:
            return True
        if holders and (finding.file, finding.line) == (holders[0].file, holders[0].line):
            return True
    return False


def main_holders(peak: Peak) -> list[PeakHolder]:
    """Return the holders of at least 1% of the peak that have a location in the user's code."""
    min_bytes = _MIN_MAIN_HOLDER_SHARE * peak.live_bytes
    return [holder for holder in peak.holders if holder.file and holder.bytes >= min_bytes]


def title(report: Report, peak: Peak) -> str:
    where = "in RAM" if peak.device == "host" else f"on {device_name(peak.device)}"
    if len({other.pid for other in relevant_peaks(report)}) > 1:
        where += f" in process {peak.pid}"
    has_blocks = any(holder.note == BLOCKS for holder in peak.holders)
    subject = "Tensors and other large blocks" if has_blocks else "Tensors"
    text = f"{subject} {where} peaked at {size(peak.live_bytes)}"
    if peak.step is None:
        return text
    if peak.step == 0:
        return f"{text}, at the start"
    return f"{text}, by step {peak.step:,}"


def summary(peak: Peak) -> str:
    return paragraph(f"{upper_first(roles_in_words(peak.holders))}.", duration_note(peak))


def duration_note(peak: Peak) -> str:
    """Return a sentence saying that the peak was brief, or "" if it was not."""
    if peak.later_bytes is None:
        return ""
    return f"The peak was brief: later steps took at most {size(peak.later_bytes)}."


def remarks(peak: Peak) -> Iterator[str]:
    """Yield the advice that is important enough for the one-screen report."""
    if any(holder.note == XLA_BLOCK for holder in main_holders(peak)):
        yield (
            "XLA takes one block for a step's temporaries, and this one could not be split. Run"
            " once without XLA to see its layers."
        )
    for saving in peak.savings:
        if _is_remarked(saving, peak):
            yield saving.text


def _is_remarked(saving: Saving, peak: Peak) -> bool:
    return saving.change == "captured" and peak.later_bytes is not None


def advice(peak: Peak) -> list[str]:
    """Return the remarks, and then the largest savings that are not among them."""
    largest = peak.savings[:_MAX_SAVINGS]
    return [*remarks(peak), *(saving.text for saving in largest if not _is_remarked(saving, peak))]


def footnote(peak: Peak) -> str:
    """Return a sentence about the large blocks that are not tensors, or "" if they are few."""
    other_bytes = peak.beside_bytes or 0
    if other_bytes < MIB:
        return ""
    return f"Another {size(other_bytes)} was in arrays, graphs and scratch space."


def table(peak: Peak) -> Table:
    """Return a table of the peak's largest holders."""
    rows = [
        (
            size(holder.bytes),
            holder.role.noun,
            holder.layer or "",
            holder.what,
            holder.place or "",
            holder.op or "",
        )
        for holder in peak.holders[:_MAX_TABLE_ROWS]
        if holder.bytes >= _MIN_ROW_SHARE * peak.live_bytes
    ]
    return Table(("holds", "role", "layer", "what", "line", "op"), rows)


def bars(peak: Peak) -> list[Bar]:
    """Return a bar for each large layer or line, largest first, and then one for the rest."""
    groups: dict[tuple[str, str | None], list[PeakHolder]] = {}
    for holder in peak.holders:
        groups.setdefault((_bar_label(holder), holder.place), []).append(holder)
    ranked = sorted(groups.items(), key=lambda group: -sum(holder.bytes for holder in group[1]))

    shown = []
    for (label, place), holders in ranked[:_MAX_BARS]:
        bar = Bar(label, place, by_role(holders))
        if bar.bytes >= _MIN_BAR_SHARE * peak.live_bytes:
            shown.append(bar)

    smaller_groups = ranked[len(shown) :]
    if smaller_groups:
        rest = []
        for _, holders in smaller_groups:
            rest += holders
        shown.append(Bar(counted(len(smaller_groups), "smaller one"), None, by_role(rest)))
    return shown


def _bar_label(holder: PeakHolder) -> str:
    if name := holder.layer or holder.stage:
        return name
    if holder.place:
        return ""  # the location is shown beside the label, and is enough
    return holder.note or "no line"


@dataclass(frozen=True)
class RamShare:
    """A part of the job's peak RAM, with a name that a newcomer will understand."""

    bytes: int
    name: str
    source: str | None = None


def largest_ram_shares(report: Report, max_count: int, min_fraction: float) -> list[RamShare]:
    """Return the largest shares of peak RAM, and then one for the rest, so that they add up."""
    if not (report.memory and report.history):
        return []
    shares = _all_ram_shares(report, report.memory, report.history)
    shares.sort(key=lambda share: -share.bytes)
    total = sum(share.bytes for share in shares)
    min_bytes = max(min_fraction * total, _MIN_SHARE_BYTES)
    largest = [share for share in shares[:max_count] if share.bytes >= min_bytes]
    rest = total - sum(share.bytes for share in largest)
    if rest:
        largest.append(RamShare(rest, "the rest"))
    return largest


def _all_ram_shares(report: Report, memory: Memory, history: History) -> list[RamShare]:
    """Split the peak RAM by the chart's bands, plus any spike that no sample caught."""
    peak_index = _peak_sample_index(history, memory)
    sources = wording.source_by_location(report)
    runtime = "TensorFlow" if "tensorflow" in report.environment else "Python"
    imports = f"{runtime} and imports"

    sizes: Counter[tuple[str, str | None]] = Counter()  # by name and source
    for band in history.bands:
        name = imports if band.part in ("imports", "files") else wording.band_label(band, history)
        sizes[name, sources.get((band.file, band.line))] += band.bytes[peak_index]

    mapped_data = memory.growth.files if memory.growth.files > _MAX_LATE_LIBRARY_BYTES else 0
    sizes[imports, None] -= mapped_data
    sizes["files mapped from disk", None] += mapped_data
    unsampled = (report.run.peak_host_bytes or 0) - history.total_bytes[peak_index]
    sizes["a spike between samples", None] += unsampled
    return [RamShare(held, name, source) for (name, source), held in sizes.items() if held > 0]


def _peak_sample_index(history: History, memory: Memory) -> int:
    """Return the index of the sample in the history that is most like the peak.

    Freed memory stays resident, so the total alone may point to a time after the peak. The
    allocator's slack tells such samples apart.
    """
    slack = [0] * len(history.total_bytes)
    for band in history.bands:
        if band.part == "allocator_slack":
            slack = band.bytes
            break

    def distance_from_peak(index: int) -> int:
        total_difference = history.total_bytes[index] - memory.peak.total
        slack_difference = slack[index] - (memory.peak.allocator_slack or 0)
        return abs(total_difference) + abs(slack_difference)

    return min(range(len(slack)), key=distance_from_peak)
