"""Stages are found, placed and sized on real TensorFlow."""

import pytest
from support import JOBS, MIB, line_of, run, script, slow, watch, watch_job

pytestmark = pytest.mark.tensorflow
SHAPES = "shapes_of_code.py"


@pytest.fixture(scope="module", params=["newest", slow("2.15")])
def shapes(request, python_for, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    return watch_job(folder, SHAPES, "--min-retained", "15M", python=python_for(request.param))


@pytest.mark.parametrize(
    ("marker", "name", "mib"),
    [
        ("subclass", "shuffle", 24),
        ("applied function", "shuffle", 28),
        ("inner shuffle", "shuffle", 32),
        ("in function", "shuffle", 36),
        ("applied by TensorFlow", "shuffle_and_repeat", 44),
        ("named", "shuffle", 48),
    ],
)
def test_a_shuffle_is_measured_at_the_users_line_however_it_was_built(shapes, marker, name, mib):
    [stage] = [s for s in shapes.stages(SHAPES, line_of(SHAPES, marker)) if s["name"] == name]
    assert stage["method"] == "measured"
    assert stage["peak_bytes"] == pytest.approx(mib * MIB, rel=0.05)
    assert stage["peak_elements"] == pytest.approx(16 * mib, rel=0.05)
    assert stage["ceiling_bytes"] == pytest.approx(mib * MIB, rel=0.05)


def test_two_pipelines_from_one_helper_stay_apart(shapes):
    line = line_of("inputs.py", "helper shuffle")
    large, small = shapes.stages("inputs.py", line)
    assert [s["peak_elements"] for s in (large, small)] == [16 * 40, 16 * 20]
    assert large["pipeline"] != small["pipeline"]
    callers = [f["called_from"] for f in shapes.report["findings"] if f["file"] == "inputs.py"]
    assert callers == [[f"{SHAPES}:{line_of(SHAPES, m)}"] for m in ("large call", "small call")]


def test_each_call_in_a_chain_has_its_own_line_even_under_autograph(shapes):
    for file, marker in [
        ("inputs.py", "first map"),
        ("inputs.py", "second map"),
        (SHAPES, "inner map"),
    ]:
        assert {s["name"] for s in shapes.stages(file, line_of(file, marker))} == {"map"}


def test_a_composite_call_is_one_stage(shapes):
    assert [s["name"] for s in shapes.stages(SHAPES, line_of(SHAPES, "sample"))] == [
        "sample_from_datasets"
    ]


def test_the_prefetch_that_tensorflow_injects_is_shown_as_its_own(shapes):
    added = [s for s in shapes.report["stages"] if s["added_by"] == "TensorFlow"]
    assert "prefetch" in {s["name"] for s in added}
    assert {s["line"] for s in added} == {None}


@pytest.mark.parametrize(
    ("version", "options", "method"),
    [
        slow("newest", [], "measured"),
        slow("newest", ["--no-ledger"], "estimated"),
        slow("2.15", [], "measured"),
        ("1.15", [], "estimated"),
    ],
)
def test_pipelines_that_a_session_runs(tmp_path, python_for, version, options, method):
    watched = watch_job(tmp_path, "session_pipelines.py", *options, python=python_for(version))
    report = watched.report
    findings = [f for f in report["findings"] if f["verdict"] == "retained"]
    line = line_of("inputs.py", "helper shuffle")
    assert [(f["file"], f["line"], f["method"]) for f in findings] == [
        ("inputs.py", line, method)
    ] * 2
    assert [f["held_bytes"] for f in findings] == pytest.approx([100 * MIB, 80 * MIB], rel=0.05)
    assert report["run"]["steps"] == 120
    assert any("estimated, not measured" in note for note in report["notes"]) == (
        method == "estimated"
    )
    alone = run([python_for(version), "session_pipelines.py"], cwd=JOBS)
    assert watched.done.stdout == alone.stdout  # the number of ops in the graph


LIBRARY = """
import tensorflow as tf
def load(name, mixing):
    return _shuffled(tf.data.Dataset.range(500).map(lambda i: tf.fill([32768], i)), mixing)
def _shuffled(dataset, size):
    return dataset.shuffle(size)
"""
COMMAND = """
import loaders
def main():
    dataset = (loaders
        .load("pictures", 400)
        .batch(2))
    for _ in dataset.take(20):
        pass
"""


def test_a_library_leads_back_to_the_users_line_even_in_an_installed_project(tmp_path):
    script(tmp_path, LIBRARY, "site-packages/loaders.py")
    script(tmp_path, COMMAND + "main()", "site-packages/project/__main__.py")
    env = {"PYTHONPATH": str(tmp_path / "site-packages")}
    finding = watch(tmp_path, "-m", "project", env=env, cwd=tmp_path).first
    assert (finding["file"], finding["line"]) == ("site-packages/project/__main__.py", 5)
    assert finding["stage"] == "shuffle"
    assert finding["fix"].startswith("Pass a smaller `mixing` to `load`.")


def test_a_forked_child_gets_its_own_stream(tmp_path):
    watched = watch_job(tmp_path, "forked_training.py")
    assert watched.done.stdout == f"{watched.first['pid']} 0\n"
    assert watched.first["held_bytes"] == pytest.approx(100 * MIB, rel=0.05)
