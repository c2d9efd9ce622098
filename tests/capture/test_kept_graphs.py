"""Graphs that the job has finished with are traced to what keeps them."""

import pytest
from support import watch_job

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("in_library", [("python-retention", "framekit.summaries._WATCHED")]),
        ("custom_gradient", [("gradient-registry", None)]),
        pytest.param("in_own_list", [("python-retention", "OUTPUTS")], marks=slow),
        pytest.param("dropped", [], marks=slow),
    ],
)
def test_the_keeper_of_old_graphs_is_named(tmp_path, python_for, case, expected):
    options = ["--python", python_for("2.15")]
    report = watch_job(tmp_path, "kept_graphs.py", *options, arguments=[case]).report
    assert [(found["kind"], found["kept_by"]) for found in report["findings"]] == expected
    assert all("graphs still exist" in " ".join(found["evidence"]) for found in report["findings"])
