import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import MIB

from tfleak.analysis.accounts.shapes import Form, classify
from tfleak.analysis.model.phases import Axis, Phase
from tfleak.analysis.policy import DEFAULT

lengths = st.integers(40, 2000)
seeds = st.integers(0, 10_000)


def shape_of(mebibytes, places=None):
    series = [0, *(value * MIB for value in mebibytes)]
    places = places or range(len(series) - 1)
    phase = Phase(
        code=None,
        indices=range(1, len(series)),
        axes=[Axis("step", places, len(set(places)))],
        seconds=len(places),
        at_steps=[True] * len(places),
        policy=DEFAULT,
    )
    return classify(series, [phase], 0, len(series) - 1)


def leaks(mebibytes):
    shape = shape_of(mebibytes)
    return shape.grows and shape.gained >= DEFAULT.least_leak


def noise(seed, size):
    generator = random.Random(seed)
    return lambda: generator.uniform(0, size)


@given(lengths, st.floats(50, 5000), st.floats(0, 0.1), seeds)
def test_steady_growth_is_found_at_its_true_rate(length, total, jitter, seed):
    wobble = noise(seed, total * jitter)
    shape = shape_of([total * i / length + wobble() for i in range(length)])
    assert shape.grows
    assert shape.growth.bytes == pytest.approx(total * MIB / length, rel=0.25)


@given(lengths, st.floats(0.3, 0.9), st.floats(100, 2000))
def test_one_jump_changes_neither_the_rate_nor_the_size_of_a_leak(length, where, jump):
    shape = shape_of([i + jump * (i > where * length) for i in range(length)])
    assert shape.grows
    assert (shape.growth.bytes, shape.gained) == pytest.approx((MIB, length * MIB), rel=0.1)


@given(st.integers(10, 2000), st.floats(0, 300), seeds)
def test_noise_alone_is_no_leak(length, size, seed):
    wobble = noise(seed, size)
    assert not leaks([500 + wobble() for _ in range(length)])


@given(st.integers(200, 2000), st.floats(0.02, 0.85), st.floats(50, 5000))
def test_a_buffer_that_has_filled(length, full_at, size):
    shape = shape_of([size * min(i / (full_at * length), 1) for i in range(length)])
    assert (shape.form, shape.gained) == (Form.FILLED, pytest.approx(size * MIB))


@given(st.integers(400, 2000), st.floats(0.02, 0.85), st.floats(50, 5000), st.floats(0.01, 1))
def test_a_trickle_does_not_hide_a_buffer_that_has_filled(length, full_at, size, trickle):
    values = [size * min(i / (full_at * length), 1) + trickle * i / length for i in range(length)]
    shape = shape_of(values)
    assert (shape.form, shape.gained) == (Form.FILLED, pytest.approx(size * MIB, abs=2 * MIB))


@given(lengths, st.floats(0.01, 0.35), st.floats(20, 5000))
def test_warm_up_that_tails_off_is_no_leak(length, scale, size):
    assert not leaks([size * (1 - math.exp(-i / scale / length)) for i in range(length)])


@given(st.integers(200, 2000), st.floats(0.3, 0.45))
def test_growth_that_slows_has_its_ceiling(length, scale):
    shape = shape_of([500 * (1 - math.exp(-i / scale / length)) for i in range(length)])
    assert shape.form is Form.FILLING
    assert shape.gained + shape.to_come == pytest.approx(500 * MIB, rel=0.05)


@given(st.integers(200, 2000), st.floats(1.6, 15), st.floats(20, 2000))
def test_a_sawtooth(length, teeth, height):
    shape = shape_of([height * (i * teeth / length % 1) for i in range(length)])
    assert shape.form is Form.SAWTOOTH


@given(st.integers(200, 2000), st.integers(10, 30), st.floats(20, 200))
def test_a_leak_shows_under_a_sawtooth(length, teeth, height):
    assert leaks([height * (i * teeth / length % 1) + 400 * i / length for i in range(length)])


@given(lengths, st.lists(st.tuples(st.floats(0, 1), st.floats(1, 900)), max_size=3))
def test_up_to_three_jumps_are_no_leak(length, jumps):
    assert not leaks([sum(size for at, size in jumps if i >= at * length) for i in range(length)])


@given(st.integers(200, 2000), st.floats(0.2, 0.93), st.floats(0, 900))
def test_a_late_leak_has_its_onset_whatever_came_before(length, where, loaded):
    onset = round(where * length)
    shape = shape_of([loaded * (i > 5) + 5 * max(i - onset, 0) for i in range(length)])
    assert shape.grows
    assert shape.gained == pytest.approx(5 * (length - onset) * MIB, rel=0.3)


def test_growth_in_the_last_few_steps_is_neither_a_leak_nor_nothing():
    assert shape_of([10 * max(i - 970, 0) for i in range(1000)]).form is Form.UNEVEN


@pytest.mark.parametrize(("rises", "form"), [(2, Form.LEVEL), (3, Form.UNEVEN), (4, Form.UNEVEN)])
def test_growth_in_too_few_last_samples_to_give_a_steady_rate(rises, form):
    assert shape_of([20 * max(i - 999 + rises, 0) for i in range(1000)]).form is form


@given(st.integers(200, 2000), st.floats(1.6, 15), st.floats(20, 2000))
def test_a_sawtooth_that_is_emptied_leaves_nothing_behind(length, teeth, height):
    assert shape_of([height * (i * teeth / length % 1) for i in range(length)]).left_behind == 0


@given(st.integers(600, 2000), st.floats(1.6, 9), st.floats(200, 600), st.floats(25, 40))
def test_a_leak_under_a_few_large_teeth_is_noticed(length, teeth, height, leaked_in_each):
    places = [i * teeth / length for i in range(length)]
    shape = shape_of([height * (place % 1) + leaked_in_each * place for place in places])
    assert shape.growth or shape.left_behind >= DEFAULT.least_leak


def replaced_in_each_round(level_while_replaced):
    """Return the shape of 24 rounds that each add 8 MiB. A few samples catch the replacement."""
    places, sizes = [], []
    for number in range(24):
        if number in (3, 7, 8, 9, 13, 22):
            places.append(number)
            sizes.append(level_while_replaced(number))
        places += [number] * 5
        sizes += [90 + 8 * number] * 5
    return shape_of(sizes, places)


def test_dips_that_only_some_rounds_show_do_not_hide_a_leak():
    shape = replaced_in_each_round(lambda number: 8 * number)
    assert shape.grows
    assert shape.growth.bytes == pytest.approx(8 * MIB, rel=0.1)


def test_rounds_that_each_need_more_and_give_it_all_back_are_no_leak():
    assert not replaced_in_each_round(lambda number: 0).grows


def test_a_long_wait_between_two_samples_does_not_hide_steady_growth():
    places = [43, 49, 72, 77, 82, 86, 93]
    assert shape_of(places, places).grows


@given(st.lists(st.tuples(st.integers(0, 50), st.floats(0, 1e6)), min_size=2, max_size=80))
def test_any_series_gets_a_shape(points):
    places, values = zip(*sorted(points, key=lambda point: point[0]), strict=True)
    assert 0 <= shape_of(values, places).gained <= max(values) * MIB * 1.001
