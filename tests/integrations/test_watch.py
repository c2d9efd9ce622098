"""`tfleak.watch()`, in processes of its own: it hooks the allocator of the one that it is in."""

import json
import sys
import textwrap

import pytest
from support import JOBS, MIB, ROOT, line_of, run, script, slow, watch

LEAK = """
import tfleak
kept = []
def leak():
    for _ in range(40):
        tfleak.step()
        kept.append(b"x" * (1 << 20))
"""
LEAKING_LINE = 7


def printed(folder, text, python=sys.executable):
    job = script(folder, LEAK + textwrap.dedent(text))
    done = run([python, job], cwd=folder, env={"PYTHONPATH": str(ROOT), "TMPDIR": str(folder)})
    assert done.returncode == 0, done.stderr
    assert not list(folder.glob("tfleak-*"))
    return done.stdout


@pytest.fixture(scope="module", params=["alone", slow("under tfleak run"), slow("2.15")])
def blocks(request, tmp_path_factory, python_for):
    if request.param == "under tfleak run":
        watched = watch(tmp_path_factory.mktemp("blocks"), "blocks.py", cwd=JOBS)
        done = watched.done
        assert not [note for note in watched.report["notes"] if "tfleak failed" in note]
        assert ("blocks.py", line_of("blocks.py", "array")) in [
            (row["file"], row["line"]) for row in watched.report["lines"]
        ]
    else:
        python = python_for("newest" if request.param == "alone" else request.param)
        done = run([python, "blocks.py"], cwd=JOBS, env={"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr
    reports = json.loads(done.stdout)
    assert not [n for report in reports.values() for n in report["notes"] if "tfleak failed" in n]
    return reports


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("block", "marker", "stage", "kept_by", "mebibytes"),
    [
        ("array", "array", None, "kept", 40),
        ("older dataset", "older cache", "cache", None, 50),
        ("older iterator", "older cache", "cache", None, 50),
        ("shuffle", "shuffle", "shuffle", None, 40),
        ("shuffle again", "shuffle", "shuffle", None, 40),
        ("inner", "tensor", None, "tensors", 30),
        ("thread", "array", None, "kept", 40),
    ],
)
def test_each_block_has_its_own_finding(blocks, block, marker, stage, kept_by, mebibytes):
    [found] = blocks[block]["findings"]
    assert (found["file"], found["line"]) == ("blocks.py", line_of("blocks.py", marker))
    assert (found["stage"], found["kept_by"], found["method"]) == (stage, kept_by, "measured")
    assert found["verdict"] == ("retained" if stage == "shuffle" else "leak")
    if block != "older iterator":  # under `tfleak run`, its first element counts too
        assert found["held_bytes"] == pytest.approx(mebibytes * MIB, rel=0.35)


@pytest.mark.tensorflow
def test_a_block_after_a_leak_is_healthy(blocks):
    assert blocks["healthy"]["verdict"] == "healthy"


@pytest.mark.tensorflow
def test_an_outer_block_sees_what_an_inner_one_does(blocks):
    peaks = {row["line"]: row["peak_bytes"] for row in blocks["outer"]["lines"]}
    assert peaks[line_of("blocks.py", "array")] == pytest.approx(20 * MIB, rel=0.1)
    assert peaks[line_of("blocks.py", "tensor")] == pytest.approx(30 * MIB, rel=0.1)


@pytest.mark.tensorflow
def test_tensorflow_may_be_imported_inside_the_block(tmp_path):
    text = """
    with tfleak.watch() as w:
        import tensorflow as tf
        data = tf.data.Dataset.range(9).map(lambda _: tf.random.normal([1 << 18]))
        for _ in data.repeat().cache().take(50):
            pass
    print(w.report.verdict, w.report.findings[0].stage, w.report.findings[0].method)
    """
    assert printed(tmp_path, text) == "leak cache measured\n"


@pytest.mark.tensorflow
def test_without_the_ledger_it_says_so_and_still_names_the_stage_or_line(tmp_path):
    text = """
    import time, tensorflow as tf
    from tfleak.agent.ledger import library
    library.LIBRARY = __file__
    data = tf.data.Dataset.range(9).map(lambda _: tf.random.normal([1 << 18])).repeat().cache()
    with tfleak.watch() as stages:
        for _ in data.take(80):
            pass
    with tfleak.watch() as lines:
        leak()
    for report in (stages.report, lines.report):
        print(report.verdict, report.findings[0].stage, report.findings[0].line, end=" ")
        print(report.notes[0].split(".")[0])
    """
    note = "Sizes are estimated, not measured: the ledger does not load here"
    assert printed(tmp_path, text).splitlines() == [
        f"leak cache 12 {note}",
        f"leak None {LEAKING_LINE} {note}",
    ]


def test_an_exception_goes_through_and_the_report_is_still_there(tmp_path):
    text = """
    try:
        with tfleak.watch() as w:
            leak()
            raise KeyError("mine")
    except KeyError as error:
        print(error, w.report.verdict, w.report.findings[0].line, w.report.to_dict()["run"]["end"])
        print(w.report)
    """
    first, rest = printed(tmp_path, text).split("\n", 1)
    assert first == f"'mine' leak {LEAKING_LINE} exception"
    for part in ("LEAK  1 MiB per step", "stopped with KeyError", f"job.py:{LEAKING_LINE}", "Fix:"):
        assert part in rest


def test_the_users_text_stays_text_in_a_notebook(tmp_path):
    text = """
    import html, re
    with tfleak.watch() as w:
        for _ in range(40):
            tfleak.step()
            kept.append(b"x" * (1 << 20))  # "><script>alert(1)</script>
    frame = re.fullmatch('<iframe [^>]*srcdoc="([^"]*)"[^>]*></iframe>', w.report._repr_html_())
    print(html.unescape(frame[1]))
    """
    page = printed(tmp_path, text)
    assert "&lt;script&gt;alert(1)" in page and "<script>alert" not in page


def test_nothing_piles_up_over_many_blocks(tmp_path):
    text = """
    import _thread, gc, os, sys, time
    def after(blocks):
        for _ in range(blocks):
            with tfleak.watch():
                tfleak.step()
        while _thread._count():
            time.sleep(0.01)
        gc.collect()
        return len(os.listdir("/proc/self/fd")), len(sys.meta_path), sys.getallocatedblocks()
    before, later = after(20), after(200)
    print(before[:2] == later[:2], later[2] - before[2] < 400)
    with tfleak.watch() as w:
        leak()
    print(w.report.findings[0].line)
    """
    assert printed(tmp_path, text) == f"True True\n{LEAKING_LINE}\n"


def test_a_loop_around_the_block_is_not_its_loop(tmp_path):
    text = """
    for trial in range(2):
        with tfleak.watch() as w:
            for _ in range(30):
                tfleak.step()
    print(w.report)
    """
    report = printed(tmp_path, text)
    assert "Watched: the loop at job.py:11." in report and "30 steps" in report


def test_misuse_is_explained(tmp_path):
    text = """
    import threading
    def attempt(action):
        try:
            action()
        except (RuntimeError, ValueError) as error:
            print(error)
    attempt(lambda: tfleak.watch(min_retained="lots"))
    attempt(lambda: tfleak.watch().report)
    with tfleak.watch() as w:
        attempt(lambda: w.report)
        attempt(w.__enter__)
        thread = threading.Thread(target=attempt, args=[tfleak.watch().__enter__])
        thread.start()
        thread.join()
        leak()
    print(w.report.verdict)
    """
    expected = ("not a size", "not begun", "only after", "already begun", "another thread", "leak")
    for part, line in zip(expected, printed(tmp_path, text).splitlines(), strict=True):
        assert part in line


def test_a_forked_child_leaves_the_block_to_its_parent(tmp_path):
    text = """
    import os
    with tfleak.watch() as w:
        child = os.fork()
        leak()
    if not child:
        with tfleak.watch() as own:
            leak()
        os._exit(own.report.findings[0].line)
    print(os.waitstatus_to_exitcode(os.wait()[1]), w.report.to_dict()["run"]["steps"])
    """
    assert printed(tmp_path, text) == f"{LEAKING_LINE} 40\n"


def test_tracemalloc_may_start_and_stop_across_a_block(tmp_path):
    text = """
    import tracemalloc
    with tfleak.watch():
        tracemalloc.start()
    with tfleak.watch():
        tracemalloc.stop()
    with tfleak.watch() as w:
        for _ in range(40):
            tfleak.step()
            kept.extend([str(n) for n in range(20_000)])
    print(w.report.findings[0].line)
    """
    assert printed(tmp_path, text) == "17\n"


def test_importing_tfleak_loads_nothing_and_an_old_python_is_told_so(tmp_path, python_for):
    text = """
    import sys
    leak()
    print([name for name in sys.modules if name.startswith("tfleak")])
    try:
        tfleak.watch()
    except RuntimeError as error:
        print(error)
    """
    loaded, error = printed(tmp_path, text, python_for("1.15")).splitlines()
    assert loaded == "['tfleak']" and "needs Python 3.10" in error
