"""Links each finding to the bands of the charts that have its memory."""

from dataclasses import dataclass

from tfleak.report import BandKey, Finding, GpuRow, History, Report, Verdict


@dataclass(frozen=True)
class Link:
    """Says that a band has a finding's memory."""

    number: int  # the finding's, from 1
    is_shared: bool  # the band has other memory too


def host_links(report: Report, history: History) -> dict[BandKey, list[Link]]:
    """Map each band of the history to the findings that explain it."""
    charted = {band.key for band in history.bands}
    links: dict[BandKey, list[Link]] = {}
    for number, finding in enumerate(report.findings, start=1):
        if report.shown_rank is None or _is_in_rank(finding, report.shown_rank):
            for key in _bands_of(finding, charted):
                links.setdefault(key, []).append(Link(number, is_shared=key.file is None))
    return links


def _bands_of(finding: Finding, charted: set[BandKey]) -> set[BandKey]:
    """Return a finding's bands. Without any of its own, it is in the rest of its holders' parts."""
    own = charted.intersection(finding.holders)
    return own or charted.intersection(BandKey(part=key.part) for key in finding.holders)


def gpu_links(report: Report, gpu: GpuRow, colours: list[str]) -> dict[str, list[Link]]:
    """Map the colour of each of a GPU's series to the findings that are in it.

    A GPU's chart is not divided by holder, so a finding is only ever a part of a series.
    """
    device = "gpu" if gpu.index is None else f"gpu:{gpu.index}"
    links: dict[str, list[Link]] = {}
    for number, finding in enumerate(report.findings, start=1):
        # The other ranks that have the same finding may have it on a GPU with another number.
        if finding.device != device or gpu.rank not in (None, finding.rank):
            continue
        if finding.verdict is Verdict.ALLOCATOR:
            colour = "job"
        elif "within" in colours and not finding.growth:
            colour = "within"
        else:
            colour = "live"
        links.setdefault(colour, []).append(Link(number, is_shared=True))
    return links


def _is_in_rank(finding: Finding, rank: int) -> bool:
    return rank == finding.rank or rank in finding.ranks
