"""Breaks a job's peak RAM down into shares, with names that a newcomer will understand."""

from collections import Counter
from dataclasses import dataclass

from tfleak.render import wording
from tfleak.report import History, Memory, Report
from tfleak.report.words import MIB

_MIN_SHARE_BYTES = 4 * MIB
# Pages of libraries are still read in after the imports. If mapped files grow by more than this,
# the growth is taken to be the job's data.
_MAX_LATE_LIBRARY_BYTES = 64 * MIB


@dataclass(frozen=True)
class Share:
    bytes: int
    name: str
    source: str | None = None


def largest_shares(report: Report, max_count: int, min_fraction: float) -> list[Share]:
    """Return the largest shares of the peak, and then one for the rest, so that they add up."""
    if not (report.memory and report.history):
        return []
    shares = _all_shares(report, report.memory, report.history)
    shares.sort(key=lambda share: -share.bytes)
    total = sum(share.bytes for share in shares)
    min_bytes = max(min_fraction * total, _MIN_SHARE_BYTES)
    largest = [share for share in shares[:max_count] if share.bytes >= min_bytes]
    rest = total - sum(share.bytes for share in largest)
    if rest:
        largest.append(Share(rest, "the rest"))
    return largest


def _all_shares(report: Report, memory: Memory, history: History) -> list[Share]:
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
    sizes["a spike too short to trace", None] += unsampled
    return [Share(size, name, source) for (name, source), size in sizes.items() if size > 0]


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
