"""The agent's table of values and the evaluator, tested together against Python's own answers."""

import argparse
import collections
import json
import sys
import time

import libcst as cst
import numpy as np
import pytest

from tfleak.agent.python import value_table
from tfleak.recording.events.raw import Values
from tfleak.recording.writer import encode
from tfleak.source import keras_fit
from tfleak.source.evaluate import UNKNOWN, Scope, Text, ValueTable

EVERY = 50
Sizes = collections.namedtuple("Sizes", "batch epochs")


class Trainer:
    patience = 3
    __slots__ = ("__dict__", "step")

    def __init__(self):
        self.step = 7
        self.state = {"seen": 12, 2: 5}

    def is_due(self):
        return self.state["seen"] % EVERY == 0


class Hostile:
    def __getattribute__(self, name):
        raise AssertionError("The job's code ran.")

    __len__ = __bool__ = __eq__ = __getattribute__

    @property
    def size(self):
        raise AssertionError("The job's code ran.")


def scope_for(expression, **variables):
    """Return a scope on the table that the agent would record at module level."""
    namespace = {"sys": sys, **variables}
    exec("frame = sys._getframe()", namespace)
    mentions = value_table.mentions_in(compile(expression, "job.py", "eval"))
    return Scope(ValueTable(value_table.read(namespace["frame"], mentions)).variable)


def evaluate(expression, **variables):
    return scope_for(expression, **variables).value(cst.parse_expression(expression))


@pytest.mark.parametrize(
    "expression",
    [
        "args.epochs * 2 + 1", "len(data) // sizes.batch", "data.shape[1]", "-trainer.step",
        "trainer.state['seen'] % 5 == 2", "trainer.state[2]", "trainer.patience", "1 << 10",
        "min(args.epochs, count)", "config.get('limit', 9)", "config.get('rate')", "milestones[-1]",
        "args.mode == 'train'", "args.mode != 'test'", "args.limit or 4", "args.limit is None",
        "20 in milestones", "0 < count <= 3", "range(2, args.epochs)", "1 if not config else 2",
    ],
)  # fmt: skip
def test_an_expression_has_the_value_that_python_gives_it(expression):
    variables = {
        "args": argparse.Namespace(epochs=10, mode="train", limit=None),
        "data": np.zeros((64, 3)),
        "sizes": Sizes(8, 2),
        "trainer": Trainer(),
        "count": np.int64(3),
        "config": {"rate": 0.5},
        "milestones": [10, 20],
    }
    assert evaluate(expression, **variables) == eval(expression, variables)


@pytest.mark.parametrize(
    "expression", ["thing.size + 1", "len(thing)", "thing == 1", "absent", "9 ** 9 ** 9", "1 / 0"]
)
def test_what_would_need_the_jobs_code_or_fail_is_unknown(expression):
    assert evaluate(expression, thing=Hostile()) is UNKNOWN


def test_a_method_is_followed_to_the_names_that_it_uses():
    scope = scope_for("trainer.is_due()", trainer=Trainer())
    trainer = scope.variable("trainer")
    method = trainer.attribute("is_due")
    assert (method.value.file, method.value.name) == (__file__, "Trainer.is_due")
    inside = Scope(method.variable, {"self": trainer})
    assert inside.value(cst.parse_expression("self.state['seen'] % EVERY")) == 12


def test_a_later_reading_has_what_changed():
    trainer, kept, clock = Trainer(), [], time.monotonic
    frame = sys._getframe()
    values = value_table.read(frame, ["step"])
    watcher = value_table.ChangeReader(values)
    trainer.step += 1
    kept.append(1)
    assigned_later = 4
    first = Scope(ValueTable(values).variable)
    later = Scope(ValueTable(values).at(watcher.changes(frame)).variable)
    expression = cst.parse_expression("(trainer.step, len(kept), assigned_later)")
    assert first.value(expression) == (7, 0, UNKNOWN)
    assert later.value(expression) == (8, 1, assigned_later)
    reading = cst.parse_expression("clock()")
    assert first.value(reading) < later.value(reading) <= clock()


@pytest.mark.parametrize("size", [5, 500])
def test_the_keys_of_a_dict_are_not_compared_with_a_mention(size):
    class Example:
        def __init__(self, number):
            self.number = number

        def __hash__(self):
            return self.number

        def __eq__(self, other):
            return self.number == other.number

    losses = {Example(number): 0.5 for number in range(size)}
    assert evaluate("len(losses) - 1", losses=losses) == size - 1


def test_a_mentioned_key_is_found_in_a_large_dict():
    assert evaluate("sizes['400']", sizes={str(n): n for n in range(500)}) == 400


def test_a_key_gets_its_default_only_if_the_dict_is_known_to_lack_it():
    config = {"every": 5, "limit": float("inf")}
    frame = sys._getframe()

    def value(table, key):
        return Scope(table.variable).value(cst.parse_expression(f"config.get('{key}', 0)"))

    mentions = ["every", "limit", "step"]
    values = value_table.read(frame, mentions)
    assert [value(ValueTable(values), key) for key in mentions] == [5, UNKNOWN, 0]
    full = Values(values.entries[:1], is_complete=False)
    assert value(ValueTable(full), "every") is UNKNOWN
    config["step"] = 7
    later = ValueTable(values).at(value_table.ChangeReader(values).changes(frame))
    assert value(later, "step") is UNKNOWN


def test_the_text_of_a_string_is_not_recorded():
    values = value_table.read_objects({"settings": {"password": "hunter2"}}, ["password"])
    assert "hunter" not in json.dumps(json.loads(encode(values)))
    assert ValueTable(values).variable("settings").item(Text.of("password")) == Text.of("hunter2")


@pytest.mark.parametrize(("count", "fewest_epochs"), [(2, None), (40, 0)])
def test_callbacks_that_are_too_many_to_record_may_stop_a_fit(count, fewest_epochs):
    values = value_table.read_objects({"callbacks": [Trainer() for _ in range(count)]}, [])
    assert keras_fit.write_out(ValueTable(values)).fewest_epochs == fewest_epochs
