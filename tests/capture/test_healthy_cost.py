"""A healthy job is spared the costly work that only a leak calls for."""

import pytest
from support import watch_job

from tfleak.recording.events import NativeStacks, Survey
from tfleak.session import reports

pytestmark = pytest.mark.tensorflow


def test_a_first_trace_and_a_steps_own_tensors_cause_no_search_and_no_stacks(tmp_path):
    watched = watch_job(tmp_path, "healthy.py", arguments=["fit_with_checkpoints"])
    assert watched.report["verdict"] == "healthy"
    recording = reports.read(watched.folder)
    assert not [survey for survey in recording.all(Survey) if survey.searched]
    assert not recording.all(NativeStacks)
