"""Finds the claims of a report that its own figures, or its recording, contradict.

    .venv/bin/python tests/corpus/contradictions.py RUN_FOLDER...

Each check reads only the `Report` and the recorded events. None uses the analysis, which would
agree with itself. The margins are wide, so that what a check finds is wrong and not just rounded.
"""

import math
import re
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from tfleak.recording import events
from tfleak.recording.events.raw import SourceText
from tfleak.recording.reader import read_recording
from tfleak.recording.streams import Recording
from tfleak.report import Kind, Report, fixes
from tfleak.report.notes import WhatGrewMost
from tfleak.report.words import MIB, counted, size
from tfleak.session import folders, reports

MARGIN = 1.25  # two figures that should agree may differ by this factor
NOISE = 16 * MIB  # and by this many bytes
ALMOST_NOTHING = 0.1  # of what a buffer's elements need
FEWEST_REPETITIONS = 3  # two points make a line of anything
FEWEST_COLLECTIONS = 3  # the first two may have come before the objects were dropped

CLOCKS = ("second", "minute")  # each of these has many samples
LENDERS = ("cache", "from_tensors")  # later stages pass on these stages' own tensors

# The arguments that size each tf.data call, from the signatures in tensorflow/python/data.
ARGUMENTS = {
    "buffer_size": {
        "shuffle", "shuffle_and_repeat", "prefetch", "prefetch_to_device", "TFRecordDataset",
        "TextLineDataset", "FixedLengthRecordDataset", "CsvDataset",
    },
    "cycle_length": {"interleave", "parallel_interleave"},
    "filename": {"cache"},
    "num_parallel_calls": {"map", "interleave", "batch", "map_and_batch"},
}  # fmt: skip


@dataclass(frozen=True)
class Run:
    """A report, with what it was made from."""

    report: Report
    recording: Recording | None = None  # None for the merged report of several ranks
    source: str | None = field(default=None, repr=False)  # all of the user's files, if known


CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def find(run):
    """Return (check's name, what is wrong) for each contradiction."""
    return [(function.__name__, text) for function in CHECKS for text in function(run)]


def exceeds(claimed, measured):
    return claimed > MARGIN * measured + NOISE


def name_of(finding):
    return f"{finding.kind} at {finding.file}:{finding.line}"


def streams_of(run, pid):
    agents = run.recording.agents if run.recording else []
    return [stream for stream in agents if stream.opened.pid == pid]


def holdings_by_line(stream):
    """Map each line number to its bytes at every sample, summed over the call paths through it."""
    frames = {line.id: line.frames for line in stream.all(events.Line)}
    current, series = {}, defaultdict(list)
    numbers = {holder: {frame.line for frame in path} for holder, path in frames.items()}
    all_numbers = set().union(*numbers.values())

    def close_sample():
        for number in all_numbers:
            series[number].append(0)
        for holder, held in current.items():
            for number in numbers.get(holder, ()):
                series[number][-1] += held

    has_begun = False
    for event in stream.events:
        if isinstance(event, events.Sample):
            if has_begun:
                close_sample()
            has_begun = True
        elif isinstance(event, events.Holding) and event.device == "host":
            current[event.holder] = event.bytes
    close_sample()
    return series


# Stages


def element_bytes(node):
    """Return the size of a node's elements, or None if their shapes do not give it."""
    total = 0
    for part in node.element:
        if part.item_bytes is None or part.shape is None or None in part.shape:
            return None
        total += part.item_bytes * math.prod(part.shape)
    return total


def follows_a_lender(row, report):
    """Return whether a stage reads, however indirectly, from one that keeps the elements itself."""
    inputs = [other for other in report.stages if other.pid == row.pid and other.id in row.inputs]
    return any(other.name in LENDERS or follows_a_lender(other, report) for other in inputs)


@check
def full_buffer_holds_almost_nothing(run):
    for row in run.report.stages:
        if row.name not in ("shuffle", "cache") or row.method != "measured":
            continue
        if follows_a_lender(row, run.report):
            continue
        for stream in streams_of(run, row.pid):
            sizes = [
                element_bytes(node) for node in stream.all(events.Node) if node.stage == row.id
            ]
            if not (sizes and all(sizes) and row.peak_elements):
                continue
            needed = row.peak_elements * min(sizes)
            if needed > NOISE and (row.peak_bytes or 0) < ALMOST_NOTHING * needed:
                yield (
                    f"{row.name} at {row.file}:{row.line} holds {size(row.peak_bytes or 0)}, but"
                    f" its {row.peak_elements:,} elements need {size(needed)}"
                )


@check
def holder_is_above_its_ceiling(run):
    for row in run.report.stages:
        if row.ceiling_bytes is not None and exceeds(row.peak_bytes or 0, row.ceiling_bytes):
            yield f"{row.name} at {row.file}:{row.line} holds {size(row.peak_bytes)}"
    for finding in run.report.findings:
        held, ceiling = finding.held_bytes or 0, finding.ceiling_bytes
        if ceiling is not None and exceeds(held, ceiling):
            yield f"{name_of(finding)} holds {size(held)} of at most {size(ceiling)}"


# Sizes


def host_peak(report):
    """Return the most RAM that the job took, with shared memory that no process has mapped."""
    return max(report.run.peak_host_bytes or 0, report.memory.peak.total if report.memory else 0)


def most_allocated(run):
    """Return the most that lines and stages had allocated, whether or not it was ever written."""
    samples = run.recording.all(events.Sample) if run.recording else []
    sizes = [(sample.line_bytes or 0) + (sample.stage_bytes or 0) for sample in samples]
    return max(sizes, default=0)


def allocated_peak(run):
    return max(host_peak(run.report), most_allocated(run))


@check
def finding_is_larger_than_the_peak(run):
    for finding in run.report.findings:
        peak = allocated_peak(run) if finding.device == "host" else finding.in_use_bytes
        if finding.verdict == "allocator" and finding.device != "host":
            peak = finding.limit_bytes
        if peak and exceeds(finding.held_bytes or 0, peak):
            yield f"{name_of(finding)} holds {size(finding.held_bytes)} of a peak of {size(peak)}"


@check
def leaks_are_larger_than_the_growth(run):
    history = run.report.history
    leaks = [f for f in run.report.findings if f.verdict == "leak" and f.device == "host"]
    if not (history and leaks):
        return
    leaked = sum(finding.held_bytes or 0 for finding in leaks)
    growth = max(host_peak(run.report) - min(history.total_bytes), most_allocated(run))
    if exceeds(leaked, growth):
        yield f"{size(leaked)} leaked, but the job grew by {size(growth)}"


@check
def holders_are_larger_than_the_job(run):
    held = sum(row.bytes for row in run.report.last_holders)
    if exceeds(held, allocated_peak(run)):
        yield f"the last holders have {size(held)} of a peak of {size(allocated_peak(run))}"


@check
def forecast_is_below_the_measured_peak(run):
    forecast, peak = run.report.forecast, run.report.run.peak_host_bytes
    if forecast and forecast.peak_host_bytes and peak and exceeds(peak, forecast.peak_host_bytes):
        yield f"{size(forecast.peak_host_bytes)} is forecast, but the job reached {size(peak)}"


@check
def job_fits_but_ran_out(run):
    forecast = run.report.forecast
    ran_out = run.report.run.end == "oom-killed" or any(
        finding.kind in (Kind.POOL_EXHAUSTED, Kind.LARGEST_AT_THE_END)
        for finding in run.report.findings
    )
    # A job that catches the error and then finishes has fitted.
    if forecast and forecast.fits and ran_out and run.report.run.exit_code != 0:
        yield "the job is said to fit, but it ran out of memory"


# Growth


@check
def leak_has_too_few_repetitions(run):
    for finding in run.report.findings:
        if finding.verdict != "leak":
            continue
        growth = finding.growth
        if growth is None:
            yield f"{name_of(finding)} has no rate"
        elif growth.repetitions < FEWEST_REPETITIONS and growth.per not in CLOCKS:
            yield f"{name_of(finding)} was seen over {counted(growth.repetitions, growth.per)}"


@check
def rate_disagrees_with_the_size(run):
    """A leak may run in several loops, and so have added more than one loop's rate explains."""
    for finding in run.report.findings:
        growth = finding.growth
        if growth and growth.bytes * growth.repetitions > 2 * (finding.held_bytes or 0) + NOISE:
            yield (
                f"{name_of(finding)} gains {size(growth.bytes)} in each of {growth.repetitions:,},"
                f" but has {size(finding.held_bytes or 0)}"
            )


@check
def leaking_line_fell(run):
    """The job may free a leak when its loop ends, so this compares the two halves of that loop."""
    for finding in run.report.findings:
        is_own_line = finding.kept_by or finding.kind in (Kind.LINE_GROWTH, Kind.NATIVE_LEAK)
        if finding.verdict != "leak" or not is_own_line or finding.device != "host":
            continue
        for stream in streams_of(run, finding.pid):
            series = holdings_by_line(stream).get(finding.line)
            if not series or max(series) < NOISE:
                continue
            by_phase = defaultdict(list)
            for sample, held in zip(stream.all(events.Sample), series, strict=True):
                by_phase[sample.phase].append(held)
            if not any(rises(held) for held in by_phase.values()):
                yield f"{name_of(finding)} rises in none of the job's loops"


def rises(series):
    half = len(series) // 2
    return half > 0 and max(series[half:]) > max(series[:half])


@check
def garbage_survived_full_collections(run):
    for finding in run.report.findings:
        if finding.kind is not Kind.GARBAGE_CYCLES:
            continue
        for stream in streams_of(run, finding.pid):
            series = holdings_by_line(stream).get(finding.line, [])
            counts = [sample.full_collections or 0 for sample in stream.all(events.Sample)]
            half = (finding.held_bytes or 0) / 2
            # The job may free everything as it exits, so the last sample does not count.
            large_since = len(series) - 1
            while large_since > 0 and series[large_since - 1] >= half:
                large_since -= 1
            survived = counts[-2] - counts[large_since] if series else 0
            if survived >= FEWEST_COLLECTIONS:
                yield f"half of {name_of(finding)} outlived {survived} full collections"


@check
def healthy_without_repetitions(run):
    if run.report.verdict != "healthy" or not run.recording:
        return
    repetitions = set()
    for sample in run.recording.all(events.Sample):
        loops = (sample.rounds, sample.inner_rounds)
        repetitions.add((sample.steps, sample.drawn, sample.calls, *loops))
    was_timed = run.recording.launch and run.recording.launch.attached
    if len(repetitions) < FEWEST_REPETITIONS and not was_timed:
        yield f"the job is healthy after {len(repetitions)} repetitions"


@check
def no_growth_but_something_grew(run):
    grew_most = [note for note in run.report.details if isinstance(note, WhatGrewMost)]
    if grew_most and run.report.headline.startswith("No growth"):
        yield f"{run.report.headline} {grew_most[0]}"


# Fixes


def all_fixes(run):
    return [(finding, fix) for finding in run.report.findings for fix in finding.fixes]


@check
def fix_saves_more_than_is_held(run):
    for finding, fix in all_fixes(run):
        at_stake = max(finding.held_bytes or 0, finding.ceiling_bytes or 0)
        if finding.still_filling and finding.ceiling_bytes is None:
            continue
        if finding.kind is not Kind.POOL_EXHAUSTED and exceeds(fix.saving or 0, at_stake):
            yield f"a fix for {name_of(finding)} saves {size(fix.saving)} of {size(at_stake)}"


@check
def fix_saves_nothing(run):
    for finding, fix in all_fixes(run):
        at_stake = finding.ceiling_bytes or math.inf
        if (fix.saving is not None and fix.saving <= 0) or (fix.bytes_after or 0) >= at_stake:
            yield f"a fix for {name_of(finding)} leaves {size(fix.bytes_after or at_stake)}"


@check
def fix_sets_an_argument_that_the_call_lacks(run):
    for finding, fix in all_fixes(run):
        if not isinstance(fix, (fixes.SetArgument, fixes.LowerArgument)):
            continue
        site = fix.site
        if not (site and site.op) or site.library or fix.argument not in ARGUMENTS:
            continue
        if site.name not in ARGUMENTS[fix.argument]:
            yield f"`{site.name}` has no `{fix.argument}`, in {name_of(finding)}"


def names_to_edit(fix):
    """Return the names that a fix asks the user to find in their own code."""
    match fix:
        case fixes.Hoist(what=fixes.Hoisted.TF_FUNCTION) | fixes.BoundCache():
            return [fix.function]
        case fixes.Hoist(what=fixes.Hoisted.CALL_RESULT | fixes.Hoisted.LIBRARY_FUNCTION):
            return [fix.site.name] if fix.site else []
        case fixes.AddSignature():
            return [fix.parameter, *([fix.site.name] if fix.site else [])]
        case fixes.DeleteReferrers():
            return list(fix.variables)
        case fixes.WrapExpression(wrapper=fixes.Wrapper.TO_TENSOR, destination=str(name)):
            return [name]
        case fixes.MoveStage():
            return [fix.anchor.name]
    return []


@check
def fix_names_what_is_not_in_the_source(run):
    if run.source is None:
        return
    words = set(re.findall(r"\w+", run.source))
    for finding, fix in all_fixes(run):
        for name in names_to_edit(fix):
            identifiers = re.findall(r"(?<![\w<])[A-Za-z_]\w*", name)
            if not words.issuperset(identifiers):
                yield f"a fix for {name_of(finding)} names `{name}`"


def read_folder(folder):
    """Return a `Run` for each rank of the run in a folder."""
    runs = []
    for rank in folders.runs_in(folders.latest_attempt(folder)):
        copies = read_recording(str(rank / folders.RECORDING)).all(SourceText)
        source = "\n".join(copy.text for copy in copies) or None
        runs.append(Run(reports.load(rank), reports.read(rank), source))
    return runs


def main(arguments):
    """Print the contradictions of each run. Return 1 if there are any, and 0 if not."""
    count = 0
    for folder in map(Path, arguments):
        for run in read_folder(folder):
            for name, text in find(run):
                print(f"{folder}: {name}: {text}")
                count += 1
    print(f"{count} contradictions in {len(arguments)} runs.")
    return 1 if count else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
