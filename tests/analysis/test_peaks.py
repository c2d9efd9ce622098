"""What is said of a peak, and which change would save the most."""

from dataclasses import replace

import pytest
from madeup import GIB, Job, frame
from support import MIB

from tfleak.recording import events as e

FRAMES = [frame(7, "Dense(4096)")]


def tensor(role, shape, layer="wide", op="wide/MatMul", dtype="float32", count=1):
    size = 4 if dtype == "float32" else 2
    for dimension in shape:
        size *= dimension
    return e.Part(count * size, role, count, layer, op, shape, dtype, 0)


def report_with(*events):
    job = Job()
    for _ in range(20):
        job.step(10)
    job.counts += events
    job.step(10)
    return job.report()


def peak_of(*parts):
    [peak] = report_with(e.Peak("host", 3, list(parts), FRAMES)).peaks
    return peak


def savings_of(*parts):
    return {saving.change: saving.bytes // MIB for saving in peak_of(*parts).savings}


def test_half_a_batch_saves_half_of_its_tensors_and_none_of_a_weights_gradient():
    weight = tensor("weights", [4096, 16384])
    parts = [weight, replace(weight, role="gradients"), tensor("activations", [2048, 65536])]
    assert savings_of(*parts) == {"batch": 256, "precision": 256}


@pytest.mark.parametrize(
    ("width", "role", "changes"), [(16384, "other", []), (1 << 20, "intermediates", ["batch"])]
)
def test_leaked_outputs_are_no_activations_unless_the_line_has_far_more(width, role, changes):
    job = Job()
    line = job.line(7, "Dense(4096)")
    for step in range(30):
        job.step(holding={line: 4 * step})
    parts = [tensor("input", [64, 32], None), tensor("activations", [64, width], None, count=30)]
    job.counts.append(e.Peak("host", 30, parts, FRAMES))
    job.step(holding={line: 120})
    report = job.report()
    assert (report.verdict, report.peaks[0].holders[0].role) == ("leak", role)
    assert [saving.change for saving in report.peaks[0].savings] == changes


def test_a_tensor_of_pairs_goes_with_the_square_of_the_batch():
    batch = tensor("input", [1024, 32], None, None)
    assert savings_of(batch, tensor("activations", [1024, 1024, 64], None, "sub")) == {"batch": 192}


@pytest.mark.parametrize(("op", "saved"), [("attention/Softmax", 384), ("conv/Conv2D", None)])
def test_two_equal_sides_are_a_sequence_only_in_attention(op, saved):
    assert savings_of(tensor("activations", [16, 8, 1024, 1024], op=op)).get("sequence") == saved


def test_a_dense_layer_that_folds_batch_and_length_shrinks_with_the_length():
    scores = tensor("activations", [16, 8, 1024, 1024], op="attention/Softmax")
    logits = tensor("activations", [16 * 1024, 8192], "logits")
    assert savings_of(scores, logits)["sequence"] == 384 + 256


def test_mixed_precision_is_not_advised_to_a_job_that_has_it():
    halved = tensor("activations", [2048, 65536], dtype="float16")
    assert list(savings_of(halved, tensor("activations", [2048, 65536]))) == ["batch"]


@pytest.mark.parametrize(("copies", "saved"), [(2, {"optimizer": 1024}), (0, {})])
def test_a_lighter_optimizer_saves_its_state(copies, saved):
    table = tensor("weights", [262144, 512])
    assert savings_of(table, tensor("optimizer", table.shape, count=copies)) == saved


@pytest.mark.parametrize(("role", "saved"), [("gradients", 768), ("input", None)])
def test_recomputing_is_for_training_a_deep_model(role, saved):
    deep = [tensor("activations", [64, 65536], layer=f"block{n}") for n in range(64)]
    peak = e.Peak("host", 3, [*deep, tensor(role, [64, 8])], FRAMES)
    savings = report_with(e.LayerTraits([]), peak).peaks[0].savings
    assert {saving.change: saving.bytes // MIB for saving in savings}.get("recompute") == saved


@pytest.mark.parametrize(("arrays", "live", "beside"), [(20, 100, 20), (200, 300, 0)])
def test_arrays_are_holders_only_if_they_are_much_of_the_peak(arrays, live, beside):
    peak = peak_of(tensor("weights", [25 * MIB]), e.Part(arrays * MIB, "other", kind="blocks"))
    assert (peak.live_bytes, peak.beside_bytes or 0) == (live * MIB, beside * MIB)


def test_a_role_from_a_later_release_is_other():
    assert peak_of(e.Part(GIB, "cache")).holders[0].role == "other"


def ran_out(request, *live):
    held = sum(part.bytes for part in live)
    shortage = e.Shortage("host", request.bytes, held, GIB, None, {}, None, [request], list(live))
    [finding] = report_with(replace(shortage, frames=FRAMES)).findings
    return finding


def test_where_the_optimizers_state_does_not_fit_the_batch_is_not_blamed():
    table = tensor("weights", [200_000, 512])
    state = replace(table, role="optimizer")
    finding = ran_out(state, table, state, tensor("activations", [32, 512]))
    assert finding.line == 7 and finding.fix.startswith("Use an optimizer with less state")
    assert "batch" not in finding.fix


def test_a_block_of_xlas_that_cannot_be_split_is_said_to_be():
    finding = ran_out(e.Part(2 * GIB, "workspace", frame=0, kind="xla"))
    assert "could not be split" in finding.evidence[0] and "without XLA" in finding.evidence[0]
