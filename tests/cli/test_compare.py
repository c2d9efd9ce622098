import json

import pytest
from support import script, tfleak, watch

LEAKS = """
import time, tfleak
frames, labels, b = [], [], 1
for _ in range(40):
    tfleak.step()
    frames.append(bytearray((0<b>0) * 3 << 20))
    time.sleep(0.002)
    # Far enough apart to be two faults.
    #
    #
    labels.append(bytearray(1 << 20))
"""
EDITED = "# A new comment.\n\n\n" + LEAKS.replace(
    "frames.append(bytearray((0<b>0) * 3 << 20))", "pass"
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    before = watch(folder / "a", script(folder, LEAKS), cwd=folder)
    after = watch(folder / "b", script(folder, EDITED), cwd=folder, env={"MALLOC_ARENA_MAX": "2"})
    return before.folder, after.folder


def test_findings_are_matched_though_their_lines_moved(runs):
    result = json.loads(tfleak("compare", *runs, "--format", "json").stdout)
    lines = [
        (change["status"], *((change[side] or {}).get("line") for side in ("before", "after")))
        for change in result["findings"]
    ]
    assert lines == [("still-there", 11, 14), ("fixed", 6, None)]
    assert result["environment"] == {"MALLOC_ARENA_MAX": [None, "2"]}


@pytest.mark.parametrize(
    ("backwards", "gate", "code"),
    [(False, "new", 0), (True, "new", 10), (False, "leak", 10), (False, "retained,new", 0)],
)
def test_fail_on_is_a_gate(runs, backwards, gate, code):
    assert tfleak("compare", *runs[:: -1 if backwards else 1], "--fail-on", gate).returncode == code


def test_both_texts_show_the_statuses_and_keep_source_as_text(runs):
    screen = tfleak("compare", *runs).stdout
    assert "leak -> leak: 1 still there, 1 fixed." in screen and "MALLOC_ARENA_MAX" in screen
    markdown = tfleak("compare", *runs, "--format", "markdown").stdout
    assert r"\<b\>" in markdown and "<b>" not in markdown


def test_a_folder_that_is_no_run_is_named(runs, tmp_path):
    done = tfleak("compare", runs[0], tmp_path)
    assert (done.returncode, str(tmp_path) in done.stderr) == (2, True)


SPIKE = """
import tfleak
for _ in range(6):
    tfleak.step()
    scratch = b"x" * ({} << 20)
    del scratch
"""


def test_a_higher_peak_fails_the_gates_and_its_line_is_named(tmp_path):
    gate = ("--fail-over", "120M")
    low, high = (
        watch(tmp_path / str(mib), *gate, script(tmp_path, SPIKE.format(mib)), cwd=tmp_path)
        for mib in (60, 160)
    )
    assert (low.done.returncode, high.done.returncode) == (0, 10)
    done = tfleak("compare", low.folder, high.folder, "--fail-on", "peak", "--format", "json")
    [peak] = json.loads(done.stdout)["higher_peaks"]
    assert (done.returncode, peak["grown"][0]["after_place"]) == (10, "job.py:5")
    assert tfleak("compare", high.folder, low.folder, "--fail-on", "peak").returncode == 0
