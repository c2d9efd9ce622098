"""Splits the host's memory by holder: at the job's peak, and over the run for the chart."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from math import ceil

from tfleak.analysis.accounts.account import Account, Holder
from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.phases import Phase
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.timeline import Series, total
from tfleak.recording.events import Sample
from tfleak.report import (
    Band,
    BandKey,
    EpochStart,
    Finding,
    History,
    Memory,
    Method,
    Split,
    Verdict,
)
from tfleak.report.words import MIB, size

# The chart's limits.
MAX_POINTS = 200
_MAX_HOLDERS = 6
_MAX_EPOCHS = 50
_SMALLEST_BAND_SHARE = 0.005  # of the peak. A thinner band would not be visible

# Sizes that are within this share of the peak count as equal when the peak's sample is chosen.
_NEAR_PEAK_SHARE = 0.05


def find_main_process(breakdowns: Sequence[Breakdown]) -> Breakdown | None:
    """Return the host accounts of the largest process, preferring one that runs a loop.

    The rest of the process tree is one part of those accounts.
    """

    def importance(breakdown: Breakdown) -> tuple[bool, int]:
        process = breakdown.space.process
        return bool(process.phases), max(sample.rss or 0 for sample in process.timeline.samples)

    hosts = [
        breakdown for breakdown in breakdowns if not breakdown.space.pool and all(breakdown.total)
    ]
    return max(hosts, key=importance, default=None)


def describe_peak(breakdown: Breakdown) -> Memory:
    """Return the split at the job's peak, and how much each part had grown since the imports."""
    process = breakdown.space.process
    peak_index = find_peak_sample(breakdown)
    at_start = _parts_at(breakdown, process.timeline.start)
    at_peak = _parts_at(breakdown, peak_index)
    gained = {part: held - at_start[part] for part, held in at_peak.items()}
    is_measured = process.has_ledger or (breakdown.space.has_lines and not breakdown.stages)
    return Memory(
        peak=_make_split(breakdown, at_peak),
        growth=_make_split(breakdown, gained),
        method=Method.MEASURED if is_measured else Method.ESTIMATED,
        pinned_bytes=process.timeline.samples[peak_index].pinned_size or None,
    )


def library_pool_remarks(breakdown: Breakdown) -> list[str]:
    """Name the libraries whose own pools had much of the peak, since the split cannot."""
    peak_index = find_peak_sample(breakdown)
    least_bytes = breakdown.space.process.policy.mention_share * breakdown.total[peak_index]
    remarks = []
    for account in breakdown.accounts:
        held = account.resident[peak_index]
        if account.library and not account.is_worker and held >= least_bytes:
            remarks.append(
                f"At the peak, {size(held)} was in {account.name}. The library has its own"
                " allocator, so tfleak cannot tell which line asked for it."
            )
    return remarks


def find_peak_sample(breakdown: Breakdown) -> int:
    """Return the sample with the most resident, or one nearly as large with far more in use.

    What a job frees stays resident, so its largest moment may come after its fullest.
    """
    peak, in_use = max(breakdown.total), breakdown.in_use[0]
    largest = breakdown.total.index(peak)
    threshold = (1 - _NEAR_PEAK_SHARE) * peak
    near_peak = [index for index, resident in enumerate(breakdown.total) if resident >= threshold]
    fullest = max(near_peak, key=lambda index: in_use[index])
    if in_use[fullest] - in_use[largest] > _NEAR_PEAK_SHARE * peak:
        return fullest
    return largest


def _parts_at(breakdown: Breakdown, index: int) -> dict[str, int]:
    """Map each part of the split to its resident bytes at a sample. They add up to the total."""
    exact = dict.fromkeys((holder.part for holder in Holder), 0.0)
    for account in breakdown.accounts:
        exact[account.part] += account.resident[index]
    parts = {part: round(held) for part, held in exact.items()}
    rounding_error = round(breakdown.total[index]) - sum(parts.values())
    largest = max(parts, key=lambda part: parts[part])
    parts[largest] += rounding_error
    return parts


def _make_split(breakdown: Breakdown, parts: Mapping[str, int]) -> Split:
    """Return a split in which the parts that were not measured are None, and not 0."""
    split = Split(total=sum(parts.values()), **parts)
    if not breakdown.space.has_lines:
        split = replace(split, lines=None)
    if not breakdown.space.process.timeline.live and not parts["allocator_slack"]:
        split = replace(split, allocator_slack=None)
    return split


def describe_history(job: Job, breakdown: Breakdown, findings: Sequence[Finding]) -> History:
    """Return memory over the run, by holder, at few enough samples to draw."""
    process = breakdown.space.process
    samples = process.timeline.samples
    start_time = job.recording.streams[0].opened.time
    # The import itself is left out, unless the job had begun its work before it.
    first = min([process.timeline.start, *(phase.indices[0] for phase in process.phases)])
    chosen = [first + index for index in _choose_samples(samples[first:], breakdown.total[first:])]

    splits = [_parts_at(breakdown, index) for index in chosen]
    totals = [sum(split.values()) for split in splits]
    least_bytes = max(_SMALLEST_BAND_SHARE * max(totals), MIB)

    # Each named holder is taken out of its part, and what is left of each part is one more band.
    bands = []
    for key, resident in _charted_holders(breakdown, findings, least_bytes).items():
        sizes = []
        for index, split in zip(chosen, splits, strict=True):
            held = min(int(resident[index]), split[key.part])
            split[key.part] -= held
            sizes.append(held)
        bands.append(Band(**asdict(key), bytes=sizes))
    for part in splits[0]:
        bands.append(Band(part=part, bytes=[split[part] for split in splits]))

    return History(
        seconds=[round(samples[index].time - start_time, 3) for index in chosen],
        steps=[samples[index].steps for index in chosen],
        total_bytes=totals,
        bands=[band for band in bands if any(band.bytes)],
        epochs=_epoch_starts(process, start_time),
        step_unit=_step_unit(process),
    )


def _step_unit(process: Process) -> str:
    """Return the word for a step in the phase that made the most of them."""
    samples = process.timeline.samples

    def steps_in(phase: Phase) -> int:
        return samples[phase.indices[-1]].steps - samples[phase.indices[0]].steps

    return max(process.phases, key=steps_in).step_unit if process.phases else "step"


def _choose_samples(samples: Sequence[Sample], totals: Series) -> list[int]:
    """Return the indices of the first and last samples, and of each slice's lowest and highest."""
    if len(samples) <= MAX_POINTS:
        return list(range(len(samples)))
    # Each slice gives two samples, and two more places go to the first and the last.
    slice_numbers = _assign_slices(samples, MAX_POINTS // 2 - 1)
    chosen = {0, len(samples) - 1}
    for _, members in groupby(range(len(samples)), lambda index: slice_numbers[index]):
        indices = list(members)
        chosen.add(min(indices, key=lambda index: totals[index]))
        chosen.add(max(indices, key=lambda index: totals[index]))
    return sorted(chosen)


def _assign_slices(samples: Sequence[Sample], count: int) -> list[int]:
    """Cut the run into `count` slices, and return the number of each sample's slice.

    Time and steps count alike, so that neither a hang nor a fast loop is left with few points.
    """
    first, last = samples[0], samples[-1]
    numbers = []
    number = 0
    for sample in samples:
        share = (sample.time - first.time) / (last.time - first.time or 1)
        if last.steps > first.steps:
            share_of_steps = (sample.steps - first.steps) / (last.steps - first.steps)
            share = (share + share_of_steps) / 2
        number = max(number, min(int(share * count), count - 1))
        numbers.append(number)
    return numbers


def _charted_holders(
    breakdown: Breakdown, findings: Sequence[Finding], least_bytes: float
) -> dict[BandKey, Series]:
    """Return the resident bytes of each line and stage that gets a band of its own.

    The holders of leaks come first, then those of other findings, and then the largest.
    """
    accounts_by_key: dict[BandKey, list[Account]] = {}
    for account in breakdown.accounts:
        if account.band_key.file:
            accounts_by_key.setdefault(account.band_key, []).append(account)

    resident_by_key = {}
    for key, accounts in accounts_by_key.items():
        resident = total((account.resident for account in accounts), len(breakdown.total))
        if max(resident) >= least_bytes:
            resident_by_key[key] = resident

    def priority(key: BandKey) -> tuple[bool, bool, float]:
        verdicts = {finding.verdict for finding in findings if key in finding.holders}
        return Verdict.LEAK not in verdicts, not verdicts, -max(resident_by_key[key])

    chosen = sorted(resident_by_key, key=priority)[:_MAX_HOLDERS]
    return {key: resident_by_key[key] for key in chosen}


def _epoch_starts(process: Process, start_time: float) -> list[EpochStart]:
    """Return when each epoch began, or every nth if there are many."""
    starts = [
        EpochStart(epoch=epoch, step=sample.steps, seconds=round(sample.time - start_time, 3))
        for epoch, sample in sorted(_first_sample_of_epochs(process).items())
    ]
    stride = max(ceil(len(starts) / _MAX_EPOCHS), 1)
    return starts[::stride]


def _first_sample_of_epochs(process: Process) -> dict[int, Sample]:
    """Map each epoch of `fit`, or else of the job's own last epoch loop, to its first sample."""
    samples = process.timeline.samples
    firsts: dict[int, Sample] = {}
    for sample in samples:
        if sample.epochs:
            firsts.setdefault(sample.epochs, sample)
    if firsts:
        return firsts

    for phase in reversed(process.phases):
        for axis in reversed(phase.axes):
            if axis.unit == "epoch":
                for index, value in zip(phase.indices, axis.values, strict=True):
                    firsts.setdefault(round(value - axis.values[0]) + 1, samples[index])
                return firsts
    return firsts
