"""The arithmetic of a forecast, on series and needs whose law is known."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from madeup import Job, frame
from support import MIB

from tfleak.analysis.forecast import batch
from tfleak.recording.events import Loop, Resized

PLANNED, SEEN = 600, 60


def forecast_of(mib_at, planned=PLANNED):
    job = Job(limit=4096 * 1024 * MIB)
    line, loop = job.line(7), job.new_id()
    job.events.append(Loop(loop, "loop", frame(90)))
    for step in range(SEEN):
        held = {line: mib_at(step)}
        job.step(holding=held, line_bytes=int(held[line] * MIB), loops=[[loop, step, planned]])
    return job.report(end="limit", exit_code=143).forecast


def error(forecast, mib_at):
    return forecast.peak_host_bytes / MIB / (300 + mib_at(PLANNED)) - 1


@given(st.floats(1, 50), st.floats(0, 200), st.integers(0, SEEN - 1))
def test_one_jump_does_not_bend_a_line(rate, jump, when):
    def mib_at(step):
        return rate * step + jump * (step >= when)

    forecast = forecast_of(mib_at)
    assert forecast.low_bytes <= (300 + mib_at(PLANNED)) * MIB <= forecast.high_bytes
    assert abs(error(forecast, mib_at)) < 0.1


@given(st.floats(0.02, 1), st.floats(0, 1), st.integers(0, SEEN - 1))
def test_nor_does_it_hide_a_square(factor, jump, when):
    def mib_at(step):
        return factor * (step**2 + 60 * jump * (step >= when))

    forecast = forecast_of(mib_at)
    assert forecast.low_bytes <= (300 + mib_at(PLANNED)) * MIB <= forecast.high_bytes


@pytest.mark.parametrize("every", [5, 7, 9, 11])
def test_a_leak_in_lumps_is_not_taken_to_slow_down(every):
    def mib_at(step):
        return 100 * (step // every)

    forecast = forecast_of(mib_at)
    assert abs(error(forecast, mib_at)) < 0.05
    assert forecast.low_bytes > 0.9 * forecast.peak_host_bytes


def test_without_a_planned_end_it_says_when_the_limit_is_reached():
    forecast = forecast_of(lambda step: 64 * step, planned=None)
    assert (forecast.fits, forecast.peak_host_bytes) == (None, None)
    assert forecast.limit_reached_at_step == pytest.approx(4096 * 1024 / 64, rel=0.05)


@given(
    st.integers(1, 512), st.floats(0.01, 20), st.just(0) | st.floats(0, 0.05), st.floats(1.1, 30)
)
def test_the_search_tries_no_batch_that_would_not_fit_here(size, per_example, square, room):
    def need_of(size):
        return (500 + per_example * size + square * size**2) * MIB

    limit, here = room * need_of(size), 2 * need_of(size)
    reruns = [Resized(size, round(need_of(size)))]
    while True:
        points = [(rerun.batch_size, rerun.host_bytes) for rerun in reruns]
        needs = [batch.Need(points, limit, 500 * MIB, here)]
        tried = batch.next_size(batch.Batch(size, [], None), needs, reruns)
        if tried is None:
            break
        assert need_of(tried) <= here * 1.001
        reruns.append(Resized(tried, round(need_of(tried))))
    assert len(reruns) <= batch.MAX_TRIED
    assert need_of(batch.largest(needs, reruns)) <= limit
