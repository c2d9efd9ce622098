"""Memory that rises after the ledger's detail has gone off is measured as well as any other."""

import pytest
from support import line_of, watch_job

from tfleak.recording.events import Holding, Line
from tfleak.session import reports

pytestmark = pytest.mark.tensorflow

JOB = "late_small_leak.py"


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    return watch_job(tmp_path_factory.mktemp("detail"), JOB)


def largest_holding(watched, marker):
    recording = reports.read(watched.folder)
    ids = {line.id for line in recording.all(Line) if line.frames[0].line == line_of(JOB, marker)}
    holdings = [holding for holding in recording.all(Holding) if holding.holder in ids]
    return max(holdings, key=lambda holding: holding.bytes)


def test_a_late_leak_of_small_tensors_gets_its_line_and_size(watched):
    measured = largest_holding(watched, "tensors").tensor_bytes
    assert measured == pytest.approx(300 * 12 * 8192, rel=0.05)


def test_a_late_leak_of_small_objects_gets_its_line_and_size(watched):
    assert largest_holding(watched, "objects").bytes == pytest.approx(300 * 300 * 240, rel=0.1)


def test_a_late_leak_gets_its_cause(watched):
    kinds = {finding["line"]: finding["kind"] for finding in watched.report["findings"]}
    assert kinds[line_of(JOB, "tensors")] == "python-retention"


def test_memory_from_before_the_detail_is_told_apart(watched):
    holdings = [largest_holding(watched, marker) for marker in ("tensors", "objects")]
    assert 0 < sum(holding.coarse or 0 for holding in holdings) <= 2 << 20


def test_a_late_stage_is_measured(watched):
    stages = watched.stages(JOB, line_of(JOB, "shuffle"))
    [shuffle] = [stage for stage in stages if stage["name"] == "shuffle"]
    assert shuffle["method"] == "measured"
    assert shuffle["peak_bytes"] == pytest.approx(2500 * 8192, rel=0.05)
