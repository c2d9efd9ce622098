"""What `run` and `attach` leave while the job runs, and after a kill of the whole container."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from support import ENVIRONMENT, ROOT, TFLEAK, run, script, slow, tfleak, wait_until

from tfleak.render.formats import FILES
from tfleak.report import Verdict
from tfleak.session import folders, interim, reports
from tfleak.session.verdict_file import VerdictFile

LEAK = """
import time
import tfleak

kept = []
for step in range({steps}):
    kept.append(bytearray(b"x" * 262144)); password = "hunter2hunter2"
    tfleak.step()
    time.sleep({pause})
"""
IMPATIENT_TFLEAK = [
    sys.executable,
    "-c",
    "from tfleak.session import live; live.THRIFTY = live.Pace(0.5, 0.5, 1, 0.1, 0.1)\n"
    "from tfleak.cli.main import main; main()",
]


def manifests_command(tmp_path):
    """Return the command of the Kubernetes Job in the manual, with its mounts in `tmp_path`."""
    page = (ROOT / "docs/clusters.md").read_text()
    words = json.loads(re.search(r"command: (\[.*?])", page, re.DOTALL)[1])
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/termination-log").touch()
    (tmp_path / "reports/lost+found").mkdir(parents=True)
    return [word.replace("$(POD)", "train-x").removeprefix("/") for word in words]


@contextlib.contextmanager
def container(command, folder):
    """Run a command with its stderr in `log`, and SIGKILL all of its processes at the end."""
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=ENVIRONMENT, stderr=log, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_interim(folder):
    """Return whether the report files say so, after checking that they all agree."""
    as_of = json.loads((folder / "report.json").read_text())["interim_as_of"]
    for name in ("report.txt", "report.md", "report.html"):
        text = " ".join((folder / name).read_text().split())
        assert ("interim report, as of" in text) == bool(as_of), name
    return bool(as_of)


def test_the_manifests_command_leaves_a_report_and_a_termination_message(tmp_path):
    script(tmp_path, LEAK.format(steps=120, pause=0.005), "train.py")
    command = manifests_command(tmp_path)
    message = tmp_path / "dev/termination-log"
    inode = message.stat().st_ino
    done = run(command, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Early warning" not in done.stderr
    assert "`--mem=256M`" in " ".join(done.stderr.split())
    assert not is_interim(tmp_path / "reports/train-x")
    assert message.stat().st_ino == inode  # a mounted file cannot be replaced
    assert re.match(r"LEAK .*\ntrain\.py:7 ", message.read_text())
    assert "`memory: 256Mi`" in message.read_text()


def test_a_kill_of_the_whole_container_leaves_a_warning_a_verdict_and_a_report(tmp_path):
    script(tmp_path, LEAK.format(steps=6000, pause=0.02), "train.py")
    *command, job = manifests_command(tmp_path)
    folder, message = tmp_path / "reports/train-x", tmp_path / "dev/termination-log"

    def has_everything():
        if not all((folder / name).exists() for name in FILES):
            return False
        is_warned = "Early warning" in (tmp_path / "log").read_text()
        is_saved = json.loads((folder / "report.json").read_text())["verdict"] == "leak"
        return is_warned and is_saved and message.read_text().startswith("LEAK")

    with container([*command, "--limit", "120M", job], tmp_path):
        wait_until(has_everything)
    log = (tmp_path / "log").read_text()
    assert re.fullmatch(r"tfleak: Early warning.*120 MiB.*\ntfleak: train\.py:7 .*\n.*\n", log)
    assert is_interim(folder)
    assert "interim report, as of" in message.read_text()
    for text in (log, message.read_text(), *((folder / name).read_text() for name in FILES)):
        assert "hunter2" not in text

    assert tfleak("report", folder).returncode == 0
    assert not is_interim(folder)
    assert "tfleak was killed too" in (folder / "report.json").read_text()


@pytest.mark.parametrize(("program", "how"), [slow(TFLEAK, "run"), (IMPATIENT_TFLEAK, "attach")])
def test_a_healthy_job_gets_interim_files_and_then_final_ones(program, how, tmp_path):
    script(tmp_path, "import os, time\nwhile not os.path.exists('stop'): time.sleep(0.05)")
    folder = tmp_path / "out"
    with contextlib.ExitStack() as stack:
        target = "job.py"
        if how != "run":
            target = str(stack.enter_context(container([sys.executable, target], tmp_path)).pid)
        command = [*program, how, "-o", "out", target]
        process = stack.enter_context(container(command, tmp_path))
        wait_until(lambda: all((folder / name).exists() for name in FILES))
        assert tfleak("report", folder).returncode == 0
        assert is_interim(folder)
        (tmp_path / "stop").touch()
        assert process.wait() == 0
    assert not is_interim(folder)
    assert "Early warning" not in (tmp_path / "log").read_text()


def left_by_a_kill(folder):
    shutil.copytree(ROOT / "tests/recordings/format-2", folder / folders.RECORDING)
    for path in (folder / folders.RECORDING).iterdir():
        os.utime(path, (0, 0))
    interim.save(folder, interim.render(interim.label(reports.shareable(folder), 0)))
    assert is_interim(folder)
    return folder


def test_report_replaces_the_interim_files_of_every_rank_and_attempt(tmp_path):
    names = ("rank-0", "attempt-2/rank-0", "attempt-2/rank-1")
    runs = [left_by_a_kill(tmp_path / name) for name in names]
    assert tfleak("report", tmp_path).returncode == 0
    assert not any(map(is_interim, [*runs, tmp_path / "attempt-2"]))


def test_the_merged_report_waits_for_a_rank_whose_files_are_interim(tmp_path):
    first, second = left_by_a_kill(tmp_path / "rank-0"), left_by_a_kill(tmp_path / "rank-1")
    reports.save(first)
    assert not reports.save_for_all_ranks(tmp_path)
    reports.save(second)
    assert reports.save_for_all_ranks(tmp_path)


def test_files_count_as_interim_until_all_have_been_replaced(tmp_path, monkeypatch):
    left_by_a_kill(tmp_path)
    with monkeypatch.context() as patched, pytest.raises(OSError, match=r"report\.html"):
        patched.setitem(FILES, "report.html", lambda report: 1 / 0)
        reports.save(tmp_path)
    reports.save(tmp_path)
    assert not is_interim(tmp_path)


def test_a_verdict_file_that_cannot_be_written_is_refused_before_the_job_starts(tmp_path):
    script(tmp_path, "open('started', 'w')")
    done = tfleak("run", "--verdict-file", "missing/verdict", "job.py", cwd=tmp_path)
    assert done.returncode == 2
    assert "Cannot write the verdict to missing/verdict" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["job.py"]


def test_a_forgotten_verdict_file_does_not_erase_the_script(tmp_path):
    for name in ("train.py", "config.py"):
        (tmp_path / name).write_text("steps = 1")
    done = tfleak("run", "--verdict-file", "train.py", "config.py", cwd=tmp_path)
    assert done.returncode == 2 and "would replace train.py" in done.stderr
    assert (tmp_path / "train.py").read_text() == "steps = 1"


def test_a_verdict_that_is_sent_to_the_jobs_log_erases_none_of_it(tmp_path):
    script(tmp_path, "print('loss 0.25')")
    log = tmp_path / "job.log"
    log.write_text("earlier\n")
    with log.open("a") as stdout:
        command = [*TFLEAK, "run", "--verdict-file", "/dev/stdout", "job.py"]
        subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, stdout=stdout, check=True)
    assert re.match(r"earlier\nloss 0\.25\n[A-Z]+  ", log.read_text())


@pytest.mark.parametrize("redirection", ["", "2>&-", "2>/dev/full"])
def test_a_stderr_that_fails_changes_neither_the_exit_code_nor_the_verdict(redirection, tmp_path):
    script(tmp_path, "raise SystemExit(3)")
    reader, broken_pipe = os.pipe()
    os.close(reader)
    command = [*TFLEAK, "run", "-o", "out", "--verdict-file", "out/verdict", "job.py"]
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    environment = {**ENVIRONMENT, "TERM": "xterm", "PYTHONUNBUFFERED": ""}
    code = subprocess.call([*shell, *command], cwd=tmp_path, env=environment, stderr=broken_pipe)
    os.close(broken_pipe)
    assert code == 3
    assert "exited with code 3" in (tmp_path / "out/verdict").read_text()


def test_ranks_that_share_a_verdict_file_keep_the_worst_verdict(tmp_path):
    report = reports.shareable(left_by_a_kill(tmp_path / "run"))
    path = tmp_path / "verdict"
    files = [VerdictFile(path), VerdictFile(path)]

    def after(rank, verdict):
        own = replace(report, verdict=verdict, run=replace(report.run, rank=rank))
        files[rank].update(own, f"rank-{rank}")
        words = path.read_text().split()
        return words[0], words[-1]

    assert after(0, Verdict.HEALTHY) == ("HEALTHY", "rank-0")
    assert after(1, Verdict.LEAK) == ("LEAK", "rank-1")
    assert after(0, Verdict.HEALTHY) == ("LEAK", "rank-1")
    assert after(1, Verdict.HEALTHY) == ("HEALTHY", "rank-1")
