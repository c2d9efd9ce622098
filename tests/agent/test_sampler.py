"""How often the agent samples, on a clock that the test moves."""

import threading
import time
from unittest.mock import Mock

import pytest

from tfleak.agent.sampling import movement
from tfleak.agent.sampling import sampler as module
from tfleak.recording.events import Sample

COST, STEP = 0.005, 0.02
MIB = 1 << 20


def sampler_of(monkeypatch, **probes):
    monkeypatch.setattr(module.threads, "TimerThread", Mock())
    moving = {"check_flatness": lambda _: False, "seconds_still": 0}
    probes = Mock(handlers=Mock(requests=0), **{**moving, **probes})
    settings = Mock(max_steps=None, max_rounds=None, in_block=False, may_be_stopped=False)
    status = Mock(at_step_limit=False, is_paused=False)
    journal = Mock(status=status, catch_errors=lambda function: function)
    return module.Sampler(journal, probes, settings, None)


def test_dear_samples_are_rare_except_as_a_loop_first_begins(monkeypatch):
    now, spent, phase, taken = 1.0, 0.0, None, []

    def measure(sample, *_):
        nonlocal spent
        spent += COST
        sample.phase = phase
        taken.append(sample)

    monkeypatch.setattr(module, "now", lambda: now)
    monkeypatch.setattr(module, "cpu_time", lambda: spent)
    sampler = sampler_of(monkeypatch, measure=measure)
    for _ in range(2100):  # past the steps that are sampled whatever it costs
        now += 0.001
        sampler.step(None)

    counts = []
    for phase in (None, 7, 7, 8, 7):  # noqa: B007, as measure() reads it
        taken.clear()
        for _ in range(75):
            now += STEP
            sampler.step(None)
        counts.append(len(taken))
    assert [count > 5 for count in counts] == [False, True, False, True, False], counts


def test_a_first_step_is_sampled_though_the_timer_is_in_mid_sample(monkeypatch):
    is_sampling, steps = threading.Event(), []

    def survey(sample, **_):
        if sample.at_step:
            steps.append(sample.steps)
        elif threading.current_thread() is timer:
            is_sampling.set()
            time.sleep(0.2)

    monkeypatch.setattr(module, "_WAIT_FOR_OTHER_SAMPLE", 600)
    timer = threading.Thread(target=lambda: sampler.sample(None))
    sampler = sampler_of(monkeypatch, survey=survey)
    sampler.start()
    timer.start()
    is_sampling.wait()
    for _ in range(40):
        sampler.step(None)
    timer.join()
    assert steps == list(range(1, 41))


class SimulatedJob:
    """A sampler with the real tests for movement, in a job whose clock and memory the test sets."""

    def __init__(self, monkeypatch):
        self.now, self.spent, self.lines, self.samples = 1.0, 0.0, 500 * MIB, []
        monkeypatch.setattr(module, "now", lambda: self.now)
        monkeypatch.setattr(module, "cpu_time", lambda: self.spent)
        monkeypatch.setattr(movement, "anonymous_bytes", lambda: 900 * MIB)
        self.flatness = movement.Flatness(Mock(line_bytes=lambda: self.lines))
        self.stillness = movement.Stillness()
        self.sampler = sampler_of(
            monkeypatch,
            measure=self.measure,
            check_flatness=self.flatness.check,
            check_stillness=lambda: self.stillness.check(self.lines),
        )
        self.next_tick = self.now

    def measure(self, sample, *_):
        self.spent += 0.001
        sample.anonymous, sample.line_bytes = 900 * MIB, self.lines
        self.flatness.update(sample)
        self.stillness.update(sample, 0)
        self.sampler._probes.seconds_still = self.stillness.seconds
        self.samples.append(sample)

    def run(self, seconds, leak=0, steps=True):
        """Make a step every 20 ms, with the timer's ticks between. Return the new samples."""
        first = len(self.samples)
        for _ in range(round(seconds / STEP)):
            self.now += STEP
            self.lines += leak
            if steps:
                self.sampler.step(None)
            if self.now >= self.next_tick:
                self.next_tick = self.now + self.sampler._tick()
        return self.samples[first:]


def test_still_memory_is_sampled_about_once_a_second(monkeypatch):
    job = SimulatedJob(monkeypatch)
    job.run(60)
    assert 15 <= len(job.run(20)) <= 25


@pytest.mark.parametrize("freed", [0, 400 * MIB])
def test_samples_return_when_a_leak_begins_late_even_below_an_earlier_peak(monkeypatch, freed):
    job = SimulatedJob(monkeypatch)
    job.run(5)
    job.lines -= freed
    job.run(60)
    began = job.now
    samples = job.run(5, leak=MIB)
    assert samples[0].time - began < 0.6
    assert len(samples) >= 9


def test_the_timer_samples_while_steps_pause_and_then_leaves_it_to_them(monkeypatch):
    job = SimulatedJob(monkeypatch)
    job.run(20, leak=MIB)
    in_pause = job.run(1, leak=MIB, steps=False)
    assert len(in_pause) >= 10 and not any(sample.at_step for sample in in_pause)
    assert all(sample.at_step for sample in job.run(5, leak=MIB))


@pytest.mark.parametrize("leak", [0, MIB])
def test_deferring_steps_changes_no_sample(monkeypatch, leak):
    def run(defers):
        job = SimulatedJob(monkeypatch)
        limits = {"count": 0, "until": 0}
        job.sampler._probes.deferred_calls = Mock(
            limit_steps=lambda count, seconds: limits.update(count=count, until=job.now + seconds)
        )
        deferred = 0
        for step in range(3000):
            job.now += 1 / 512
            job.lines += leak
            if step % 1000 == 500:
                job.sampler.epoch(None)
            for site in ("element", "function"):
                if defers and limits["count"] > 0 and job.now < limits["until"]:
                    limits["count"] -= 1
                    deferred += 1
                    job.sampler.deferred_step(site)
                else:
                    job.sampler.step(site)
        return [(sample.steps, sample.epochs) for sample in job.samples], deferred

    (usual, _), (with_deferring, deferred) = run(False), run(True)
    assert with_deferring == usual
    assert deferred > 4000


def seconds_still(**rise_per_sample):
    stillness = movement.Stillness()
    for number in range(101):
        sample = Sample(number, anonymous=0, line_bytes=0)
        for field, rise in rise_per_sample.items():
            setattr(sample, field, number * rise)
        stillness.update(sample, getattr(sample, "on_devices", 0))
    return stillness.seconds


@pytest.mark.parametrize("field", ["line_bytes", "anonymous", "stage_bytes", "on_devices"])
def test_slow_growth_of_any_kind_is_not_stillness(field):
    assert seconds_still() == 100
    assert seconds_still(**{field: MIB // 8}) < 8


def test_memory_that_malloc_keeps_is_growth_only_when_there_is_much_of_it():
    assert seconds_still(anonymous=MIB // 2, heap_free=MIB // 2) == 100
    assert seconds_still(anonymous=MIB, heap_free=MIB) == 0


def test_a_loop_that_only_samples_can_count_is_not_still():
    assert seconds_still(rounds=1) == 0
    assert seconds_still(rounds=1, steps=1) == 100


def test_the_timer_only_checks_still_memory_until_it_moves_or_a_handler_wakes_it(monkeypatch):
    job = SimulatedJob(monkeypatch)
    job.run(60, steps=False)
    assert 15 <= len(job.run(20, steps=False)) <= 20

    job.sampler._tick()
    taken = len(job.samples)
    job.sampler._tick()  # it comes before its time
    assert len(job.samples) == taken + 1

    began = job.now
    assert job.run(1, leak=MIB, steps=False)[0].time - began < 0.35
