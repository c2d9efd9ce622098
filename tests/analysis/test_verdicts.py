import pytest
from madeup import GIB, IMPORTS, Job
from support import MIB

from tfleak.analysis.accounts.residency import untouched_parts
from tfleak.recording.events import Holding, Keeper, Reference, Sample, Survey, TreeSample


def run(job, epochs, steps, memory):
    for epoch in range(epochs):
        job.epochs += 1
        for step in range(steps):
            job.step(memory(epoch, step))
    return job.report()


def test_flat_memory_is_healthy_and_says_what_would_have_shown():
    report = run(Job(), 2, 100, lambda *_: 30)
    assert (report.verdict, report.findings) == ("healthy", [])
    assert "31 KiB per step" in " ".join(map(str, report.details))
    assert "train.py:90" in str(report.details[1])


def test_growth_between_epochs_is_reported_per_epoch_with_a_forecast():
    report = run(Job(limit=2 * GIB), 12, 20, lambda epoch, _: 64 * epoch)
    [finding] = report.findings
    assert (finding.verdict, finding.kind, finding.growth.per) == ("leak", "unexplained", "epoch")
    assert finding.growth.bytes == pytest.approx(64 * MIB, rel=0.02)
    assert finding.growth.limit_reached_at == 12 + (2048 - 300 - 11 * 64) // 64
    assert report.headline.startswith("64 MiB per epoch, over 12 epochs. This run fitted")
    assert "would reach the 2 GiB limit after about 28 epochs" in report.headline


def test_growth_in_every_step_is_reported_per_step():
    growth = run(Job(), 12, 20, lambda epoch, step: 2 * (20 * epoch + step)).findings[0].growth
    assert (growth.per, growth.bytes) == ("step", pytest.approx(2 * MIB, rel=0.02))


@pytest.mark.parametrize("epochs", [2, 3, 12])
def test_memory_that_each_epoch_gives_back_is_healthy(epochs):
    assert run(Job(), epochs, 50, lambda _, step: 5 * step).verdict == "healthy"


def test_a_few_steps_are_inconclusive():
    report = run(Job(), 1, 3, lambda *_: 0)
    assert report.verdict == "inconclusive"
    assert "Run it for longer" in " ".join(map(str, report.details))


def test_small_steady_growth_is_inconclusive_and_says_how_long_to_run():
    report = run(Job(), 1, 80, lambda _, step: step / 8)
    assert report.verdict == "inconclusive"
    assert "128 KiB per step" in report.headline
    assert "at least 256 steps" in " ".join(map(str, report.details))


def test_growth_in_the_last_few_steps_is_inconclusive_and_says_when_it_began():
    report = run(Job(), 1, 500, lambda _, step: 20 * max(step - 495, 0))
    assert report.verdict == "inconclusive"
    assert "It began late, in the last 4 steps" in " ".join(map(str, report.details))


def test_growth_over_only_three_epochs_is_inconclusive():
    assert run(Job(), 3, 50, lambda epoch, _: 64 * epoch).verdict == "inconclusive"


def test_one_pass_that_prepares_data_for_training_is_no_leak():
    job = Job()
    for step in range(100):
        job.step(3 * step)
    job.begin("fit")
    assert run(job, 3, 30, lambda *_: 300).verdict == "healthy"


def test_a_leak_in_training_is_not_hidden_by_a_long_evaluation_after_it():
    job = Job()
    run(job, 8, 10, lambda epoch, _: 30 * epoch)
    job.begin("evaluate")
    assert run(job, 1, 300, lambda *_: 210).verdict == "leak"


def test_predict_collecting_its_results_is_no_leak():
    job = Job()
    run(job, 2, 20, lambda *_: 0)
    job.begin("predict")
    assert run(job, 1, 100, lambda _, step: step).verdict == "healthy"


def test_python_objects_outside_malloc_are_a_leak():
    job = Job()
    for step in range(100):
        job.step(anonymous=IMPORTS + step * MIB, mapped=IMPORTS + step * MIB)
    assert job.report().verdict == "leak"


def test_touching_a_preallocated_array_is_no_leak():
    job = Job()
    for step in range(100):
        job.step(500, anonymous=IMPORTS + 4 * step * MIB)
    assert job.report().verdict == "healthy"


def test_scratch_space_at_any_one_sample_does_not_make_a_leak_preallocated():
    def verdict(busy_step):
        job = Job()
        line = job.line(19, "vector = encode(frames)")
        for step in range(50):
            mib = 20 + step + 50 * (step == busy_step)
            job.step(mib)
            job.events.append(Holding(line, "host", "measured", mib * MIB, mib * MIB, room=5 * MIB))
        return job.report().verdict

    assert [step for step in range(50) if verdict(step) != "leak"] == []


def test_file_pages_are_no_leak():
    job = Job()
    for step in range(100):
        job.step(rss=GIB + 10 * step * MIB)
    assert job.report().verdict == "healthy"


def test_free_heap_that_stays_resident_is_the_allocator():
    job = Job()
    for step in range(100):
        job.step(free=200 + 3 * step)
    [finding] = job.report().findings
    assert (finding.verdict, finding.kind) == ("allocator", "glibc-arenas")


@pytest.mark.parametrize(("peak", "verdict"), [(10, "allocator"), (480, "healthy")])
def test_a_pool_is_slack_only_if_steps_do_not_use_it(peak, verdict):
    job = Job()
    for _ in range(100):
        job.step(
            512,
            pool_size=512 * MIB,
            pool_resident=512 * MIB,
            pool_used=10 * MIB,
            pool_peak=peak * MIB,
        )
    assert job.report().verdict == verdict


def test_findings_are_ranked_leaks_then_ceilings_then_allocator():
    job = Job()
    small = job.stage("shuffle", "Shuffle", job.source(), line=11, buffer_size=1600)
    large = job.stage("prefetch", "Prefetch", small, line=12, buffer_size=3200)
    for step in range(100):
        job.step(step, {small: 100, large: 200}, free=900)
    kinds = [finding.kind for finding in job.report().findings]
    assert kinds == ["unexplained", "prefetch-buffer", "shuffle-buffer", "glibc-arenas"]


def without_proc(has_keeper):
    job = Job(ledger=False)
    for step in range(100):
        if has_keeper and step in (40, 80):
            keeper = Keeper(900, Reference("kept", "global"), "list", step * MIB, items=step)
            job.counts += [Survey(True), keeper]
        job.step()
        job.outside.append(TreeSample(job.time, step, (300 + step) * MIB, 0, 1))
    for sample in job.recording().all(Sample):
        sample.rss = sample.anonymous = sample.mapped = sample.heap_used = sample.heap_free = None
    return job.report()


def test_without_proc_the_supervisors_rss_shows_a_leak_that_has_a_keeper():
    [finding] = without_proc(has_keeper=True).findings
    assert finding.growth.bytes == pytest.approx(MIB, rel=0.05)


def test_without_proc_growth_with_no_keeper_may_be_a_mapped_file():
    report = without_proc(has_keeper=False)
    assert report.verdict == "inconclusive"
    assert "1 MiB per step" in report.headline and "memory-mapped file" in report.headline


def test_a_leak_that_is_let_go_as_its_loop_ends_is_still_one():
    job = Job()
    for step in range(100):
        job.step(step)
    job.sample(0, at_step=False)
    assert job.report().verdict == "leak"


def test_a_loop_with_no_counter_that_falls_behind_its_steps_is_no_rhythm_of_its_own():
    job = Job()
    for step in [*range(1, 65), *range(66, 201, 3), *[200] * 60]:
        job.steps = step
        job.sample(step / 2, rounds=min(step, 64 + step // 10))
    assert job.report().findings[0].growth.per == "step"


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [("path", "epoch", "healthy"), ("epoch", "name", "leak"), ("index", "name", "leak")],
)
def test_loading_is_no_leak_when_eager_training_without_steps_follows(first, second, verdict):
    job = Job()
    for variable, rounds in ((first, range(0, 400, 4)), (second, range(400, 680, 4))):
        job.begin("loop")
        job.events[-1].variable = variable
        for count in rounds:
            job.sample(min(count, 400), at_step=False, rounds=count)
    assert job.report().verdict == verdict


def test_pages_that_are_missing_are_not_those_of_a_stage_that_rose_with_a_line():
    line, stage = [0, 40], [0, 100]
    assert untouched_parts([line, stage], [0, 100], written={1}) == {0: [0, 40]}
