"""The heap profile, as Go's pprof reads it."""

import gzip
import os
import pty
import re
import subprocess

import pytest
from archives import report_of
from sample_reports import with_text
from sharing import leaking, saved, tfleak
from support import ENVIRONMENT, TFLEAK, on_path, run

from tfleak.render.pprof import render_pprof


@pytest.fixture
def traces(tmp_path):
    """Return a function that gives a profile's (bytes, frames) pairs, the largest first."""

    def read(profile, *options):
        path = tmp_path / "heap.pb.gz"
        path.write_bytes(profile)
        done = run([on_path("go"), "tool", "pprof", "-traces", "-unit=B", *options, path])
        assert done.returncode == 0, done.stderr
        found = []
        for block in re.split(r"^-+\+-+\n", done.stdout, flags=re.MULTILINE)[1:-1]:
            _pid, first, *callers = block.splitlines()
            size, leaf = first.split(None, 1)
            frames = [leaf, *(caller.strip() for caller in callers)]
            found.append((int(size.removesuffix("B")), frames))
        return sorted(found, reverse=True)

    return read


def bytes_under(found, text):
    return sum(size for size, frames in found if any(text in frame for frame in frames))


def test_a_stage_stands_on_the_line_that_built_it(traces):
    report = report_of("cache_prefetch_cache_after_repeat")
    found = traces(render_pprof(report))
    size, (stage, line) = found[0]
    assert stage == "tf.data cache"
    assert line.endswith("cache() (scenarios/cache_prefetch/cache_after_repeat.py:23)")
    assert size == pytest.approx(report.findings[0].held_bytes, rel=0.01)
    assert bytes_under(found, "") == pytest.approx(report.memory.peak.total, abs=100)


def test_a_path_goes_from_the_callers_down_to_native_code(traces):
    report = report_of("anonymous_resources")
    finding = report.findings[0]
    found = traces(render_pprof(report), "-sample_index=inuse_space")
    line = f"({finding.file}:{finding.line})"
    assert bytes_under(found, line) == pytest.approx(finding.held_bytes, rel=0.05)
    frames = next(frames for _, frames in found if bytes_under([(1, frames)], line))
    assert any(frame.startswith(finding.native_stack[0].function) for frame in frames)
    assert frames[-1].endswith(f"({finding.called_from[-1]})")


def test_a_path_goes_through_a_library(traces):
    report = report_of("framework_shuffled")
    finding = report.findings[0]
    frames = next(f for _, f in traces(render_pprof(report)) if f[0] == "tf.data shuffle")
    expected = [f"{line.function} ({line.file}:{line.line})" for line in finding.library_path]
    assert expected and frames[1 : len(expected) + 1] == expected[::-1]


@pytest.mark.parametrize("name", ["workers_fork", "server_leaking"])
def test_the_lines_of_other_processes_are_there(traces, name):
    report = report_of(name)
    finding = report.findings[0]
    found = traces(render_pprof(report))
    assert bytes_under(found, f"({finding.file}:{finding.line})") > 0.8 * finding.held_bytes


def test_a_gpu_is_kept_apart_from_ram(traces):
    report = report_of("simulated_gpu_leak")
    finding = report.findings[0]
    line = f"({finding.file}:{finding.line})"
    profile = render_pprof(report)
    on_gpu = traces(profile, "-sample_index=gpu_inuse_space")
    assert bytes_under(on_gpu, line) == pytest.approx(finding.held_bytes, rel=0.1)
    assert bytes_under(on_gpu, "GPU 0") == bytes_under(on_gpu, "")
    assert bytes_under(traces(profile), line) < finding.held_bytes / 5


def test_the_tensors_of_a_peak_are_grouped_by_role(traces):
    report = report_of("simulated_gpu_resnet")
    found = traces(render_pprof(report), "-sample_index=peak_tensor_space")
    on_gpu = [(size, frames) for size, frames in found if frames[-1] == "GPU 0"]
    assert bytes_under(on_gpu, "") == report.peaks[0].live_bytes
    assert bytes_under(on_gpu, "activations") > report.peaks[0].live_bytes / 2


def test_a_users_text_cannot_control_the_terminal(traces):
    profile = render_pprof(with_text("\x1b[2J\udcff<b>"))
    assert b"\x1b[2J" not in gzip.decompress(profile)
    assert bytes_under(traces(profile), r"\x1b[2J\udcff<b>") > 0


@pytest.mark.parametrize("options", [[], ["--no-source"]])
def test_the_command_writes_a_redacted_profile(tmp_path, traces, options):
    folder = saved(leaking(source="log.append(post(password='hunter2'))"), tmp_path / "run")
    profile = tfleak("report", folder, "--format", "pprof", *options).stdout_bytes
    assert b"hunter2" not in gzip.decompress(profile)
    assert (b"log.append" in gzip.decompress(profile)) == (not options)
    assert traces(profile)


def test_it_is_not_written_to_a_terminal(tmp_path):
    folder = saved(leaking(), tmp_path / "run")
    primary, secondary = pty.openpty()
    command = [*TFLEAK, "report", folder, "--format", "pprof"]
    try:
        done = subprocess.run(
            command, env=ENVIRONMENT, stdout=secondary, stderr=subprocess.PIPE, text=True
        )
    finally:
        os.close(primary)
        os.close(secondary)
    assert done.returncode == 2 and "Send it to a file" in done.stderr
