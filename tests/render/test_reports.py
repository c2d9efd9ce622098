import io
import json
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st
from madeup import Job
from markdown_it import MarkdownIt
from rich.console import Console

from tfleak.recording.events import Stage
from tfleak.render.formats import render_json
from tfleak.render.markdown import render_markdown
from tfleak.render.terminal import print_report
from tfleak.render.wording import stall_line
from tfleak.report import Stall
from tfleak.report.notes import Remark
from tfleak.report.words import size

PIECES = ["<script>", "<img src=x>", "[a](b)", "![a](b)", "[red]", "[/]", "\x1b[2J", "\n", "# "]
hostile = st.lists(
    st.sampled_from([*PIECES, "`", "``", "|", "\\", "*", " ", "é", "\udce9"]), max_size=6
)


def shuffling(pipelines=1, text="train.py"):
    job = Job()
    held = {}
    for number in range(pipelines):
        held[job.stage("shuffle", "Shuffle", job.source(), line=10 + number, buffer_size=1600)] = (
            100
        )
    for event in job.events:
        if isinstance(event, Stage):
            event.call.frames[0].file = "/project/" + text
            event.call.frames[0].source = f"data.shuffle({text})"
    for _ in range(10):
        job.step(holding=held)
    return job.report()


def on_terminal(report, width=100, verbose=False):
    output = io.StringIO()
    print_report(report, Console(file=output, width=width), verbose)
    return output.getvalue()


def test_the_answer_comes_first_with_its_line_and_fix():
    lines = on_terminal(shuffling()).splitlines()
    assert lines[0].startswith("RETAINED  shuffle at train.py:10 holds 100 MiB. Fits")
    assert lines[2] == "train.py:10   data.shuffle(train.py)"
    assert lines[4].startswith("  Fix: Use `shuffle(600)`")


def test_a_missing_gpu_is_one_line_of_the_whole_report():
    assert "GPU" not in on_terminal(shuffling())
    assert on_terminal(shuffling(), verbose=True).count("GPU") == 1


def test_the_first_note_is_on_the_screen_however_full_that_is():
    report = replace(shuffling(pipelines=60), notes=[Remark("The ledger is not built.")] * 30)
    lines = on_terminal(report, 80).splitlines()
    assert "The ledger is not built." in lines and len(lines) <= 23


def test_a_job_with_many_pipelines_still_fits_one_screen_and_all_are_in_markdown():
    report = shuffling(pipelines=60)
    assert len(on_terminal(report).splitlines()) <= 23
    assert render_markdown(report).count("| shuffle |") == 60


def test_json_has_the_contracted_fields():
    report = json.loads(render_json(shuffling()))
    assert report["schema"] == 1
    assert {"verdict", "run", "findings", "stages", "gpus", "notes"} <= set(report)
    assert {"exit_code", "end", "steps", "peak_host_bytes"} <= set(report["run"])
    assert {
        "verdict", "kind", "file", "line", "stage", "device", "rank", "pid", "held_bytes",
        "ceiling_bytes", "method", "growth", "evidence", "fix",
    } <= set(report["findings"][0])  # fmt: skip
    assert {
        "pipeline", "name", "file", "line", "peak_bytes", "peak_elements", "method",
    } <= set(report["stages"][0])  # fmt: skip


@given(hostile)
def test_the_users_text_never_becomes_markdown_or_html(pieces):
    def structure(report):
        tokens = MarkdownIt("commonmark").enable("table").parse(render_markdown(report))
        inline = [child.type for token in tokens for child in token.children or ()]
        return [t.type for t in tokens], [k for k in inline if k not in ("text", "code_inline")]

    assert structure(shuffling(text="a" + "".join(pieces))) == structure(shuffling())


@given(hostile)
def test_the_users_text_never_steers_the_terminal(pieces):
    shown = on_terminal(shuffling(text="[red]" + "".join(pieces)))
    assert "\x1b" not in shown and "[red]" in shown
    shown.encode("utf-8")


def test_sizes_are_short():
    sizes = [0, 999, 1000, 1536, 64 << 20, 1023 << 20, 3 << 40]
    assert [*map(size, sizes)] == ["0 B", "999 B", "1 KiB", "1.5 KiB", "64 MiB", "1 GiB", "3 TiB"]


def test_a_job_without_steps_is_not_said_to_have_made_no_progress():
    quiet = {"seconds": 180, "waiting_on": None, "holds_gil": False, "swap_bytes": None}
    said = [stall_line(Stall(step=step, threads=[], **quiet)) for step in (0, 1)]
    assert ["without getting past" in line for line in said] == [False, True]
