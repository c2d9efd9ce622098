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

from tfleak.analysis.comparison import compare
from tfleak.render.comparison import print_comparison
from tfleak.render.terminal import print_report

COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:3\d|9\d)[;m]")
FOREIGN = "données_数据"


def shown(report, width=100, encoding="utf-8", show=print_report):
    output = io.TextIOWrapper(io.BytesIO(), encoding)
    show(report, Console(file=output, width=width))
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
def test_a_narrow_terminal_overflows_nowhere_and_breaks_no_word(name, width):
    narrow = shown(sample(name), width)
    assert max(map(cell_len, narrow.splitlines())) <= width
    words = set(re.findall(r"[\w:/]+", shown(sample(name))))
    assert set(re.findall(r"[\w:/]+", narrow)) - words <= {"Rank", "on", "ceiling", "no", "element"}


def test_at_40_columns_a_stage_keeps_its_figures():
    assert "  shuffle :11  100 MiB\n    1,600/1,600 elements" in shown(sample("leak"), 40)


def test_the_records_in_flight_go_under_their_pipeline_and_all_fits_one_screen():
    report = many_stages().report()
    in_flight = [replace(each, summary=f"In {each.pipeline}.") for each in report.in_flight]
    lines = shown(replace(report, in_flight=in_flight)).splitlines()
    title = next(n for n, line in enumerate(lines) if line.startswith("Pipeline train.py:991"))
    assert lines[title + 6] == "  In train.py:991." and len(lines) <= 30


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
