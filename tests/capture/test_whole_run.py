"""Growth is judged wherever in the run it comes, on real TensorFlow."""

import pytest
from support import MIB, line_of, slow, watch_job

pytestmark = pytest.mark.tensorflow
JOB = "shapes_of_growth.py"


@pytest.mark.parametrize(
    ("job", "verdict", "kind", "marker", "mib"),
    [
        slow("training_first", "leak", "python-retention", "training first", 100),
        ("last_quarter", "leak", "python-retention", "last quarter", 90),
        slow("native_cache", "retained", "native-cache", "native cache", 120),
        ("open_windows", "leak", "growing-stage", "windows", 64),
        slow("queue_beside_models", "leak", "growing-resource", "enqueued", 120),
    ],
)
def test_the_first_finding_has_its_own_bytes(tmp_path, job, verdict, kind, marker, mib):
    first = watch_job(tmp_path, JOB, arguments=[job]).first
    assert (first["verdict"], first["kind"], first["line"]) == (verdict, kind, line_of(JOB, marker))
    assert first["held_bytes"] == pytest.approx(mib * MIB, rel=0.2)


def test_data_that_is_loaded_for_training_is_named_and_is_no_finding(tmp_path):
    report = watch_job(tmp_path, JOB, arguments=["loading_first"]).report
    assert report["verdict"] == "healthy" and "No growth" not in report["headline"]
    assert f"{JOB}:{line_of(JOB, 'loaded')} (100 MiB)" in " ".join(report["details"])


def test_a_job_that_is_stopped_in_its_first_epoch_is_not_called_healthy(tmp_path):
    report = watch_job(tmp_path, JOB, "--max-steps", "400", arguments=["many_epochs"]).report
    assert report["verdict"] == "inconclusive" and "epoch 1 of 1,000" in report["headline"]
