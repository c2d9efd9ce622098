"""The renderer for each output format, and for each file that a run saves."""

import importlib
from collections.abc import Callable

from tfleak.report import Report

Renderer = Callable[[Report], str]


def _lazy_renderer(module: str, function: str) -> Renderer:
    """Return a renderer that is imported when called, so that unused formats cost no time."""

    def render(report: Report) -> str:
        renderer: Renderer = getattr(importlib.import_module(f"tfleak.render.{module}"), function)
        return renderer(report)

    return render


FORMATS: dict[str, Renderer] = {
    "markdown": _lazy_renderer("markdown", "render_markdown"),
    "text": _lazy_renderer("text", "render_text"),
    "html": _lazy_renderer("pages", "render_html"),
    "svg": _lazy_renderer("pages", "render_svg"),
    "json": _lazy_renderer("json_report", "render_json"),
}
FILES: dict[str, Renderer] = {
    "report.json": FORMATS["json"],
    "report.md": FORMATS["markdown"],
    "report.txt": FORMATS["text"],
    "report.html": FORMATS["html"],
    "report.svg": FORMATS["svg"],
}
