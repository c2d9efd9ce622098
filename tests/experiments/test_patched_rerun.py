"""A rerun executes patched text, and leaves the user's files as they are."""

import json
import os
import stat
import sys
import zipfile

import pytest
from support import ENVIRONMENT, run, script, slow, tfleak

from tfleak.experiments.rerun import rerun
from tfleak.recording.events.raw import SourceText
from tfleak.recording.reader import read_recording
from tfleak.session import commands
from tfleak.session.run import Options

VERSIONS = ["3.7", "3.14", *(slow(f"3.{minor}") for minor in range(8, 14))]
BYTECODE_ON = {k: v for k, v in ENVIRONMENT.items() if k != "PYTHONDONTWRITEBYTECODE"}

MAIN = """\
import importlib.util, inspect, multiprocessing, os, runpy, sys
import helper, linked

def report():
    print("child", "old", helper.word(), flush=True)

if __name__ == "__main__":
    print(__file__, sys.argv, sys.path[0], __spec__, __cached__, type(__loader__).__name__)
    print(len(inspect.stack()), sorted(globals()), helper.__file__, helper.__cached__)
    print("old", helper.word(), linked.word(), inspect.getsource(helper.word))
    print(inspect.getsource(report), runpy.run_path("by_path.py")["word"]())
    spec = importlib.util.spec_from_file_location("other", "real/../by_spec.py")
    other = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(other)
    print(other.word(), flush=True)
    for method in ("spawn", "fork"):
        child = multiprocessing.get_context(method).Process(target=report)
        child.start()
        child.join()
    raise ValueError("old")
"""
MODULE = 'def word():\n    return "old"\n'


def run_patched(folder, words, patched, **options):
    options = Options(
        output=folder / "out",
        directory=str(folder / "job"),
        environment=BYTECODE_ON,
        patched={str(path): text for path, text in patched.items()},
        **options,
    )
    return rerun(commands.Command([str(word) for word in words], "job"), options, save_report=False)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("version", VERSIONS)
def test_a_patched_job_behaves_as_if_its_files_had_been_edited(tmp_path, bare_python, version):
    job = tmp_path / "job"
    texts = {script(job, MAIN, "main.py"): MAIN}
    for name in ("helper.py", "real/target.py", "by_path.py", "by_spec.py"):
        texts[script(job, MODULE, name)] = MODULE
    (job / "linked.py").symlink_to("real/target.py")
    python = bare_python(version)
    run([python, "-m", "compileall", "helper.py"], cwd=job)  # a `.pyc` of the original
    patched = {path: "# moved\n" + text.replace("old", "new") for path, text in texts.items()}
    unused = script(job, MODULE, "unused.py")
    before = contents(job)

    done = run_patched(tmp_path, [python, "main.py", "-x"], {**patched, unused: "pass\n"})

    assert contents(job) == before
    assert done.patched_files_run == set(map(str, patched))
    for path, text in patched.items():
        path.write_text(text)
    edited = run([python, "main.py", "-x"], cwd=job)
    assert edited.stdout.count("child new new") == 2
    assert done.read_output() == edited.stdout + edited.stderr
    assert done.report.run.exit_code == edited.returncode == 1


def test_a_module_behind_a_shell_script_keeps_its_encoding_and_exit_code(tmp_path):
    text = "# coding: latin-1\r\nimport sys\r\nprint(ascii('é'), __name__)\r\nsys.exit(3)\r\n"
    main = script(tmp_path / "job", "print('old')\n", "package/main.py")
    line = f"{sys.executable} -m package.main; {sys.executable} package/main.py"
    done = run_patched(tmp_path, ["sh", "-c", line], {main: text})
    assert done.read_output() == "'\\xe9' __main__\n" * 2
    assert done.report.run.exit_code == 3
    assert done.patched_files_run == {str(main)}


@pytest.mark.parametrize(
    "line",
    [
        "python -I main.py",  # the agent does not start
        "python -c 'exec(open(\"main.py\").read())'",
        "python main.py; python -x main.py",  # Python has read from it before the hook
    ],
)
def test_a_patch_does_not_count_as_run_if_the_original_ran(tmp_path, line):
    main = script(tmp_path / "job", "\nprint('old')\n", "main.py")
    done = run_patched(tmp_path, ["sh", "-c", line], {main: "\nprint('new')\n"})
    assert done.read_output().endswith("old\n")
    assert done.patched_files_run == set()


@pytest.mark.tensorflow
def test_autograph_and_the_report_get_the_patched_text_and_a_bundle_does_not(tmp_path):
    text = """\
import numpy as np, tensorflow as tf
PRIVATE_WORDS = "never in a bundle"
data = tf.data.Dataset.range(40).map(lambda x: x if x > 0 else x + 7)
kept = []
for x in data:
    kept.append(np.ones(1 << 19))
print("first", int(next(iter(data))))
"""
    main = script(tmp_path / "job", "import tensorflow\n", "main.py")
    done = run_patched(tmp_path, [sys.executable, "main.py"], {main: text})

    assert "first 7" in done.read_output()
    finding = done.report.findings[0]
    assert (finding.line, finding.source) == (6, "kept.append(np.ones(1 << 19))")
    recording = done.folder / "recording"
    assert SourceText(str(main), text) in read_recording(str(recording)).all(SourceText)
    for path in (recording / "patched", *(recording / "patched").iterdir()):
        assert not stat.S_IMODE(os.stat(path).st_mode) & 0o077
    assert tfleak("bundle", done.folder, "-o", tmp_path / "b.zip").returncode == 0
    with zipfile.ZipFile(tmp_path / "b.zip") as bundle:
        assert not [name for name in bundle.namelist() if b"PRIVATE_WORDS" in bundle.read(name)]


def test_a_notebook_runs_its_patched_cell(tmp_path):
    cells = [{"cell_type": "code", "source": text} for text in ("word = 'old'", "print(word)")]
    notebook = script(tmp_path / "job", json.dumps({"nbformat": 4, "cells": cells}), "a.ipynb")
    words = commands.for_script(str(notebook), [], sys.executable).words
    done = run_patched(tmp_path, words, {f"{notebook}, cell 1": "word = 'new'\n"})
    assert done.read_output().splitlines()[-1] == "new"  # IPython may print a warning first
    assert done.patched_files_run == {f"{notebook}, cell 1"}
