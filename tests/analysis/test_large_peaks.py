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
