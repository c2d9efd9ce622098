import pytest
from madeup import GIB, Job
from support import MIB

from tfleak.analysis.diagnose import diagnose
from tfleak.recording.events import Device, Gpu, GpuSample, Holding, Pool


def on_gpus(*names, variables=None):
    job = Job()
    job.events[1].environment = variables or {}
    job.outside += [Gpu(n, name, f"GPU-{n}", 16 * GIB) for n, name in enumerate(names)]
    job.counts.append(Device("GPU:0", 0))
    return job


def step(job, live, reserved=15 * GIB, holder=None, device=15 * GIB, share=15 * GIB):
    job.counts.append(Pool("GPU:0", live, live, reserved, 15 * GIB, by_holder=True))
    job.counts += [Holding(holder, "GPU:0", "measured", live, live)] if holder else []
    job.step()
    job.outside.append(GpuSample(job.time, job.steps, 0, device, share))


def test_a_full_card_is_no_leak():
    job = on_gpus("A")
    for _ in range(30):
        step(job, 2 * GIB)
    report = job.report()
    assert report.verdict == "healthy"
    assert "reserves nearly all of it at the start: at most 2 GiB is in use" in str(
        report.details[-1]
    )


def test_other_processes_on_the_card_are_named():
    job = on_gpus("A")
    for _ in range(30):
        step(job, GIB, reserved=2 * GIB, share=2 * GIB)
    assert "Other processes take 13 GiB" in str(job.report().details[-1])


def test_a_pool_is_matched_to_a_card_only_where_cudas_order_is_known():
    def index(*names, **variables):
        job = on_gpus(*names, variables={"CUDA_VISIBLE_DEVICES": "1", **variables})
        step(job, GIB, share=None)
        return next(gpu.index for gpu in job.report().gpus if gpu.tensorflow_name)

    assert index("A", "A") == index("A", "B", CUDA_DEVICE_ORDER="PCI_BUS_ID") == 1
    assert index("A", "B", CUDA_VISIBLE_DEVICES="GPU-0") == 0
    assert index("A", "B") is None


def test_a_buffer_on_the_gpu_is_its_stages():
    job = on_gpus("A")
    stage = job.stage("prefetch_to_device", "Prefetch", job.source(), buffer_size=8000)
    for _ in range(30):
        step(job, 500 * MIB, holder=stage)
    [finding] = job.report().findings
    assert (finding.kind, finding.device, finding.held_bytes) == (
        "prefetch-buffer",
        "gpu:0",
        500 * MIB,
    )
    assert "`prefetch_to_device`" in finding.fix


def test_slices_that_were_deleted_are_only_pooled():
    job = on_gpus("A")
    source = job.stage(
        "from_tensor_slices", "TensorSlice", kib=1024, rows=10, node={"device": "GPU:0"}
    )
    for number in range(30):
        step(job, 11 * GIB if number < 10 else 0, reserved=11 * GIB, holder=source)
    [finding] = job.report().findings
    assert (finding.kind, "since been freed" in finding.evidence[1]) == ("gpu-tensor-slices", True)


def test_an_idle_pinned_pool_is_the_allocator():
    job = Job()
    for _ in range(30):
        job.step(pinned_size=GIB, pinned_used=MIB)
    [finding] = job.report().findings
    assert (finding.verdict, finding.kind) == ("allocator", "pinned-pool")


def index_job(card_gib, live, reserved=None):
    """A healthy job whose pool has reserved the whole card, unless `reserved` says otherwise."""
    job, limit = on_gpus("A"), card_gib * GIB
    reserved = reserved or limit
    for _ in range(30):
        job.counts.append(Pool("GPU:0", live, live, reserved, limit, by_holder=True))
        index = reserved // 32
        job.step(index / MIB, pool_size=index, pool_index=index)
    return job


@pytest.mark.parametrize(
    ("job", "is_advised"),
    [
        (index_job(80, GIB), True),
        (index_job(15, GIB), True),
        (index_job(4, GIB), False),
        (index_job(80, 50 * GIB), False),
        (index_job(80, 10 * GIB, reserved=16 * GIB), False),
    ],
    ids=["80 GiB", "15 GiB", "small card", "pool is used", "growth is on"],
)
def test_memory_growth_is_advised_for_ram_only_if_it_would_shrink_the_index(job, is_advised):
    report = job.report()
    assert report.verdict == "healthy"
    assert (
        any("bookkeeping" in text and "saves" in text for text in map(str, report.details))
        == is_advised
    )


@pytest.mark.parametrize(("earlier_peak", "verdict"), [(GIB, "healthy"), (6 * GIB, "allocator")])
def test_a_pool_that_grew_for_optional_workspace_is_no_finding(earlier_peak, verdict):
    job = on_gpus("A")
    job.counts.append(Pool("GPU:0", GIB, earlier_peak, 8 * GIB, 15 * GIB, True, workspace=4 * GIB))
    job.step()
    for _ in range(30):
        step(job, GIB, reserved=8 * GIB, device=8 * GIB, share=8 * GIB)
    assert job.report().verdict == verdict


@pytest.mark.parametrize(
    ("has_ledger", "live", "fits"),
    [(True, GIB, False), (False, GIB, None), (False, 5 * GIB, False)],
)
def test_a_peak_that_may_be_optional_workspace_does_not_rule_out_a_smaller_gpu(
    has_ledger, live, fits
):
    job = on_gpus("A")
    for _ in range(30):
        job.counts.append(Pool("GPU:0", live, 9 * GIB, limit=15 * GIB, by_holder=has_ledger))
        job.step()
    recording = job.recording()
    recording.launch.given_gpu_limit_bytes = 4 * GIB
    assert diagnose(recording).forecast.fits is fits


def test_without_a_pool_each_step_has_nvmls_first_reading():
    job = on_gpus("A")
    for _ in range(10):
        job.step()
        job.outside.append(GpuSample(job.time, job.steps, 0, GIB, GIB))
        job.outside.append(GpuSample(job.time + 0.05, job.steps, 0, 2 * GIB, 2 * GIB))
    [gpu] = job.report().gpus
    assert [point.process_bytes for point in gpu.steps] == [GIB] * 10
    assert gpu.peak_process_bytes == 2 * GIB
