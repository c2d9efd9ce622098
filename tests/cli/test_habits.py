import os
import shlex
import shutil
import sys

import pytest
from support import ENVIRONMENT, run, script, tfleak, watch

from tfleak import __version__
from tfleak.report.words import parse_size

# Each prints what the shell offers for the line in $LINE, with the script that click writes.
SHELLS = {
    "bash": """
        compopt() { [ "$2" = default ] && compgen -f -- "${COMP_WORDS[COMP_CWORD]}"; }
        eval "$(_TFLEAK_COMPLETE=bash_source tfleak)"
        read -ra COMP_WORDS <<< "${LINE}@"
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        COMP_WORDS[COMP_CWORD]=${COMP_WORDS[COMP_CWORD]%@}
        _tfleak_completion tfleak
        printf '%s\\n' "${COMPREPLY[@]}"
    """,
    "zsh": """
        compdef() { }
        compadd() { print -l -- ${(P)@[-1]} }
        _describe() { print -l -- ${${(P)3}%%:*} }
        _path_files() { print -l -- ${words[CURRENT]}*(N) }
        eval "$(_TFLEAK_COMPLETE=zsh_source tfleak)"
        words=("${(@s/ /)LINE}")
        CURRENT=$#words
        _tfleak_completion
    """,
    "fish": "_TFLEAK_COMPLETE=fish_source tfleak | source; complete -C $LINE | cut -f 1",
}


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("tfleak ru", ["run"]),
        ("tfleak run --max-m", ["--max-memory"]),
        ("tfleak run --no-ledger -o out tr", ["train.py"]),
        ("tfleak run --fail-on leak,re", ["leak,retained"]),
        ("tfleak run --try tc", ["tcmalloc"]),
        ("tfleak run train.py --max-m", []),
        ("tfleak report --format ma", ["markdown"]),
    ],
)
def test_shells_complete(tmp_path, shell, line, offered):
    if not shutil.which(shell):
        pytest.skip(f"no {shell}")
    if shell == "fish" and "," in line:  # click's script for it splits each answer at commas
        line, offered = line.replace("leak,", ""), ["retained"]
    script(tmp_path, "", "train.py")
    command = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tfleak "$@"\n'
    script(tmp_path, command, "bin/tfleak").chmod(0o755)
    path = f"{tmp_path / 'bin'}{os.pathsep}{ENVIRONMENT['PATH']}"
    env = {"LINE": line, "PATH": path, "HOME": str(tmp_path)}
    done = run([shell, "-c", SHELLS[shell]], env=env, cwd=tmp_path)
    assert (done.stdout.split(), done.stderr) == (offered, "")


def test_the_version():
    assert tfleak("--version").stdout == f"tfleak, version {__version__}\n"


@pytest.mark.parametrize("typed", ["8G", "8g", "8 GiB", "8gb", " 8Gi ", "8192M", 8 << 30])
def test_sizes_as_people_type_them(typed):
    assert parse_size(typed) == 8 << 30


@pytest.mark.parametrize("words", [["--max-memory", "8", "GiB"], ["--max-memory=8", "gb"]])
def test_a_size_needs_no_quotes(tmp_path, words):
    job = script(tmp_path, "import sys; print(sys.argv[1:])")
    assert watch(tmp_path, *words, job, "8", "G").done.stdout == "['8', 'G']\n"
