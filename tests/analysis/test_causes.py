from dataclasses import replace

import pytest
from madeup import GIB, Job, frame
from support import MIB

from tfleak.recording.events import (
    Container,
    Holding,
    Keeper,
    Reference,
    Remedy,
    Setting,
    Survey,
    TreeSample,
)


def only_finding(job):
    [finding] = job.report().findings
    return finding


def test_shuffle_fix_names_the_map_that_enlarges_the_elements():
    job = Job()
    decoded = job.stage("map", "Map", job.source(kib=2), line=7, kib=256)
    shuffle = job.stage("shuffle", "Shuffle", decoded, line=8, kib=256, buffer_size=1600)
    for _ in range(20):
        job.step(holding={shuffle: 400})
    finding = only_finding(job)
    assert (finding.kind, finding.file, finding.line) == ("shuffle-buffer", "train.py", 8)
    assert (finding.held_bytes, finding.ceiling_bytes) == (400 * MIB, 400 * MIB)
    assert "before `map` at train.py:7" in finding.fix and "3.1 MiB" in finding.fix


def test_a_huge_buffer_size_over_little_data_is_healthy():
    job = Job()
    shuffle = job.stage("shuffle", "Shuffle", job.source(100), buffer_size=10**6)
    for _ in range(20):
        job.step(holding={shuffle: 6.25})
    report = job.report()
    assert report.verdict == "healthy"
    assert report.stages[1].ceiling_bytes == 100 * 64 * 1024


@pytest.mark.parametrize(("frameworks", "is_kept"), [(0.02, False), (1, True)])
def test_an_estimate_does_not_take_bytes_that_cannot_be_a_stages(frameworks, is_kept):
    job = Job(ledger=False)
    job.consumer(job.stage("shuffle", "Shuffle", job.source(), kib=256, buffer_size=1600))
    line = job.line(20)
    for step in range(1, 101):
        size = 4 * step * MIB
        held = Holding(line, "host", "measured", size, size)
        job.counts.append(replace(held, framework_bytes=int(frameworks * size)))
        if is_kept and step in (50, 100):
            name = Reference("kept", "global")
            job.counts += [Survey(True), Keeper(900, name, "list", size, {str(line): size})]
        job.step(4 * step)
    first = job.report().findings[0]
    assert (first.verdict, first.line) == ("leak", 20)
    assert first.held_bytes == pytest.approx(400 * MIB, rel=0.05)


@pytest.mark.parametrize(
    ("version", "method", "mib"), [("2.11.1", "estimated", 200), ("2.12.1", "measured", 0)]
)
def test_a_parallel_map_is_estimated_where_its_threads_cannot_be_followed(version, method, mib):
    job = Job()
    job.events[1] = replace(job.events[1], version=version)
    mapped = job.stage("map", "ParallelMap", job.source(), kib=1024, num_parallel_calls=200)
    job.consumer(mapped)
    for _ in range(30):
        job.step(200, {mapped: 0})
    [stage] = [stage for stage in job.report().stages if stage.name == "map"]
    assert (stage.method, stage.peak_bytes) == (method, pytest.approx(mib * MIB, rel=0.01))


@pytest.mark.parametrize("ledger", [True, False])
def test_a_cache_that_is_still_filling_is_retained_with_its_ceiling(ledger):
    job = Job(ledger, limit=4 * GIB)
    cache = job.stage("cache", "Cache", job.source(), to_file=0)
    job.consumer(job.stage("batch", "Batch", cache, kib=512, batch_size=8))
    for step in range(1, 101):
        job.step(holding={cache: step / 2})
    report = job.report()
    [finding] = report.findings
    assert (finding.verdict, finding.ceiling_bytes) == ("retained", 100_000 * 64 * 1024)
    assert finding.held_bytes == pytest.approx(50 * MIB, rel=0.05)
    assert finding.method == ("measured" if ledger else "estimated")
    assert "still filling, towards 6.1 GiB" in report.headline


@pytest.mark.parametrize("ledger", [True, False])
def test_a_cache_of_unknown_length_is_retained_with_no_ceiling(ledger):
    job = Job(ledger)
    cache = job.stage("cache", "Cache", job.stage("filter", "Filter", job.source()), kib=None)
    job.consumer(cache)
    for step in range(100):
        job.step(holding={cache: step})
    finding = only_finding(job)
    assert (finding.verdict, finding.kind, finding.ceiling_bytes) == ("retained", "cache", None)


@pytest.mark.parametrize("ledger", [True, False])
def test_a_cache_after_an_endless_repeat_is_one_leak(ledger):
    job = Job(ledger)
    repeat = job.stage("repeat", "Repeat", job.source(10), line=5, count=-1)
    cache = job.stage("cache", "Cache", job.stage("filter", "Filter", repeat), line=9, kib=1024)
    job.consumer(cache)
    for step in range(1, 101):
        job.step(holding={cache: step})
    finding = only_finding(job)
    assert (finding.verdict, finding.stage, finding.line) == ("leak", "cache", 9)
    assert finding.growth.bytes == pytest.approx(MIB, rel=0.05)
    assert "before `repeat` at train.py:5" in finding.fix


def test_a_cache_that_take_cuts_short_is_said_never_to_finish():
    job = Job()
    cache = job.stage("cache", "Cache", job.source())
    job.stage("take", "Take", cache, line=12, count=1600)
    for step in range(90):
        job.step(holding={cache: 100 * (step % 30 + 1) / 30})
    finding = only_finding(job)
    assert (finding.verdict, finding.kind) == ("retained", "unfinished-cache")
    assert "`take` at train.py:12" in finding.evidence[-1]


def test_a_cache_in_a_file_holds_nothing():
    job = Job(ledger=False)
    job.consumer(job.stage("cache", "Cache", job.source(), to_file=1))
    for _ in range(50):
        job.step(500)
    assert job.report().verdict == "healthy"


def test_the_bookkeeping_of_tiny_cached_elements_is_no_leak():
    job = Job()
    cache = job.stage("cache", "Cache", job.source(10**6, kib=1 / 64), kib=1 / 64)
    for step in range(1, 101):
        job.step(step * 1.5, {cache: step * 0.15})
    finding = only_finding(job)
    assert finding.verdict == "retained"
    assert "bookkeeping" in finding.evidence[-1]


def test_an_autotuned_prefetch_that_grows_is_retained():
    job = Job()
    prefetch = job.stage("prefetch", "Prefetch", job.source(), buffer_size=-1)
    for step in range(100):
        job.epochs = step // 10
        job.step(holding={prefetch: 2 * step})
    finding = only_finding(job)
    assert (finding.verdict, finding.ceiling_bytes) == ("retained", None)


def test_arithmetic_claims_no_more_than_the_process_gained():
    job = Job(ledger=False)
    job.consumer(job.stage("prefetch", "Prefetch", job.source(), buffer_size=50_000))
    for _ in range(50):
        job.step(5)  # the consumer keeps up, so the buffer never fills
    assert job.report().verdict == "healthy"


def test_a_stage_built_by_a_library_is_fixed_through_its_argument():
    job = Job()
    shuffle = job.stage(
        "shuffle",
        "Shuffle",
        job.source(),
        buffer_size=1600,
        call={"library": "loaders", "library_call": "load"},
        node={"size_argument": "mixing"},
    )
    job.step(holding={shuffle: 100})
    finding = only_finding(job)
    assert "`load` in loaders" in finding.evidence[-1]
    assert finding.fix.startswith("Pass a smaller `mixing` to `load`. That changes results")


def test_kept_iterators_are_one_finding_at_the_line_that_makes_them():
    job = Job()
    shuffle = job.stage("shuffle", "Shuffle", job.source(), buffer_size=160)
    consumer = job.consumer(shuffle, line=31)
    for epoch in range(1, 21):
        job.epochs = epoch
        job.count(consumer, epoch)
        job.step(epoch, {shuffle: 10 * epoch}, iterators=epoch)
    finding = only_finding(job)
    assert (finding.kind, finding.line, finding.held_bytes) == ("iterators-kept", 31, 200 * MIB)


def test_kept_iterators_that_hold_little_are_not_blamed_for_another_leak():
    job = Job()
    shuffle = job.stage("shuffle", "Shuffle", job.source(), buffer_size=1)
    consumer = job.consumer(shuffle)
    for epoch in range(1, 21):
        job.count(consumer, epoch)
        job.step(10 * epoch, {shuffle: epoch / 16}, iterators=epoch)
    assert only_finding(job).kind == "unexplained"


def test_a_stage_whose_peak_rises_every_epoch_is_a_leak():
    job = Job()
    shuffle = job.stage("shuffle", "Shuffle", job.source(), kib=None, buffer_size=1000)
    for epoch in range(1, 11):
        job.epochs = epoch
        for step in range(10):
            job.step(holding={shuffle: epoch * (9 - step)})
    finding = only_finding(job)
    assert (finding.kind, finding.growth.per) == ("growing-stage", "epoch")


def test_lines_that_stand_together_are_one_leak_and_distant_ones_another():
    job = Job()
    first, beside, distant, steady = (job.line(number) for number in (20, 21, 70, 90))
    for step in range(1, 101):
        job.step(holding={first: 2 * step, beside: step, distant: step / 2, steady: 500})
    report = job.report()
    assert [(f.kind, f.line) for f in report.findings] == [("line-growth", 20), ("line-growth", 70)]
    assert report.findings[0].held_bytes == pytest.approx(300 * MIB, rel=0.05)
    assert [(row.line, row.grows) for row in report.lines[:2]] == [(90, False), (20, True)]


@pytest.mark.parametrize("mib", [0.3, 20])
@pytest.mark.parametrize(
    "share_at",
    [
        lambda step: min(step // 30, 2) / 2,
        lambda step: min(step / 60, 1),
        lambda step: 1 - 0.98**step,
    ],
    ids=["in two jumps", "by degrees", "ever more slowly"],
)
def test_data_that_was_loaded_at_once_is_no_finding_for_gaining_a_little(mib, share_at):
    job = Job()
    line = job.line(20)
    for step in range(100):
        job.step(holding={line: 250 + mib * share_at(step)})
    assert job.report().verdict == "healthy"


def test_a_line_that_fills_in_a_few_jumps_is_named():
    job = Job()
    line = job.line(20)
    for step in range(200):
        job.step(holding={line: 60 * min(step // 35, 2)})
    finding = only_finding(job)
    assert (finding.verdict, finding.line, finding.held_bytes) == ("retained", 20, 120 * MIB)


def test_a_line_that_only_takes_over_from_another_is_no_leak():
    job = Job()
    old, new = job.line(20), job.line(70)
    for step in range(100):
        job.step(holding={old: 200 - 2 * step, new: 2 * step})
    assert job.report().verdict == "healthy"


@pytest.mark.parametrize("lines_measured", [True, False])
def test_a_bounded_deque_that_is_still_filling_is_retained(lines_measured):
    job = Job(lines_measured)
    line = job.line(20)
    for step in range(1, 101):
        job.counts += [Container(99, "deque", step, 1000, MIB)] if step > 30 else []
        job.step(holding={line: step})
    finding = only_finding(job)
    assert (finding.verdict, finding.ceiling_bytes) == ("retained", 1000 * MIB)
    assert finding.line == (20 if lines_measured else None)


@pytest.mark.parametrize(("is_complete", "verdict"), [(False, "retained"), (True, "leak")])
def test_items_seem_to_grow_only_if_the_first_survey_saw_them_all(is_complete, verdict):
    job = Job()
    line = job.line(20)
    for step in range(1, 101):
        if step in (10, 40, 80):
            item_bytes = MIB // 10 if step == 10 else MIB
            held = step * item_bytes
            job.counts += [
                Survey(is_complete or step > 10),
                Keeper(99, Reference("replay", "global"), "deque", held, {str(line): held}),
                Container(99, "deque", step, 1000, item_bytes),
            ]
        job.step(holding={line: step})
    assert only_finding(job).verdict == verdict


def test_a_deque_of_small_items_does_not_excuse_a_leak():
    job = Job()
    line = job.line(20)
    for step in range(1, 101):
        job.counts.append(Container(99, "deque", step, 10**6, 32))
        job.step(holding={line: step})
    assert only_finding(job).verdict == "leak"


def test_growth_in_unwatched_children_is_a_leak():
    job = Job()
    for step in range(100):
        job.step()
        job.outside.append(TreeSample(job.time, step, (300 + 3 * step) * MIB, 0, 3))
    assert only_finding(job).kind == "child-processes"


@pytest.mark.parametrize(("passes", "verdict"), [(1, "leak"), (4, "retained")])
def test_an_endless_cache_that_is_dropped_before_the_last_steps(passes, verdict):
    job = Job()
    cache = job.stage("cache", "Cache", job.stage("repeat", "Repeat", job.source(10), count=-1))
    for step in range(130 * passes):
        job.step(holding={cache: step % 130 if step % 130 <= 100 else 0})
    assert only_finding(job).verdict == verdict


def leaking_job(*activities, tensors=False, searched=True, ends_at=None):
    """A line that grows in TensorFlow, beside one of each of these activities on every step."""
    job = Job()
    line = job.line(20)
    ids = [job.activity(kind, 20) for kind in activities]
    for step in range(1, 41):
        for id in ids:
            job.count(id, 0, made=step)
        job.counts += [Survey(True, [line])] if searched and step == 30 else []
        job.step(holding={line: 2 * step}, part="tensor_bytes" if tensors else "framework_bytes")
    if ends_at is not None:
        job.phase = None
        job.sample(0, {line: ends_at})
    return job


@pytest.mark.parametrize(
    ("activities", "tensors", "kind"),
    [
        (["predict"], False, "keras-call-in-loop"),
        (["model", "fit"], False, "keras-models"),
        (["saved-model"], False, "saved-models"),
        (["partial-run"], True, "open-partial-runs"),
        ([], False, "inside-tensorflow"),
    ],
)
def test_what_the_loop_repeats_names_the_cause(activities, tensors, kind):
    finding = only_finding(leaking_job(*activities, tensors=tensors))
    assert (finding.kind, finding.line) == (kind, 20)


@pytest.mark.parametrize("doubt", [{"searched": False}, {"ends_at": 0}])
def test_tensorflow_is_not_blamed_while_the_job_may_be_the_keeper(doubt):
    assert only_finding(leaking_job(**doubt)).kind == "line-growth"


@pytest.mark.parametrize(
    ("keras", "activities", "recommended"),
    [("3.9.0", [], True), ("2.15.0", [], False), ("3.9.0", ["clear_session"], False)],
)
def test_clear_session_is_recommended_only_where_it_works_and_is_missing(
    keras, activities, recommended
):
    job = leaking_job("model", *activities)
    job.events.append(Setting("keras", keras))
    assert ("clear_session" in only_finding(job).fix) == recommended


def test_the_allocators_fix_leaves_out_what_the_job_does_already():
    job = Job()
    job.events[1].environment = {"MALLOC_MMAP_THRESHOLD_": "65536"}
    job.events.append(Remedy("malloc_trim", frame(5)))
    for _ in range(30):
        job.step(free=400)
    fix = only_finding(job).fix
    assert "MALLOC" not in fix and "malloc_trim" not in fix and "process of its own" in fix


@pytest.mark.parametrize(
    ("origin", "mib", "graph_mib", "fix"),
    [
        ("array", 60, 360, "tf.compat.v1.placeholder"),
        ("array", 60, 70, "tf.compat.v1.placeholder"),
        ("array", 60, 10, None),
        ("array", 10, 360, None),
        ("fed", 60, 360, None),
        ("fed", 100, 0, "feed the array once"),
        ("variable", 100, 0, "Stream the data"),
    ],
)
def test_a_constant_counts_with_its_copies_and_fed_data_is_no_constant(origin, mib, graph_mib, fix):
    job = Job()
    node = {"graph_mode": True, "data_origin": origin}
    source = job.stage("from_tensor_slices", "TensorSlice", kib=1024, rows=mib, node=node)
    graph = job.line(20)
    for _ in range(30):
        job.step(holding={source: mib})
        size = graph_mib * MIB
        job.events.append(Holding(graph, "host", "measured", size, size, framework_bytes=size))
    findings = job.report().findings
    assert [(f.held_bytes, fix in f.fix) for f in findings] == ([(mib * MIB, True)] if fix else [])


def job_with_a_graph_constant(copy_mib, leaked_mib=0):
    """Return a TF1 job with a constant of 50 MiB, whose session holds `copy_mib` more."""
    job = Job(ledger=False)
    node = {"graph_mode": True, "data_origin": "array"}
    source = job.stage("from_tensor_slices", "TensorSlice", kib=1024, rows=50, node=node)
    job.consumer(source, graph_mode=True)
    building, session, leaking = job.line(10), job.line(20), job.line(30)
    for step in range(31):
        held = {building: 50, session: copy_mib, leaking: leaked_mib * step / 30}
        for line, mib in held.items():
            size = round(mib * MIB)
            job.counts.append(Holding(line, "host", "measured", size, size, framework_bytes=size))
        job.step(sum(held.values()))
    return job


@pytest.mark.parametrize(("copy_mib", "verdict"), [(0, "healthy"), (50, "retained")])
def test_a_graph_constant_counts_with_the_copy_that_tensorflow_really_holds(copy_mib, verdict):
    assert job_with_a_graph_constant(copy_mib).report().verdict == verdict


def test_the_copy_of_a_graph_constant_is_not_taken_out_of_a_leak():
    leak, constant = job_with_a_graph_constant(50, leaked_mib=60).report().findings
    assert (leak.verdict, leak.line, leak.held_bytes) == ("leak", 30, 60 * MIB)
    assert (constant.kind, constant.held_bytes) == ("tensor-slices", 50 * MIB)
