"""`tfleak attach --inject`, on jobs that these tests start."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import ENVIRONMENT, JOBS, line_of, script, slow, tfleak

_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
needs_ptrace = pytest.mark.skipif(
    bool(os.geteuid()) and _YAMA.exists() and _YAMA.read_text().strip() != "0",
    reason="only root may use ptrace here",
)


@contextlib.contextmanager
def running(name, python=sys.executable, script=JOBS / "long_lived.py"):
    """Afterwards the job must still finish as it would have."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, script, name], env=ENVIRONMENT, cwd=JOBS, **pipes) as job:
        try:
            assert job.stdout.readline() == "working\n"
            yield job
            assert (job.communicate(timeout=60)[0], job.returncode) == ("finished\n", 0)
        finally:
            job.kill()


def inject(job, folder, seconds=3):
    done = tfleak("attach", "--inject", job.pid, "--max-seconds", seconds, "-o", folder)
    assert done.returncode == 0, done.stderr
    return done.stderr, json.loads((folder / "report.json").read_text())


@needs_ptrace
@pytest.mark.parametrize("python", ["3.7", "3.14"])
def test_it_names_the_line_and_keeper_and_can_come_again(tmp_path, bare_python, python):
    with running("leaking", bare_python(python)) as job:
        for visit in ("first", "second"):
            said, report = inject(job, tmp_path / visit)
            [found] = report["findings"]
            assert found["line"] == line_of("long_lived.py", "leaking"), said
            assert (found["verdict"], found["kept_by"]) == ("leak", "history")


@needs_ptrace
@pytest.mark.parametrize("python", ["3.8", "3.12", slow("3.7"), slow("3.11"), slow("3.14")])
def test_it_leaves_the_jobs_modules_and_collector_alone(tmp_path, bare_python, python):
    for name in ("ast", "token", "json"):
        script(tmp_path, "MINE = True", f"{name}.py")
    job = script(tmp_path, (JOBS / "watches_itself.py").read_text())
    with running("", bare_python(python), job) as process:
        said, report = inject(process, tmp_path / "out", 2)
    assert report["lines"] and "tfleak failed" not in str(report["notes"]), said


@needs_ptrace
@pytest.mark.parametrize(("python", "is_on"), [("3.11", True), ("3.13", False), slow("3.14", True)])
def test_it_starts_no_collection_though_one_is_nearly_due(tmp_path, bare_python, python, is_on):
    text = f"""
import _thread, gc, sys
main, others = _thread.get_ident(), []
gc.callbacks.append(lambda *_: _thread.get_ident() == main or others.append(True))
gc.collect()
gc.set_threshold(gc.get_count()[0] + 10)
{is_on} or gc.disable()
print("working", flush=True)
sys.stdin.read()
assert not others and gc.isenabled() == {is_on}
print("finished")
"""
    with running("", bare_python(python), script(tmp_path, text)) as job:
        assert "Cannot inject" not in inject(job, tmp_path / "out", 1)[0]


@needs_ptrace
def test_a_full_buffer_whose_older_items_are_unseen_is_no_leak(tmp_path):
    with running("ring") as job:
        report = inject(job, tmp_path / "out")[1]
    assert report["lines"][0]["peak_bytes"] > 32 << 20 and not report["findings"]


@needs_ptrace
@pytest.mark.tensorflow
def test_it_hooks_a_tensorflow_that_is_already_running(tmp_path):
    with running("retracing") as job:
        found = inject(job, tmp_path / "out", 5)[1]["findings"][0]
    assert (found["kind"], found["line"]) == ("retracing", line_of("long_lived.py", "retracing"))


@needs_ptrace
def test_source_that_has_changed_on_disk_is_not_quoted(tmp_path):
    """Nor can its loops be read, so the job is judged by time."""
    copy = tmp_path / "job.py"
    copy.write_text((JOBS / "long_lived.py").read_text())
    with running("leaking", script=copy) as job:
        copy.write_text("edited = True\n" * 50)
        report = inject(job, tmp_path / "out", 11)[1]
    [found] = report["findings"]
    assert (found["line"], found["source"] or "") == (line_of("long_lived.py", "leaking"), "")
    assert any("has changed since" in note for note in report["notes"])


def test_where_it_cannot_get_in_it_says_what_to_do_and_watches_from_outside(tmp_path):
    with running("leaking") as job:
        job.send_signal(signal.SIGSTOP)
        os.waitpid(job.pid, os.WUNTRACED)
        said, report = inject(job, tmp_path / "out", 1)
        job.send_signal(signal.SIGCONT)
    assert "Cannot inject" in said and "from outside instead" in said
    assert report["run"]["peak_host_bytes"] and not report["lines"]


def test_plain_attach_loads_nothing_into_the_job(tmp_path):
    with running("leaking") as job:
        assert tfleak("attach", job.pid, "--max-seconds", 1, "-o", tmp_path / "out").returncode == 0
        assert "tfleak_" not in Path(f"/proc/{job.pid}/maps").read_text()
