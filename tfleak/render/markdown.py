"""report.md: the whole report, to paste into a ticket."""

from tfleak.render import markup, outline
from tfleak.render.abridge import to_fit_a_ticket
from tfleak.report import Report

_STYLE = outline.Style(
    heading=lambda level, text: f"{'#' * level} {markup.plain(text)}",
    plain=markup.plain,
    prose=markup.prose,
    code=markup.code,
    bold=lambda text: f"**{markup.plain(text)}**",
    bullets=markup.bullets,
    table=markup.table,
)


def render_markdown(report: Report) -> str:
    return to_fit_a_ticket(report, _whole)


def _whole(report: Report) -> str:
    blocks = (
        _STYLE.heading(1, f"tfleak: {report.verdict}"),
        _STYLE.bold(report.headline),
        *outline.answer(report, _STYLE),
        *outline.figures(report, _STYLE),
    )
    return "\n\n".join(filter(None, blocks)) + "\n"
