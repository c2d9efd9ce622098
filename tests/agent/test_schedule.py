import pytest
from support import MIB

from tfleak.agent.heap.schedule import Schedule


def surveyed_at(mibs, traced=(), stepping=True):
    schedule, found = Schedule(25 * MIB), []
    for at, mib in enumerate(mibs):
        schedule.update({"line": mib * MIB}, True, at * stepping, traced)
        if schedule.is_due():
            schedule.surveyed(0)
            found.append(at)
    return found


def test_growth_is_surveyed_each_time_that_it_doubles():
    assert surveyed_at(range(100)) == [5, 10, 20, 40, 80]


def test_what_was_surveyed_as_it_finished_growing_is_surveyed_again_once_settled():
    assert surveyed_at([100, 200, 300, *[300] * 20]) == [2, 6]


@pytest.mark.parametrize(("later", "has_risen"), [([4, 9], False), ([11], True), ([10] * 5, False)])
def test_only_a_new_high_needs_another_full_walk(later, has_risen):
    schedule = Schedule(25 * MIB)
    schedule.update({"line": 10 * MIB}, True, 0, ())
    schedule.mark_fully_walked()
    for progress, mib in enumerate(later, 1):
        schedule.update({"line": mib * MIB}, True, progress, ())
    assert bool(schedule.risen_since_full_walk()) == has_risen


def test_a_large_size_that_settles_needs_another_full_walk():
    schedule = Schedule(25 * MIB)
    schedule.update({"line": 100 * MIB}, True, 0, ())
    schedule.mark_fully_walked()
    for progress in range(1, 6):
        schedule.update({"line": 100 * MIB}, True, progress, ())
    assert schedule.risen_since_full_walk() == {"line"}


def is_suspect(repetitions, traced=()):
    """Each repetition is a list of the sizes in its samples, of which the last is at its end."""
    schedule = Schedule(100 * MIB)
    for progress, mibs in enumerate(repetitions):
        for mib in mibs:
            schedule.update({"line": mib * MIB}, True, progress, traced)
        if progress < len(repetitions) - 1:
            schedule.end_repetition()
    return bool(schedule.suspects())


def test_what_each_repetition_adds_is_worth_a_search():
    assert is_suspect([[3], [6], [9], [9]], traced=["line"])


def test_loading_with_no_repetitions_is_worth_a_search():
    assert is_suspect([[3, 6, 9]])


def test_a_first_trace_is_not_worth_a_search():
    assert not is_suspect([[5, 10, 15], [16], [17], [17], [17]], traced=["line"])


def test_what_comes_and_goes_within_steps_is_not_worth_a_search():
    assert not is_suspect([[10, 1], [20, 1], [30, 1], [40, 1], [50]])


def test_a_first_trace_is_not_surveyed():
    assert surveyed_at([10, 20, 30, 40, *[40] * 20], traced=["line"], stepping=False) == []
