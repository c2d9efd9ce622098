"""A loop's progress, as `resolve` works it out from what the agent's own code records."""

import functools
import itertools
import sys
import textwrap
import threading

import pytest

from tfleak.agent.journal import Journal
from tfleak.agent.python.loops import LoopWatcher
from tfleak.recording import parts, thinning
from tfleak.recording.events import Branch, Loop, Note, Phase, Sample
from tfleak.recording.events.raw import FrameValues
from tfleak.recording.reader import read_recording
from tfleak.resolve.pipeline import resolve
from tfleak.source import branches

PRELUDE = """\
import itertools, math, types
from tqdm import tqdm
args = types.SimpleNamespace(epochs=5, limit=None, most=50)
"""


def record(folder, text, steps, first_sampled=1):
    """Run a job until its call number `steps` of `work()`, with a sample at each call."""
    path = folder / "job.py"
    path.write_text(PRELUDE + textwrap.dedent(text))
    (folder / "recording").mkdir()
    journal = Journal(str(folder / "recording"))
    watcher = LoopWatcher(journal, lambda _: None, lambda _: [])
    numbers = itertools.count(1)

    def work():
        step = next(numbers)
        if step >= first_sampled:
            sample = Sample(float(step), steps=step)
            journal.write(sample, *watcher.read(sample, sys._getframe(1), list))
        if step == steps:
            raise SystemExit

    def run():
        with pytest.raises(SystemExit):
            names = {"__name__": "job", "work": functools.partial(work)}
            names["as_if_forked"] = journal.forget_parent
            exec(compile(path.read_text(), path, "exec"), names)

    # On a thread of its own, none of pytest's loops is around the job's.
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    journal.close()
    return folder / "recording"


def resolved(folder):
    [stream] = resolve(read_recording(str(folder))).agents
    assert stream.all(Note) == []
    return stream


def progress(sample):
    return [(done, planned) for _, done, planned in sample.loops]


# Each loop, and its finished and planned iterations during the seventh call of `work`.
CASES = {
    "stepped range": ("data = [0] * 100\nfor i in range(20, len(data), 4): work()", [(6, 20)]),
    "nested": (
        """
        sizes = {"examples": 25, "batch": 10}
        for epoch in range(1, args.epochs + 1):
            for step in range(math.ceil(sizes["examples"] / sizes["batch"])):
                work()
        """,
        [(2, 5), (0, 3)],
    ),
    "an argument that differs between calls": (
        """
        def epoch(batches):
            for number, batch in enumerate(batches, start=1):
                work()
        for size in (4, 9):
            epoch([None] * size)
        """,
        [(1, 2), (2, 9)],
    ),
    "a variable that at first has another's object": (
        """
        def main():
            train, test = (types.SimpleNamespace(data=[0] * size) for size in (4, 9))
            for number, split in enumerate((train, test)):
                for step in range(len(split.data)):
                    work()
        main()
        """,
        [(1, 2), (2, 9)],
    ),
    "a key in a variable": (
        """
        steps = {"train": 4, "test": 9}
        for split in ["train", "test"]:
            for step in range(steps[split]):
                work()
        """,
        [(1, 2), (2, 9)],
    ),
    "strings": ("for part in ('a', 'b', 'c'):\n  for i in range(3): work()", [(2, 3), (0, 3)]),
    "objects": (
        "def f(rows):\n  for row in rows: work()\nf([object() for _ in range(90)])",
        [(6, 90)],
    ),
    "one object many times": ("rows = [len] * 90\nfor row in rows: work()", [(None, 90)]),
    "keys": (
        "table = {str(n): n for n in range(40)}\nfor k, v in table.items(): work()",
        [(6, 40)],
    ),
    "another order": ("rows = list(range(40))\nfor row in reversed(rows): work()", [(None, 40)]),
    "zip": ("rows = [0] * 30\nfor i, row in zip(range(50), rows): work()", [(6, 30)]),
    "generator": ("for x in (n for n in range(50)): work()", [(None, None)]),
    # With no iterable to count, the counter itself is taken for the finished iterations.
    "while": ("args.step = 1\nwhile args.step <= 20:\n  work()\n  args.step += 1", [(7, 21)]),
    "break": ("for n in itertools.count(1):\n  work()\n  if n == 30: break", [(6, 29)]),
    "guarded break": (
        "for n in range(900):\n  work()\n  if args.most and n >= args.most: break",
        [(6, 50)],
    ),
    "break that is off": (
        "for n in range(900):\n  work()\n  if args.limit and n >= args.limit: break",
        [(6, 900)],
    ),
    "count under a test": (
        "bad = 0\nwhile bad < 3:\n  if work():\n    bad += 1",
        [(None, None)],
    ),
    "bar over a generator": (
        "for x in tqdm((n for n in range(70)), total=70, disable=True): work()",
        [(None, 70)],
    ),
    "a new bar in each epoch": (
        """
        for epoch in range(4):
            bar = tqdm([object() for _ in range(4 + epoch)], disable=True)
            for batch in bar:
                work()
        """,
        [(1, 4), (2, 5)],
    ),
    "a bar that is updated": (
        "bar = tqdm(total=80, mininterval=0)\nwhile True:\n  work()\n  bar.update()",
        [(6, 80)],
    ),
    "a counter among many numbers": (
        f"""
        wide = types.SimpleNamespace(**{{f"a{{n}}": n for n in range(300)}})
        def unused(): return {", ".join(f"wide.a{n}" for n in range(300))}
        args.state = types.SimpleNamespace(step=0)
        while unused and wide and args.state.step < 60:
            work()
            args.state.step += 1
        """,
        [(6, 60)],
    ),
}


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_finished_and_planned_iterations(tmp_path, text, expected):
    assert progress(resolved(record(tmp_path, text, 7)).last(Sample)) == expected


def test_a_loops_events_have_what_its_source_says(tmp_path):
    text = """
        step, rows, total = 0, [], 0
        while (
            step < args.most and rows is not None
        ):
            work()
            rows.clear()
            batch, total = [step], total
            total = total + 1
            step += 1
    """
    stream = resolved(record(tmp_path, text, 3))
    [loop], [phase] = stream.all(Loop), stream.all(Phase)
    assert (loop.frame.line, loop.frame.source) == (6, "while (")
    assert (loop.resets, loop.may_stop_early) == (["batch", "rows"], True)
    assert (phase.frame.line, phase.variable, phase.planned) == (6, "step", 50)


def test_statements_after_a_loop_that_are_too_many_to_read_are_pending(tmp_path):
    hundred_lines = "size = (1" + "\n" * 99 + ")\n"
    text = "for step in range(9): work()\n" + hundred_lines * 12
    [loop] = resolved(record(tmp_path, text, 3)).all(Loop)
    assert [(work.kind, work.frame.line) for work in loop.followed_by] == [("call", 1005)]


@pytest.mark.parametrize("assignment", ["self.step = number", "self.count(number)"])
def test_an_attribute_that_the_loop_is_the_first_to_set_is_read(tmp_path, assignment):
    text = f"""
        class Trainer:
            def count(self, number):
                self.step = number
            def train(self):
                for number in range(900):
                    work()
                    {assignment}
                    if self.step % 100 == 99:
                        model.save()
        Trainer().train()
    """
    [[_, *numbers]] = resolved(record(tmp_path, text, 7)).last(Sample).counters
    assert numbers == [5, 99, 100]


def test_a_main_loop_has_a_plan_after_many_loops_with_large_tables(tmp_path):
    set_up = "cube = [[[0] * 20 for _ in range(20)] for _ in range(5)]\n"
    set_up += "for _ in range(1): work(); cube\n" * 15
    text = set_up + "for epoch in range(args.epochs): work()"
    assert progress(resolved(record(tmp_path, text, 17)).last(Sample)) == [(1, 5)]


def test_a_loop_whose_work_could_not_be_read_has_pending_work(tmp_path, monkeypatch):
    monkeypatch.setattr(branches, "read_loop", None)
    folder = record(tmp_path, "for step in range(9): work()", 3)
    [stream] = resolve(read_recording(str(folder))).agents
    assert "failed in add_pending_work" in stream.last(Note).text
    assert [work.kind for work in stream.last(Loop).followed_by] == ["call"]


def test_a_forked_process_uses_the_tables_of_its_parent(tmp_path):
    text = """
        for step in range(args.most):
            work()
            if step == 2:
                as_if_forked()
            if step % 10 == 9:
                model.save()
    """
    recording = read_recording(str(record(tmp_path, text, 7)))
    parent, child = recording.agents
    assert parent.all(FrameValues) and not child.all(FrameValues)
    resolve(recording)
    assert progress(child.last(Sample)) == [(6, 50)]
    assert [branch.kind for branch in child.all(Branch)] == ["call", "checkpoint"]
    assert child.all(Branch) == parent.all(Branch)


def test_iterations_before_the_first_sample_are_counted(tmp_path):
    text = "for epoch in range(9):\n  for step in range(10): work()"
    samples = resolved(record(tmp_path, text, 36, first_sampled=34)).all(Sample)
    assert [(s.rounds, s.inner_rounds) for s in samples] == [(4, 4), (4, 5), (4, 6)]


def test_the_samples_of_a_thinned_stream_keep_their_own_progress(tmp_path):
    text = "for step in range(300): work()\nwork(); work()\nfor again in range(5000): work()"
    folder = record(tmp_path, text, 1500)
    [(stem, numbers)] = parts.list_streams(str(folder)).items()
    thinning.thin(stem, [number for number in numbers if number], 10_000)
    samples = resolved(folder).all(Sample)
    assert 30 < len(samples) < 200
    for sample in samples:
        if sample.steps <= 300:
            assert progress(sample) == [(sample.steps - 1, 300)]
        elif sample.steps <= 302:
            assert sample.loops is None
        else:
            assert progress(sample) == [(sample.steps - 303, 5000)]
