"""Each threshold has a job just short of it and one just past it, and they are judged apart."""

import dataclasses
import math

import pytest
from madeup import GIB, Job, frame
from support import MIB

from tfleak.analysis.diagnose import diagnose
from tfleak.analysis.policy import DEFAULT, FROM_OUTSIDE, Policy
from tfleak.recording import events as e

SIDES = {}


def sides(*expected):
    """Pairs of a value for the job, and what its report should then say."""

    def register(job):
        SIDES[job.__name__] = job, expected
        return job

    return register


def one_line(mebibytes, **ending):
    job = Job()
    line = job.line(20)
    for held in mebibytes:
        job.step(holding={line: held})
    return job.report(**ending)


def kinds(job):
    return [finding.kind for finding in job.report().findings]


@sides((15.5, "inconclusive"), (16.5, "leak"))
def least_leak(mib):
    return one_line(mib * step / 100 for step in range(101)).verdict


@sides((3.8, "healthy"), (4.2, "inconclusive"))
def least_noticeable(mib):
    return least_leak(mib)


@sides((74, "healthy"), (76, "retained"))
def least_retained(mib):
    job = Job()
    shuffle = job.stage("shuffle", "Shuffle", job.source(), kib=1024, buffer_size=mib)
    for _ in range(20):
        job.step(holding={shuffle: mib})
    return diagnose(job.recording(), DEFAULT).verdict


def with_slack(free, other):
    job = Job()
    for _ in range(20):
        job.step(other, free=free)
    return job.report().verdict


@sides((145, "healthy"), (155, "allocator"))
def least_slack(mib):
    return with_slack(mib, 0)


@sides((0.24, "healthy"), (0.26, "allocator"))
def slack_share(share):
    return with_slack(2000 * share, 2000 * (1 - share) - 300)


@sides((0.65, "healthy"), (0.69, "allocator"))
def idle_gpu_share(share):
    job = Job()
    live = round(GIB * (1 - share))
    for _ in range(20):
        job.counts.append(e.Pool("GPU:0", live, live, GIB, 15 * GIB))
        job.step()
    return job.report().verdict


@sides((95, "retained"), (105, "leak"))
def nominal_ceiling(times):
    job = Job(limit=GIB)
    line = job.line(20)
    for step in range(1, 51):
        job.counts.append(e.Container(99, "deque", step, 1024 * times, MIB))
        job.step(holding={line: step})
    return job.report().verdict


@sides((5, "inconclusive"), (6, "healthy"))
def fewest_repetitions(steps):
    return one_line([10] * steps).verdict


@sides((3, "inconclusive"), (4, "leak"))
def fewest_rises(rises):
    at = [30 + 60 * number // (rises - 1) for number in range(rises)]
    return one_line(50 * sum(step >= rise for rise in at) for step in range(100)).verdict


@sides((2, "inconclusive"), (3, "healthy"))
def fewest_epochs_begun(epochs):
    job = Job()
    job.begin("fit")
    for step in range(20 * epochs - 10):
        job.epochs = step // 20 + 1
        job.step()
    return job.report(end="limit").verdict


@sides((9, "inconclusive"), (11, "healthy"))
def shortest_watch(seconds):
    job = Job()
    job.outside += [e.TreeSample(tick / 10, 0, GIB, GIB, 1) for tick in range(10 * seconds + 1)]
    recording = job.recording()
    recording.launch.attached = 7
    del recording.streams[1]
    assert diagnose(recording) == diagnose(recording, FROM_OUTSIDE)
    return diagnose(recording).verdict


@sides((55, "healthy"), (65, "inconclusive"))
def long_stall(seconds):
    job = Job()
    for _ in range(30):
        job.time += 100
        job.step()
    job.counts.append(e.Stalled(job.time, [], []))
    job.time += seconds
    job.sample(0, at_step=False)
    return job.report(end="signal", exit_code=143).verdict


@sides((0.13, "healthy"), (0.17, "retained"))
def warm_up(share):
    """Two jumps are more than data that is made once, unless the first is part of warm-up."""
    return one_line(50 * (step >= 100 * share) + 50 * (step >= 40) for step in range(100)).verdict


@sides((0.14, False), (0.23, True))
def slowest_third(share):
    rates = [share if 43 <= step < 72 else 1 for step in range(100)]
    [finding] = one_line(sum(rates[:step]) * 3 for step in range(100)).findings or [None]
    return bool(finding and finding.growth and finding.growth.repetitions == 100)


@sides((0.66, "retained"), (0.74, "leak"))
def slowing(share):
    scale = 0.85 / 3 / -math.log(share)
    return one_line(500 * (1 - math.exp(-step / 480 / scale)) for step in range(480)).verdict


@sides((0.045, "inconclusive"), (0.055, "leak"))
def shortest_onset(share):
    return one_line(5 * max(step - 1000 * (1 - share), 0) for step in range(1001)).verdict


@sides((0.09, "leak"), (0.12, "retained"))
def stopped_filling(share):
    """A buffer that stopped filling for this share of the run."""
    last = 1000 * (1 - 0.75 * share)
    return one_line(min(step, last) for step in range(1000)).verdict


@sides((0.23, ["line-growth"]), (0.27, ["line-growth", "unexplained"]))
def side_effect_of_a_leak(share):
    job = Job()
    line = job.line(20)
    for step in range(100):
        job.step(4 * share * step, {line: 4 * step})
    return kinds(job)


def with_a_keeper(job, lines, share=1.0, bytes_per_step=MIB):
    for step in range(1, 101):
        if step in (40, 80):
            job.counts.append(e.Survey(True))
            for number, line in enumerate(lines):
                held, name = (
                    round(share * step * bytes_per_step),
                    e.Reference(f"kept{number}", "global"),
                )
                job.counts.append(
                    e.Keeper(900 + number, name, "list", held, {str(line): held}, items=step)
                )
        job.step(holding=dict.fromkeys(lines, step))
    return kinds(job)


@sides((0.47, ["line-growth"]), (0.53, ["python-retention"]))
def cause_share(share):
    job = Job()
    return with_a_keeper(job, [job.line(20)], share)


@sides((0.09, False), (0.12, True))
def mention_share(share):
    """The second of two neighbouring lines has this share of their leak."""
    job = Job()
    first, second = job.line(20), job.line(21)
    for step in range(100):
        job.step(holding={first: 10 * (1 - share) * step, second: 10 * share * step})
    [finding] = job.report().findings
    return any(":21" in sentence for sentence in finding.evidence)


@sides((2, ["garbage-cycles"]), (3, ["line-growth"]))
def fewest_collections(collections):
    job = Job()
    line = job.line(20)
    for step in range(1, 101):
        if step in (40, 80):
            held, garbage = step * MIB, e.Reference("", "garbage")
            job.counts += [e.Survey(True), e.Keeper(900, garbage, "list", held, {str(line): held})]
        job.step(holding={line: step}, full_collections=collections * (step > 30))
    return kinds(job)


@sides((0.87, False), (0.93, True))
def still_filling(share):
    """Of its peak, which a cache must still have to be filling."""
    job = Job()
    cache = job.stage("cache", "Cache", job.source())
    for step in (*range(1, 101), 100 * share):
        job.step(holding={cache: step})
    return job.report().findings[0].still_filling


@sides((60, ["kernel-cache"]), (68, ["line-growth"]))
def largest_kernel(kib):
    job = Job()
    line = job.line(20)
    for step in range(101):
        held = step * MIB
        kernels = held // (kib << 10)
        job.counts.append(
            e.Holding(line, "host", "measured", held, held, framework_bytes=held, kernels=kernels)
        )
        job.step(step)
    return kinds(job)


@sides((3, 1), (4, 2))
def nearby_lines(apart):
    job = Job()
    return len(with_a_keeper(job, [job.line(20), job.line(20 + apart)]))


@sides((0.83, []), (0.87, ["largest-at-the-end"]))
def at_the_limit(share):
    job = Job(limit=2 * GIB)
    line = job.line(20)
    for _ in range(20):
        job.step(holding={line: 1000})
    job.outside.append(
        e.TreeSample(job.time, 20, round(share * 2 * GIB), round(share * 2 * GIB), 1)
    )
    return [finding.kind for finding in job.report(end="signal", exit_code=137).findings]


@sides((9, "step"), (11, "second"))
def shortest_by_clock(seconds):
    """A server whose requests are not counted, and that makes too few steps to go by."""
    job = Job(ledger=False)
    job.events.append(e.Listening())
    job.phase = None
    for tick in range(10 * seconds):
        job.sample(tick, at_step=False)
    return next((finding.growth.per for finding in job.report().findings if finding.growth), "step")


@sides((60, "inconclusive"), (68, "healthy"))
def least_work(kib):
    """A thread's own loop, which allocates this much between two samples."""
    job = Job()
    job.phase, worker = None, job.new_id()
    job.events.append(e.Handler(worker, frame(20), "task"))
    for tick in range(1, 200):
        job.counts.append(e.Handled(worker, 1, 0, tick * kib << 10, 0, tick * kib << 10))
        job.sample(0, at_step=False)
    return job.report().verdict


def test_every_threshold_of_the_policy_has_a_case():
    assert {field.name for field in dataclasses.fields(Policy)} <= SIDES.keys()


@pytest.mark.parametrize("threshold", SIDES)
def test_both_sides_of(threshold):
    job, expected = SIDES[threshold]
    assert [(value, job(value)) for value, _ in expected] == list(expected)
