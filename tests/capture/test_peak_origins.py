"""The agent records what proves the cause of a large peak."""

import pytest
from support import MIB, watch_job

pytestmark = pytest.mark.tensorflow
JOB = "large_peaks.py"


def test_a_peak_in_numpy_has_the_function_that_allocated_it(tmp_path):
    finding = watch_job(tmp_path, JOB, arguments=["distances"]).first
    assert (finding["kind"], finding["verdict"]) == ("large-peak", "retained")
    assert finding["held_bytes"] >= 700 * MIB
    assert "allocated in `norm` at numpy/linalg/" in " ".join(finding["evidence"])


def test_an_unrolled_loop_is_found_from_an_op_in_its_helper(tmp_path):
    finding = watch_job(tmp_path, JOB, "--min-retained", "40M", arguments=["unrolled"]).first
    assert (finding["kind"], finding["source"]) == ("unrolled-loop", "for _ in count(1000):")
