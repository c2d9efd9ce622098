"""What the job computes, raises and frees is the same with and without tfleak."""

import re

import pytest
from support import JOBS, MIB, line_of, run, slow, watch_job

pytestmark = [pytest.mark.tensorflow, pytest.mark.parametrize("version", ["newest", slow("2.15")])]


def test_keras_losses_and_order_are_bit_identical(tmp_path, python_for, version):
    watched = watch_job(tmp_path, "keras_fit.py", python=python_for(version))
    assert watched.done.stdout == run([python_for(version), "keras_fit.py"], cwd=JOBS).stdout
    assert (watched.report["run"]["steps"], watched.report["run"]["epochs"]) == (3 * 12 + 30, 4)
    assert watched.first["line"] == line_of("keras_fit.py", "shuffle")
    assert watched.first["held_bytes"] == pytest.approx(100 * MIB, rel=0.05)


def test_tracebacks_and_lifetimes_are_the_same(tmp_path, python_for, version):
    def stable(output):
        return re.sub(r"__autograph_generated_file\w+", "", output)

    watched = watch_job(tmp_path, "failures.py", python=python_for(version))
    alone = run([python_for(version), "failures.py"], cwd=JOBS)
    assert alone.stdout.count("Error") == 4
    assert stable(watched.done.stdout) == stable(alone.stdout)
