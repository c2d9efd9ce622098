"""A fix must not damage training, and one that changes results must say so."""

import re

import archives
import pytest
from madeup import GIB, Job, frame
from support import MIB

from tfleak.analysis import trials
from tfleak.recording import events as e
from tfleak.recording.events import reruns
from tfleak.report import Kind
from tfleak.report.fix_wording import describe_fixes

SAYS_SO = re.compile(r"changes? results")
# Every kind of finding is in one of these three sets, so a new kind cannot go unreviewed.
ALWAYS_HAS_AN_EFFECT = {
    "batch-buffer", "compile-in-loop", "iterators-kept", "kernel-cache",
    "largest-at-the-end", "native-cache", "onednn-cache", "open-tape",
    "preallocated", "shuffle-buffer", "stage-buffer", "window-buffer", "xla-shapes",
    "children-pile-up", "keras-hoarding", "pinned-pool", "datasets-saved",
    "unrolled-loop",
}  # fmt: skip
DEPENDS_ON_THE_JOB = {
    "bounded-container", "cache", "endless-cache", "filled-container", "gpu-tensor-slices",
    "growing-stage", "inside-tensorflow", "keras-call-in-loop", "keras-models", "named-resources",
    "pool-exhausted", "prefetch-buffer", "python-retention", "retracing", "tensor-slices",
    "traced-shapes", "unfinished-cache", "unexplained",
    "interleave-buffer", "parallel-buffer", "pipeline-views", "read-buffer", "gradient-registry",
    "many-intermediates",
}  # fmt: skip
KEEPS_RESULTS = {
    "bfc-pool", "child-processes", "datasets-kept", "function-rebuilt", "garbage-cycles",
    "glibc-arenas", "gpu-pool", "graph-growth", "growing-resource",
    "jemalloc-cache", "library-pool", "line-growth", "native-leak", "notebook-output",
    "open-partial-runs", "open-sessions", "outlives-del", "pinned-views", "pipeline-rebuilt",
    "process-growth", "py-function-rebuilt", "saved-models", "shared-segments",
    "scalar-cache", "stored-exceptions", "tcmalloc-cache",
    "backlog", "large-peak", "predict-outputs", "summary-histogram",
}  # fmt: skip
# Remedies that change results, whichever rule offers them.
RISKY = re.compile(
    r"smaller (batch|dtype|buffer|window)|`shuffle\(|\bpad\b|maxlen|set_weights|load_weights"
    r"|mixed_b?float16|recompute_grad|Shorten|less state|cycle_length|lru_cache|most recent",
    re.IGNORECASE,
)


def test_every_kind_of_finding_is_declared_once():
    declared = [*ALWAYS_HAS_AN_EFFECT, *DEPENDS_ON_THE_JOB, *KEEPS_RESULTS]
    assert sorted(declared) == sorted(kind.value for kind in Kind)


@pytest.mark.parametrize("name", archives.NAMES)
def test_each_fix_of_a_real_run_declares_its_effect(name):
    report = archives.report_of(name)
    for finding in report.findings:
        assert finding.fix == describe_fixes(finding.fixes)
        has_an_effect = any(fix.effect.can_change_results for fix in finding.fixes)
        assert bool(SAYS_SO.search(finding.fix)) == has_an_effect
        if finding.kind in ALWAYS_HAS_AN_EFFECT or RISKY.search(finding.fix):
            assert SAYS_SO.search(finding.fix)
        if finding.kind in KEEPS_RESULTS:
            assert not SAYS_SO.search(finding.fix)
    for saving in (saving for peak in report.peaks for saving in peak.savings):
        assert SAYS_SO.search(saving.text) or saving.change in ("captured", "batch")


STAGES = {
    "decode": ("map", "Map", {"is_random": 0}),
    "augment": ("map", "Map", {"is_random": 1}),
    "python": ("map", "Map", {"is_random": None}),
    "shuffle": ("shuffle", "Shuffle", {"buffer_size": 1600}),
    "cache": ("cache", "Cache", {"to_file": 0}),
    "file": ("cache", "Cache", {"to_file": 1}),
    "repeat": ("repeat", "Repeat", {"count": -1}),
    "twice": ("repeat", "Repeat", {"count": 2}),
    "take": ("take", "Take", {"count": 1000}),
}


def fix_for(pipeline, holder, mib=lambda step: 400):
    """Return the fix for a pipeline whose stages are on lines 2, 3 and so on.

    Its elements are small until the first `map`. The last stage called `holder` has the memory.
    """
    job = Job()
    node, kib, nodes = job.source(1600, kib=2), 2, {}
    for line, word in enumerate(pipeline.split(), start=2):
        name, op, arguments = STAGES[word]
        kib = 256 if op == "Map" else kib
        node = nodes[word] = job.stage(name, op, node, line=line, kib=kib, **arguments)
    job.consumer(node)
    for step in range(1, 101):
        job.step(holding={nodes[holder]: mib(step)})
    [finding] = job.report().findings
    has_an_effect = any(fix.effect.can_change_results for fix in finding.fixes)
    assert bool(SAYS_SO.search(finding.fix)) == has_an_effect
    return finding.fix


@pytest.mark.parametrize(
    ("pipeline", "moved", "has_an_effect"),
    [
        ("decode cache shuffle", "`cache` and then the shuffle", False),
        ("decode file shuffle", "`cache` and then the shuffle", True),
        ("decode twice shuffle", "`repeat` and then the shuffle", False),
        ("decode take shuffle", "`take` and then the shuffle", False),
        ("decode shuffle twice", "the shuffle and then `repeat`", False),
    ],
)
def test_a_shuffle_takes_along_the_stages_that_decide_the_order(pipeline, moved, has_an_effect):
    move, _, _ = fix_for(pipeline, "shuffle").partition(" Or use ")
    assert move.startswith(f"Move {moved}, in that order, before `map` at")
    assert bool(SAYS_SO.search(move)) == has_an_effect


@pytest.mark.parametrize("function", ["augment", "python"])
def test_a_shuffle_stays_after_a_cache_that_cannot_move(function):
    fix = fix_for(f"{function} file shuffle", "shuffle")
    assert "Move" not in fix and "file names" not in fix and SAYS_SO.search(fix)


@pytest.mark.parametrize(
    "pipeline", ["augment shuffle", "cache decode shuffle", "decode shuffle repeat"]
)
def test_a_shuffle_moves_before_a_map(pipeline):
    move, _, smaller = fix_for(pipeline, "shuffle").partition(" Or use ")
    assert move.startswith("Move the shuffle before `map`") and SAYS_SO.search(smaller)
    assert bool(SAYS_SO.search(move)) == ("augment" in pipeline)


@pytest.mark.parametrize(
    ("pipeline", "start", "has_an_effect"),
    [
        ("decode cache", "Move `cache()` before `map` at train.py:2", False),
        ("shuffle decode cache", "Move `cache()` before `map` at train.py:3", False),
        ("decode shuffle cache", "Move `shuffle` and then `cache()`, in that order,", False),
        ("decode cache shuffle", "Move `cache()` and then `shuffle`, in that order,", False),
        ("augment cache", "Cache to disk", True),
        ("python cache", "Cache to disk", True),
    ],
)
def test_a_cache_that_passes_something_random_changes_results(pipeline, start, has_an_effect):
    fix = fix_for(pipeline, "cache")
    assert fix.startswith(start) and bool(SAYS_SO.search(fix)) == has_an_effect


@pytest.mark.parametrize(
    ("pipeline", "place", "has_an_effect"),
    [
        ("decode repeat augment cache", "`repeat` at train.py:3", False),
        ("decode shuffle augment repeat cache", "`shuffle` at train.py:3", False),
        ("decode augment repeat cache", "`map` at train.py:3", False),
        ("python repeat cache", "`repeat` at train.py:3", True),
    ],
)
def test_an_endless_cache_moves_before_all_that_is_random(pipeline, place, has_an_effect):
    fix = fix_for(pipeline, "cache", mib=lambda step: step)
    assert f"before {place}" in fix and bool(SAYS_SO.search(fix)) == has_an_effect


@pytest.mark.parametrize(
    ("pipeline", "may_move"),
    [
        ("decode cache take", True),
        ("shuffle decode cache take", False),
        ("cache augment take", False),
    ],
)
def test_an_unfinished_cache_is_not_completed_if_that_freezes_the_sample(pipeline, may_move):
    fix = fix_for(pipeline, "cache", mib=lambda step: 20 * (step % 20))
    assert fix.startswith("Remove the cache") and ("move it after `take`" in fix) == may_move


def savings_for(traits, trains_with="fit", op="MatMul"):
    """Return the texts of the savings for a deep model that is trained on a GPU."""
    job = Job()
    job.counts.append(e.Device("GPU:0", 0))
    if trains_with == "fit":
        job.begin("fit")
        job.count(job.activity("fit", 9), 1)
    for step in range(20):
        job.counts.append(e.Pool("GPU:0", GIB, GIB, 2 * GIB, 4 * GIB))
        job.step(updates=step)
    parts = [
        e.Part(16 * MIB, "activations", 1, f"block{n}", op, [64, 65536], "float32", 0)
        for n in range(64)
    ]
    job.counts += [] if traits is None else [e.LayerTraits(traits)]
    job.counts.append(e.Peak("GPU:0", 3, parts, [frame(7)]))
    job.step(updates=20)
    return {saving.change: saving.text for saving in job.report().peaks[0].savings}


@pytest.mark.parametrize(
    ("traits", "trains_with", "policy"),
    [
        (["functional"], "fit", "mixed_float16"),
        (["functional"], "a loop", "mixed_bfloat16"),
        (["own-train-step"], "fit", "mixed_bfloat16"),
        (None, "fit", "mixed_bfloat16"),
    ],
)
def test_float16_is_offered_only_where_keras_scales_the_loss(traits, trains_with, policy):
    savings = savings_for(traits, trains_with)
    assert f'"{policy}"' in savings["precision"] and 'dtype="float32"' in savings["precision"]
    assert SAYS_SO.search(savings["precision"]) and SAYS_SO.search(savings["batch"])


@pytest.mark.parametrize(
    ("traits", "op", "is_offered"),
    [
        ([], "MatMul", True),
        ([], "dropout/Mul", False),
        (["random"], "MatMul", False),
        (["functional"], "MatMul", False),
        (["batch-normalization"], "MatMul", False),
        (None, "MatMul", False),
    ],
)
def test_recomputing_is_offered_only_where_the_layers_allow_it(traits, op, is_offered):
    assert ("recompute" in savings_for(traits, op=op)) == is_offered


@pytest.mark.parametrize(("capacity", "suggested"), [(10_000, "5,000"), (100_000, "8,000")])
def test_a_replay_buffer_is_cut_no_further_than_it_must_be(capacity, suggested):
    job = Job(limit=16 * GIB)
    line = job.line(7, "buffer.append(frame)")
    for step in range(1, 201):
        job.counts.append(e.Container(99, "deque", step, capacity, MIB))
        job.step(holding={line: step})
    [finding] = job.report().findings
    assert f"({suggested} would take" in finding.fix and SAYS_SO.search(finding.fix)


@pytest.mark.parametrize(
    ("change", "has_an_effect"),
    [
        ("shuffle@train.py:3=10", True),
        ("cache@train.py:3=off", True),
        ("prefetch@train.py:3=2", False),
        ("TFRecordDataset@train.py:3=1024", False),
        ("gc", False),
    ],
)
def test_a_confirmed_trial_is_not_passed_off_as_a_safe_fix(change, has_an_effect):
    row = trials.describe(e.Trial(change, "it", reruns.CONFIRMED))
    assert bool(SAYS_SO.search(row.text)) == has_an_effect
