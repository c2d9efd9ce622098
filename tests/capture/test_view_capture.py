"""The parents of views are charged to the stage that keeps the views, on real TensorFlow."""

import pytest
from support import MIB, line_of, slow, watch_job

pytestmark = pytest.mark.tensorflow
JOB = "pipeline_views.py"
PIPELINES = "copied cropped cropped_copies cached prefetched nested after_cache constant"


@pytest.fixture(scope="module", params=["newest", slow("2.15")])
def job(request, python_for, tmp_path_factory):
    folder = tmp_path_factory.mktemp("views")
    arguments = [*PIPELINES.split(), "--steps=600"]
    return watch_job(folder, JOB, arguments=arguments, python=python_for(request.param))


def held_by(job, marker, name):
    [stage] = [s for s in job.stages(JOB, line_of(JOB, marker)) if s["name"] == name]
    return stage["peak_bytes"] / MIB


@pytest.mark.parametrize(
    ("marker", "name", "mib"),
    [
        ("cropped", "shuffle", 150),
        ("cached", "cache", 140),
        ("prefetched", "prefetch", 130),
        # After half a turnover, 1.5 times as many episodes are alive as when the buffer filled.
        ("nested", "shuffle", 1.5 * 37.5),
        # These are the fixes.
        ("copied", "shuffle", 50),
        ("cropped_copies", "shuffle", 150 / 16),
        ("owns the episodes", "cache", 20),
    ],
)
def test_a_stage_holds_each_parent_of_its_views_once(job, marker, name, mib):
    assert held_by(job, marker, name) == pytest.approx(mib, rel=0.05)


@pytest.mark.parametrize("marker", ["after_cache", "constant"])
def test_a_parent_that_outlives_its_views_stays_with_its_owner(job, marker):
    [shuffle] = [s for s in job.stages(JOB, line_of(JOB, marker)) if s["name"] == "shuffle"]
    # That is the size of its elements alone, with no parents.
    assert shuffle["ceiling_bytes"] == pytest.approx(600 * 32 * 1024, rel=0.001)
