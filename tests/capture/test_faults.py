"""Each cause outside a buffer is named on real TensorFlow, as one finding."""

import pytest
from support import line_of, slow, watch_job

pytestmark = pytest.mark.tensorflow


def only_finding(folder, job, fault, python, *options):
    [finding] = watch_job(folder, job, *options, python=python, arguments=[fault]).report[
        "findings"
    ]
    return finding, " ".join([*finding["evidence"], finding["fix"]])


@pytest.mark.parametrize(
    ("version", "fault", "kind", "marker", "words"),
    [
        slow("newest", "python_number", "retracing", "number", "`scale` is a Python number"),
        ("2.15", "shape", "retracing", "shape", "`x` changes shape"),
        slow("newest", "new_object", "retracing", "object", "`options` is a new Python object"),
        ("2.15", "function_in_loop", "function-rebuilt", "function", "kept by `functions`"),
        slow("newest", "map_in_loop", "function-rebuilt", "map", "built on the one before"),
        slow("newest", "seeds", "kernel-cache", "seed", "`tf.random.Generator`"),
        slow("2.15", "seeds", "kernel-cache", "seed", "`tf.random.Generator`"),
        ("newest", "open_tape", "open-tape", "tape", "tf.tanh(weights)"),
        slow("newest", "closed_tapes", "python-retention", "output", "`losses`"),
        ("2.15", "generators", "py-function-rebuilt", "generator", "That includes what `list("),
        slow("newest", "hoarding_generator", "python-retention", "served", "generator `rows`"),
        ("newest", "models_kept", "keras-models", "model", "kept by `trials`"),
        ("2.15", "callback", "keras-hoarding", "callback", "Keras callback `Probe`"),
        slow("newest", "layer", "keras-hoarding", "layer", "`self.seen` in your Keras layer `Spy`"),
        slow("newest", "variables", "python-retention", "variable", "with `assign`"),
        slow("newest", "tensor_slices", "pinned-views", "sliced", "tf.raw_ops.DeepCopy"),
        slow("newest", "strings", "python-retention", "strings", "`requests`"),
        slow("newest", "deleted_dataset", "tensor-slices", "source", "(an iterator over it)"),
    ],
)
def test_in_eager_code(tmp_path, python_for, version, fault, kind, marker, words):
    finding, text = only_finding(tmp_path, "faults.py", fault, python_for(version))
    assert (finding["kind"], finding["line"]) == (kind, line_of("faults.py", marker))
    assert words in text


@pytest.mark.parametrize(
    ("version", "fault", "kind", "words"),
    [
        slow("newest", "assign", "graph-growth", "25 `Const`"),
        ("1.15", "assign", "graph-growth", "25 `Assign`"),
        ("1.15", "keras_function", "graph-growth", "`Const`"),
        ("1.15", "session", "open-sessions", "`InteractiveSession` lasts"),
        ("1.15", "py_func", "py-function-rebuilt", "25 from this line"),
    ],
)
def test_in_a_graph(tmp_path, python_for, version, fault, kind, words):
    finding, text = only_finding(tmp_path, "graph_faults.py", fault, python_for(version))
    assert (finding["kind"], finding["line"]) == (kind, line_of("graph_faults.py", fault))
    assert words in text


def test_retracing_is_named_without_the_ledger(tmp_path):
    finding, text = only_finding(tmp_path, "faults.py", "python_number", None, "--no-ledger")
    assert (finding["kind"], finding["line"]) == ("retracing", line_of("faults.py", "number"))
    assert "`scale`" in text


def test_keras_2_is_not_told_to_clear_the_session_or_to_collect_again(tmp_path, python_for):
    finding, text = only_finding(tmp_path, "faults.py", "models_dropped", python_for("2.15"))
    assert (finding["kind"], finding["line"]) == ("keras-models", line_of("faults.py", "subclass"))
    assert "clear_session" not in finding["fix"] and "gc.collect" not in finding["fix"]
    assert "already calls `gc.collect()`" in text


def test_a_fixed_set_of_shapes_is_healthy_with_its_size(tmp_path):
    report = watch_job(tmp_path, "faults.py", arguments=["few_shapes"]).report
    assert report["verdict"] == "healthy"
    assert "keeps 6 traces, one for each shape of `x`" in " ".join(report["details"])
