"""Host memory over the run, by holder, at few enough samples to draw."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby
from math import ceil

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.accounts.books import Books
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.timeline import Series, total
from tfleak.analysis.sections.split import parts_at
from tfleak.recording.events import Sample
from tfleak.report import Band, EpochStart, History
from tfleak.report.words import MIB

MOST_POINTS = 200
_MOST_HOLDERS = 6
_MOST_EPOCHS = 50
_SMALLEST_SHARE = 0.005


def describe(job: Job, books: Books, growing: Collection[Account]) -> History:
    began, process = job.recording.streams[0].opened.time, books.space.process
    samples = process.timeline.samples
    # The import itself is left out, unless the job had begun its work before it.
    first = min([process.timeline.start, *(phase.indices[0] for phase in process.phases)])
    chosen = [first + index for index in _extremes(samples[first:], books.total[first:])]
    splits = [parts_at(books, index) for index in chosen]
    rest = {part: [split[part] for split in splits] for part in splits[0]}
    totals, bands = [sum(split.values()) for split in splits], []
    for band, own in _largest_holders(books, growing, max(_SMALLEST_SHARE * max(totals), MIB)):
        left = rest[band.part]
        held = [min(int(own[index]), most) for index, most in zip(chosen, left, strict=True)]
        rest[band.part] = [most - part for most, part in zip(left, held, strict=True)]
        bands.append(replace(band, bytes=held))
    bands += [Band(part=part, bytes=series) for part, series in rest.items()]
    return History(
        seconds=[round(samples[index].time - began, 3) for index in chosen],
        steps=[samples[index].steps for index in chosen],
        total_bytes=totals,
        bands=[band for band in bands if any(band.bytes)],
        epochs=_epochs(process, began),
    )


def _extremes(samples: Sequence[Sample], totals: Series) -> list[int]:
    """The first, the last, and the lowest and highest of each slice of the run."""
    if len(samples) <= MOST_POINTS:
        return list(range(len(samples)))
    first, last = samples[0], samples[-1]
    slices = MOST_POINTS // 2 - 1
    # Time and steps count alike, so that neither a hang nor a fast loop is left with few points.
    places, furthest = [], 0
    for sample in samples:
        in_time = (sample.time - first.time) / (last.time - first.time or 1)
        in_steps = (sample.steps - first.steps) / (last.steps - first.steps or 1)
        share = (in_time + in_steps) / (2 if last.steps > first.steps else 1)
        furthest = max(furthest, min(int(share * slices), slices - 1))
        places.append(furthest)
    chosen = {0, len(samples) - 1}
    for _, members in groupby(range(len(samples)), places.__getitem__):
        indices = list(members)
        chosen.update(extreme(indices, key=totals.__getitem__) for extreme in (min, max))
    return sorted(chosen)


def _largest_holders(
    books: Books, growing: Collection[Account], least: float
) -> list[tuple[Band, Series]]:
    """Those that grow come first."""
    alike: dict[tuple[str, str | None, str, int], list[Account]] = {}
    for account in books.accounts:
        for frame in account.call.frames[:1] if account.call else ():
            file, stage = (
                account.space.process.places.file(frame),
                account.stage.name if account.stage else None,
            )
            alike.setdefault((account.part, stage, file, frame.line), []).append(account)
    found = []
    for (part, stage, file, line), own in alike.items():
        series = total((account.resident for account in own), len(books.total))
        band = Band(part=part, stage=stage, file=file, line=line, bytes=[])
        found += [(band, series, any(each in growing for each in own))] * (max(series) >= least)
    found.sort(key=lambda each: (not each[2], -max(each[1])))
    return [(band, series) for band, series, _ in found[:_MOST_HOLDERS]]


def _epochs(process: Process, start: float) -> list[EpochStart]:
    samples = process.timeline.samples
    firsts = {sample.epochs: sample for sample in reversed(samples) if sample.epochs}
    if not firsts:  # the user's own loop may count them
        loops = [(s, axis) for s in process.phases for axis in s.axes if axis.unit == "epoch"]
        for phase, axis in loops[-1:]:
            for index, value in zip(phase.indices, axis.values, strict=True):
                firsts.setdefault(round(value - axis.values[0]) + 1, samples[index])
    starts = [
        EpochStart(epoch=epoch, step=sample.steps, seconds=round(sample.time - start, 3))
        for epoch, sample in sorted(firsts.items())
    ]
    return starts[:: ceil(len(starts) / _MOST_EPOCHS) or 1]
