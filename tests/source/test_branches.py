"""What a loop's source and values say about the work that it has yet to do.

tests/analysis/test_pending_work.py follows such loops all the way to a forecast.
"""

import functools
import sys
import textwrap

import libcst as cst
import numpy as np
import pytest

from tfleak.agent.python import loop_progress, value_table
from tfleak.source import branches, keras_fit, reachable
from tfleak.source.evaluate import ValueTable
from tfleak.source.index import Sources


class Job:
    """A script that has run as far as its call of `record()`, where its values are read."""

    def __init__(self, folder, text, mentions=None):
        path, text = str(folder / "job.py"), textwrap.dedent(text)
        self.sources = Sources({path: text})
        self.file = self.sources.file(path)

        def record():
            frame = sys._getframe(1)
            values = value_table.read(frame, mentions or value_table.mentions_in(frame.f_code))
            self.table, self.line = ValueTable(values), frame.f_lineno
            raise SystemExit

        # A partial is not followed, as a library's function is not.
        names = {"__name__": "job", "np": np, "record": functools.partial(record)}
        with pytest.raises(SystemExit):
            exec(compile(text, path, "exec"), names)

    def read_loop(self):
        loop = self.file.nodes_at(self.line, cst.For)[0]
        return branches.read_loop(self.sources, self.table, self.file, loop)

    def later_work(self):
        line = self.file.first_line(self.file.nodes_at(self.line, cst.For)[0])
        running, following, _ = reachable.statements_around(self.file, line, None)
        found = branches.find_work(self.sources, self.table, self.file, running, following)
        return {kind: self.file.text_of_line(site.first) for kind, site in found.items()}

    def describe(self, branch):
        """Return a branch's kind and its alternatives, each written with the recorded numbers."""
        alternatives = []
        for comparisons in branch.alternatives:
            alternatives.append(" and ".join(map(self._written, comparisons)))
        return branch.kind, alternatives

    def _written(self, comparison):
        period = f"% {comparison.period.number(self.table)} " if comparison.period else ""
        return f"{period}{comparison.sign} {comparison.limit.number(self.table)}"


def branches_of(folder, set_up, body):
    loop = "for step in range(5000):\n    record()\n" + textwrap.indent(body, "    ")
    job = Job(folder, f"{textwrap.dedent(set_up)}\n{loop}\n")
    return [job.describe(branch) for branch in job.read_loop().branches]


@pytest.mark.parametrize(
    "container",
    ["[300, 100]", "{300, 100}", "{300: 'a', 100: 'b'}", "range(100, 301, 200)"],
)
def test_a_branch_on_listed_steps_has_an_alternative_for_each(tmp_path, container):
    found = branches_of(tmp_path, f"STEPS = {container}", "if step in STEPS: model.predict()")
    assert found == [("predict", ["== 100", "== 300"])]


def test_only_the_first_steps_of_a_long_list_are_followed(tmp_path):
    set_up = "STEPS = list(range(500, 0, -1))"
    [(_, alternatives)] = branches_of(tmp_path, set_up, "if step in STEPS: heavy()")
    assert alternatives == [f"== {step}" for step in range(1, 17)]


SAVER = """
    EVERY = 50
    class Saver:
        def method(self, number, *, every=EVERY):
            if number % every == 0: model.save()
        @staticmethod
        def static(number, every=EVERY):
            if number % every == 0: model.save()
        @classmethod
        def of_class(cls, number):
            if number % cls.period == 0: model.save()
        period = 50
    saver = Saver()
    bound = saver.method
    due = lambda number: number % 50 == 0
"""


@pytest.mark.parametrize(
    "call",
    [
        "saver.method(step)",
        "saver.method(number=step + 1, every=25 * 2)",
        "Saver.method(saver, step)",
        "saver.static(step)",
        "Saver.of_class(step)",
        "bound(step)",
        "if due(step): model.save()",
    ],
)
def test_each_kind_of_callable_is_followed(tmp_path, call):
    assert branches_of(tmp_path, SAVER, call) == [("checkpoint", ["% 50 == 0"])]


def test_a_decorated_function_at_the_start_of_a_block_is_followed(tmp_path):
    set_up = """
        import functools
        def logged(function):
            @functools.wraps(function)
            def wrapper(number):
                return function(number)
            return wrapper
        class Saver:
            @staticmethod
            @logged
            def save_if_due(number):
                if number % 50 == 0: model.save()
    """
    assert branches_of(tmp_path, set_up, "Saver.save_if_due(step)") == [
        ("checkpoint", ["% 50 == 0"])
    ]


def test_an_elif_needs_the_earlier_tests_to_fail(tmp_path):
    body = "if step < 10:\n    pass\nelif 20 <= step < 30:\n    heavy()"
    assert branches_of(tmp_path, "", body) == [("call", [">= 10 and >= 20 and < 30"])]


@pytest.mark.parametrize(
    ("statement", "is_costly"),
    [
        ("kept.append(large[0])", True),
        ("kept.append(small)", False),
        ("product = large * 2", True),
        ("print(large * 2)", False),
        ("blob = b'x' * size", True),
        ("line = '-' * size", False),
        ("squares = [n * n for n in range(10**6)]", True),
        ("noise = np.random.randint(0, 9)", False),
        ("noise = np.random.randint(0, 9, size=9)", True),
    ],
)
def test_what_counts_as_costly(tmp_path, statement, is_costly):
    set_up = "kept, small, large = [], np.zeros(9), np.zeros((100, 100))"
    assert bool(branches_of(tmp_path, set_up, f"if step == 9: {statement}")) == is_costly


def test_recursion_and_long_chains_of_names_end(tmp_path):
    set_up = "def due(number): return due(number + 1) or due(number + 2)"
    chain = "".join(f"v{n + 1} = v{n} + v{n}\n" for n in range(60))
    body = f"v0 = step\n{chain}if v60 % 7 == 0 or due(step): heavy()"
    assert branches_of(tmp_path, set_up, body)[0][0] == "call"


def test_later_work_follows_the_loop_through_its_enclosing_blocks(tmp_path):
    text = """
        from unittest.mock import Mock
        model = Mock()
        try:
            if True:
                for step in range(9):
                    record()
            else:
                model.fit()
        except OSError:
            model.predict()
        finally:
            model.save()
        def finish():
            model.evaluate()
        def unused():
            model.predict()
        finish()
    """
    assert Job(tmp_path, text).later_work() == {
        "checkpoint": "model.save()",
        "evaluate": "finish()",
    }


# Stand-ins for Keras, with the names that it uses. Code with no file is not the user's.
KERAS = """
class Callback:
    def on_epoch_end(self, epoch, logs=None): pass
class EarlyStopping(Callback):
    patience, start_from_epoch, restore_best_weights = 5, 2, False
    def on_epoch_end(self, epoch, logs=None): pass
class ModelCheckpoint(Callback):
    def __init__(self, save_freq): self.save_freq = save_freq
class Uploader(Callback):
    def on_epoch_end(self, epoch, logs=None): pass
class CallbackList:
    def __init__(self, callbacks): self.callbacks = callbacks
def fit(callbacks, validation_data=None, validation_freq=1, initial_epoch=0, epochs=100):
    callbacks, epoch, step = CallbackList(callbacks), 0, 0
    record()
"""
CALLBACKS = f"""
exec(compile({KERAS!r}, "<keras>", "exec"))
class Stopper(Callback):
    def on_epoch_end(self, epoch, logs=None):
        if logs["loss"] < 0.1: self.model.stop_training = True
class Sampler(Callback):
    every = 4
    def on_epoch_end(self, epoch, logs=None):
        if epoch % self.every == 0: self.model.predict()
    def on_train_end(self, logs=None):
        self.model.save()
"""


def read_fit(folder, arguments):
    job = Job(folder, f"{CALLBACKS}fit({arguments})", loop_progress.KERAS_MENTIONS)
    fit = keras_fit.write_out(job.table)
    return job, fit, branches.read_loop(job.sources, job.table, fit.file, fit.loop)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("[Callback(), EarlyStopping()]", []),
        ("[], [1], 3", [("validation", [">= 0 and % 3 == 0"])]),
        ("[], [1], [2, 5]", [("validation", [">= 0 and == 2", ">= 0 and == 5"])]),
        ("[ModelCheckpoint('epoch')]", [("checkpoint", [">= 0"])]),
        ("[ModelCheckpoint(70)]", [("checkpoint", ["% 70 == 0"])]),
        ("[Uploader()]", [("callback", [">= 0"])]),
        ("[Sampler()]", [("predict", [">= 0 and % 4 == 0"])]),
    ],
)
def test_the_branches_of_a_fit(tmp_path, arguments, expected):
    job, _, reading = read_fit(tmp_path, arguments)
    assert [job.describe(branch) for branch in reading.branches] == expected


@pytest.mark.parametrize(
    ("callback", "fewest_epochs", "is_stopped_by_user"),
    [("Callback", None, False), ("EarlyStopping", 7, False), ("Stopper", 0, True)],
)
def test_what_can_stop_a_fit(tmp_path, callback, fewest_epochs, is_stopped_by_user):
    _, fit, reading = read_fit(tmp_path, f"[{callback}()]")
    assert (fit.fewest_epochs, bool(reading.may_stop_early)) == (fewest_epochs, is_stopped_by_user)


def test_a_callbacks_work_at_the_end_of_training_is_found(tmp_path):
    job, fit, _ = read_fit(tmp_path, "[Sampler()]")
    found = branches.find_work(job.sources, job.table, fit.file, [fit.loop], fit.after_training)
    assert list(found) == ["checkpoint"]
