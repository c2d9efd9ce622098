"""The agent's imports and the job's do not meet."""

import pytest
from support import run, script, slow, watch

NAMES = [
    "ast", "token", "tokenize", "dis", "json", "typing", "inspect", "signal", "heapq", "ctypes",
    "dataclasses", "linecache", "bisect", "weakref", "struct",
]  # fmt: skip
OWN_MODULE = "print('importing', __name__)\nMINE = True\n"
LEAKS = """
import sys, time
kept = []
for _ in range(80):
    kept.append(b"x" * (1 << 20))
    time.sleep(0.015)
"""
IMPORTS = f"print([hasattr(__import__(name), 'MINE') for name in {NAMES}])\n"
LISTS_MODULES = f"""
import sys
before = set(sys.modules)
{LEAKS}
print(set(sys.modules) - before)
print(sorted(
    name for name in before
    if name not in sys.builtin_module_names and not name.startswith(("tfleak", "sitecustomize"))
))
"""


@pytest.mark.parametrize(
    ("python", "folder"),
    [("3.7", "."), ("3.14", "on_path"), slow("3.9", "on_path"), slow("3.12", ".")],
)
def test_files_named_like_standard_modules_are_the_jobs(tmp_path, bare_python, python, folder):
    for name in NAMES:
        script(tmp_path / "job" / folder, OWN_MODULE, f"{name}.py")
    job = script(tmp_path / "job", LEAKS + IMPORTS)
    # Through a shell, since tfleak's own Python must not have them on its path.
    command = ["sh", "-c", 'PYTHONPATH="$PYTHONPATH:$0" exec "$@"', tmp_path / "job/on_path"]
    command += [bare_python(python), job]
    watched = watch(tmp_path, "--", *command)
    assert watched.done.stdout == run(command).stdout
    assert watched.done.stdout.endswith(f"{[True] * len(NAMES)}\n")
    assert (watched.first["line"], watched.first["kept_by"]) == (5, "kept")
    assert "tfleak failed" not in str(watched.report["notes"])


@pytest.mark.parametrize("python", ["3.8", "3.13", slow("3.10"), slow("3.12")])
def test_the_job_has_the_modules_that_it_has_alone(tmp_path, bare_python, python):
    job, python = script(tmp_path, LISTS_MODULES), bare_python(python)
    watched = watch(tmp_path, "--python", python, job)
    assert watched.done.stdout == run([python, job]).stdout
    assert watched.first["kept_by"] == "kept"


@pytest.mark.parametrize("start", [b"\xef\xbb\xbf\n", b"#!/bin/python\n# coding: latin-1 \xe9"])
def test_source_is_decoded_as_python_decodes_it(tmp_path, start):
    from tfleak.agent.python import files

    (tmp_path / "job.py").write_bytes(start + b"\r\nx = 1\r\n")
    lines = files.uncached_lines(str(tmp_path / "job.py"))
    assert lines[1:] in (["\n", "x = 1\n"], ["# coding: latin-1 é\n", "x = 1\n"])
    assert "\ufeff" not in lines[0]
