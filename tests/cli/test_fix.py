"""`tfleak fix`, on real jobs. Most of them need no TensorFlow, which keeps their reruns short."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import JOBS, MIB, run, script, slow, tfleak

HISTORY = """\
import time
import numpy as np
from monitor import Monitor

private_monitor = Monitor()
for step in range(100):
    private_monitor.update(np.full((512, 512), step, np.float32))
    time.sleep(0.005)
np.save("result.npy", private_monitor.mean())
print("mean", private_monitor.mean())
"""
MONITOR = b"""\
# coding: latin-1\r
class Monitor:\r
\tdef __init__(self):\r
\t\tself.private_masks = []\r
\r
\tdef update(self, mask):\r
\t\tself.private_masks.append(mask)  # d\xe9j\xe0 vu\r
\r
\tdef mean(self):\r
\t\treturn sum(mask.mean() for mask in self.private_masks[-3:])\r
"""


def fix(folder, *arguments):
    return tfleak("fix", *arguments, cwd=folder, stdin=subprocess.DEVNULL)


def report_in(folder):
    return json.loads((folder / "out/report.json").read_text())


def fix_new_job(folder, text, *options):
    script(folder, text)
    return fix(folder, "--yes", "-o", "out", *options, "job.py")


# The next tests share one run, and the last of them changes its files.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fix")
    script(folder, HISTORY)
    (folder / "monitor.py").write_bytes(MONITOR)
    screen = tfleak("run", "-o", "out", "job.py", cwd=folder).stderr
    assert "Get a tested patch: tfleak fix out\n" in screen
    return folder


@pytest.fixture(scope="module")
def fixed(folder):
    with open(folder / "stdout", "wb") as stdout:
        command = [sys.executable, "-m", "tfleak", "fix", "out", "--yes"]
        done = subprocess.run(command, cwd=folder, stdout=stdout, stderr=subprocess.PIPE)
    assert done.returncode == 0, done.stderr
    return done.stderr.decode()


def test_it_asks_first_and_names_the_files_that_the_job_writes(folder):
    done = fix(folder, "out")
    assert (done.returncode, done.stdout) == (2, "")
    assert "seen to write:\n  result.npy\n" in done.stderr and "Give --yes" in done.stderr


def test_stdout_is_a_diff_that_git_applies_and_no_file_changes(folder, fixed):
    assert "SAFE  Peak " in fixed and "Apply it: tfleak fix out --write" in fixed
    assert (folder / "monitor.py").read_bytes() == MONITOR
    assert (folder / "out/fix.patch").read_bytes() == (folder / "stdout").read_bytes()
    assert run(["git", "apply", "--check", "stdout"], cwd=folder).returncode == 0


def test_the_reports_show_the_outcome(folder, fixed):
    patch = report_in(folder)["findings"][0]["patch"]
    assert (patch["safe"], patch["changes"]) == (True, None)
    assert patch["before_bytes"] - patch["after_bytes"] > 80 * MIB
    for name in ("report.html", "report.md", "report.txt"):
        assert "Tested with tfleak fix" in (folder / "out" / name).read_text()


def test_a_bundle_has_the_outcome_and_not_the_patch(folder, fixed):
    tfleak("bundle", "out", "--no-source", "-o", "ticket.zip", cwd=folder)
    with zipfile.ZipFile(folder / "ticket.zip") as bundle:
        contents = b"".join(map(bundle.read, bundle.namelist()))
    assert b"private_m" not in contents and b"monitor.py" not in contents
    shown = tfleak("report", "ticket.zip", "--format", "json", cwd=folder).stdout
    assert json.loads(shown)["findings"][0]["patch"]["safe"]
    assert "never runs a command from a bundle" in fix(folder, "ticket.zip").stderr


def test_write_applies_the_tested_patch_once_and_runs_nothing(folder, fixed):
    before = run([sys.executable, "job.py"], cwd=folder).stdout
    with open(folder / "stdout", "wb") as stdout:
        command = [sys.executable, "-m", "tfleak", "fix", "out", "--write"]
        subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=stdout, check=True)
    trim = b"vu\r\n\t\tdel self.private_masks[:-3]\r\n"
    assert (folder / "monitor.py").read_bytes() == MONITOR.replace(b"vu\r\n", trim)
    assert run([sys.executable, "job.py"], cwd=folder).stdout == before
    again = fix(folder, "out", "--write")
    assert again.returncode == 2 and "monitor.py has changed since the run" in again.stderr


LOOP = """\
import os, time
import numpy as np
frames = []
for step in range(100):
    frame = np.full((512, 512), step, np.float32)
    time.sleep(0.005)
"""


def test_a_healthy_job_is_left_alone_and_its_output_stays_off_stdout(tmp_path):
    done = fix_new_job(tmp_path, LOOP + "print('the end')", "--unsafe", "--limit", "8G")
    assert (done.returncode, done.stdout) == (0, "")
    assert "the end" in done.stderr and "Run 1" not in done.stderr


def test_a_list_that_is_read_after_the_loop_gets_advice_and_no_patch(tmp_path):
    done = fix_new_job(tmp_path, LOOP + "    frames.append(frame)\nprint(sum(frames).mean())")
    assert (done.returncode, done.stdout) == (10, "")
    assert "No patch: " in done.stderr and "Advice: Store only the" in done.stderr
    assert report_in(tmp_path)["findings"][0]["patch"] is None


def test_a_job_that_differs_from_itself_gets_no_safe_patch(tmp_path):
    text = LOOP + "    frames.append(frame)\nprint(frames[-1].mean(), os.urandom(8).hex())"
    done = fix_new_job(tmp_path, text)
    assert (done.returncode, done.stdout) == (10, "")
    assert "Two seeded runs of the original job do not agree" in done.stderr

    done = fix(tmp_path, "out", "--yes", "--unsafe")
    assert done.returncode == 0 and "+    del frames[:-1]" in done.stdout
    assert "UNSAFE  " in done.stderr and "out --write --unsafe" in done.stderr
    assert report_in(tmp_path)["findings"][0]["patch"]["safe"] is False
    assert fix(tmp_path, "out", "--write").returncode == 2  # it would have to search again
    assert (tmp_path / "job.py").read_text() == text


def test_two_findings_get_one_diff(tmp_path):
    text = LOOP.replace("frames = []", "frames, rows = [], []") + (
        "    frames.append(frame)\n"
        "    scores = np.full((512, 400), step, np.float32)\n"
        "    rows.append(scores[0])\n"
        "print(frames[-1].mean(), np.concatenate(rows).sum())\n"
    )
    done = fix_new_job(tmp_path, text)
    assert "+    del frames[:-1]" in done.stdout and "scores[0].copy()" in done.stdout, done.stderr
    assert done.stdout.count("--- a/job.py") == 1 and "\nSAFE  " in done.stderr
    assert report_in(tmp_path)["patch_trials"][-1].startswith("All together: ")


def test_a_notebook_gets_its_changed_cell(tmp_path):
    sources = [
        "%env A=1\nframes = []",
        LOOP.replace("frames = []\n", "") + "    frames.append(frame)",
    ]
    cells = [{"cell_type": "code", "source": text} for text in [*sources, "frames[-2].mean()"]]
    saved = json.dumps({"nbformat": 4, "cells": cells})
    script(tmp_path, saved, "job.ipynb")
    done = fix(tmp_path, "--yes", "--write", "--unsafe", "job.ipynb")
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "Replace job.ipynb, cell 2 with:\n\n" in done.stderr
    assert "    frames.append(frame)\n    del frames[:-2]\n" in done.stderr
    assert (tmp_path / "job.ipynb").read_text() == saved


def test_a_setting_is_given_as_a_command_line(tmp_path):
    done = fix_new_job(tmp_path, (JOBS / "slack.py").read_text() + "print(len(survivors))")
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert re.search(r"Run the job as:\n.* MALLOC_MMAP_THRESHOLD_=32768 \S+ job\.py\n", done.stderr)


def assert_safe_patch_saves_memory(folder, job, case):
    shutil.copy(JOBS / job, folder)
    done = fix(folder, "--yes", "-o", "out", job, case)
    assert done.returncode == 0 and done.stdout and "\nSAFE  " in done.stderr, done.stderr
    patches = [finding["patch"] for finding in report_in(folder)["findings"] if finding["patch"]]
    assert sum(patch["before_bytes"] - patch["after_bytes"] for patch in patches) > 60 * MIB


@pytest.mark.parametrize("case", ["slices", "exceptions", "cache", slow("figures"), slow("cycles")])
def test_each_patch_for_python_objects_saves_the_memory(tmp_path, case):
    assert_safe_patch_saves_memory(tmp_path, "patchable_objects.py", case)


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("job", "case"),
    [
        ("patchable_pipelines.py", "shuffle"),
        slow("patchable_pipelines.py", "cache"),
        slow("patchable_pipelines.py", "prefetch"),
        slow("patchable_pipelines.py", "episodes"),
        slow("patchable_pipelines.py", "clips"),
        slow("patchable_pipelines.py", "arrays"),
        ("patchable_traces.py", "number"),
        slow("patchable_traces.py", "shape"),
        slow("patchable_traces.py", "load"),
        slow("patchable_graphs.py", "pipeline"),
        slow("patchable_graphs.py", "assign"),
    ],
)
def test_each_patch_for_tensorflow_saves_the_memory(tmp_path, job, case):
    assert_safe_patch_saves_memory(tmp_path, job, case)
