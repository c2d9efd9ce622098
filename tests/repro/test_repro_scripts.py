"""What is written for a made-up recording."""

import ast
import dataclasses
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from madeup import GIB, Job, frame
from support import MIB

from tfleak.analysis import Analysis
from tfleak.experiments.repro import check, elements, pipelines
from tfleak.experiments.repro.plan import plan
from tfleak.experiments.repro.script import RecordedFinding
from tfleak.experiments.repro.signature import OWN_CODE, Signature
from tfleak.experiments.rerun import Rerun
from tfleak.recording import events as e

PLANTED = 'planted"""\nimport planted #'
OPS = (
    "Map", "ParallelMap", "Shuffle", "ShuffleAndRepeat", "Prefetch", "Cache", "Repeat", "Take",
    "Filter", "Batch", "PaddedBatch", "MapAndBatch", "Unbatch", "Rebatch", "Window", "Zip", "Range",
    "GroupByWindow", "FlatMap", "Interleave", "ParallelInterleave", "Concatenate", "Options",
    "DirectedInterleave", "TensorSlice", "Tensor", "Generator", "TFRecord", "TextLine", PLANTED,
)  # fmt: skip
ARGUMENTS = (
    "buffer_size", "batch_size", "count", "cycle_length", "block_length", "num_parallel_calls",
    "size", "shift", "rows", "autotune", PLANTED,
)  # fmt: skip
numbers = st.sampled_from([None, -7, -1, 0, 1, 2, 33, 5000, 1 << 40])
components = st.builds(
    e.Component,
    st.sampled_from(["float32", "uint8", "string", "bool", "variant", PLANTED]),
    st.sampled_from([None, 1, 4]),
    st.none() | st.lists(st.sampled_from([None, -1, 0, 1, 3, 64]), max_size=3),
    st.sampled_from(["dense", "ragged", "sparse", "other", PLANTED]),
)


def shuffling(buffer=1600, mib=400):
    job = Job(limit=256 * GIB)
    decoded = job.stage("map", "ParallelMap", job.source(10**6), kib=256, num_parallel_calls=3)
    shuffle = job.stage("shuffle", "Shuffle", decoded, line=11, kib=256, buffer_size=buffer)
    batch = job.stage("batch", "Batch", shuffle, line=12, kib=2048, batch_size=8)
    job.consumer(job.stage("prefetch", "Prefetch", batch, line=13, kib=2048, buffer_size=-1))
    for _ in range(20):
        job.step(holding={shuffle: mib})
    return job


def repeating(kind, *details, mib=6, steps=30):
    """`details` make further events from the activity's id."""
    job = Job()
    activity = job.activity(kind, line=20)
    for step in range(1, steps + 1):
        job.count(activity, step)
        job.step(other=mib * step, graph_nodes=10 * step if kind == "graph-op" else None)
    job.events += [detail(activity) for detail in details]
    return job


def retracing(kind, examples=("",), **options):
    argument = e.Argument("rate", kind, 29, list(examples))
    return repeating(
        "trace", lambda id: e.Traces(id, "train", frame(5), 1, arguments=[argument]), **options
    )


def script_for(job, budget=GIB):
    return plan(job.recording(), budget).script


def test_a_pipeline_has_the_recorded_stages_sizes_and_shapes():
    script = script_for(shuffling())
    assert [line for line in script.text.splitlines() if line.startswith("dataset = ")] == [
        "dataset = tf.data.Dataset.range(1000000)",
        "dataset = dataset.map(lambda *_: fresh([262144], tf.uint8), num_parallel_calls=3)",
        "dataset = dataset.shuffle(1600)",
        "dataset = dataset.batch(8)",
        "dataset = dataset.prefetch(buffer_size=tf.data.AUTOTUNE)",
    ]
    assert (script.expected_bytes, script.resized) == (400 * MIB, None)


def move_to_another_file(job, event_type):
    """Put the call of the latest event of a type in other.py, at the same line number."""
    call = [event for event in job.events if isinstance(event, event_type)][-1].call
    call.frames = [dataclasses.replace(call.frames[0], file="/project/other.py")]


def test_stages_at_one_line_number_in_two_files_are_told_apart():
    job = Job(limit=256 * GIB)
    other = job.stage("shuffle", "Shuffle", job.source(), line=11, kib=512, buffer_size=800)
    move_to_another_file(job, e.Stage)
    own = job.stage("shuffle", "Shuffle", job.source(), line=11, kib=256, buffer_size=1600)
    job.consumer(other)
    job.consumer(own, line=51)
    for _ in range(20):
        job.step(holding={other: 400, own: 400})
    analysis = Analysis(job.recording())
    shuffles = {"other.py": "shuffle(800)", "train.py": "shuffle(1600)"}
    assert {finding.file for finding in analysis.report.findings} == set(shuffles)
    for finding in analysis.report.findings:
        draft = pipelines.one_stage(RecordedFinding(finding, analysis.evidence_for(finding), GIB))
        assert shuffles[finding.file] in "\n".join(draft.body)


def test_an_iterator_at_the_same_line_number_in_another_file_is_not_the_one_that_is_kept():
    job = Job(limit=256 * GIB)
    job.consumer(job.stage("batch", "Batch", job.source(), line=5, batch_size=7))
    move_to_another_file(job, e.Consumer)
    shuffle = job.stage("shuffle", "Shuffle", job.source(), line=11, buffer_size=160)
    kept = job.consumer(shuffle)
    for step in range(1, 31):
        job.count(kept, step)
        job.step(holding={shuffle: 10 * step}, iterators=step)
    script = script_for(job)
    assert script.finding.kind == "iterators-kept"
    assert ".shuffle(" in script.text and ".batch(7)" not in script.text


def test_only_a_graph_makes_copies_of_a_source():
    job = Job()
    source = job.stage("from_tensor_slices", "TensorSlice", node={"data_origin": "array"})
    for _ in range(20):
        job.step(holding={source: 400})
    analysis = Analysis(job.recording())
    usages = list(analysis.evidence_for(analysis.report.findings[0]).stages.values())
    assert pipelines._explained_bytes(usages, graph_mode=False) == 400 * MIB
    assert pipelines._explained_bytes(usages, graph_mode=True) == 5 * 400 * MIB


def test_a_buffer_that_would_not_fit_is_scaled_down_and_says_so():
    script = script_for(shuffling(buffer=160_000, mib=40_000), budget=500 * MIB)
    assert "dataset.shuffle(2000)" in script.text
    assert script.expected_bytes == 500 * MIB
    assert "scaled down to about 500 MiB" in script.resized
    assert "scaled down" in " ".join(ast.get_docstring(ast.parse(script.text)).split())


def test_an_element_that_would_not_fit_is_refused():
    job = Job(limit=256 * GIB)
    huge = job.stage("map", "Map", job.source(), kib=8 << 20)
    shuffle = job.stage("shuffle", "Shuffle", huge, line=11, kib=8 << 20, buffer_size=2)
    for _ in range(20):
        job.step(holding={shuffle: 16 << 10})
    planned = plan(job.recording(), GIB)
    assert planned.script is None
    assert planned.skipped[0][1] == "one element alone takes 8 GiB"


def test_outside_pipelines_nothing_in_the_script_is_sized_by_the_job():
    small, large = (script_for(retracing("number", mib=mib)) for mib in (2, 400))
    assert small.text.partition("import")[2] == large.text.partition("import")[2]
    assert large.expected_bytes is None and "its own size" in large.resized


def test_with_no_holder_and_no_native_stack_there_is_nothing_to_check_a_script_against():
    job = retracing("number")
    job.events = [dataclasses.replace(x, alive=1) if type(x) is e.Census else x for x in job.events]
    planned = plan(job.recording(), GIB)
    assert planned.script is None and "neither its holder" in planned.skipped[0][1]


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [
        (
            Signature(["the graph"], ["a"]),
            Signature(["the graph"], ["b"]),
            "it is kept by the graph",
        ),
        (
            Signature([], ["a", "b", "c"]),
            Signature([], ["x", "b", "c"]),
            "it is allocated under `b`",
        ),
        (Signature([], ["a", "b", "c"]), Signature([], ["x", "y", "c"]), None),
        (Signature([OWN_CODE, "the graph"], []), Signature(["the graph"], []), None),
        (Signature([], []), Signature([], []), None),
    ],
)
def test_two_findings_are_the_same_by_their_holder_or_their_native_stack(ours, theirs, said):
    assert ours.in_common(theirs) == said


@pytest.mark.parametrize(
    ("kind", "examples", "passed"),
    [
        ("number", ["0.5"], "step)"),
        ("shape", ["(8, 40, 3)", "(8, 57, 3)"], "tf.ones([8, 40 + step, 3]))"),
        ("shape", [PLANTED], "tf.ones([1 + step]))"),
        ("length", ["1"], "[tf.ones([4])] * (step + 1))"),
        ("object", ["Options"], "settings[step])"),
    ],
)
def test_the_argument_that_retraces_is_of_the_recorded_sort(kind, examples, passed):
    assert f"compute(tf.ones([]), {passed}" in script_for(retracing(kind, examples)).text


@pytest.mark.parametrize(
    ("op", "call"),
    [("SaveV2", "Saver()"), ("AssignVariableOp", ".assign("), (PLANTED, "x * number")],
)
def test_the_graph_grows_by_the_recorded_sort_of_op(op, call):
    text = script_for(repeating("graph-op", lambda id: e.OpCounts(id, {op: 30}))).text
    assert call in text and "tf.disable_eager_execution()" in text and "planted" not in text


def test_a_cause_in_the_users_own_code_is_not_rebuilt():
    job = Job()
    for step in range(30):
        job.step(other=8 * step)
    planned = plan(job.recording(), GIB)
    assert planned.script is None
    assert [finding.kind for finding, _ in planned.skipped] == ["unexplained"]


def with_planted_text(value):
    """In each field that a bundle could fill with anything, and still have the same finding."""
    if isinstance(value, list):
        return [with_planted_text(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    free = ("file", "function", "source", "name", "version", "dtype", "layout", "data_origin")
    fields = {
        name: PLANTED if name in free else with_planted_text(field)
        for name, field in vars(value).items()
    }
    return type(value)(**fields)


@pytest.mark.parametrize("job", [shuffling, lambda: retracing("string")])
def test_no_text_of_the_recording_reaches_the_script(job):
    job = job()
    job.events = with_planted_text(job.events)
    assert "planted" not in script_for(job).text


@settings(max_examples=250)
@given(st.data())
def test_any_pipeline_gives_a_valid_script_or_a_reason(data):
    job, nodes = Job(), []
    for line in range(data.draw(st.integers(1, 7))):
        some_node = st.sampled_from([*nodes, job.last_id + 4])
        node = job.stage(
            PLANTED,
            data.draw(st.sampled_from(OPS)),
            data.draw(st.lists(some_node, max_size=3)),
            line=line,
            node={
                "outer": data.draw(st.none() | some_node),
                "graph_mode": data.draw(st.booleans()),
            },
            **data.draw(st.dictionaries(st.sampled_from(ARGUMENTS), numbers, max_size=6)),
        )
        job.events[-1].element = data.draw(st.lists(components, max_size=3))
        nodes.append(node)
    holder = data.draw(st.sampled_from(nodes))
    consumer, piles_up = job.consumer(nodes[-1]), data.draw(st.booleans())
    for step in range(1, 13):
        job.count(consumer, step if piles_up else 1)
        job.step(holding={holder: 30 * step if piles_up else 300})
    planned = plan(job.recording(), GIB)
    assert planned.script or planned.skipped
    if planned.script:
        ast.parse(planned.script.text, feature_version=(3, 7))
        assert "planted" not in planned.script.text


@given(
    st.sampled_from(["float32", "uint8", "string"]),
    st.lists(st.none() | st.integers(1, 4), max_size=2),
    st.integers(10_000, 10**8),
)
def test_what_is_unknown_of_an_element_is_fitted_to_its_measured_bytes(dtype, known, measured):
    label = e.Component("int64", 8, [])
    element = elements.fit_element(
        [e.Component(dtype, None, [None, *known]), label], measured, None
    )
    assert elements.bytes_of(element) == pytest.approx(measured, rel=0.1)
    assert all(n in (None, got) for n, got in zip(known, element[0].shape[1:], strict=True))


@pytest.mark.parametrize(
    ("rerun", "is_same"),
    [
        (lambda: shuffling(1500, 375).recording(), True),
        (lambda: shuffling(800, 200).recording(), False),
        (lambda: shuffling(4, 1).recording(), False),
        (lambda: retracing("number", mib=13).recording(), False),
        (lambda: shuffling().recording(exit_code=1), False),
    ],
    ids=["near", "half the bytes", "healthy", "another kind", "failed"],
)
def test_the_same_finding_needs_the_same_cause_and_comparable_bytes(rerun, is_same):
    result = Rerun(Path("run"), Analysis(rerun()))
    assert bool(check.judge(script_for(shuffling()), result, "").in_common) is is_same
