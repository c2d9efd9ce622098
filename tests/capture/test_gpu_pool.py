"""TensorFlow's pool on the simulated GPU, and on real hardware if there is any."""

import sys

import pytest
import simulated_gpu
from simulated_gpu import CARD_MIB, FOR_A_POOL_OF_1_GIB
from support import MIB, line_of, slow, watch_job

pytestmark = pytest.mark.tensorflow
JOB = "on_a_gpu.py"
CONTEXT = 100 * MIB
WORKSPACE = 512 * MIB
GROWTH = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}
ASYNC = {"TF_GPU_ALLOCATOR": "cuda_malloc_async"}


def simulate(folder, fault, *options, python=sys.executable, cards=1, mib=CARD_MIB, **variables):
    env = {**simulated_gpu.environment(python, cards=cards, mib=mib), **variables}
    return watch_job(folder, JOB, *options, python=python, env=env, arguments=[fault]).report


def advises_growth_to_save_ram(report):
    return any("ALLOW_GROWTH" in text and "of RAM" in text for text in report["details"])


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
    pool = last["device_bytes"] - CONTEXT
    assert pool > 0.95 * CARD_MIB * MIB and last["process_bytes"] is None  # as in a container
    assert last["live_bytes"] == pytest.approx(4 * MIB * last["step"], rel=0.1)
    assert leak["limit_bytes"] == pytest.approx(pool, abs=2 * MIB)  # and not the card
    assert leak["growth"]["limit_reached_at"] == pytest.approx(pool / (4 * MIB), rel=0.06)
    assert options or len(report["findings"]) == 1
    assert report["memory"]["peak"]["pool_index"] == pytest.approx(pool / 32, rel=0.02)


@pytest.mark.parametrize(
    ("job", "options", "cards", "index_mib"),
    [
        ("convolutions", [], 1, 2500),
        slow("with_two_limited_cards", ["--no-ledger"], 2, 512),
        slow("with_two_limited_cards", [], 2, 512),
        slow("convolutions", ["--no-ledger"], 1, 2500),
    ],
)
def test_the_index_of_a_large_pool_is_no_finding(tmp_path, job, options, cards, index_mib):
    report = simulate(tmp_path, job, *options, cards=cards)
    assert report["verdict"] == "healthy" and advises_growth_to_save_ram(report)
    split = report["memory"]["peak"]
    assert split["pool_index"] == pytest.approx(index_mib * MIB, rel=0.02)
    assert split["allocator_slack"] + split["unexplained"] < 200 * MIB


@pytest.mark.parametrize(
    ("version", "options"), [("newest", []), slow("2.15", []), slow("newest", ["--no-ledger"])]
)
def test_with_memory_growth_the_index_is_small(tmp_path, python_for, version, options):
    report = simulate(tmp_path, "with_memory_growth", *options, python=python_for(version))
    assert report["memory"]["peak"]["pool_index"] < 100 * MIB
    assert report["verdict"] == "healthy" and not advises_growth_to_save_ram(report)


@pytest.mark.parametrize(
    ("version", "variables"),
    [("newest", GROWTH), slow("newest", ASYNC), slow("2.15", GROWTH), slow("2.15", ASYNC)],
)
def test_cudnns_optional_workspace_is_not_a_need(tmp_path, python_for, version, variables):
    options = ("--gpu-limit", "100M")
    report = simulate(tmp_path, "convolutions", *options, python=python_for(version), **variables)
    [gpu] = report["gpus"]
    assert gpu["peak_workspace_bytes"] >= WORKSPACE
    [peak] = [peak for peak in report["peaks"] if peak["device"] == "gpu:0"]
    needs = (peak["live_bytes"], gpu["peak_live_bytes"], report["forecast"]["peak_gpu_bytes"])
    assert all(6 * MIB <= need <= 20 * MIB for need in needs)  # a few tensors of 2 MiB
    assert (report["verdict"], report["forecast"]["fits"]) == ("healthy", True)


@pytest.mark.parametrize(
    ("version", "variables"), [("newest", ASYNC), slow("2.15", ASYNC), slow("newest", {})]
)
def test_a_refused_workspace_is_not_out_of_memory(tmp_path, python_for, version, variables):
    machine = {"python": python_for(version), "mib": 4096, "SIMULATED_GPU_WORKSPACE_MIB": "4000"}
    report = simulate(tmp_path, "convolutions", **machine, **variables)
    assert report["verdict"] == "healthy"
    assert report["gpus"][0]["peak_workspace_bytes"] < 100 * MIB  # autotuning's copy of an output


@pytest.mark.parametrize("variables", [ASYNC, slow(GROWTH)])
def test_a_leak_after_set_visible_devices_is_counted_once(tmp_path, variables):
    report = simulate(tmp_path, "leak_on_the_last_card", cards=2, **variables)
    [leak] = report["findings"]
    assert (leak["device"], leak["line"]) == ("gpu:1", line_of(JOB, "leak"))
    unused, used = report["gpus"]
    assert (unused["tensorflow_name"], used["tensorflow_name"]) == (None, "GPU:0")
    assert used["peak_live_bytes"] == pytest.approx(160 * MIB, rel=0.05)


@pytest.mark.parametrize("version", ["newest", slow("2.15")])
def test_tensor_slices_on_the_gpu_that_cuda_counts_first(tmp_path, python_for, version):
    variables = {"SIMULATED_GPU_FASTEST_LAST": "1", "SIMULATED_GPU_CONTAINER": "0", **GROWTH}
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
    assert first["peak_device_bytes"] == second["peak_device_bytes"] > 0.95 * CARD_MIB * MIB
    assert 8 * MIB <= first["peak_live_bytes"] < 80 * MIB
    assert second["peak_live_bytes"] >= 160 * MIB


@pytest.mark.parametrize(
    ("version", "fault", "marker"),
    [("newest", "full", "weights"), slow("2.15", "fragmented", "gap")],
)
def test_an_error_that_the_job_catches_is_of_a_full_or_a_fragmented_pool(
    tmp_path, python_for, version, fault, marker
):
    report = simulate(tmp_path, fault, python=python_for(version), mib=FOR_A_POOL_OF_1_GIB)
    [finding] = report["findings"]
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
