"""Calls that the ledger logs, and the agent replays, count as those that reach a listener do."""

import pytest
from support import line_of, watch_job

from tfleak.recording.events import OpenTape, Sample
from tfleak.session import reports

pytestmark = pytest.mark.tensorflow

JOB = "steady_calls.py"


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    watched = watch_job(tmp_path_factory.mktemp("deferred"), JOB)
    assert "tfleak failed" not in str(watched.report["notes"])
    return reports.read(watched.folder)


def test_every_step_epoch_and_update_is_counted(recording):
    last = recording.all(Sample)[-1]
    # The second loop's first call is at a new site, and so is taken for a part of the step before.
    assert (last.steps, last.epochs) == (900 + 599 + 3000, 3)
    tapes, assignments = 900 + 201, 900 + 200
    assert last.updates == tapes + assignments


def test_a_tape_that_stays_open_is_found(recording):
    assert recording.all(OpenTape)[-1].frame.line == line_of(JOB, "open")
