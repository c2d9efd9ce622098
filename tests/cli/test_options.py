import json
import shutil
import sys

import pytest
from support import MIB, ROOT, run, script, tfleak, watch

from tfleak.cli.options import Size
from tfleak.render.formats import FILES

LEAKS = """
import time, tfleak
kept = []
for _ in range(ROUNDS):
    tfleak.step("trial")
    kept.append(bytearray(2 << 20))
    time.sleep(0.02)
"""


def leaking(folder, rounds=40):
    return script(folder, LEAKS.replace("ROUNDS", str(rounds)))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "Name a script"),
        (["absent.py"], "There is no script absent.py"),
        (["ls"], "tfleak run -- ls"),
        (["."], "is a folder"),
        (["GO.SH"], "is a shell script"),
        (["--python", "/no/python", "job.py"], "no such interpreter"),
        (["--python", "python", "--", "true"], "--python applies to a script"),
        (["--", "no-such-command"], "There is no command no-such-command"),
        (["--", "./notes.txt"], "is not executable"),
        (["-o", "notes.txt", "job.py"], "is a file"),
        (["-o", "notes.txt/out", "job.py"], "Cannot write to notes.txt/out"),
        (["-o", "/proc/out", "job.py"], "Cannot write to /proc/out"),
        (["-o", ".", "job.py"], "holds other files"),
        (["--fail-on", "leek", "job.py"], "'leek' is not a verdict"),
        (["--min-retained", "200", "job.py"], "is not a size"),
        (["--max-steps", "0", "job.py"], "--max-steps"),
        (["--max-seconds", "nan", "job.py"], "'nan' is not a number of seconds"),
    ],
)
def test_misuse_exits_2_names_the_cause_and_touches_nothing(tmp_path, arguments, said):
    script(tmp_path, "print('ran')")
    script(tmp_path, "mine", "notes.txt")
    script(tmp_path, "echo ran", "GO.SH")
    done = tfleak("run", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr and "Traceback" not in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["GO.SH", "job.py", "notes.txt"]


def test_an_interpreter_that_cannot_start_is_misuse(tmp_path):
    python = script(tmp_path, "#!/no/such/loader\n", "python")
    python.chmod(0o755)
    done = watch(tmp_path, "--python", python, script(tmp_path, "")).done
    assert done.returncode == 2 and "Cannot start" in done.stderr


@pytest.mark.parametrize(
    ("options", "path"),
    [(["--python", "env/python"], ""), (["--python=~/env/python"], ""), ([], "env")],
)
def test_doctor_finds_an_interpreter_that_is_named_from_this_folder(tmp_path, options, path):
    python = script(tmp_path, f'#!/bin/sh\nexec "{sys.executable}" "$@"\n', "env/python")
    python.chmod(0o755)
    script(tmp_path, "raise ImportError('no AVX here')", "tensorflow.py")
    env = {"PATH": path, "HOME": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    done = tfleak("doctor", *options, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    assert f", {python}\n" in done.stdout
    assert "does not import: ImportError: no AVX here" in done.stdout


def test_the_default_folder_is_named_after_the_script(tmp_path):
    tfleak("run", script(tmp_path, "", "my train.py"), cwd=tmp_path)
    [folder] = (tmp_path / "tfleak-reports").glob("my_train-*")
    assert {p.name for p in folder.iterdir()} == {"recording", *FILES}


def test_a_second_run_is_a_new_attempt_and_overwrites_nothing(tmp_path):
    out = watch(tmp_path, script(tmp_path, "")).folder
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    second = watch(tmp_path, script(tmp_path, "raise SystemExit(4)"))
    assert {path: path.read_bytes() for path in before} == before
    assert "attempt-2" in second.done.stderr
    assert json.loads(tfleak("report", out, "--format", "json").stdout)["run"]["exit_code"] == 4


@pytest.mark.parametrize(("verdicts", "code"), [("retained,leak", 10), ("allocator", 0)])
def test_fail_on(tmp_path, verdicts, code):
    watched = watch(tmp_path, "--fail-on", verdicts, leaking(tmp_path))
    assert (watched.done.returncode, watched.first["growth"]["per"]) == (code, "trial")
    assert watched.first["growth"]["bytes"] == pytest.approx(2 * MIB, rel=0.1)


def test_max_steps_stops_the_job_there_and_reports(tmp_path):
    watched = watch(tmp_path, "--max-steps", "30", leaking(tmp_path, 500))
    assert (watched.done.returncode, watched.report["verdict"]) == (0, "leak")
    assert (watched.report["run"]["end"], watched.report["run"]["steps"]) == ("limit", 30)


def test_max_seconds_stops_the_job(tmp_path):
    watched = watch(
        tmp_path, "--max-seconds", "0.5", script(tmp_path, "import time; time.sleep(900)")
    )
    assert (watched.done.returncode, watched.report["run"]["end"]) == (0, "limit")


def test_a_killed_job_is_still_diagnosed(tmp_path):
    job = leaking(tmp_path)
    job.write_text(job.read_text() + "import os\nos.kill(os.getpid(), 9)\n")
    report = watch(tmp_path, job).report
    assert (report["verdict"], report["run"]["steps"]) == ("leak", 40)


def test_report_renders_the_same_files_again_from_the_recording(tmp_path):
    out = watch(tmp_path, leaking(tmp_path)).folder
    written = {name: (out / name).read_text() for name in ("report.json", "report.md")}
    for name in written:
        (out / name).unlink()
    assert tfleak("report", out).stdout.startswith("LEAK")
    assert {name: (out / name).read_text() for name in written} == written
    assert tfleak("report", out, "--format", "markdown").stdout == written["report.md"]


def test_report_refuses_what_is_not_a_run(tmp_path):
    shutil.copytree(ROOT / "tests/recordings/format-1", tmp_path / "runs/one/recording")
    (tmp_path / "empty/recording").mkdir(parents=True)
    for folder, said in [
        ("absent", "no folder"),
        ("runs", "Did you mean"),
        ("empty", "no readable"),
    ]:
        done = tfleak("report", folder, cwd=tmp_path)
        assert done.returncode == 2 and said in done.stderr


@pytest.mark.parametrize("text", ["8G", "8 GiB", "8gb", "8192M"])
def test_sizes_as_people_type_them(text):
    assert Size().convert(text, None, None) == 8 << 30


def test_every_command_loads_with_a_click_whose_types_take_no_argument():
    as_click_8_2 = "import click; click.ParamType.__class_getitem__ = None"
    done = run([sys.executable, "-c", f"{as_click_8_2}; import tfleak.__main__", "--help"])
    assert (done.returncode, done.stderr) == (0, "") and "scenario" in done.stdout
