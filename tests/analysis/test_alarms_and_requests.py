"""When a running job is warned of a leak, and how much memory is recommended for a job."""

from dataclasses import replace

import pytest
from madeup import GIB, Job, frame
from support import MIB
from test_nodes import STOPPED, level, merged, rank

from tfleak.analysis import Analysis, find_alarm, report_for_run
from tfleak.analysis.forecast import request
from tfleak.recording.events import Ended, Loop
from tfleak.render.brief import alarm_lines, render_verdict
from tfleak.render.formats import FORMATS


def running(steps, planned, limit=2 * GIB, mib_at=lambda step: step, **launch):
    """A job of 300 MiB and ten steps a second, which leaks 1 MiB in each."""
    job = Job(limit=limit)
    line, loop = job.line(7, "kept.append(batch)"), job.new_id()
    job.events.append(Loop(loop, "loop", frame(90)))
    for step in range(steps):
        held = {line: mib_at(step)}
        loops = [[loop, step, planned]] if planned else None
        job.step(holding=held, line_bytes=int(held[line] * MIB), loops=loops)
    recording = job.recording()
    supervisor = recording.streams[0]
    supervisor.events = [event for event in supervisor.events if not isinstance(event, Ended)]
    recording.is_growing = True
    for name, value in launch.items():
        setattr(recording.launch, name, value)
    return report_for_run(Analysis(recording).diagnosis)


def test_a_warning_has_the_time_left_the_line_and_the_cause():
    alarm = find_alarm(running(150, planned=5000))
    assert alarm.seconds_left == pytest.approx((2048 - 450) / 10, rel=0.05)
    when, line, cause = alarm_lines(alarm)
    assert when.endswith("The job reaches the 2 GiB limit in about 3 minutes, before it ends.")
    assert line == "train.py:7   kept.append(batch)"
    assert "1 MiB per step" in cause


@pytest.mark.parametrize(
    ("steps", "planned", "limit_mib", "is_told"),
    [
        (150, 1500, 2048, False),  # it will fit
        (150, 1750, 2048, False),  # it may fit
        (80, 5000, 2048, False),  # it may be warm-up
        (80, 5000, 600, True),  # but there is no time to find out
        (15, 5000, 330, False),
        (150, 10**6, 32768, False),  # the limit is too far ahead to be sure
        (400, 10**6, 32768, True),
        (120, None, 2048, False),  # without a known end, it has to be nearer
        (200, None, 2048, True),
    ],
)
def test_the_further_the_limit_the_longer_a_leak_is_watched(steps, planned, limit_mib, is_told):
    assert bool(find_alarm(running(steps, planned, limit_mib * MIB))) is is_told


def test_a_job_of_unknown_length_is_not_said_to_reach_the_limit_for_sure():
    assert "Unless the job ends first" in alarm_lines(find_alarm(running(200, None)))[0]


def test_a_leak_that_has_passed_the_given_limit_is_told():
    alarm = find_alarm(running(150, None, given_limit_bytes=400 * MIB), 2 * GIB)
    assert alarm_lines(alarm)[0].endswith("The job has already passed the 400 MiB limit.")


def test_this_machines_limit_counts_under_a_higher_given_one():
    report = running(150, 5000, given_limit_bytes=64 * GIB)
    assert find_alarm(report) is None
    alarm = find_alarm(report, machine_limit=2 * GIB)
    assert (alarm.limit_bytes, alarm.seconds_left) == (2 * GIB, pytest.approx(160, rel=0.05))


def test_ranks_that_would_each_fit_are_warned_of_the_limit_that_they_share():
    node = {"rank": 0, "ranks": 3, "ranks_on_node": 3, "shared_limit": "cgroup of node 0"}
    assert find_alarm(running(150, 1000)) is None
    alarm = find_alarm(running(150, 1000, **node))
    assert alarm.seconds_left == pytest.approx((2048 - 200 - 3 * 250) / 30, rel=0.05)
    assert "the 2 GiB limit of 3 ranks like this one" in alarm_lines(alarm)[0]
    assert find_alarm(running(150, 300, **node)) is None


def test_ranks_that_may_be_on_other_nodes_do_not_hasten_a_warning():
    job = {"rank": 0, "ranks": 3, "shared_limit": "RAM of node 0"}
    assert find_alarm(running(150, 1000, **job)) is None
    assert find_alarm(running(200, None, **job)).seconds_left == pytest.approx(155, rel=0.05)


def test_a_leak_on_a_gpu_is_told_unless_it_will_fit():
    report = running(150, 5000)
    on_gpu = replace(report, findings=[replace(report.findings[0], device="gpu:1")])

    def alarm_if_it_needs(size):
        return find_alarm(replace(on_gpu, forecast=replace(report.forecast, gpu_low_bytes=size)))

    assert "the 2 GiB limit of GPU 1 in about" in alarm_lines(alarm_if_it_needs(5 * GIB))[0]
    assert alarm_if_it_needs(GIB) is None


def test_a_verdict_of_any_length_is_cut_between_lines():
    report = running(150, 5000)
    wide = "\U00020000\U00020001\U00020002\U00020003 " * 900
    long = replace(report.findings[0], source=wide, summary=wide)
    text = render_verdict(replace(report, findings=[long] * 9), "out")
    assert 3500 < len(text) <= 4096
    assert text.decode().startswith("LEAK  ")


@pytest.mark.parametrize(
    ("peak_mib", "kubernetes", "slurm"),
    [(40, "256Mi", "256M"), (800, "1Gi", "1G"), (1000, "1280Mi", "1280M"), (10240, "12Gi", "12G")],
)
def test_a_request_is_spelled_in_binary_units(peak_mib, kubernetes, slurm):
    found = request.for_peak(peak_mib * MIB, has_leak=False)
    assert (found.kubernetes, found.slurm) == (kubernetes, slurm)


@pytest.mark.parametrize("name", ["text", "markdown", "html", "json"])
def test_every_format_gives_the_request(name):
    report = running(150, planned=5000)
    assert report.forecast.request.includes_leak
    text = " ".join(FORMATS[name](report).split())
    assert "memory: 8Gi" in text
    assert "--mem=8G" in text


def test_no_memory_is_recommended_for_a_leak_that_is_all_but_endless():
    assert running(150, planned=10**6).forecast.request is None


@pytest.mark.parametrize(("limit_gib", "has_request"), [(24, False), (1, True)])
def test_a_request_is_never_below_the_limit_at_which_the_job_was_killed(limit_gib, has_request):
    killed = {"end": "oom-killed", "exit_code": 137}
    diagnosis = rank(0, lambda step: step, planned=400, ending=killed, limit=limit_gib * GIB)
    forecast = report_for_run(diagnosis).forecast
    assert bool(forecast.request) == ("To finish" in forecast.summary) == has_request


def test_a_request_is_for_the_fullest_node():
    facts = {"ranks": 4, "ranks_on_node": 2}
    sizes = {"a": (100, 100), "b": (500, 1500)}
    ranks = []
    for host, both in sizes.items():
        for size in both:
            ranks.append(rank(len(ranks), level(size), host=host, **facts))
    found = merged(*ranks).forecast.request
    assert (found.peak_bytes, found.ranks, found.slurm) == (2600 * MIB, 2, "3G")
    assert report_for_run(ranks[0]).forecast.request.peak_bytes == 800 * MIB


def test_a_rank_that_does_not_know_its_neighbours_speaks_for_itself():
    found = report_for_run(rank(0, level(500), ranks_on_node=None)).forecast.request
    assert found.peak_bytes == 800 * MIB
    assert "for each rank" in found.summary


def test_one_rank_without_a_figure_leaves_the_job_without_one():
    unsure = rank(1, lambda step: 4 * step, steps=3, planned=1000, ending=STOPPED)
    assert merged(rank(0, level(500)), unsure).forecast.request is None
