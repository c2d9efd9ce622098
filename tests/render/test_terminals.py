"""Terminals that are narrow, have no colour, or are not UTF-8."""

import io
import re
import shutil
from dataclasses import replace

import pytest
from rich.cells import cell_len
from rich.console import Console
from sample_reports import SAMPLES, many_stages, sample, with_text
from support import ROOT, tfleak

from tfleak.experiments.compare import compare
from tfleak.render.comparison import print_comparison
from tfleak.render.terminal import print_report

COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:3\d|9\d)[;m]")
FOREIGN = "données_数据"


def shown(report, width=100, encoding="utf-8", show=print_report, **options):
    output = io.TextIOWrapper(io.BytesIO(), encoding)
    show(report, Console(file=output, width=width), **options)
    output.seek(0)
    return output.read()


@pytest.fixture
def run(tmp_path):
    """A real recording, as if its script had been saved under a foreign name."""
    recording = shutil.copytree(
        ROOT / "tests/recordings/format-2", tmp_path / FOREIGN / "recording"
    )
    for stream in (*recording.glob("*.jsonl"), *recording.glob("*.part")):
        stream.write_text(stream.read_text().replace('.py"', '\\u00e9\\u6570.py"'))
    return recording.parent


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("width", [40, 70])
@pytest.mark.parametrize("verbose", [False, True])
def test_a_narrow_terminal_overflows_nowhere_and_breaks_no_word(name, width, verbose):
    narrow, usual = (shown(sample(name), columns, verbose=verbose) for columns in (width, 80))
    assert max(map(cell_len, narrow.splitlines())) <= width
    assert set(re.findall(r"\w+", narrow)) <= set(re.findall(r"\w+", usual))


def test_at_40_columns_a_stage_keeps_its_figures():
    text = " ".join(shown(sample("leak"), 40, verbose=True).split())
    assert re.search(r"shuffle \S*11 100 MiB .*?1,600/1,600", text)


def test_the_records_read_ahead_are_only_in_the_whole_report():
    report = many_stages().report()
    in_flight = [replace(row, summary=f"In {row.pipeline}.") for row in report.in_flight]
    report = replace(report, in_flight=in_flight)
    assert "In train.py:991." in shown(report, verbose=True)
    assert "In train.py:991." not in shown(report) and len(shown(report, 80).splitlines()) <= 23


def test_verbose_gives_the_same_answer_and_then_the_rest(run):
    short, whole = (tfleak("report", run, *more).stdout for more in ((), ("--verbose",)))
    assert whole.split()[:5] == short.split()[:5]
    assert "--verbose" in short and "--verbose" not in whole
    assert "libc.so.6" in whole and "libc.so.6" not in short


@pytest.mark.parametrize("width", [12, 40, 100])
@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "cp1252"])
def test_what_a_terminal_cannot_show_is_escaped(encoding, width):
    report = replace(with_text(FOREIGN), ranks=sample("ranks").ranks)
    escaped = FOREIGN.encode(encoding, "backslashreplace").decode(encoding)
    assert escaped in "".join(shown(report, width, encoding).split())
    comparison = compare(report, sample("healthy"))
    assert escaped in "".join(shown(comparison, width, encoding, print_comparison).split())


@pytest.mark.parametrize(
    "env",
    [
        {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        {"LANG": "C"},
        {"PYTHONIOENCODING": "ascii"},
        {"PYTHONIOENCODING": "latin-1"},
    ],
    ids=str,
)
def test_the_command_prints_foreign_names_in_any_locale(run, env):
    done = tfleak("report", run, env=env, errors="replace")
    assert done.returncode == 0, done.stderr
    assert "\\u6570.py" in done.stdout or "数.py" in done.stdout


def test_no_color_is_obeyed(run):
    def output(no_color):
        env = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": no_color}
        return tfleak("report", run, env=env).stdout

    assert COLOUR.search(output("")) and not COLOUR.search(output("1"))
