"""TensorFlow's pool on the simulated GPU, and on real hardware if there is any."""

import sys

import pytest
import simulated_gpu
from simulated_gpu import FOR_A_POOL_OF_1_GIB
from support import MIB, line_of, slow, watch_job

pytestmark = pytest.mark.tensorflow
JOB = "on_a_gpu.py"
CONTEXT = 100 * MIB


def simulate(folder, fault, *options, python=sys.executable, cards=1, **variables):
    gpu = simulated_gpu.environment(python, cards=cards, mib=FOR_A_POOL_OF_1_GIB)
    env = {**gpu, **variables}
    return watch_job(folder, JOB, *options, python=python, env=env, arguments=[fault]).report


@pytest.mark.parametrize(
    ("version", "visible", "options"),
    [("newest", "1", []), slow("2.15", "GPU-a1", ["--no-ledger"])],
)
def test_a_leak_on_the_visible_card_shows_though_nvml_is_flat(
    tmp_path, python_for, version, visible, options
):
    machine = {"python": python_for(version), "cards": 2, "CUDA_VISIBLE_DEVICES": visible}
    report = simulate(tmp_path, "leak", *options, **machine)
    leak = next(f for f in report["findings"] if f["device"] == "gpu:1")
    assert (leak["verdict"], leak["kept_by"]) == ("leak", "outputs")
    assert leak["line"] == line_of(JOB, "leak")
    assert leak["growth"]["bytes"] == pytest.approx(4 * MIB, rel=0.1)
    hidden, gpu = report["gpus"]
    assert (hidden["visible"], hidden["tensorflow_name"]) == (False, None)
    assert hidden["peak_device_bytes"] == 0
    assert (gpu["name"], gpu["tensorflow_name"]) == ("Simulated GPU", "GPU:0")
    last = gpu["steps"][-2]
    assert last["device_bytes"] == last["process_bytes"] == 1024 * MIB + CONTEXT
    assert last["live_bytes"] == pytest.approx(4 * MIB * last["step"], rel=0.1)
    assert leak["growth"]["limit_reached_at"] == pytest.approx(
        256, abs=15
    )  # the pool, not the card
    assert options or len(report["findings"]) == 1


@pytest.mark.parametrize("version", ["newest", slow("2.15")])
def test_tensor_slices_on_the_gpu_that_cuda_counts_first(tmp_path, python_for, version):
    variables = {"SIMULATED_GPU_FASTEST_LAST": "1", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    report = simulate(tmp_path, "slices", python=python_for(version), cards=3, **variables)
    [finding] = report["findings"]
    assert (finding["kind"], finding["line"]) == ("gpu-tensor-slices", line_of(JOB, "slices"))
    assert (finding["device"], finding["method"]) == ("gpu:2", "measured")
    assert "grows by doubling" in " ".join(finding["evidence"])
    gpu = report["gpus"][2]
    assert gpu["tensorflow_name"] == "GPU:0"
    assert 176 * MIB <= gpu["peak_live_bytes"] <= gpu["peak_reserved_bytes"] < 1024 * MIB
    assert gpu["peak_process_bytes"] == gpu["peak_reserved_bytes"] + CONTEXT


def test_of_two_mirrored_cards_only_the_one_that_leaks_is_blamed(tmp_path):
    report = simulate(tmp_path, "mirrored", cards=2)
    [leak] = report["findings"]
    assert (leak["verdict"], leak["device"], leak["kept_by"]) == ("leak", "gpu:1", "outputs")
    assert leak["line"] == line_of(JOB, "mirrored")
    assert leak["growth"]["bytes"] == pytest.approx(4 * MIB, rel=0.1)
    first, second = report["gpus"]
    assert (first["tensorflow_name"], second["tensorflow_name"]) == ("GPU:0", "GPU:1")
    assert first["peak_process_bytes"] == second["peak_process_bytes"] == 1024 * MIB + CONTEXT
    assert 8 * MIB <= first["peak_live_bytes"] < 80 * MIB
    assert second["peak_live_bytes"] >= 160 * MIB


@pytest.mark.parametrize(
    ("version", "fault", "marker"),
    [("newest", "full", "weights"), slow("2.15", "fragmented", "gap")],
)
def test_an_error_that_the_job_catches_is_of_a_full_or_a_fragmented_pool(
    tmp_path, python_for, version, fault, marker
):
    [finding] = simulate(tmp_path, fault, python=python_for(version))["findings"]
    assert (finding["kind"], finding["device"]) == ("pool-exhausted", "gpu:0")
    assert finding["line"] == line_of(JOB, marker) and fault in finding["summary"]


@pytest.mark.parametrize(
    ("fault", "marker", "pooled"), [slow("full", "weights", True), ("absurd", "absurd", False)]
)
def test_the_same_error_on_the_host(tmp_path, fault, marker, pooled):
    pool = {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": "1024"}
    env = {"TF_ENABLE_ONEDNN_OPTS": "0", **(pool if pooled else {})}
    first = watch_job(tmp_path, JOB, env=env, arguments=[fault]).first
    assert (first["kind"], first["device"]) == ("pool-exhausted", "host")
    assert first["line"] == line_of(JOB, marker)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "kind"), [("leak", "python-retention"), ("slices", "gpu-tensor-slices")]
)
def test_on_real_hardware(tmp_path, fault, kind):
    report = watch_job(tmp_path, JOB, arguments=[fault]).report
    if not any(gpu["tensorflow_name"] for gpu in report["gpus"]):
        pytest.skip("this TensorFlow uses no GPU")
    first = report["findings"][0]
    assert (first["kind"], first["line"], first["device"][:4]) == (
        kind,
        line_of(JOB, fault),
        "gpu:",
    )
