"""A finding's sentence and the change that `verify` tries both come from its typed fixes."""

import re
from dataclasses import replace

import pytest
from madeup import Job

from tfleak.agent.trials import changes
from tfleak.analysis import trials
from tfleak.experiments import candidates
from tfleak.recording import events as e
from tfleak.recording.events import reruns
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
    assert (str(candidate.change), candidate.basis) == (tried, reruns.RECOMMENDED)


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
    assert str(candidate.change).startswith(tried) and candidate.basis == reruns.STAND_IN


def test_the_sentence_and_the_change_follow_the_same_value():
    report = report_for(DECODE, PREFETCH)
    [finding] = report.findings
    other = (replace(finding.fixes[0], value=7),)
    candidate = candidates.for_finding(replace(finding, fixes=other), report)
    assert "`prefetch(7)`" in describe_fixes(other) and candidate.change.value == 7


def test_a_change_that_the_user_names_is_recommended_only_if_it_was_printed():
    chosen = [changes.parse(f"prefetch@train.py:3={size}") for size in (2, 3)]
    found = candidates.for_chosen_changes(chosen, report_for(DECODE, PREFETCH))
    assert [candidate.basis for candidate in found] == [reruns.RECOMMENDED, None]


def test_an_allocators_setting_is_tried_as_printed():
    job = Job()
    for _ in range(100):
        job.step(free=900)
    report = job.report()
    [candidate] = candidates.for_findings(report)
    assert f"`{candidate.change.in_words}`" in report.findings[0].fix
    assert (str(candidate.change), candidate.basis) == ("mmap-threshold=32768", reruns.RECOMMENDED)


@pytest.mark.parametrize(
    ("basis", "outcome", "ending"),
    [
        (reruns.RECOMMENDED, reruns.HELPS, "recommends this fix, but it can change results."),
        (reruns.RECOMMENDED, reruns.NO_EFFECT, "No effect. The report recommends this fix."),
        (reruns.STAND_IN, reruns.HELPS, "so this only tests the cause: it can change results."),
        (reruns.STAND_IN, reruns.NO_EFFECT, "from outside, so this only tests the cause."),
        (None, reruns.NO_EFFECT, "No effect."),
    ],
)
def test_a_trial_says_whether_it_tested_the_fix(basis, outcome, ending):
    trial = e.Trial("cache@train.py:3=off", "cache bypassed", outcome, basis=basis)
    assert trials.describe(trial).text.endswith(ending)


SITE = fixes.Site("train.py", 3, "decode")
MAP = fixes.Site("train.py", 2, "map", "Map")
SHUFFLE_SITE = fixes.Site("train.py", 3, "shuffle", "Shuffle")
TFDS = fixes.Site("train.py", 3, "load", "Cache", "tensorflow_datasets")


@pytest.mark.parametrize(
    ("fix", "start"),
    [
        (fixes.AppendPrefetch(buffer_size=2), "End the pipeline with `.prefetch(2)`. TensorFlow"),
        (
            fixes.MoveStage(
                site=SHUFFLE_SITE, anchor=MAP, bytes_after=MIB, effect=fixes.Effect.BATCHES
            ),
            "Move the shuffle before `map` at train.py:2, where the elements are small: the same"
            " buffer takes 1 MiB there. That changes results: it then mixes examples",
        ),
        (fixes.RemoveCache(flaw=fixes.CacheFlaw.ENDLESS_SOURCE), "Remove `cache()`: the cache of"),
        (fixes.RemoveCache(flaw=fixes.CacheFlaw.FOLLOWS_REPEAT), "Remove `cache()`."),
        (fixes.SetArgument(site=TFDS, argument="read_config", value="x"), "Pass `read_config=x`."),
        (
            fixes.SetArgument(site=SITE, argument="threads", value=2),
            "Pass `threads=2` to `decode`.",
        ),
        (
            fixes.LowerArgument(
                site=SHUFFLE_SITE, argument="buffer_size", effect=fixes.Effect.MIXING
            ),
            "Use a smaller buffer, which changes results",
        ),
        (
            fixes.LowerCapacity(container="queue", argument="maxsize", capacity=8, bytes_after=MIB),
            "Lower `maxsize` (8 would take 1 MiB). Whatever fills it then waits",
        ),
        (
            fixes.LowerCapacity(container="lru_cache", argument="maxsize"),
            "Lower `maxsize`. That changes results only if",
        ),
        (
            fixes.BoundCache(function="load", maxsize=128),
            "Give `load` a limit, such as `functools.lru_cache(maxsize=128)`.",
        ),
        (
            fixes.InsertCall(site=SITE, call=fixes.NewCall.COLLECT),
            "Call `gc.collect()` before you make each model",
        ),
    ],
)
def test_the_wording_of_fixes_that_no_golden_report_has(fix, start):
    assert describe_fixes([fix]).startswith(start)


def test_every_hoist_and_new_call_is_worded_as_a_sentence_of_its_own():
    hoists = [fixes.Hoist(site=SITE, what=what, placeholder="p") for what in fixes.Hoisted]
    calls = [fixes.InsertCall(call=call) for call in fixes.NewCall]
    texts = [describe_fixes([fix]) for fix in hoists + calls]
    assert len(set(texts)) == len(texts)
    assert all(re.fullmatch(r"[A-Z].*\.", text) for text in texts)


def test_the_same_change_at_two_lines_is_alike_unless_its_line_is_printed():
    hoists = [[fixes.Hoist(site=site, what=fixes.Hoisted.OPS)] for site in (SITE, MAP)]
    wraps = [
        [fixes.WrapExpression(site=site, wrapper=fixes.Wrapper.COPY_ARRAY, destination="rows")]
        for site in (SITE, MAP)
    ]
    assert fixes.are_alike(*hoists) and not fixes.are_alike(*wraps)
    assert not fixes.are_alike(hoists[0], wraps[0])
