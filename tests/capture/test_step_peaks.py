"""What a peak is made of, against arithmetic and against TensorFlow's own figure."""

import json

import pytest
import simulated_gpu
from support import MIB, line_of, slow, watch_job

pytestmark = pytest.mark.tensorflow
JOB = "peaks.py"
KERNEL = 512 * 8192 * 4
# Four projections and two dense layers. Biases of 2 KiB or less are too small for a label.
BLOCK = 4 * (4 * 256 * 256 + 2 * 256 * 1024 + 1024)


def held(peak, **fields):
    return sum(holder["bytes"] for holder in peak["holders"] if fields.items() <= holder.items())


@pytest.fixture(scope="module", params=["newest", slow("2.15")])
def devices(request, tmp_path_factory, python_for):
    """One process runs a different kind of step on each of five simulated GPUs, and on the host."""
    python = python_for(request.param)
    watched = watch_job(
        tmp_path_factory.mktemp("peaks"),
        JOB,
        python=python,
        # Without growth, the indexes of five whole pools would take 12 GiB of RAM.
        env={**simulated_gpu.environment(python, cards=5), "TF_FORCE_GPU_ALLOW_GROWTH": "true"},
        arguments=["one_on_each_device"],
    )
    own = json.loads(watched.done.stdout.splitlines()[-1])
    return {peak["device"]: peak for peak in watched.report["peaks"]}, own, watched.report["gpus"]


def test_each_total_is_within_3_percent_of_the_pools_own_peak(devices):
    peaks, own, gpus = devices
    assert [peaks[f"gpu:{n}"]["live_bytes"] for n in range(5)] == pytest.approx(own, rel=0.03)
    assert [gpu["peak_live_bytes"] for gpu in gpus] == pytest.approx(own, rel=0.001)
    assert all(held(peak) == peak["live_bytes"] for peak in peaks.values())


@pytest.mark.parametrize("device", ["gpu:0", "gpu:1"], ids=["graph", "XLA"])
def test_a_fit_is_split_by_role_and_layer(devices, device):
    peak = devices[0][device]
    wide = {"layer": "wide", "line": line_of(JOB, "wide"), "dtype": "float32"}
    assert held(peak, role="weights", shape=[512, 8192], **wide) == KERNEL
    assert held(peak, role="optimizer", shape=[512, 8192], **wide) == 2 * KERNEL
    assert held(peak, role="activations", shape=[1024, 8192], **wide) == 32 * MIB
    assert held(peak, role="gradients", shape=[1024, 8192]) == 32 * MIB
    assert held(peak, role="input", shape=[1024, 512]) >= 2 * MIB


@pytest.mark.parametrize("device", ["gpu:2", "gpu:3"], ids=["eager", "tf.function"])
def test_a_transformer_block_has_the_weights_and_the_state_of_arithmetic(devices, device):
    peak = devices[0][device]
    assert (held(peak, role="weights"), held(peak, role="optimizer")) == (BLOCK, 2 * BLOCK)
    assert held(peak, role="optimizer", layer="up", line=line_of(JOB, "up")) == 8 * 257 * 1024
    scores = {"shape": [4, 8, 512, 512], "layer": "attention", "line": line_of(JOB, "attention")}
    assert held(peak, role="activations", **scores) >= 32 * MIB


def test_an_eager_gradient_has_the_line_that_asked_for_it(devices):
    scores = {"role": "gradients", "shape": [4, 8, 512, 512]}
    assert held(devices[0]["gpu:2"], line=line_of(JOB, "gradient"), **scores) >= 32 * MIB


def test_ops_of_one_name_keep_their_own_lines(devices):
    found = {h["line"]: h["shape"] for h in devices[0]["gpu:4"]["holders"] if h["op"] == "MatMul"}
    widths = {"first": 4096, "second": 2048, "eager": 1024}
    assert found == {line_of(JOB, marker): [1024, width] for marker, width in widths.items()}


def test_the_copies_of_a_captured_tensor_are_a_short_peak(devices):
    peak, table = devices[0]["host"], 50_000 * 512 * 4
    copies = {"role": "input", "shape": [50_000, 512], "count": 3}
    assert held(peak, line=line_of(JOB, "iterator"), **copies) == 3 * table
    assert peak["later_bytes"] < 3 * table
    assert (peak["savings"][0]["change"], peak["savings"][0]["bytes"]) == ("captured", 3 * table)


@pytest.mark.parametrize("version", ["1.15", slow("2.4")])
def test_a_session_on_the_host(tmp_path, python_for, version):
    watched = watch_job(tmp_path, JOB, python=python_for(version), arguments=["session"])
    [peak] = watched.report["peaks"]
    assert held(peak, role="weights", line=line_of(JOB, "kernel")) == KERNEL
    assert held(peak, role="optimizer", line=line_of(JOB, "kernel")) == 2 * KERNEL
    assert held(peak, role="weights", layer="head", line=line_of(JOB, "head")) == 8192 * 64 * 4
    assert held(peak, role="intermediates", line=line_of(JOB, "hidden")) == 64 * MIB
    assert held(peak, role="gradients", layer="head", shape=[2048, 8192]) == 64 * MIB


def test_a_step_that_does_not_fit_is_answered_with_its_tensor(tmp_path):
    """CUDA's own pool fails at once, where TensorFlow's waits for ten seconds."""
    env = {**simulated_gpu.environment(mib=2048), "TF_GPU_ALLOCATOR": "cuda_malloc_async"}
    first = watch_job(tmp_path, JOB, env=env, arguments=["caught_huge_batch"]).first
    assert (first["kind"], first["device"]) == ("pool-exhausted", "gpu:0")
    assert first["line"] == line_of(JOB, "wide")
    assert "2 GiB of activations in layer `wide`" in first["evidence"][0]
    assert "float32 [65536, 8192]" in first["evidence"][0]
    assert first["fix"].startswith("Lower the batch size from 65,536 to 16,384.")
