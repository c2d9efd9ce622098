"""How often the agent samples, on a clock that the test moves."""

import threading
import time
from unittest.mock import Mock

from tfleak.agent.sampling import sampler as module

COST, STEP = 0.005, 0.02


def sampler_of(monkeypatch, **probes):
    monkeypatch.setattr(module.threads, "TimerThread", Mock())
    probes = Mock(check_flatness=lambda _: False, handlers=Mock(requests=0), **probes)
    settings = Mock(max_steps=None, max_rounds=None, in_block=False)
    return module.Sampler(Mock(status=Mock(at_step_limit=False)), probes, settings, None)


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
