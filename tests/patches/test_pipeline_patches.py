"""Patches real pipelines, and checks that each one that is called safe gives the same elements."""

import json
import sys
from types import SimpleNamespace

import pytest
from patching import changed_lines
from support import JOBS, run, watch_job

from tfleak.analysis import Analysis
from tfleak.patches.candidate import Candidate, NoCandidate, Problem
from tfleak.patches.pipelines import propose
from tfleak.patches.pipelines.recorded import Run
from tfleak.patches.program import Program
from tfleak.report import fixes
from tfleak.session import reports

pytestmark = pytest.mark.tensorflow
JOB = JOBS / "pipeline_shapes.py"


def move(*names, before="map", nth=0):
    def make(sites):
        together = tuple(sites(name)[-1] for name in names)
        return fixes.MoveStage(site=together[0], anchor=sites(before)[nth], together=together)

    return make


def at(name, kind, op=None, **fields):
    return lambda sites: kind(site=sites(name, op)[-1], **fields)


def after_take(sites):
    return fixes.MoveStage(site=sites("cache")[0], anchor=sites("take")[0], goes_after=True)


def unbatch(name):
    return at(name, fixes.CopyViews, "TensorSlice", slicer=fixes.Slicer.FROM_TENSOR_SLICES)


REMOVE = at("cache", fixes.RemoveCache, flaw=fixes.CacheFlaw.TOO_LARGE)
PREFETCH = at("prefetch", fixes.SetArgument, argument="buffer_size", value=2)
SEQUENTIAL = at("interleave", fixes.RemoveArgument, argument="num_parallel_calls")
STREAM = at("from_tensor_slices", fixes.StreamData)

# Each case's function, the fix to make in it, and text that the patch must add.
SAFE = [
    ("one_line", move("shuffle", nth=1), ".map(double).shuffle(5).map(decode).batch(2)"),
    ("reassigned", move("shuffle"), "data = data.shuffle(BUFFER, seed=3)"),
    ("looked_up", move("cache"), ".cache().map(table.lookup)"),
    ("conditional", move("shuffle"), "    data = data.map(decode)"),
    ("own_length", move("shuffle"), "    data = data.map(decode)"),
    ("late_size", move("shuffle"), "data.shuffle(size).map(decode)"),
    ("named_steps", move("shuffle"), "return [rows.batch(2)]"),
    ("split_in_two", move("skip", "shuffle"), "source.skip(3).shuffle(5).map(decode)"),
    ("shuffled_in_loop", move("shuffle"), "rows.shuffle(5, seed=epoch).map(decode)"),
    ("fused_repeat", move("shuffle", "repeat"), ".shuffle(5).repeat(3).map(decode)"),
    ("cached_batches", move("cache"), ".shuffle(4).cache().map(decode).batch(2)]"),
    ("in_methods", move("shuffle"), ".shuffle(BUFFER).map(decode)"),
    ("in_callee", move("shuffle"), "data.shuffle(size).map(decode).batch(2)"),
    ("endless", REMOVE, "data = data.map(decode)"),
    ("finite_repeat", REMOVE, ".repeat(2)]"),
    ("finite_repeat", move("cache", before="repeat"), ".cache().repeat(2)]"),
    ("cut_short", after_take, ".take(4).cache()]"),
    ("prefetched", PREFETCH, ".prefetch(2)"),
    ("parallel", at("map", fixes.LowerArgument, argument="num_parallel_calls"), "calls=2)"),
    ("interleaved", SEQUENTIAL, "cycle_length=3)"),
    ("pure_python", move("shuffle"), ".shuffle(5).map(lambda"),
    ("started_once", PREFETCH, ".prefetch(2)"),
    ("pure_generator", PREFETCH, ".prefetch(2)"),
    ("constant_arrays", STREAM, "in range(0, len(images), "),
    ("named_arrays", STREAM, "in columns.items()"),
    ("shuffled_and_cut_short", REMOVE, ".shuffle(5).batch(2).take(3)"),
    ("cached_and_shuffled", move("cache", "shuffle"), "    data = data.map(decode)"),
    ("constant_arrays", at("from_tensor_slices", fixes.BuildOnCpu), 'with tf.device("CPU"):'),
    ("sliced_by_name", unbatch("flat_map"), "Dataset.from_tensors(element).unbatch()"),
    ("sliced_in_function", unbatch("from_tensor_slices"), "((left, right)).unbatch().skip(1)"),
    (
        "sliced_in_map",
        at("map", fixes.CopyViews, slicer=fixes.Slicer.FUNCTION),
        "return tf.raw_ops.DeepCopy(x=part), index",
    ),
]
# The same, with words that the risk must have.
RISKY = [
    ("random_map", move("cache"), "is random"),
    ("random_map", REMOVE, "is random"),
    ("nested_random", move("cache"), "is random"),
    ("random_generator", move("shuffle"), "uses a variable"),
    ("reads_variable", move("cache"), "uses a variable"),
    ("python_map", move("cache"), "runs Python code"),
    ("random_in_other_runs", move("cache"), "may use `tf.random.uniform`"),
    ("stage_in_other_runs", move("cache"), "did not build `map`"),
    ("stage_in_other_runs", REMOVE, "did not build `map`"),
    ("cached_files", move("cache"), "reads files"),
    ("file_cache", move("cache", "shuffle"), "files from before the change"),
    ("file_cache", REMOVE, "file name"),
    ("filtered", move("shuffle"), "because of `filter`"),
    ("shuffled_batches", move("shuffle"), "the batches change"),
    ("frozen_order", REMOVE, "`shuffle` at"),
    ("frozen_order", move("cache", before="repeat"), "`shuffle` at"),
    ("maybe_cut_short", REMOVE, "`shuffle` at"),
    ("random_rows", PREFETCH, "runs Python code"),
    ("changed_array", STREAM, "any change to `images`"),
    (
        "changed_array",
        lambda sites: fixes.BuildOnCpu(site=sites("from_tensor_slices")[0]),
        "`exp` would run on the CPU",
    ),
    ("prefetched_variable", PREFETCH, "uses a variable"),
    ("fused_repeat", move("shuffle"), "no longer fuse"),
    ("restarted", PREFETCH, "how far an earlier one read"),
    ("cached_by_reading_ahead", PREFETCH, "how far an earlier one read"),
    ("interleaved_freely", SEQUENTIAL, "the order may change"),
]


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    return Analysis(reports.read(watch_job(tmp_path_factory.mktemp("shapes"), JOB.name).folder))


@pytest.fixture(scope="module")
def program():
    return Program(str(JOBS), {str(JOB): JOB.read_text()})


def proposal_for(analysis, program, case, make_fix):
    """Return the proposal for a fix among the stages that one function of the job built."""
    opened = [stream.opened for stream in analysis.recording.streams]
    [pid] = {event.pid for event in opened if event.role == "agent"}
    finding = SimpleNamespace(pid=pid, fixes=[])
    problem = Problem(finding, analysis, program)
    recorded = Run(problem)

    def sites(name, op=None):
        found = []
        for node in recorded.topology.nodes.values():
            call = recorded.topology.stages[node.stage].call
            is_in_case = case in [frame.function for frame in call.frames]
            if is_in_case and call.name == name and (node.op == op if op else not node.outer):
                found.append(recorded.site_of(node))
        return found

    finding.fixes.append(make_fix(sites))
    [proposal] = propose(problem)
    return proposal


@pytest.mark.parametrize(("case", "make_fix", "added"), SAFE, ids=[row[0] for row in SAFE])
def test_a_harmless_edit_has_an_argument(analysis, program, case, make_fix, added):
    candidate = proposal_for(analysis, program, case, make_fix)
    assert isinstance(candidate, Candidate) and candidate.risk is None
    assert any(line[0] == "+" and added in line for line in changed_lines(candidate, program))


@pytest.mark.parametrize(("case", "make_fix", "words"), RISKY, ids=[row[0] for row in RISKY])
def test_an_edit_that_may_change_results_says_why(analysis, program, case, make_fix, words):
    assert words in proposal_for(analysis, program, case, make_fix).risk


def test_a_shuffle_does_not_move_safely_in_a_program_that_ignores_errors(analysis, program):
    lenient = program.with_texts({str(JOB): JOB.read_text() + "skip = Dataset.ignore_errors\n"})
    assert "ignore_errors" in proposal_for(analysis, lenient, "reassigned", move("shuffle")).risk


def test_a_table_is_not_trusted_in_a_program_with_mutable_ones(analysis, program):
    text = JOB.read_text() + "Table = tf.lookup.experimental.MutableHashTable\n"
    mutable = program.with_texts({str(JOB): text})
    assert "table" in proposal_for(analysis, mutable, "looked_up", move("cache")).risk


def test_a_cache_is_not_moved_to_disk(analysis, program):
    to_disk = at("cache", fixes.SetArgument, argument="filename", value='"/path/to/file"')
    assert isinstance(proposal_for(analysis, program, "random_map", to_disk), NoCandidate)


COMPARE = """
import json, runpy, sys
def elements(path, case):
    job = runpy.run_path(path)
    return job["read_twice"](job["CASES"][case])
original, *pairs = sys.argv[1:]
print(json.dumps([
    [case, elements(original, case) == elements(path, case)]
    for case, path in zip(pairs[::2], pairs[1::2])
]))
"""


def test_the_safe_patches_give_the_same_elements(analysis, program, tmp_path):
    # The last edit leaves behind a `repeat` that has to move. It shows that a change is noticed.
    rows = [*SAFE, ("fused_repeat", move("shuffle"), "")]
    arguments = []
    for number, (case, make_fix, _) in enumerate(rows):
        path = tmp_path / f"patched_{number}.py"
        path.write_text(proposal_for(analysis, program, case, make_fix).texts[str(JOB)])
        arguments += [case, path]
    done = run([sys.executable, "-c", COMPARE, JOB, *arguments])
    assert done.returncode == 0, done.stderr
    *safe, control = json.loads(done.stdout)
    assert [case for case, is_same in safe if not is_same] == []
    assert control == ["fused_repeat", False]
