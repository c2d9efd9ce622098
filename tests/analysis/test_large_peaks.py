"""Which peaks are findings, and which belong to the job's step or its data."""

import pytest
from madeup import Job, frame
from support import MIB

from tfleak.recording import events as e

FRAMES = [frame(7, "score(model)"), frame(3, "Dense(4096)")]


def tensors(mib, role="activations", layer=None, op="Sub", **more):
    return e.Part(mib * MIB, role, 1, layer, op, [mib * 256, 1024], "float32", bool(layer), **more)


def arrays(mib, **more):
    return e.Part(mib * MIB, "other", frame=0, kind="blocks", **more)


def report_with_peak(*parts, step=10, data_mib=1, step_mib=20, resident_mib=None):
    """Return the report of a job whose peak came and went between two samples."""
    job = Job()
    data = job.line(2, "rows = load()")
    for _ in range(20):
        job.step(holding={data: data_mib}, live_peak=step_mib * MIB)
    job.events.append(e.Peak("host", step, list(parts), FRAMES))
    usual = next(event.rss for event in reversed(job.events) if isinstance(event, e.Sample))
    added = sum(part.bytes for part in parts) if resident_mib is None else resident_mib * MIB
    job.outside.append(e.TreeSample(job.time, job.steps, usual, usual + added, processes=1))
    return job.report()


def test_a_peak_between_samples_has_its_line_its_op_and_its_library_function():
    called = e.Frame("/env/site-packages/kit/pairs.py", 12, "all_pairs", "")
    [finding] = report_with_peak(tensors(900, largest=e.LargeAllocation(1, [called]))).findings
    assert (finding.verdict, finding.kind, finding.line) == ("retained", "large-peak", 7)
    assert finding.held_bytes == 880 * MIB
    text = " ".join(finding.evidence)
    for words in ("`Sub`", "`all_pairs` at kit/pairs.py:12", "The cause is unknown"):
        assert words in text


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        pytest.param([tensors(100)], {}, id="a small share"),
        pytest.param([tensors(900)], {"step_mib": 900}, id="every step takes as much"),
        pytest.param([tensors(900), tensors(300, layer="logits")], {}, id="a loss in a step"),
        pytest.param([arrays(900)], {"step": 0, "data_mib": 100}, id="preparing the data"),
        pytest.param([arrays(900), tensors(300, "weights", "wide")], {}, id="a checkpoint"),
        pytest.param([arrays(900)], {"resident_mib": 0}, id="never written"),
    ],
)
def test_what_is_ordinary_is_no_finding(parts, options):
    assert report_with_peak(*parts, **options).verdict == "healthy"


def test_once_the_steps_have_begun_the_data_excuses_less():
    [finding] = report_with_peak(arrays(900), data_mib=100).findings
    assert finding.kind == "large-peak"


def test_a_one_hot_tensor_is_no_histogram_unless_tensorboard_made_it():
    [finding] = report_with_peak(tensors(900, op="OneHot")).findings
    assert finding.kind == "large-peak"


@pytest.mark.parametrize(("layer", "role"), [("wide", "activations"), (None, "intermediates")])
def test_only_a_layer_makes_activations(layer, role):
    [peak] = report_with_peak(tensors(900, layer=layer)).peaks
    assert list(peak.roles) == [role]


def test_many_like_tensors_are_a_finding_in_every_step_but_no_tape_is_guessed():
    passes = e.Part(900 * MIB, "activations", 900, None, "Mul", [512, 512], "float32", 0)
    [finding] = report_with_peak(passes, step_mib=900).findings
    assert (finding.kind, finding.line) == ("many-intermediates", 7)
    assert "tape" not in " ".join([*finding.evidence, finding.fix])


def test_many_like_tensors_beside_the_activations_of_layers_are_the_models_step():
    passes = e.Part(900 * MIB, "activations", 900, None, "Mul", [512, 512], "float32", 0)
    assert report_with_peak(passes, tensors(300, layer="cell"), step_mib=1200).verdict == "healthy"


@pytest.mark.parametrize(
    ("before", "levels", "is_backlog"),
    [
        pytest.param(0, [*range(0, 900, 90), *range(900, -1, -30)], True, id="fills and drains"),
        pytest.param(900, [*range(900, -1, -30)], False, id="data that is used up"),
        pytest.param(0, [*range(0, 900, 90), *[0] * 30], False, id="freed at once"),
        pytest.param(0, [0, *[900] * 40, *range(900, -1, -90)], False, id="a full buffer"),
    ],
)
def test_a_backlog_builds_up_in_its_loop_and_drains_gradually(before, levels, is_backlog):
    job = Job()
    line = job.line(4, "results.put(decode(item))")
    for mib in [before, *levels]:
        job.step(holding={line: mib})
    assert ("backlog" in [finding.kind for finding in job.report().findings]) is is_backlog


def survey(line, mib, name, scope, item_type):
    """Return the events of a survey that found a line's memory in one list."""
    reference = e.Reference(name, scope, "run")
    held = mib * MIB
    keeper = e.Keeper(1, reference, "list", held, {str(line): held}, items=12, item_type=item_type)
    return [e.Survey(True), keeper]


@pytest.mark.parametrize(
    ("levels", "exit_code", "is_finding"),
    [
        pytest.param([*range(0, 901, 50)], 0, True, id="rises to the end"),
        pytest.param([*range(0, 901, 50), 0], 0, True, id="freed only as the job returns"),
        pytest.param([*range(0, 901, 50), *[900] * 4], 0, False, id="loaded and then used"),
        pytest.param([*range(0, 901, 50), 900, 900, 901], 0, False, id="a little more at the end"),
        pytest.param([0, 0, 450, 900], 0, False, id="made at once"),
        pytest.param([*range(0, 901, 50)], 1, False, id="fails before its work"),
    ],
)
def test_what_piles_up_until_a_job_without_loops_ends_is_not_data(levels, exit_code, is_finding):
    job = Job()
    job.events = [event for event in job.events if not isinstance(event, e.Phase)]
    job.phase = None
    line = job.line(4, "self.rows = read(path)")
    for mib in levels:
        job.sample(0, {line: mib}, at_step=False)
    findings = job.report(exit_code=exit_code).findings
    assert [(found.kind, found.line) for found in findings] == [("large-peak", 4)] * is_finding


@pytest.mark.parametrize(
    ("scope", "item_type", "is_finding"),
    [("library", "int", True), ("library", "Operation", False), ("local", "str", False)],
)
def test_the_frameworks_own_list_of_numbers_is_no_graph(scope, item_type, is_finding):
    job = Job()
    line = job.line(4, "model.fit(batches)")
    job.counts += survey(line, 900, "run.order", scope, item_type)
    for _ in range(30):
        job.step(holding={line: 900}, part="framework_bytes")
    findings = job.report().findings
    assert [(found.line, found.kept_by) for found in findings] == [(4, "run.order")] * is_finding


@pytest.mark.parametrize(
    ("shape", "weights", "is_in_a_list", "is_finding"),
    [
        pytest.param([12800, 1024], 1, True, True, id="copies of one weight"),
        pytest.param([12800, 1024], 12, True, False, id="one for each weight"),
        pytest.param([1024, 12800], 1, True, False, id="another shape"),
        pytest.param([12800, 1024], 1, False, False, id="no container"),
    ],
)
def test_a_list_of_a_weights_copies_is_no_ordinary_step(shape, weights, is_in_a_list, is_finding):
    job = Job()
    line = job.line(7, "score(model)")
    if is_in_a_list:
        job.counts += survey(line, 600, "gradients", "local", "tensor")
    for _ in range(20):
        job.sample(0, {line: 600}, at_step=False, part="tensor_bytes", live_peak=1200 * MIB)
        job.step(holding={line: 0}, live_peak=1200 * MIB)
    copies = e.Part(600 * MIB, "activations", 12, None, "Mul", shape, "float32", 0)
    table = e.Part(weights * 50 * MIB, "weights", weights, None, None, [12800, 1024], "float32", 1)
    job.events.append(e.Peak("host", 10, [copies, table], FRAMES))
    found = [(finding.kind, finding.kept_by) for finding in job.report().findings]
    assert found == [("many-intermediates", "gradients")] * is_finding


def test_a_librarys_full_pool_is_named_and_not_charged_to_the_users_lines():
    job = Job()
    line = job.line(2, "rows = load()")
    pool = job.new_id()
    job.events.append(e.Reserve(pool, "pyarrow"))
    for _ in range(30):
        job.step(holding={line: 1, pool: 900})
    report = job.report()
    assert report.verdict == "healthy"
    assert (report.memory.peak.lines, report.memory.peak.unexplained) == (MIB, 900 * MIB)
    assert "900 MiB was in the pool of `pyarrow`" in " ".join(map(str, report.details))
