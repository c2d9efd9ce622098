import contextlib
import runpy
import signal
import sys
import traceback

import pytest
from support import script

from tfleak.agent.journal import Journal
from tfleak.agent.python import variables
from tfleak.agent.sampling.sampler import RepetitionCounter
from tfleak.agent.tensorflow import hooks
from tfleak.recording.events import Note
from tfleak.recording.reader import read_recording


class Countdown:
    def __init__(self, left=3):
        self.left = left

    def __iter__(self):
        return self

    def __next__(self):
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return [frame.name for frame in traceback.extract_stack()], sys._getframe().f_lineno

    def __call__(self, label):
        """Says who called."""
        return label, [frame.name for frame in traceback.extract_stack()]


def test_hooked_calls_are_counted_and_add_no_frame():
    plain = next(Countdown()), Countdown()("first"), Countdown.__call__.__code__
    drawn, labels = [], []
    with contextlib.ExitStack() as stack, hooks.undone_by(stack):
        hooks.after_call(Countdown, "__next__", drawn.append)
        hooks.before_call(Countdown, "__call__", lambda _, label: labels.append(label), "label")
        assert (next(Countdown()), Countdown()("first")) == plain[:2]
        assert len(list(Countdown())) == 3
    Countdown()("too late")
    assert (len(drawn), labels, Countdown.__call__.__code__) == (4, ["first"], plain[2])


@pytest.mark.parametrize("now", ["", "class Job:\n    def run(self):\n        return other\n"])
def test_a_method_whose_source_has_changed_is_left_alone(tmp_path, now):
    path = script(tmp_path, "class Job:\n    def run(self):\n        return 1\n")
    job = runpy.run_path(path)["Job"]
    path.write_text(now)
    with pytest.raises(ValueError, match=r"has changed|cannot be read"):
        hooks.before_call(job, "run", print)
    assert job().run() == 1


def test_an_error_in_the_agent_becomes_one_note(tmp_path):
    def divide():
        return 1 / 0

    guarded = Journal(str(tmp_path)).catch_errors(divide)
    assert [guarded(), guarded()] == [None, None]
    [note] = read_recording(str(tmp_path)).all(Note)
    assert "divide" in note.text and note.detail.startswith("ZeroDivisionError")


def test_what_the_jobs_signal_handler_raises_inside_the_agent_reaches_the_job(tmp_path):
    def time_is_up(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, time_is_up)
    try:
        with pytest.raises(TimeoutError):
            Journal(str(tmp_path)).catch_errors(signal.raise_signal)(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_reading_a_variable_keeps_nothing_alive():
    thing = object()
    before = sys.getrefcount(thing)
    assert variables.read(sys._getframe(), "before") == before
    assert variables.read_all(sys._getframe())["thing"] is thing
    assert sys.getrefcount(thing) == before


@pytest.mark.parametrize(("calls", "count"), [("AAAA", 4), ("ABABAB", 3), ("ABCABC|DEDE", 4)])
def test_sites_that_take_turns_make_one_step(calls, count):
    counter, steps = RepetitionCounter(), 0
    for site in calls:
        if site == "|":
            counter.end_repetition()
        else:
            steps += counter.begins_repetition(site)
    assert steps == count
