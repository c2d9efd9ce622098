import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import MIB

from tfleak.analysis.trend import find_trend

lengths = st.integers(40, 2000)
seeds = st.integers(0, 10_000)


def trend_of(mebibytes):
    return find_trend((place, value * MIB) for place, value in enumerate(mebibytes))


def noise(seed, size):
    generator = random.Random(seed)
    return lambda: generator.uniform(0, size)


@given(lengths, st.floats(50, 5000), st.floats(0, 0.1), seeds)
def test_steady_growth_is_a_leak_at_its_true_rate(length, total, jitter, seed):
    wobble = noise(seed, total * jitter)
    trend = trend_of(total * i / length + wobble() for i in range(length))
    assert trend.leaks
    assert trend.rate == pytest.approx(total * MIB / length, rel=0.25)


@given(lengths, st.floats(0.3, 0.9), st.floats(100, 2000))
def test_one_jump_does_not_change_the_rate_of_a_leak(length, where, jump):
    trend = trend_of(i + jump * (i > where * length) for i in range(length))
    assert trend.leaks
    assert trend.rate == pytest.approx(MIB, rel=0.1)


@given(st.integers(10, 2000), st.floats(0, 300), seeds)
def test_noise_alone_is_no_leak(length, size, seed):
    wobble = noise(seed, size)
    assert not trend_of(500 + wobble() for _ in range(length)).leaks


@given(lengths, st.floats(0.02, 0.85), st.floats(20, 5000))
def test_a_buffer_that_has_filled_is_no_leak(length, full_at, size):
    assert not trend_of(size * min(i / (full_at * length), 1) for i in range(length)).leaks


@given(lengths, st.floats(0.01, 0.35), st.floats(20, 5000))
def test_warm_up_that_tails_off_is_no_leak(length, scale, size):
    assert not trend_of(size * (1 - math.exp(-i / scale / length)) for i in range(length)).leaks


@given(lengths, st.floats(1.6, 15), st.floats(20, 2000))
def test_a_sawtooth_is_no_leak(length, teeth, height):
    assert not trend_of(height * (i * teeth / length % 1) for i in range(length)).leaks


@given(st.integers(200, 2000), st.integers(10, 30), st.floats(20, 200))
def test_a_leak_shows_under_a_sawtooth(length, teeth, height):
    assert trend_of(
        height * (i * teeth / length % 1) + 400 * i / length for i in range(length)
    ).leaks


@given(lengths, st.lists(st.tuples(st.floats(0, 1), st.floats(1, 900)), max_size=3))
def test_up_to_three_jumps_are_no_leak(length, jumps):
    series = (sum(size for at, size in jumps if i >= at * length) for i in range(length))
    assert not trend_of(series).leaks


def test_a_leak_that_starts_halfway_is_found():
    assert trend_of(max(i - 100, 0) for i in range(200)).leaks


def test_steady_growth_under_the_floor_is_only_suspicious():
    trend = trend_of(i / 10 for i in range(80))
    assert trend.suspicious and not trend.leaks


@given(st.lists(st.tuples(st.integers(0, 50), st.floats(-1e12, 1e12)), max_size=80))
def test_any_series_gets_an_answer(points):
    trend = find_trend(sorted(points, key=lambda point: point[0]))
    assert trend.rate >= 0
