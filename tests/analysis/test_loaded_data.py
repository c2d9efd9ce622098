"""Growth in a first pass is excused as loading only if real work follows, and is then named."""

import pytest
from madeup import Job
from support import MIB

from tfleak.recording import events as e


class Script:
    """Runs loops one after another. Line 20 keeps what the loop `collect` makes."""

    def __init__(self):
        self.job = Job()
        self.line = self.job.line(20, "results.append(model(batch))")
        self.helper = self.job.phase
        self.held = 0

    def call_helper(self, steps, makes_iterator=False):
        self.job.phase = self.helper
        self.job.epochs += makes_iterator
        for _ in range(steps):
            self.job.step(holding={self.line: self.held})

    def collect(self, mebibytes, use=None):
        self.job.begin("loop")
        for step in range(1, 101):
            self.held += mebibytes / 100
            if step in (40, 80):
                self.survey(step, use)
            self.job.step(holding={self.line: self.held})

    def survey(self, items, use):
        held, name = round(self.held * MIB), e.Reference("results", "global", "__main__")
        keeper = e.Keeper(900, name, "list", held, {str(self.line): held}, items=items, use=use)
        self.job.counts += [e.Survey(True), keeper]


@pytest.mark.parametrize("makes_iterator", [False, True])
@pytest.mark.parametrize("steps", [10, 200])
def test_a_helper_that_runs_before_and_after_a_leak_does_not_excuse_it(steps, makes_iterator):
    script = Script()
    script.call_helper(steps, makes_iterator)
    script.collect(400)
    script.call_helper(steps, makes_iterator)
    [finding] = script.job.report().findings
    assert (finding.verdict, finding.line) == ("leak", 20)


def test_a_helper_that_only_warmed_up_before_the_loading_is_the_real_work():
    script = Script()
    script.call_helper(10)
    script.collect(400)
    script.call_helper(200)
    assert script.job.report().verdict == "healthy"


def test_loaded_data_is_named_and_no_leak_is_ruled_out():
    script = Script()
    script.collect(400)
    script.call_helper(200)
    report = script.job.report()
    assert report.verdict == "healthy"
    assert "400 MiB from train.py:20 (in `results`)" in str(report.details[0])
    assert "would have shown" not in " ".join(map(str, report.details))


@pytest.mark.parametrize(
    ("header", "verdict"),
    [
        ("for logits in results:", "healthy"),
        ("for index in range(len(results)):", "healthy"),
        ("for name in other_results:", "leak"),
    ],
)
def test_a_quick_loop_afterwards_is_the_real_work_only_if_it_reads_the_data(header, verdict):
    script = Script()
    script.collect(400)
    script.job.begin("loop")
    script.job.events[-1].frame.source = header
    for _ in range(10):
        script.job.step(holding={script.line: script.held})
    assert script.job.report().verdict == verdict


def test_a_little_loaded_data_is_not_mentioned():
    script = Script()
    script.collect(10)
    script.call_helper(200)
    assert "would have shown" in str(script.job.report().details[0])


def test_what_is_never_read_is_a_leak_even_if_the_survey_at_exit_cannot_tell():
    script = Script()
    script.collect(400, use="unread")
    script.survey(100, use=None)
    script.call_helper(200)
    assert script.job.report().verdict == "leak"
