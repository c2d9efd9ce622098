"""The patch that each real recording of tests/jobs/patchable_objects.py leads to.

The corpus has no copy of the source, so record the job again if you move its lines.
"""

import tarfile

import pytest
from patching import changed_lines
from support import ROOT

from tfleak.analysis import Analysis
from tfleak.patches.candidate import Problem
from tfleak.patches.program import Program
from tfleak.patches.propose import propose
from tfleak.recording.reader import read_recording

JOB = ROOT / "tests/jobs/patchable_objects.py"

EXPECTED = {
    "slices": ["rows.append(image[0].copy())"],
    "exceptions": [
        "error.__cause__ = error.__context__ = None",
        "failures[step % 2].append(error.with_traceback(None))",
    ],
    "cache": ["@functools.lru_cache(maxsize=8)"],
    "history": ["del masks[:-WINDOW]"],
    "figures": ["plt.close(figure)"],
    "cycles": ["import gc", "gc.collect()"],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_recording_leads_to_a_safe_patch(name, tmp_path):
    with tarfile.open(ROOT / f"tests/corpus/recordings/patchable_{name}.tar.xz") as archive:
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    analysis = Analysis(read_recording(str(tmp_path)))
    program = Program(str(ROOT), {str(JOB): JOB.read_text()})
    problem = Problem(analysis.report.findings[0], analysis, program)
    candidate = propose(problem)[0]
    assert candidate.argument
    added = [line for line in changed_lines(candidate, problem.program) if line.startswith("+")]
    assert [line[1:].strip() for line in added] == EXPECTED[name]
    if name == "cycles":  # Several loops call the function that allocates.
        [text] = candidate.texts.values()
        assert "gc.collect()\n        total += Episode" in text
