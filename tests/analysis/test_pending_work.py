"""Work that has not run yet, and jobs that can end early.

Each job is real Python, recorded by the agent's own code and then resolved.
Only its memory is made up.
"""

import dataclasses
import functools
import sys
import textwrap
import threading
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from madeup import Job
from support import MIB

from tfleak.agent.python.loops import LoopWatcher
from tfleak.analysis.diagnose import diagnose
from tfleak.recording.events import Frame, Line, Sample, SourceText
from tfleak.resolve.pipeline import resolve

PRELUDE = """\
import datetime, itertools, logging, math, sys, time, types
args = types.SimpleNamespace(debug=False, every=100, max_steps=None, export=None, verbose=True)
"""


def forecast_of(folder, text, steps, every=1, leak=0, limit=2048):
    """Run a job until its call number `steps` of `work`, with a sample at one in `every`.

    In the job, `work()` is a step and returns a loss, `heavy()` is a library's costly call, and
    `keep(mib)` is one that keeps memory. Each step also keeps `leak` MiB.
    """
    path = folder / "job.py"
    path.write_text(PRELUDE + textwrap.dedent(text))
    job = Job(limit=limit * MIB)
    journal = types.SimpleNamespace(new_id=job.new_id, catch_errors=lambda function: function)
    journal.define = journal.write = job.events.append
    watcher = LoopWatcher(journal, lambda _: None, lambda _: [])
    leaking, held, lines = job.line(1), {}, {}

    def work():
        job.steps += 1
        held[leaking] = leak * job.steps
        if job.steps % every == 0 or job.steps == steps:
            seen = Sample(0, steps=job.steps)
            states = watcher.read(seen, sys._getframe(1), list)
            job.phase = seen.phase
            rounds = {"rounds": seen.rounds, "inner_rounds": seen.inner_rounds}
            line_bytes = int(sum(held.values()) * MIB)
            job.sample(0, held, line_bytes=line_bytes, **rounds)
            job.events += [dataclasses.replace(event, time=job.time) for event in states]
        if job.steps == steps:
            raise SystemExit
        return 1 / job.steps

    def keep(mib):
        line = sys._getframe(1).f_lineno
        if line not in lines:
            lines[line] = job.new_id()
            job.events.append(Line(lines[line], [Frame(str(path), line, "<module>", "")]))
        held[lines[line]] = held.get(lines[line], 0) + mib

    errors = []

    def run():
        # The agent does not look into a partial, as it does not look into a library.
        names = {"work": work, "keep": keep, "heavy": lambda *_: True}
        names = {name: functools.partial(function) for name, function in names.items()}
        try:
            exec(compile(path.read_text(), path, "exec"), {"__name__": "job", **names})
        except BaseException as error:
            errors.append(error)

    # On a thread of its own, none of pytest's loops is around the job's.
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if not isinstance(errors[0], SystemExit):
        raise errors[0]
    assert job.steps == steps
    job.events.append(SourceText(str(path), path.read_text()))
    return diagnose(resolve(job.recording(end="limit", exit_code=143))).forecast


def line_marked(text):
    lines = (PRELUDE + textwrap.dedent(text)).splitlines()
    [number] = [n for n, line in enumerate(lines, 1) if line.endswith("# pending")]
    return number


# In each, the marked line first runs between steps 60 and 140.
LATER = {
    "remainder": """
        for step in range(5000):
            work()
            if step % 100 == 99:
                heavy()  # pending
    """,
    "divmod": """
        for step in range(5000):
            work()
            period, within = divmod(step, 100)
            if within == 99:
                heavy()  # pending
    """,
    "two flags at once": """
        for step in range(5000):
            work()
            logs, evaluates = step % 10 == 0, step % 100 == 99
            if evaluates:
                heavy()  # pending
    """,
    "not at step 0": """
        for step in range(5000):
            work()
            if step and not step % args.every:
                heavy()  # pending
    """,
    "counting from 1": """
        for step, _ in enumerate([0] * 5000, 1):
            work()
            if 0 == step % args.every:
                print(heavy())  # pending
    """,
    "one step": """
        for step in range(5000):
            work()
            if step == 100:
                snapshot = bytearray(10)  # pending
    """,
    "listed steps": """
        for step in range(5000):
            work()
            if step in {100, 3000}:
                snapshot = [0] * 200_000  # pending
    """,
    "after a warm-up": """
        for step in range(5000):
            work()
            if step < 100:
                pass
            else:
                heavy()  # pending
    """,
    "from an epoch on": """
        for epoch in range(500):
            for step in range(20):
                work()
                if epoch >= 5 and step % 10 == 0:
                    heavy()  # pending
    """,
    "every few epochs": """
        for epoch in range(500):
            for step in range(20):
                work()
            if (epoch + 1) % 5 == 0:
                heavy()  # pending
    """,
    "late in the first epoch": """
        for epoch in range(2):
            for step in range(120):
                work()
                if step == 110:
                    heavy()  # pending
    """,
    "worked out from two counters": """
        for epoch in range(500):
            for step in range(20):
                work()
                total = epoch * 20 + step + 1
                is_due = total % 100 == 0
                if is_due:
                    heavy()  # pending
    """,
    "counted by hand": """
        done = 0
        while done < 5000:
            work()
            done += 1
            if done % 100 == 0:
                heavy()  # pending
    """,
    "counted and reset": """
        since = 0
        for _ in range(5000):
            work()
            since += 1
            if since >= 100:
                since = 0
                heavy()  # pending
    """,
    "counted down": """
        wait = 100
        for _ in range(5000):
            work()
            wait -= 1
            if not wait:
                heavy()  # pending
                wait = 100
    """,
    "a moving target": """
        target = 100
        for step in range(5000):
            work()
            if step >= target:
                heavy()  # pending
                target += 100
    """,
    "a filling list": """
        replay = []
        for _ in range(5000):
            replay.append(work())
            if len(replay) > 100:
                heavy()  # pending
    """,
    "a guard clause": """
        for step in range(1, 5000):
            work()
            if step % 100:
                continue
            heavy()  # pending
    """,
    "a flag": """
        for step in range(5000):
            work()
            is_due = False
            if step % 100 == 99:
                is_due = True
            if is_due:
                heavy()  # pending
    """,
    "a conditional expression": """
        for step in range(5000):
            work()
            score = heavy() if step % 100 == 99 else None  # pending
    """,
    "a stage": """
        for step in range(5000):
            work()
            stage = "warm-up" if step < 100 else "tuning"
            if stage == "tuning":
                heavy()  # pending
    """,
    "a short circuit": """
        for step in range(1, 5000):
            work()
            step % 100 or heavy()  # pending
    """,
    "a helper": """
        EVERY = 100
        def maybe_evaluate(number, every=EVERY):
            if (number + 1) % every != 0:
                return
            heavy()  # pending
        for step in range(5000):
            work()
            maybe_evaluate(step)
    """,
    "a closure": """
        def make_hook(every):
            def hook(number):
                if number % every == every - 1:
                    heavy()  # pending
            return hook
        def main():
            hook = make_hook(100)
            for step in range(5000):
                work()
                hook(step)
        main()
    """,
    "an attribute": """
        class Trainer:
            def __init__(self):
                self.done, self.every = 0, 100
            def step(self):
                work()
                self.done += 1
                if self.done % self.every == 0:
                    self.save()  # pending
            def save(self):
                heavy()
            def run(self):
                for _ in range(5000):
                    self.step()
        Trainer().run()
    """,
    "a list of hooks": """
        class Printer:
            def after(self, step):
                print(end="")
        class Saver:
            at = 100
            def after(self, step):
                if step == self.at:
                    heavy()  # pending
        hooks = [Saver(), Printer()]
        for step in range(5000):
            work()
            for hook in hooks:
                hook.after(step)
    """,
    "a predicate": """
        class Every:
            last = 0
            def __call__(self, now):
                if now - self.last >= 100:
                    self.last = now
                    return True
                return False
        should_save = Every()
        for step in range(5000):
            work()
            if should_save(step):
                heavy()  # pending
    """,
    "a library's predicate": """
        should_save = (100).__eq__
        for step in range(5000):
            work()
            if should_save(step):
                keep(1)  # pending
    """,
    "a counter that cannot be read": """
        counter = itertools.count(1)
        for _ in range(5000):
            work()
            if next(counter) % 100 == 0:
                heavy()  # pending
    """,
    "an epoch in a function": """
        def one_epoch(epoch):
            for step in range(20):
                work()
                if epoch == 5:
                    heavy()  # pending
        for epoch in range(500):
            one_epoch(epoch)
    """,
    "the rest of an epoch": """
        for epoch in range(3):
            for step in range(100):
                work()
            heavy()  # pending
    """,
    "the rest of an epoch, in its caller": """
        def one_epoch():
            for step in range(100):
                work()
        for epoch in range(3):
            one_epoch()
            print(end="")
            score = heavy()  # pending
    """,
    "a variable left by an earlier loop": """
        for i in range(900):
            pass
        for i, _ in enumerate(iter(work, None)):
            if i == 100:
                heavy()  # pending
    """,
}


@pytest.mark.parametrize("every", [1, 7])
@pytest.mark.parametrize("name", LATER)
def test_there_is_an_answer_only_once_the_work_has_run(tmp_path, name, every):
    before = forecast_of(tmp_path, LATER[name], 58, min(every, 3))
    assert before.fits is None
    assert [work.line for work in before.pending] == [line_marked(LATER[name])]
    assert f"job.py:{line_marked(LATER[name])} has not run yet" in before.summary
    after = forecast_of(tmp_path, LATER[name], 170, every, limit=1 << 20)
    assert (after.fits, after.pending) == (True, [])


@settings(max_examples=40, deadline=None)
@given(st.integers(0, 50), st.integers(2, 150), st.integers(0, 149), st.integers(1, 9))
def test_a_periodic_branch_is_pending_exactly_until_it_has_run(
    tmp_path_factory, first, period, remainder, every
):
    remainder %= period
    text = f"""
        for step in range({first}, 5000):
            work()
            if step % {period} == {remainder}:
                heavy()
    """
    has_run = any(step % period == remainder for step in range(first, first + 99))
    forecast = forecast_of(tmp_path_factory.mktemp("job"), text, 100, every)
    assert bool(forecast.pending) != has_run


@pytest.mark.parametrize(
    ("test", "after"),
    [
        ("time.time() - last > 3600", "last = time.time()"),
        ("time.monotonic() >= deadline", "deadline += 3600"),
        ("(datetime.datetime.now() - began).total_seconds() > 3600", "pass"),
    ],
)
def test_a_branch_on_the_clock_is_pending(tmp_path, test, after):
    text = f"""
        last, deadline, began = time.time(), time.monotonic() + 3600, datetime.datetime.now()
        for step in range(10**12):
            work()
            if {test}:
                heavy()  # pending
                {after}
    """
    forecast = forecast_of(tmp_path, text, 60)
    assert (forecast.fits, [w.line for w in forecast.pending]) == (None, [line_marked(text)])


def test_a_branch_on_the_clock_has_run_once_its_timer_is_reset(tmp_path):
    text = """
        last = time.time()
        for step in range(10**12):
            work()
            last -= 100
            if time.time() - last > 3600:
                heavy()
                last = time.time()
    """
    assert forecast_of(tmp_path, text, 30).fits is None
    assert forecast_of(tmp_path, text, 60).fits is True


def test_a_counter_and_a_clock_are_followed_in_a_loop_that_mentions_many_names(tmp_path):
    names = ", ".join(f"args.option_{number}" for number in range(300))
    text = f"""
        state = types.SimpleNamespace(done=0, saved=time.time())
        for step in range(5000):
            work()
            if args.debug: print({names})
            state.done += 1
            state.saved -= 100
            if state.done % 50 == 0:
                heavy()
            if time.time() - state.saved > 3600:
                heavy()
                state.saved = time.time()
    """
    assert len(forecast_of(tmp_path, text, 30).pending) == 2
    assert forecast_of(tmp_path, text, 60).pending == []


@pytest.mark.parametrize(
    "body",
    [
        "try:\n    loss = 1\nexcept MemoryError:\n    heavy()",
        "if not math.isfinite(loss):\n    heavy(step)\n    raise FloatingPointError",
        "if step % 1000 == 999 and math.isnan(loss):\n    heavy()",
        "if step > 1000 and loss > 100:\n    heavy()\n    sys.exit(1)",
        "if loss > 1e6:\n    heavy()",
        "if loss < 1e-3:\n    heavy()",
        "if loss > 100:\n    failures += 1\nif failures > 10:\n    heavy()",
        "if loss > 100:\n    failures += 1\n    if failures % 1000 == 999:\n        heavy()",
        "total += loss\nif total / (step + 1) < 1e-3:\n    heavy()",
        "began = time.time()\ntook = time.time() - began\nif took > 100:\n    heavy()",
        "if args.debug:\n    heavy()",
        "if args.debug and step % 1000 == 999:\n    heavy()",
        "if args.export is not None:\n    if step == 1000:\n        heavy()",
        "if step % 1000 == 999:\n    print(f'{step}: {float(loss):.3f}', '-' * 80)",
        "if step % 1000 == 999:\n    logging.getLogger('a').info('%d', step)",
        "if step % 1000 == 999:\n    report(step)",
        "if step % 1000 == 999:\n    losses.append(round(loss, 3))\n    losses.clear()",
        "if step % 1000 == 0:\n    heavy()",  # it ran at step 0
        "if step == 100_000:\n    heavy()",  # the job ends before that
        "if step < 10:\n    heavy()",
    ],
)
def test_other_branches_do_not_block_the_answer(tmp_path, body):
    text = (
        "def report(step):\n    print('step', step, flush=True)\n"
        "failures, total, losses = 0, 0, []\n"
        f"for step in range(5000):\n    loss = work()\n{textwrap.indent(body, '    ')}\n"
    )
    forecast = forecast_of(tmp_path, text, 60, every=3)
    assert (forecast.fits, forecast.pending, forecast.can_end_early) == (True, [], False)


@pytest.mark.parametrize(
    ("after", "name"),
    [
        ("model.evaluate()", "`evaluate`"),
        ("model.save('model.keras')", "the checkpoint"),
        ("if args.verbose: scores = heavy()", "the call"),
        ("if losses: heavy(losses)", "the call"),
        ("for batch in range(9): heavy()", "the loop"),
        ("print('done', sum(losses) / len(losses))", None),
        ("if args.export: model.save(args.export)", None),
        ("report()", None),
    ],
)
def test_only_costly_work_after_the_loop_blocks_the_answer(tmp_path, after, name):
    text = f"""
        def report():
            logging.info("done")
        def main(model=None):
            losses = []
            for step in range(5000):
                losses += [work()]
            {after}  # pending
        main()
    """
    forecast = forecast_of(tmp_path, text, 60)
    assert forecast.fits is (None if name else True)
    assert not name or f"{name} at job.py:{line_marked(text)} has not run" in forecast.summary


def test_what_is_known_is_still_forecast_and_can_exceed_the_limit(tmp_path):
    roomy = forecast_of(tmp_path, LATER["remainder"], 60, leak=1, limit=16384)
    assert roomy.fits is None
    assert roomy.peak_host_bytes == pytest.approx(5300 * MIB, rel=0.05)
    assert roomy.pending[0].due_in_seconds == pytest.approx(4, abs=0.3)
    assert forecast_of(tmp_path, LATER["remainder"], 60, leak=1).fits is False


@pytest.mark.parametrize(("limit", "fits"), [(1024, None), (4096, True)])
def test_work_that_ran_once_may_keep_as_much_each_time(tmp_path, limit, fits):
    text = """
        for step in range(5000):
            if step % 500 == 0:
                keep(200)
            work()
    """
    forecast = forecast_of(tmp_path, text, 60, limit=limit)
    assert forecast.fits is fits
    assert fits or "has run only once, and may keep 200 MiB more each time" in forecast.summary


@pytest.mark.parametrize(("limit", "fits"), [(1024, None), (2048, True)])
def test_work_that_ran_only_at_the_start_may_come_again_on_top_of_a_leak(tmp_path, limit, fits):
    text = """
        for step in range(5000):
            if step % 4000 == 0:
                keep(400); work(); keep(-400)
            work()
    """
    forecast = forecast_of(tmp_path, text, 200, leak=0.1, limit=limit)
    assert forecast.fits is fits
    assert fits or "may need 400 MiB again on top of the growth" in forecast.summary


@pytest.mark.parametrize("steps", [130, 230, 330, 430, 630, 1030])
def test_periodic_work_that_keeps_too_much_is_never_said_to_fit(tmp_path, steps):
    text = """
        for step in range(5000):
            work()
            if step % 100 == 99:
                keep(50)
    """
    assert forecast_of(tmp_path, text, steps, every=5).fits is not True


def leaking_loop(header, body):
    return (
        "def check(loss):\n    if loss < 1e-9:\n        sys.exit()\n"
        "class Stopper:\n    stop = False\n"
        "    def __call__(self, loss):\n        self.stop = loss < 1e-9\n"
        "step, waited, best, loss, stopper = 0, 0, 9, 1, Stopper()\n"
        f"{header}\n    loss = work()\n{textwrap.indent(body, '    ')}\n"
    )


COUNTED = "for step in range(5000):"


@pytest.mark.parametrize(
    ("header", "body"),
    [
        (COUNTED, "if loss < 1e-9:\n    break"),
        (COUNTED, "if step >= 100 and loss < 1e-9:\n    break"),
        (COUNTED, "if loss > best:\n    waited += 1\nif waited >= 5:\n    break"),
        (COUNTED, "waited += 1\nif loss < best:\n    waited = 0\nif waited >= 5:\n    break"),
        (COUNTED, "stopper(loss)\nif stopper.stop:\n    break"),
        (COUNTED, "check(loss)"),
        (COUNTED, "try:\n    heavy()\nexcept StopIteration:\n    break"),
        ("while step < 5000 and loss > 1e-9:", "step += 1"),
    ],
)
def test_a_job_that_can_end_early_is_told_when_it_would_reach_the_limit(tmp_path, header, body):
    forecast = forecast_of(tmp_path, leaking_loop(header, body), 60, leak=1)
    assert (forecast.fits, forecast.can_end_early) == (None, True)
    assert forecast.limit_reached_at_step == pytest.approx(2048 - 300, rel=0.05)
    assert "can end early" in forecast.summary and "near step" in forecast.summary
    assert forecast_of(tmp_path, leaking_loop(header, body), 60, leak=1, limit=16384).fits is True


@pytest.mark.parametrize(
    ("header", "body"),
    [
        (COUNTED, "if math.isnan(loss):\n    break"),
        (COUNTED, "if args.debug:\n    break"),
        (COUNTED, "if args.max_steps and step >= args.max_steps:\n    break"),
        (COUNTED, "if loss > 100:\n    raise ValueError(loss)"),
        (COUNTED, "try:\n    heavy()\nexcept KeyboardInterrupt:\n    break"),
        (COUNTED, "for _ in range(3):\n    if loss < 1:\n        break"),
        ("while True:", "step += 1\nif step >= 5000:\n    break"),
    ],
)
def test_a_planned_or_failing_exit_is_no_early_end(tmp_path, header, body):
    forecast = forecast_of(tmp_path, leaking_loop(header, body), 60, leak=1)
    assert (forecast.fits, forecast.can_end_early) == (False, False)


@pytest.mark.parametrize(("steps_in_an_epoch", "fits"), [(1000, None), (3000, False)])
def test_a_limit_that_comes_before_the_first_chance_to_stop(tmp_path, steps_in_an_epoch, fits):
    text = f"""
        def train():
            for epoch in range(10):
                for step in range({steps_in_an_epoch}):
                    loss = work()
                if loss < 1e-9:
                    return
        train()
    """
    assert forecast_of(tmp_path, text, 60, leak=1).fits is fits
