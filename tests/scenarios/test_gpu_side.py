"""The GPU side of tensor-slices, on the corpus's recordings from the simulated GPU."""

import functools
import io
from dataclasses import replace
from pathlib import Path

import archives
import pytest
from madeup import Job
from rich.console import Console
from support import MIB

from tfleak.analysis.diagnose import diagnose
from tfleak.experiments.scenarios.catalogue import find
from tfleak.experiments.scenarios.results import Result
from tfleak.experiments.scenarios.summary import summarize
from tfleak.render.scenario import print_summary, summary_as_markdown

FAMILY = find("tensor-slices")
RECORDED = ("arrays", "delete-arrays", "delete-all", "pinned-to-cpu")


@functools.cache
def result(name):
    report = diagnose(archives.load(f"simulated_gpu_tensor_slices_{name.replace('-', '_')}"))
    return Result(find(f"tensor-slices/{name}").variants[0], Path("run"), report, "")


def summary_with(**changed):
    results = [changed.get(name.replace("-", "_"), result(name)) for name in RECORDED]
    return summarize(FAMILY, results, 200)


def test_live_bytes_fall_at_del_while_nvml_does_not():
    early, late = result("delete-all").gpu_early, result("delete-all").gpu_late
    assert (early.live, late.live) == pytest.approx((250 * MIB, 50 * MIB), abs=5 * MIB)
    assert early.shown == late.shown == 2560 * MIB
    _, arrays, datasets, pinned = summary_with().gpu.lesson
    assert "does not free" in arrays
    assert "tensors in use fall" in datasets and "nvidia-smi still shows 2.5 GiB" in datasets
    assert "the arrays stay off the GPU" in pinned


def test_the_lesson_follows_the_figures():
    kept = result("arrays").report
    lesson = summary_with(
        delete_all=replace(result("delete-all"), report=kept),
        pinned_to_cpu=replace(result("pinned-to-cpu"), report=kept),
    ).gpu.lesson
    assert "does not free" in lesson[2] and "stay off" not in lesson[3]


def test_without_nvmls_figures_nothing_is_claimed_of_them():
    report = result("delete-all").report
    [gpu] = report.gpus
    points = [replace(point, device_bytes=None, process_bytes=None) for point in gpu.steps]
    blind = replace(report, gpus=[replace(gpu, steps=points)])
    side = summary_with(delete_all=replace(result("delete-all"), report=blind)).gpu
    assert "tensors in use fall" in side.lesson[2] and "nvidia-smi" not in side.lesson[2]
    assert side.rows[2][3:] == ("-", "-")


def test_the_terminal_and_the_markdown_show_it_and_name_the_card():
    terminal = io.StringIO()
    print_summary(summary_with(), Console(file=terminal, width=100))
    for text in (terminal.getvalue(), summary_as_markdown(summary_with())):
        assert all(
            phrase in text for phrase in ("Simulated GPU", "nvidia-smi late", "tensors in use fall")
        )


def test_a_run_without_a_gpu_has_no_such_side():
    results = [replace(result(name), report=Job().report()) for name in RECORDED]
    assert summarize(FAMILY, results, 200).gpu is None
