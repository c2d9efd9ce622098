"""An analysis of a running job happens in another process, at a cost that is rationed."""

import os
import queue
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import MIB, wait_until

from tfleak.session.background import BackgroundAnalysis, Cost
from tfleak.session.schedule import THRIFTY, Headroom, Schedule
from tfleak.supervisor.tree import TreeMemory

GIB = 1024 * MIB


def results_of(analyse, must_stop=lambda: False):
    results = []
    background = BackgroundAnalysis(results.append, must_stop)
    background.start(analyse)
    wait_until(lambda: not background.is_busy)
    return results, background.last_cost


def test_an_analysis_runs_in_another_process_whose_cost_is_measured():
    def analyse():
        while time.process_time() < 0.05:
            pass
        return os.getpid(), Path("/proc/self/oom_score_adj").read_text(), bytes(MIB)

    [(pid, oom_score, data)], cost = results_of(analyse)
    assert (pid != os.getpid(), oom_score, len(data)) == (True, "1000\n", MIB)
    assert cost.cpu_seconds >= 0.04
    assert cost.peak_bytes > MIB
    assert not os.path.exists(f"/proc/{pid}")


@pytest.mark.parametrize("analyse", [lambda: 1 / 0, lambda: os.kill(os.getpid(), 9)])
def test_an_analysis_that_fails_has_no_result_and_prints_nothing(analyse, capfd):
    results, cost = results_of(analyse)
    assert results == []
    assert cost is not None
    assert capfd.readouterr() == ("", "")


def test_an_analysis_is_killed_when_room_runs_out():
    answers = iter([False, False, True])
    results, _ = results_of(lambda: time.sleep(500), must_stop=lambda: next(answers))
    assert results == []


def test_closing_abandons_an_analysis_that_holds_none_of_tfleaks_pipes(tmp_path):
    reader, writer = os.pipe()
    results = queue.SimpleQueue()

    def analyse():
        (tmp_path / "started").touch()
        time.sleep(500)

    background = BackgroundAnalysis(results.put)
    background.start(analyse)
    wait_until((tmp_path / "started").exists)
    os.close(writer)
    assert os.read(reader, 1) == b""
    os.close(reader)
    background.close()
    wait_until(lambda: not background.is_busy)
    assert results.empty()


def status_at(size, steps=1, highest=0, seconds_of_steps=0):
    memory = TreeMemory(round(size), 0, highest, 0, [1])
    return SimpleNamespace(steps=steps, seconds_of_steps=seconds_of_steps, memory=memory)


def times_of_analyses(size_at, seconds, limit, cost=0.25, is_leaking=False, first_step=4):
    """Play a job through the schedule, with ten polls a second."""
    schedule, last, times = Schedule(THRIFTY, 0, [limit]), None, []
    for now in (tenth / 10 for tenth in range(10 * seconds)):
        stepping = max(now - first_step, 0)
        status = status_at(size_at(now), steps=int(now >= first_step), seconds_of_steps=stepping)
        if schedule.is_due(status, now, last, is_leaking):
            schedule.note_analysis()
            last = Cost(cost, 0, now + cost)
            times.append(now)
    return times


def healthy(now):
    return min(now / 4, 1) * 600 * MIB


def test_a_level_job_is_analysed_after_a_minute_and_then_rarely():
    times = times_of_analyses(healthy, 3600, limit=GIB)
    assert times[0] == 60
    assert len(times) * 0.25 < 0.003 * 3600


def test_the_warm_up_of_a_job_that_starts_slowly_is_not_growth():
    assert times_of_analyses(lambda now: healthy(now / 5), 61, 64 * GIB, first_step=13) == [60]


def test_a_job_that_still_grows_is_analysed_sooner():
    assert times_of_analyses(lambda now: healthy(now) + now * 5 * MIB, 30, 64 * GIB) == [20]


@pytest.mark.parametrize("cost", [0.5, 5])
def test_a_slow_leak_costs_a_hundredth_of_a_core(cost):
    times = times_of_analyses(lambda now: healthy(now) + now * MIB, 3600, 64 * GIB, cost)
    assert 0.008 < (len(times) - 1) * cost / 3600 <= 0.01


def test_a_leak_on_a_gpu_keeps_the_pace_although_ram_is_level():
    assert len(times_of_analyses(healthy, 300, GIB, is_leaking=True)) == 8


def test_a_short_job_far_from_its_limit_is_never_analysed():
    assert times_of_analyses(lambda now: healthy(now) + now * 50 * MIB, 15, 16 * GIB) == []


@pytest.mark.parametrize("onset", [4, 1000])
def test_a_leak_that_kills_in_ten_seconds_is_analysed_thrice_in_the_first_six(onset):
    def size_at(now):
        return healthy(now) + max(now - onset, 0) * 100 * MIB

    times = times_of_analyses(size_at, onset + 6, limit=1600 * MIB)
    assert len([time for time in times if time > onset]) >= 3


def test_memory_that_comes_and_goes_is_urgent_only_once():
    def size_at(now):
        return healthy(now) + (300 * MIB if int(now) % 2 and now > 5 else 0)

    assert len(times_of_analyses(size_at, 100, limit=GIB)) == 1


def headroom_for(mib, peak_mib=0, ranks=1, last_mib=None):
    limit = SimpleNamespace(bytes=GIB, source="Slurm", in_use=lambda own: own)
    headroom = Headroom(limit, ranks)
    last = Cost(1, last_mib * MIB, 0) if last_mib else None
    headroom.update(status_at(mib * MIB, highest=peak_mib * MIB), last)
    return headroom


def test_an_analysis_needs_room_beside_the_peak_of_every_rank():
    assert headroom_for(800).allows_an_analysis()
    assert not headroom_for(950).allows_an_analysis()
    assert not headroom_for(400, peak_mib=950).allows_an_analysis()
    assert not headroom_for(800, last_mib=200).allows_an_analysis()
    assert not headroom_for(200, ranks=4).allows_an_analysis()
    assert not headroom_for(950).is_running_out()
    assert headroom_for(1000).is_running_out()


@pytest.mark.parametrize(("source", "has_room"), [("cgroup", True), ("Slurm", False)])
def test_mapped_files_take_room_only_under_slurms_polling(source, has_room):
    headroom = Headroom(SimpleNamespace(bytes=GIB, source=source, in_use=lambda own: own), 1)
    headroom.update(SimpleNamespace(memory=TreeMemory(950 * MIB, 400 * MIB, 0, 0, [1])), None)
    assert headroom.allows_an_analysis() is has_room
