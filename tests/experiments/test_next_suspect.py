"""After a change that saves nothing, `verify` goes on to the next suspect.

The reruns are made up here, so that each test can choose which change works.
"""

from types import SimpleNamespace

import pytest
from madeup import Job

from tfleak.analysis import Analysis, describe_trial
from tfleak.cli.verify import _describe_plan
from tfleak.experiments import candidates, verify
from tfleak.recording import events as e
from tfleak.session import folders
from tfleak.session.run import Options

BLAMED = ["shuffle@train.py:9=100", "shuffle@train.py:9=50"]
OTHERS = [f"prefetch@train.py:{line}=1" for line in (2, 3, 4)]


def report_of_run(change=None, is_fixed=False):
    """A shuffle is charged 200 MiB. Five prefetches hold from 60 MiB down to 40, and no finding."""
    job = Job()
    node = job.source(1600, kib=256)
    holding = {}
    for line in range(2, 7):
        node = job.stage("prefetch", "Prefetch", node, line=line, kib=256, buffer_size=240)
        holding[node] = 70 - 5 * line
    node = job.stage("shuffle", "Shuffle", node, line=9, kib=256, buffer_size=800)
    holding[node] = 10 if is_fixed else 200
    job.consumer(node)
    if change:
        job.events.append(e.Tried(str(change)))
    for _ in range(100):
        job.step(holding=holding)
    recording = job.recording()
    recording.launch.changes = [str(change)] if change else []
    return Analysis(recording).report


@pytest.fixture
def plan(tmp_path):
    (tmp_path / folders.RECORDING).mkdir()
    launch = SimpleNamespace(command=["python", "train.py"], directory="/project")
    job = SimpleNamespace(folder=tmp_path, command=None, launch=launch, written_files=[])
    to_try = candidates.for_findings(report_of_run())
    return verify.VerifyPlan(job, Options(max_steps=100), to_try, [], [])


def trials_if(cure, plan, monkeypatch):
    def rerun(_, options):
        change = next(iter(options.changes), None)
        return SimpleNamespace(report=report_of_run(change, is_fixed=str(change) == cure))

    monkeypatch.setattr(verify, "rerun", rerun)
    monkeypatch.setattr(verify.reports, "write_files", lambda folder: None)
    return list(verify.run(plan))


@pytest.mark.parametrize(
    ("cure", "tried", "outcome"),
    [
        (BLAMED[0], BLAMED[:1], "confirmed"),
        (BLAMED[1], BLAMED, "confirmed"),
        (OTHERS[1], BLAMED + OTHERS[:2], "helps"),
        ("nothing", BLAMED + OTHERS, "no effect"),  # The last two prefetches are past the bound.
    ],
)
def test_suspects_are_tried_until_one_saves_memory(cure, tried, outcome, plan, monkeypatch):
    *failed, last = trials_if(cure, plan, monkeypatch)
    assert [trial.change for trial in (*failed, last)] == tried
    assert {trial.outcome for trial in failed} <= {"no effect"}
    assert last.outcome == outcome


def test_a_stage_without_a_finding_is_not_passed_off_as_the_diagnosis(plan, monkeypatch):
    last = trials_if(OTHERS[0], plan, monkeypatch)[-1]
    assert "Helps. The report does not blame this stage" in describe_trial(last).text


def test_the_user_is_told_of_every_rerun_that_may_come(plan):
    told = " ".join(_describe_plan(plan))
    assert "runs your job 2 to 6 more times" in told
    assert "prefetch at train.py:4 capped to 1" in told
