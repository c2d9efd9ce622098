"""The comparison of a patched job's results and step time with the original's."""

import random
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT, script, slow

from tfleak.experiments.fix import results, step_time
from tfleak.experiments.fix.printed_output import split_lines
from tfleak.experiments.fix.results import Agreement, Results, compare, compare_results
from tfleak.experiments.rerun import rerun
from tfleak.recording.digests import BATCH, STEP_RESULT, Record, Snapshot
from tfleak.recording.events import Ended, Survey
from tfleak.session.commands import Command
from tfleak.session.run import Options
from tfleak.supervisor import contention

FINISHED = Ended(0, "exited", 0)
FAILED = Ended(0, "exited", 1)
STOPPED = Ended(0, "limit", 143, "SIGTERM", "steps")
KILLED = Ended(0, "oom-killed", 137, "SIGKILL")


def made(batches=(), *, output="", ended=FINISHED, variables=None, created=None, **fields):
    """Return the results of a run that drew batches with these digests."""
    ordered = [Record(BATCH, True, digest) for digest in batches]
    snapshots = []
    if variables:
        numbered = {str(number): digest for number, digest in variables.items()}
        snapshots.append(Snapshot(len(ordered), "exit", created or len(variables), numbered))
    lines = split_lines(output.encode(), is_complete=ended.end == "exited")
    others = Counter((STEP_RESULT, digest) for digest in fields.pop("others", ()))
    return Results(ended, ordered, others, snapshots, lines, **fields)


def test_the_description_counts_what_was_compared():
    run = made([1, 2, 3], output="a\nb", variables={0: 7}, others=[5, 5])
    assert compare(run, run) == results.ResultComparison(
        Agreement.SAME, "Same 3 batches, 2 step results, 1 variable and 2 lines of output."
    )


@pytest.mark.parametrize(
    ("original", "patched", "clause"),
    [
        (made([1, 2, 3]), made([1, 3, 2]), "batch 2 is the first that differs"),
        (made([1, 2, 3]), made([1, 2]), "is 3 in the first run and 2 in the second"),
        (made([1, 2, 3], ended=STOPPED), made([1, 2]), "is 3 in the first run and 2 in"),
        (made([1, 2]), made([1, 2, 3], ended=STOPPED), "is 2 in the first run and 3 in"),
        (made([1], ended=STOPPED), made([1], ended=FAILED), "the second exited with status 1"),
        (made([1]), made([1], ended=KILLED), "the second died of SIGKILL"),
        (
            made([1], ended=FAILED, uncaught="ValueError"),
            made([1], ended=FAILED, uncaught="NameError"),
            "the runs ended with different exceptions",
        ),
        (made(output="a\nsecret\n"), made(output="a\nb\n"), "line 2 of the output"),
        (made(output="a\n"), made(output="a\nb\n"), "the number of lines of output is 1"),
        (made(output="secret"), made(output="b"), "line 1 of the output"),
        (made(variables={0: 1, 1: 2}), made(variables={0: 2, 1: 1}), "2 variables differ"),
        (made(variables={0: 1, 1: 1}), made(variables={0: 2}), "1 variable differs"),
        (made(others=[1, 2]), made(others=[1, 3]), "other threads or processes differ"),
    ],
)
def test_a_difference_is_named_without_the_jobs_data(original, patched, clause):
    comparison = compare(original, patched)
    assert comparison.agreement is Agreement.DIFFERENT
    assert clause in comparison.description
    assert "secret" not in comparison.description


@pytest.mark.parametrize("ended", [STOPPED, KILLED])
def test_a_run_that_was_cut_short_is_compared_as_far_as_it_went(ended):
    original = made([1, 2], output="a\nhalf a li", ended=ended, variables={0: 8})
    patched = made([1, 2, 3], output="a\nhalf a line\n", variables={0: 9})
    expected = "Same 2 batches and 1 line of output, as far as both runs went."
    assert compare(original, patched).description == expected


def test_variables_that_a_hoisted_load_no_longer_makes_are_no_difference():
    original = made(variables={2: 5, 3: 6, 4: 5, 5: 6}, created=6)
    assert compare(original, made(variables={0: 5, 1: 6})).description == "Same 2 variables."


@pytest.mark.parametrize(
    ("original", "patched"),
    [
        (made(), made()),
        (made(output="a\n"), made(ended=STOPPED)),
        (made(range(100), ended=STOPPED), made(range(3), ended=STOPPED)),
        (made([1]), made([1], failure="TypeError")),
    ],
)
def test_too_little_evidence_is_not_agreement(original, patched):
    assert compare(original, patched).agreement is Agreement.NOTHING_COMPARED


def test_an_original_that_differs_from_itself_cannot_be_compared():
    assert compare(made([1]), made([1]), made([2])).agreement is Agreement.NOT_REPEATABLE


def timed(first, second, folder, loss="0.5", batches=(1, 2)):
    lines = [f"saving to /tmp/{folder}", f"loss={loss} in {first} s", f"loss=0.4 in {second} s"]
    return made(batches, output="\n".join(lines))


def test_only_the_words_that_vary_by_themselves_are_ignored():
    original, repeat = timed(1.1, 2.0, "abc"), timed(1.2, 2.0, "def")
    patched = timed(1.3, 1.9, "ghi")
    assert compare(original, patched).agreement is Agreement.DIFFERENT
    assert compare(original, patched, repeat).description == (
        "Same 2 batches and 3 lines of output, apart from what varies from run to run in 3 lines."
    )
    changed = timed(1.3, 1.9, "ghi", loss="0.6")
    assert compare(original, changed, repeat).agreement is Agreement.DIFFERENT


def test_output_that_varies_is_not_ignored_when_it_is_the_only_result():
    runs = [timed(seconds, 2, "abc", batches=()) for seconds in (1, 2, 3)]
    assert compare(*runs).agreement is Agreement.NOT_REPEATABLE


def test_a_line_that_is_printed_on_a_timer_is_ignored():
    runs = [made([1], output="still working\n" * times + "done 7\n") for times in (1, 3, 2)]
    assert compare(*runs).agreement is Agreement.SAME


def test_a_progress_bar_is_compared_by_its_last_state():
    def bar(redraws, timing, loss):
        drawing = "\r1/4 - ETA: 1s - loss: 9" + "\b" * 22
        last = f"\r\x1b[1m4/4\x1b[0m \x1b[1m{timing} - loss: {loss}\n"
        return made(output=drawing * redraws + last)

    original = bar(1, "2s\x1b[0m 5ms/step", 0.5)
    assert compare(original, bar(3, "0s\x1b[0m 900us/step", 0.5)).agreement is Agreement.SAME
    assert compare(original, bar(1, "2s\x1b[0m 5ms/step", 0.6)).agreement is Agreement.DIFFERENT


def progress(seconds_per_step, filling=0.0):
    times = [filling]
    for seconds in seconds_per_step:
        times.append(times[-1] + seconds)
    return step_time.Progress(list(range(1, len(times) + 1)), times, began=0.0)


def test_work_that_moves_into_later_epochs_counts():
    cached = progress([10] * 20 + [1] * 80)
    found = step_time.estimate(cached, progress([10] * 100), both_finished=True)
    assert found.ratio == pytest.approx(980 / 260)
    assert found.low > 1.5


def test_the_interval_covers_a_buffer_that_filled_before_the_first_step():
    found = step_time.estimate(progress([1] * 100, 100), progress([2] * 100), both_finished=True)
    assert (found.ratio, found.low) == pytest.approx((2, 1))


def test_the_interval_usually_holds_the_true_ratio():
    noise = random.Random(0)
    hits = 0
    for _ in range(200):
        old, new = ([mean * noise.uniform(0.5, 1.5) for _ in range(80)] for mean in (1, 1.2))
        found = step_time.estimate(progress(old), progress(new), both_finished=False)
        hits += found.low <= 1.2 <= found.high
        assert found.high - found.low < 0.8
    assert hits >= 180


def test_a_run_that_waited_for_other_programs_is_not_known_to_be_slower():
    busy = replace(progress([2] * 100), lost_share=0.5)
    found = step_time.estimate(progress([1] * 100), busy, both_finished=True)
    assert (found.low, found.ratio, found.high) == pytest.approx((1, 2, 2))


@pytest.mark.parametrize(("busy", "share"), [(20, 0.6), (12, 0.2), (10, 0)])
def test_only_waits_that_others_can_have_caused_are_lost(tmp_path, monkeypatch, busy, share):
    monkeypatch.setattr(contention, "now", iter([0, 10]).__next__)
    monkeypatch.setattr(contention, "_busy_seconds", iter([0, busy]).__next__)
    monkeypatch.setattr(contention, "_thread_times", lambda pids: {"1": (5, 3), "2": (5, 3)})
    contention.ContentionLog(tmp_path).poll([1])
    assert contention.lost_share(tmp_path, 2, 8) == pytest.approx(share)


def test_a_few_steps_give_no_ratio():
    assert step_time.estimate(progress([1] * 6), progress([1] * 6), both_finished=True) is None


def seeded_run(folder, job, python=sys.executable, **options):
    options = Options(output=folder, records_results=True, **options)
    return rerun(Command([python, str(job)], "job"), options, save_report=False)


PLAIN_JOB = """
import os, random, signal, sys, tfleak
print("numpy" in sys.modules, random.random(), list(set("abcdefgh")))
print(os.getpid(), file=sys.stderr)
random.seed(1)
print(random.random())
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("stopping", os.getpid())))
for step in range(10**9):
    tfleak.step()
    print(step)
"""


def test_a_stopped_job_is_compared_by_what_it_had_printed(tmp_path):
    job = script(tmp_path, PLAIN_JOB)
    first, second = (seeded_run(tmp_path / name, job, max_steps=20) for name in "ab")
    expected = "Same 22 lines of output, as far as both runs went."
    assert compare_results(first, second).description == expected
    assert step_time.step_time_ratio(first, first).ratio == 1
    lines = ["".join(line) for line in results.read(first).lines]
    assert lines[0].startswith("False ")
    assert lines[1] == str(random.Random(1).random())


@pytest.mark.parametrize("version", ["newest", slow("2.15"), slow("2.4"), slow("1.15")])
def test_a_job_without_seeds_repeats_itself_bit_for_bit(tmp_path, python_for, version):
    job = Path(ROOT, "tests", "jobs", "seeded_results.py")
    first, second = (seeded_run(tmp_path / name, job, python_for(version)) for name in "ab")
    comparison = compare_results(first, second)
    assert comparison.agreement is Agreement.SAME, comparison.description
    assert comparison.description.startswith("Same 11 batches, 19 step results, ")
    assert " variables and 6 lines of output." in comparison.description
    found = results.read(first)
    assert "".join(found.lines[-1]) == "distinct draws: 5"
    assert len({record.value for record in found.ordered if record.kind == BATCH}) == 11


def test_the_pause_for_a_survey_is_recorded_for_the_step_time(tmp_path):
    text = "import tfleak\nkept = []\nfor _ in range(40):\n    kept.append(bytearray(4 << 20))\n"
    run = seeded_run(tmp_path / "run", script(tmp_path, text + "    tfleak.step()\n"))
    assert sum(survey.seconds for survey in run.recording.all(Survey)) > 0
