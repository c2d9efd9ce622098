import signal
import sys
import traceback

import pytest

from tfleak.agent.journal import Journal
from tfleak.agent.python import frames
from tfleak.agent.sampling.steps import Rhythm
from tfleak.agent.tensorflow import hooks
from tfleak.recording.events import Note
from tfleak.recording.reader import read_recording


def test_hooked_calls_are_counted_and_add_no_frame():
    class Countdown:
        left = 3

        def __iter__(self):
            return self

        def __next__(self):
            self.left -= 1
            if self.left < 0:
                raise StopIteration
            return [frame.name for frame in traceback.extract_stack()]

        def __call__(self):
            return [frame.name for frame in traceback.extract_stack()]

    plain = next(Countdown()), Countdown()()
    drawn, called = [], []
    hooks.after_next(Countdown, drawn.append)
    hooks.before_call(Countdown, "__call__", called.append)
    assert (next(Countdown()), Countdown()()) == plain
    assert len(list(Countdown())) == 3
    assert (len(drawn), len(called)) == (4, 1)


def test_an_error_in_the_agent_becomes_one_note(tmp_path):
    def divide():
        return 1 / 0

    guarded = Journal(str(tmp_path)).guard(divide)
    assert [guarded(), guarded()] == [None, None]
    [note] = read_recording(str(tmp_path)).all(Note)
    assert "divide" in note.text and note.detail.startswith("ZeroDivisionError")


def test_what_the_jobs_signal_handler_raises_inside_the_agent_reaches_the_job(tmp_path):
    def time_is_up(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, time_is_up)
    try:
        with pytest.raises(TimeoutError):
            Journal(str(tmp_path)).guard(signal.raise_signal)(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_reading_a_variable_keeps_nothing_alive():
    thing = object()
    before = sys.getrefcount(thing)
    frames.local(sys._getframe(), "before")
    assert sys.getrefcount(thing) == before


@pytest.mark.parametrize(("calls", "count"), [("AAAA", 4), ("ABABAB", 3), ("ABCABC|DEDE", 4)])
def test_sites_that_take_turns_make_one_step(calls, count):
    rhythm, steps = Rhythm(), 0
    for site in calls:
        if site == "|":
            rhythm.close()
        else:
            steps += rhythm.begins_repetition(site)
    assert steps == count
