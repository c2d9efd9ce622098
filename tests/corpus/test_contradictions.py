"""No report of a real run contradicts its measurements, and each check would notice one."""

import functools
from dataclasses import replace

import archives
import contradictions
import pytest
from contradictions import Run
from support import MIB, ROOT, script, watch

from tfleak.analysis import Analysis
from tfleak.analysis.verdict import NoLeak
from tfleak.recording import events
from tfleak.report import Kind, Verdict, fixes

GIB = 1 << 30


@functools.cache
def run_of(name):
    """The corpus keeps no copy of the source, so this reads the job's files as they are now."""
    report = archives.report_of(name)
    paths = {ROOT / row.file for row in (*report.findings, *report.lines) if row.file}
    source = "\n".join(path.read_text() for path in paths if path.is_file())
    return Run(report, archives.load(name) if name in archives.NAMES else None, source or None)


# The ledger does not follow views of parents this small, so their shuffle holds almost nothing.
SMALL_PARENTS = "tf2.15_views_small"


@pytest.mark.parametrize("name", [name for name in archives.REPORTS if name != SMALL_PARENTS])
def test_a_real_run_has_no_contradiction(name):
    assert contradictions.find(run_of(name)) == []


def test_views_that_are_not_followed_leave_a_contradiction_which_the_finding_states():
    run = run_of(SMALL_PARENTS)
    assert [check for check, _ in contradictions.find(run)] == ["full_buffer_holds_almost_nothing"]
    assert "has held 35,000 elements, but only" in run.report.findings[0].evidence[0]


# Each check, on a real run with one thing falsified


def with_report(name, **changes):
    run = run_of(name)
    return replace(run, report=replace(run.report, **changes))


def with_finding(name, **changes):
    return with_report(name, findings=[replace(run_of(name).report.findings[0], **changes)])


def with_shuffle(**changes):
    [row] = [row for row in run_of("keras_fit").report.stages if row.peak_elements == 400]
    return with_report("keras_fit", stages=[replace(row, **changes)])


def with_part(name, part, **changes):
    return with_report(name, **{part: replace(getattr(run_of(name).report, part), **changes)})


def with_growth(name, **changes):
    return with_finding(name, growth=replace(run_of(name).report.findings[0].growth, **changes))


def with_events(run, change):
    streams = [replace(one, events=list(map(change, one.events))) for one in run.recording.streams]
    return replace(run, recording=replace(run.recording, streams=streams))


def falling(event):
    if isinstance(event, events.Holding) and event.bytes > MIB // 2:
        return replace(event, bytes=GIB - event.bytes)
    if isinstance(event, events.Holding):
        return replace(event, bytes=GIB)
    return event


def never_repeating(event):
    if isinstance(event, events.Sample):
        return replace(event, steps=0, rounds=0, inner_rounds=0)
    return event


FLAT_MAP = fixes.Site("train.py", 3, "flat_map", "FlatMap")
FALSIFIED = {
    "full_buffer_holds_almost_nothing": lambda: with_shuffle(peak_bytes=MIB),
    "holder_is_above_its_ceiling": lambda: with_finding("keras_fit", ceiling_bytes=10 * MIB),
    "finding_is_larger_than_the_peak": lambda: with_finding("keras_fit", held_bytes=2 * GIB),
    "leaks_are_larger_than_the_growth": lambda: with_finding("strings", held_bytes=500 * MIB),
    "holders_are_larger_than_the_job": lambda: with_report(
        "killed_late", last_holders=3 * run_of("killed_late").report.last_holders
    ),
    "forecast_is_below_the_measured_peak": lambda: with_part(
        "keras_fit", "forecast", peak_host_bytes=300 * MIB
    ),
    "job_fits_but_ran_out": lambda: with_part("simulated_gpu_huge_batch", "forecast", fits=True),
    "leak_has_too_few_repetitions": lambda: with_growth("attribute", repetitions=2),
    "rate_disagrees_with_the_size": lambda: with_growth("attribute", bytes=5 * MIB),
    "leaking_line_fell": lambda: with_events(run_of("server_leaking"), falling),
    # This job collects in every step, and its list is no garbage.
    "garbage_survived_full_collections": lambda: with_finding(
        "two_faults", kind=Kind.GARBAGE_CYCLES, verdict=Verdict.RETAINED
    ),
    "healthy_without_repetitions": lambda: with_events(run_of("plain_flat"), never_repeating),
    "no_growth_but_something_grew": lambda: with_report(
        "deleted_and_freed", headline="No growth over 70 steps."
    ),
    "fix_saves_more_than_is_held": lambda: with_finding(
        "keras_fit", fixes=(fixes.StreamData(saving=GIB),)
    ),
    "fix_saves_nothing": lambda: with_finding(
        "keras_fit", fixes=(fixes.AppendPrefetch(buffer_size=2, bytes_after=GIB),)
    ),
    "fix_sets_an_argument_that_the_call_lacks": lambda: with_finding(
        "sliced_volumes", fixes=(fixes.LowerArgument(site=FLAT_MAP, argument="cycle_length"),)
    ),
    "fix_names_what_is_not_in_the_source": lambda: with_finding(
        "silu", fixes=(fixes.Hoist(what=fixes.Hoisted.TF_FUNCTION, function="_call"),)
    ),
}


@pytest.mark.parametrize("name", [check.__name__ for check in contradictions.CHECKS])
def test_each_check_can_fail(name):
    assert name in dict(contradictions.find(FALSIFIED[name]()))


def test_a_runs_folder_can_be_swept(tmp_path, capsys):
    folder = watch(tmp_path, script(tmp_path, "for step in range(3): pass")).folder
    assert contradictions.main([str(folder)]) == 0
    assert capsys.readouterr().out == "0 contradictions in 1 runs.\n"


# "A leak of N per step would have shown"


def with_leak(recording, unit, rate):
    """Return the recording with a leak that no line is charged for, in each step or iteration."""

    def leak(sample):
        if not isinstance(sample, events.Sample):
            return sample
        leaked = round(rate * (sample.steps if unit == "step" else sample.rounds))
        names = ("rss", "anonymous", "mapped", "heap_used")
        return replace(sample, **{name: getattr(sample, name) + leaked for name in names})

    return with_events(Run(None, recording), leak).recording


@pytest.mark.parametrize(
    "name",
    [
        "few_shapes",
        "healthy_batch_inference",
        "healthy_fit_with_checkpoints",
        "keras_loop_reuse_model",
        "plain_thousands_of_paths",
        "reinit_eager",
        "simulated_gpu_fit",
    ],
)
def test_the_leak_that_would_have_shown_does_show(name):
    recording = archives.load(name)
    promise = Analysis(recording).diagnosis.conclusion.reason.sensitivity
    assert Analysis(with_leak(recording, promise.per, promise.bytes)).report.verdict != "healthy"


@pytest.mark.parametrize("name", ["preallocated", "small_deque"])
def test_nothing_is_promised_beside_growth_that_could_hide_a_leak(name):
    reason = Analysis(archives.load(name)).diagnosis.conclusion.reason
    assert isinstance(reason, NoLeak) and reason.sensitivity is None
