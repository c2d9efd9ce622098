"""Records a real job, and then has `tfleak repro` write and check its script."""

import re
from pathlib import Path

import pytest
from support import JOBS, run, slow, tfleak, watch

pytestmark = pytest.mark.tensorflow
ORIGINALS = Path(__file__).parent / "jobs" / "originals.py"


def reproduced(folder, python, *job):
    watched = watch(folder, "--python", python, *job)
    assert watched.done.returncode == 0, watched.done.stderr
    done = tfleak("repro", watched.folder, "--python", python)
    assert done.returncode == 0, done.stdout + done.stderr
    return watched


@pytest.mark.parametrize(
    ("version", "job", "kind"),
    [
        slow("newest", [ORIGINALS, "interleaved_records"], "cache"),
        slow("newest", [ORIGINALS, "groups"], "window-buffer"),
        slow("newest", [JOBS / "faults.py", "shape"], "retracing"),
        ("2.15", [JOBS / "kept_iterators.py"], "iterators-kept"),
        slow("1.15", [JOBS / "graph_faults.py", "assign"], "graph-growth"),
    ],
)
def test_the_script_has_the_jobs_finding(tmp_path, python_for, version, job, kind):
    assert reproduced(tmp_path, python_for(version), *job).first["kind"] == kind


def test_the_script_shows_its_growth_under_bare_python(tmp_path, python_for):
    python = python_for("1.15")
    watched = reproduced(tmp_path, python, ORIGINALS, "graph_iterators")
    assert watched.first["kind"] == "pipeline-rebuilt"
    done = run([python, watched.folder / "repro.py"])
    mib = [int(figure) for figure in re.findall(r"epoch \d+: RSS (\d+) MiB", done.stdout)]
    assert len(mib) == 12 and mib[-1] - mib[0] > 50
