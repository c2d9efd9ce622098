"""The trend fit, on series whose true rate is known."""

import math

import pytest

from tfleak.analysis import trend
from tfleak.analysis.policy import DEFAULT


def points_of(function, count=200):
    return [(position, function(position)) for position in range(count)]


@pytest.mark.parametrize("jump_at", [10, 70, 100, 190])
def test_one_jump_shows_in_the_mean_and_not_in_the_rate(jump_at):
    fitted = trend.fit(points_of(lambda step: 3 * step + 500 * (step >= jump_at)))
    assert fitted.rate == pytest.approx(3)
    assert fitted.mean > 3.5


@pytest.mark.parametrize("every", [7, 17, 23, 30, 36])
def test_a_leak_in_every_nth_step_has_its_true_rate(every):
    floors = trend.find_floors(points_of(lambda step: 100 * (step // every)))
    assert trend.steady_rate(floors, DEFAULT) == pytest.approx(100 / every, rel=0.1)


def test_a_trickle_between_three_jumps_is_not_steady_growth():
    floors = points_of(lambda step: 0.2 * step + 16 * ((step - 1) // 10), count=37)
    assert trend.steady_rate(floors, DEFAULT) is None


def test_a_rate_that_decays_gives_the_rest_of_the_rise():
    fitted = trend.fit(points_of(lambda step: 1000 * (1 - math.exp(-step / 100)), count=201))
    assert fitted.to_come == pytest.approx(1000 * math.exp(-2), rel=0.05)
    assert trend.fit(points_of(lambda step: 5 * step)).to_come == math.inf


def test_three_points_give_an_early_and_a_late_rate():
    """`assert_no_leak` has no more than this, because each of its rounds doubles the calls."""
    fitted = trend.fit([(16, 0), (32, 160), (64, 224)])
    assert (fitted.early, fitted.late) == (10, 2)


@pytest.mark.parametrize("points", [[(3, 7)], [(3, 7), (3, 9)]])
def test_one_position_has_no_trend(points):
    assert trend.fit(points) == trend.Trend()
