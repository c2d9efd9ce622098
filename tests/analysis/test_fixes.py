"""A finding's sentence and the change that `verify` tries both come from its typed fixes."""

from dataclasses import replace

import pytest
from madeup import Job

from tfleak.agent.trials import changes
from tfleak.analysis import trials
from tfleak.experiments import candidates
from tfleak.recording import events as e
from tfleak.report import fixes
from tfleak.report.fix_wording import describe_fixes

MIB = 1 << 20


def report_for(*stages, mib=lambda step: 400):
    """Return the report of a pipeline whose stages are on lines 2, 3 and so on.

    Each stage is (name, op, options). The last has the memory, and only the source's elements are
    small.
    """
    job = Job()
    node = job.source(1600, kib=2)
    for line, (name, op, options) in enumerate(stages, start=2):
        node = job.stage(name, op, node, line=line, kib=256, **options)
    job.consumer(node)
    for step in range(1, 101):
        job.step(holding={node: mib(step)})
    return job.report()


DECODE = ("map", "Map", {"is_random": 0})
AUGMENT = ("map", "Map", {"is_random": 1})
GENERATOR = ("from_generator", "Generator", {})
CACHE = ("cache", "Cache", {"to_file": 0})
REPEAT = ("repeat", "Repeat", {"count": -1})
SHUFFLE = ("shuffle", "Shuffle", {"buffer_size": 1600})
PREFETCH = ("prefetch", "Prefetch", {"buffer_size": 1600})
READER = ("TFRecordDataset", "TFRecord", {"buffer_size": 400 * MIB})
PARALLEL = ("map", "ParallelMap", {"num_parallel_calls": 1600})
BATCH = ("batch", "Batch", {"batch_size": 1600})
LIBRARY = {"library": "loaders", "library_call": "load"}
LIBRARY_SHUFFLE = (
    "shuffle",
    "Shuffle",
    {"buffer_size": 1600, "call": LIBRARY, "node": {"size_argument": "buffer_size"}},
)


def test_a_fix_has_its_site_saving_and_effect():
    [finding] = report_for(DECODE, SHUFFLE).findings
    move, shrink = finding.fixes
    assert (type(move), move.site.line, move.anchor.line) == (fixes.MoveStage, 3, 2)
    assert (move.bytes_after, move.effect) == (1600 * 2048, fixes.Effect.NONE)
    assert move.saving == 400 * MIB - move.bytes_after
    assert (type(shrink), shrink.argument, shrink.value) == (fixes.SetArgument, "buffer_size", 100)
    assert (shrink.saving, shrink.effect) == (375 * MIB, fixes.Effect.MIXING)
    assert shrink.is_alternative and not move.is_alternative


@pytest.mark.parametrize(
    ("stages", "printed", "tried"),
    [
        ([DECODE, SHUFFLE], "`shuffle(100)`", "shuffle@train.py:3=100"),
        ([DECODE, PREFETCH], "`prefetch(2)`", "prefetch@train.py:3=2"),
        ([READER], "`1 << 20`", "TFRecordDataset@train.py:2=1048576"),
        ([GENERATOR, PARALLEL], "a small fixed `num_parallel_calls`", "map@train.py:3=1"),
        ([GENERATOR, CACHE], "remove the cache", "cache@train.py:3=off"),
    ],
)
def test_verify_tries_the_printed_fix_if_it_can_be_expressed(stages, printed, tried):
    report = report_for(*stages)
    [candidate] = candidates.for_findings(report)
    assert printed in report.findings[0].fix
    assert (str(candidate.change), candidate.basis) == (tried, trials.RECOMMENDED)


@pytest.mark.parametrize(
    ("stages", "printed", "tried"),
    [
        ([DECODE, CACHE], "Move `cache()` before `map`", "cache@train.py:3=off"),
        ([DECODE, BATCH], "Batch while the elements are still small", "batch@train.py:3="),
        ([DECODE, LIBRARY_SHUFFLE], "`buffer_size` to `load`", "shuffle@train.py:3="),
    ],
)
def test_verify_otherwise_caps_or_bypasses_the_stage(stages, printed, tried):
    report = report_for(*stages)
    [candidate] = candidates.for_findings(report)
    assert printed in report.findings[0].fix
    assert str(candidate.change).startswith(tried) and candidate.basis == trials.STAND_IN


def test_the_sentence_and_the_change_follow_the_same_value():
    report = report_for(DECODE, PREFETCH)
    [finding] = report.findings
    other = (replace(finding.fixes[0], value=7),)
    candidate = candidates.for_finding(replace(finding, fixes=other), report)
    assert "`prefetch(7)`" in describe_fixes(other) and candidate.change.value == 7


def test_a_change_that_the_user_names_is_recommended_only_if_it_was_printed():
    chosen = [changes.parse(f"prefetch@train.py:3={size}") for size in (2, 3)]
    found = candidates.for_chosen_changes(chosen, report_for(DECODE, PREFETCH))
    assert [candidate.basis for candidate in found] == [trials.RECOMMENDED, None]


def test_an_allocators_setting_is_tried_as_printed():
    job = Job()
    for _ in range(100):
        job.step(free=900)
    report = job.report()
    [candidate] = candidates.for_findings(report)
    assert f"`{candidate.change.in_words}`" in report.findings[0].fix
    assert (str(candidate.change), candidate.basis) == ("mmap-threshold=32768", trials.RECOMMENDED)


@pytest.mark.parametrize(
    ("basis", "outcome", "ending"),
    [
        (trials.RECOMMENDED, trials.HELPS, "recommends this fix, but it can change results."),
        (trials.RECOMMENDED, trials.NO_EFFECT, "No effect. The report recommends this fix."),
        (trials.STAND_IN, trials.HELPS, "so this only tests the cause: it can change results."),
        (trials.STAND_IN, trials.NO_EFFECT, "from outside, so this only tests the cause."),
        (None, trials.NO_EFFECT, "No effect."),
    ],
)
def test_a_trial_says_whether_it_tested_the_fix(basis, outcome, ending):
    trial = e.Trial("cache@train.py:3=off", "cache bypassed", outcome, basis=basis)
    assert trials.describe(trial).text.endswith(ending)
