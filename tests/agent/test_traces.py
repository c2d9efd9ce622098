"""Which argument is blamed for a function's second trace."""

import pytest

from tfleak.agent.tensorflow import traces
from tfleak.recording.events import Traces


class Config:
    pass


CONFIG, OTHER_CONFIG = Config(), Config()


def traced(x, config, extra=0):
    pass


def blamed(first, second):
    event = Traces(1, "traced")
    before, after = (traces._signature(traced.__code__, call, {}) for call in (first, second))
    traces._count_changes(event, before, after)
    return [(found.name, found.kind, found.changes, found.examples) for found in event.arguments]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1, 5], [2, 5]),
        ([5, 1], [5, 2]),
        ([1, 5], [2, 6]),
        ({0: 1, 1: 5}, {0: 2, 1: 5}),
        ({0.5: 1, 1.5: 5}, {0.5: 2, 1.5: 5}),
    ],
)
def test_any_item_of_a_container_is_blamed_once(first, second):
    assert blamed((first, CONFIG), (second, CONFIG)) == [("x[i]", "number", 1, ["1", "2"])]


@pytest.mark.parametrize("config", [CONFIG, OTHER_CONFIG])
@pytest.mark.parametrize(("first", "second"), [(None, 1), (1, None)])
def test_a_change_between_none_and_a_value_is_blamed(first, second, config):
    assert blamed((first, CONFIG), (second, config)) == [("x", "number", 1, ["1"])]


def test_a_new_argument_is_blamed_before_an_unchanged_object():
    assert blamed((1, CONFIG), (1, CONFIG, 7)) == [("extra", "number", 1, ["7"])]


@pytest.mark.parametrize("config", [CONFIG, OTHER_CONFIG])
def test_an_object_is_blamed_if_no_value_has_changed(config):
    [(name, kind, _, _)] = blamed(([1, None], CONFIG), ([1, None], config))
    assert (name, kind) == ("config", "object")
