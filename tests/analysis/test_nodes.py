"""Ranks that share one node's memory limit are judged together."""

import pytest
from madeup import GIB, Job, frame
from support import MIB

from tfleak.analysis import Analysis, report_for_ranks
from tfleak.analysis.forecast import nodes
from tfleak.recording.events import Loop

STOPPED = {"end": "limit", "exit_code": 143}


def rank(number, mib_at, *, steps=60, planned=60, ending=None, limit=2 * GIB, **launch):
    """A rank has 100 MiB of imports and 200 MiB of libraries, beside what `mib_at` gives it."""
    job = Job(limit=limit)
    line, loop = job.line(7), job.new_id()
    job.events.append(Loop(loop, "loop", frame(90)))
    for step in range(steps):
        held = {line: mib_at(step)}
        job.step(holding=held, line_bytes=int(held[line] * MIB), loops=[[loop, step, planned]])
    recording = job.recording(**(ending or {}))
    facts = {
        "rank": number,
        "ranks": 3,
        "host": "node",
        "limit_source": "Slurm",
        "shared_limit": "Slurm of node 0",
        "ranks_on_node": 3,
        **launch,
    }
    for name, value in facts.items():
        setattr(recording.launch, name, value)
    return Analysis(recording).diagnosis


def level(mib):
    return lambda _: mib


def merged(*diagnoses):
    return report_for_ranks(dict(enumerate(diagnoses)), len(diagnoses))


def alone(diagnosis):
    [judged] = nodes.judge_shared_limits([diagnosis])
    return judged.report


@pytest.mark.parametrize("ending", [None, STOPPED], ids=["finished", "stopped"])
@pytest.mark.parametrize(
    ("sizes", "fits"),
    [
        ((500, 500, 500), False),
        ((200, 200, 200), True),
        ((900, 10, 10), True),
        ((1400, 9, 9), False),
    ],
)
def test_the_ranks_of_a_node_add_up(sizes, fits, ending):
    report = merged(*(rank(n, level(mib), ending=ending) for n, mib in enumerate(sizes)))
    assert report.forecast.fits is fits
    assert report.forecast.summary.startswith("Fits" if fits else "Will not fit")
    assert report.forecast.summary in report.headline


def test_one_rank_is_not_told_that_it_fits_more_than_its_share():
    report = alone(rank(0, level(500)))
    assert report.forecast.fits is None
    assert "May not fit: 3 ranks like this one need 2.3 GiB" in report.headline
    assert alone(rank(0, level(200))).forecast.fits is True


def test_the_nodes_answer_is_shown_even_if_the_run_is_too_short_for_a_forecast():
    diagnosis = rank(0, level(500), steps=3, ending=STOPPED)
    assert not any("fit" in str(detail) for detail in diagnosis.report.details)
    report = alone(diagnosis)
    assert report.verdict == "inconclusive"
    assert str(report.details[0]).startswith("May not fit: 3 ranks like this one need 2.3 GiB")


def test_ranks_on_other_nodes_do_not_count():
    facts = {"ranks": 4, "ranks_on_node": 2}
    by_host = [rank(n, level(500), host=f"node{n // 2}", **facts) for n in range(4)]
    by_number = [rank(n, level(500), shared_limit=f"node {n // 2}", **facts) for n in range(4)]
    assert [merged(*ranks).forecast.fits for ranks in (by_host, by_number)] == [True, True]


def test_a_limit_of_a_ranks_own_is_not_divided():
    own = [rank(n, level(1500), shared_limit=None, ranks_on_node=None) for n in range(3)]
    given = [rank(n, level(1500), given_limit_bytes=2 * GIB) for n in range(3)]
    assert [merged(*ranks).forecast.fits for ranks in (own, given)] == [True, True]
    assert alone(given[0]).forecast.fits is True


def test_where_the_launcher_gives_no_layout_the_hosts_decide():
    apart = [rank(n, level(500), host=f"node{n}", ranks_on_node=None) for n in range(3)]
    assert merged(*apart).forecast.fits is True
    assert alone(apart[0]).forecast.fits is None
    on_one = [rank(n, level(500), ranks_on_node=None) for n in range(3)]
    assert merged(*on_one).forecast.fits is False


def test_peaks_at_different_times_are_not_said_to_exceed_the_limit():
    def spike(number):
        return lambda step: 900 if step // 15 == number else 10

    assert merged(*(rank(n, spike(n)) for n in range(3))).forecast.fits is None


def test_under_a_cgroup_the_libraries_count_once():
    facts = {"ending": STOPPED, "limit_source": "cgroup"}
    assert merged(*(rank(n, level(450), **facts) for n in range(3))).forecast.fits is True
    assert merged(*(rank(n, level(600), **facts) for n in range(3))).forecast.fits is False


def test_growth_that_each_rank_could_afford_alone():
    reports = [rank(n, lambda step: step, planned=1000, ending=STOPPED) for n in range(3)]
    assert [report.forecast.fits for report in reports] == [True] * 3
    assert merged(*reports).forecast.fits is False


@pytest.mark.parametrize("ending", [None, STOPPED], ids=["finished", "stopped"])
@pytest.mark.parametrize("leaking", [1, 3])
def test_the_time_to_the_limit_counts_every_ranks_leak(leaking, ending):
    facts = {"planned": None, "ending": ending, "limit": 16 * GIB}
    report = merged(
        *(rank(n, lambda step, n=n: 8 * step * (n < leaking), **facts) for n in range(3))
    )
    steps = (16 * 1024 - 3 * 300) / (8 * leaking)
    assert report.forecast.limit_reached_at_step == pytest.approx(steps, rel=0.05)
    assert report.findings[0].growth.limit_reached_at == pytest.approx(steps, rel=0.05)
    assert "the 3 ranks on this node reach the 16 GiB limit" in report.headline


def test_the_headline_has_the_answer_of_a_rank_that_is_not_shown():
    facts = {"shared_limit": None, "given_limit_bytes": GIB}
    report = merged(rank(0, lambda step: step, **facts), rank(1, level(900), **facts))
    assert (report.shown_rank, report.forecast.fits) == (0, False)
    assert "In rank 1: Will not fit" in report.headline and "fitted" not in report.headline
