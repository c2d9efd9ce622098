"""Renders a scenario's comparison table and lesson, for the terminal and as Markdown."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from tfleak.render import markdown
from tfleak.render.layout import Rows, print_rows, styled, table_rows, usable_width, wrap
from tfleak.render.tables import Table

# How many columns hold words. The rest hold figures, and are aligned right.
_TEXT_COLUMNS = 3
_GPU_TEXT_COLUMNS = 1


@dataclass(frozen=True)
class GpuSide:
    """The part of a summary that is about GPU memory."""

    setting: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    lesson: Sequence[str]


@dataclass(frozen=True)
class Summary:
    """A table that compares the variants of a scenario, and what it teaches."""

    title: str
    setting: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    variants: Sequence[str]  # a description of each variant
    lesson: Sequence[str]
    surprises: Sequence[str]
    gpu: GpuSide | None = None


def print_summary(summary: Summary, console: Console) -> None:
    width = usable_width(console)
    rows = _sentence_rows([summary.title], width, "bold")
    rows += _result_rows(summary, _TEXT_COLUMNS, width)
    rows += _sentence_rows(summary.surprises, width, "yellow")
    if summary.gpu:
        rows.append(Text())
        rows += _result_rows(summary.gpu, _GPU_TEXT_COLUMNS, width)
    print_rows(rows, console)


def _sentence_rows(sentences: Sequence[str], width: int, style: str = "") -> Rows:
    rows = []
    for sentence in sentences:
        rows += wrap(styled(sentence, style), width)
    return rows


def _result_rows(result: Summary | GpuSide, text_columns: int, width: int) -> Rows:
    """Lay out the setting, the table and the lesson."""
    figure_columns = range(text_columns, len(result.columns))
    return [
        *_sentence_rows([result.setting], width, "dim"),
        Text(),
        *table_rows(Table(result.columns, result.rows), width, right_aligned=figure_columns),
        Text(),
        *_sentence_rows(result.lesson, width),
    ]


def summary_as_markdown(summary: Summary) -> str:
    blocks = [
        markdown.heading(1, summary.title),
        markdown.escape(summary.setting),
        markdown.bullets(summary.variants),
        markdown.table(Table(summary.columns, summary.rows)),
        markdown.bullets([*summary.lesson, *summary.surprises]),
    ]
    if gpu := summary.gpu:
        blocks.append(markdown.escape(gpu.setting))
        blocks.append(markdown.table(Table(gpu.columns, gpu.rows)))
        if gpu.lesson:
            blocks.append(markdown.bullets(gpu.lesson))
    return "\n\n".join(blocks) + "\n"
