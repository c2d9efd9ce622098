"""Each trap whose remedy is mechanical gets a candidate patch. No patch is run here."""

import sys
from pathlib import Path

import pytest
from archives import load
from patching import changed_lines, problems
from support import ROOT

from tfleak.analysis import Analysis
from tfleak.experiments.scenarios.catalogue import FAMILIES, find
from tfleak.experiments.scenarios.running import run_family
from tfleak.patches.candidate import Candidate, Problem
from tfleak.patches.program import Program
from tfleak.patches.propose import propose

TRAPS = [
    f"{one.family}/{one.name}" for family in FAMILIES for one in family.variants if one.is_trap
]

# Part of what the first patch changes, and part of its risk if it has one.
PATCHES = {
    "reinit/rebuild": ("tf.placeholder(", "other orders"),
    "reinit/rebuild-and-collect": ("tf.placeholder(", "other orders"),
    "feeding/constant": ("tf.placeholder(", None),
    "feeding/strings-constant": ("tf.placeholder(", None),
    "tensor-slices/arrays": ("from_generator(", None),
    "tensor-slices/delete-arrays": ('with tf.device("CPU"):', None),
    "tensor-slices/delete-all": ('with tf.device("CPU"):', None),
    "tensor-slices/pinned-to-cpu": ("from_generator(", None),
    "cache-prefetch/cache-after-map": (".cache()", None),
    "cache-prefetch/cache-after-repeat": ("-dataset = dataset.cache()", None),
    "cache-prefetch/prefetch-many": (".prefetch(2)", None),
    # Its recording does not list the ops of the map's function, so nothing vouches for that.
    "records/shuffle-decoded": ("+dataset = dataset.shuffle(BUFFER)", "not recorded"),
    "records/shuffle-batches": (".shuffle(", "less well mixed"),
    "records/prefetch-batches": (".prefetch(2)", None),
    "episodes/slices": (".unbatch()", None),
    "episodes/identity": (".unbatch()", None),
    "retracing/python-number": ("tf.constant(", None),
    "serving/answer-log": ("-recent = []", None),
    "serving/any-length": ("reduce_retracing=True", None),
}

WITHOUT_PATCH = {
    "tensor-slices/flat-map": "Two stages must be replaced, and only a lone slicing is streamed.",
    "stale-samples/prefetch": "It has no memory finding. The remedy is meant to change the data.",
    "stale-samples/no-prefetch": "The same.",
    "keras-loop/keep-models": "Reusing one model takes new code that resets its weights.",
    "keras-loop/clear-session": "The same.",
    "allocator/fragmented": "The remedy is a setting or a call of `malloc_trim`, and not an edit.",
}

# The corpus keeps no copy of the source, so these scripts must keep their lines.
RECORDINGS = {
    "reinit/rebuild": "tf1.15_reinit_rebuild",
    "feeding/constant": "tf1.15_feeding_constant",
    "tensor-slices/delete-arrays": "simulated_gpu_tensor_slices_delete_arrays",
    "tensor-slices/delete-all": "simulated_gpu_tensor_slices_delete_all",
    "tensor-slices/pinned-to-cpu": "simulated_gpu_tensor_slices_pinned_to_cpu",
    "cache-prefetch/cache-after-repeat": "cache_prefetch_cache_after_repeat",
    "records/shuffle-decoded": "records_shuffle_decoded",
    "serving/answer-log": "serving_answer_log",
}
LIVE = [pytest.mark.slow, pytest.mark.tensorflow]


def recorded_problem(name):
    analysis = Analysis(load(RECORDINGS[name]))
    finding = analysis.report.findings[0]
    program = Program("/project", {f"/project/{finding.file}": (ROOT / finding.file).read_text()})
    return Problem(finding, analysis, program)


def live_problem(name, folder):
    family = find(name)
    [result] = run_family(family, sys.executable, family.default_mib, folder, lambda _: None)
    return problems(Path(result.folder, "recording"))[0]


def test_each_trap_has_a_patch_or_a_reason():
    assert sorted([*PATCHES, *WITHOUT_PATCH]) == sorted(TRAPS)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in RECORDINGS else LIVE)
        for name in TRAPS
        if name not in WITHOUT_PATCH
    ],
)
def test_a_trap_gets_its_patch(name, tmp_path):
    problem = recorded_problem(name) if name in RECORDINGS else live_problem(name, tmp_path / "run")
    patch = propose(problem)[0]
    assert isinstance(patch, Candidate), patch
    change, risk = PATCHES[name]
    assert change in "\n".join(changed_lines(patch, problem.program))
    assert risk in patch.risk if risk else patch.risk is None
