import pytest
from madeup import GIB, Job

from tfleak.analysis.diagnose import diagnose
from tfleak.recording.events import Opened, Sample
from tfleak.recording.streams import Stream


def test_a_leak_that_begins_hours_in_is_found_when_it_kills():
    job = Job(limit=2 * GIB)
    line = job.line(20)
    for step in range(2000):
        job.step(holding={line: 1 + 20 * max(step - 1920, 0)})
    [finding] = job.report(end="oom-killed", exit_code=137).findings
    assert (finding.verdict, finding.line) == ("leak", 20)


def test_the_forecast_has_a_step_and_a_time():
    job = Job(limit=2 * GIB)
    line = job.line(20)
    for step in range(1, 101):
        job.epochs = (step + 9) // 10
        job.step(holding={line: 40 * job.epochs})
    growth = job.report().findings[0].growth
    # 300 MiB and 40 for each epoch pass 2 GiB as epoch 44 begins, at step 431.
    assert (growth.per, growth.limit_reached_at) == ("epoch", pytest.approx(44, abs=1))
    assert growth.limit_reached_at_step == pytest.approx(431, abs=5)
    assert growth.limit_reached_in_seconds == pytest.approx(33.1, abs=1)


@pytest.mark.parametrize(
    ("free", "options", "warned"),
    [
        (200 * GIB, None, True),
        (20 * GIB, None, False),
        (200 * GIB, {"autotune": 1, "ram_budget": GIB}, False),
        (200 * GIB, {"autotune": 0, "ram_budget": 0}, False),
    ],
)
def test_an_autotune_budget_above_the_cgroups_limit(free, options, warned):
    job = Job(limit=16 * GIB)
    tuned = job.stage("prefetch", "Prefetch", job.source(), buffer_size=-1)
    if options:
        job.stage("with_options", "Options", tuned, **options)
    job.step()
    recording = job.recording()
    recording.launch.available_bytes, recording.launch.free_bytes = 400 * GIB, free
    assert (
        "options.autotune.ram_budget" in " ".join(map(str, diagnose(recording).details))
    ) == warned


@pytest.mark.parametrize(("generations", "verdict"), [(1, "leak"), (5, "healthy")])
def test_a_worker_that_grows_is_no_leak_if_workers_are_replaced(generations, verdict):
    lead = Job()
    for _ in range(40 * generations):
        lead.step()
    recording = lead.recording()
    for generation in range(generations):
        worker = Job()
        worker.time = 4.0 * generation
        worker.events = [event for event in worker.events if not isinstance(event, Sample)]
        line = worker.line(20)
        for step in range(40):
            worker.sample(0, {line: step if generation == 0 else step / 4})
        recording.streams.append(Stream(Opened(2, "agent", 10 + generation, 2, 1.0), worker.events))
    assert diagnose(recording).verdict == verdict
