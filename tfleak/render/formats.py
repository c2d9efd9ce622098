"""Every form that a report can be saved or printed in."""

import importlib
from collections.abc import Callable

from tfleak.report import Report

Renderer = Callable[[Report], str]


def _on_demand(module: str, function: str) -> Renderer:
    """So that a command pays only for the libraries of the format that it prints."""

    def render(report: Report) -> str:
        renderer: Renderer = getattr(importlib.import_module(f"tfleak.render.{module}"), function)
        return renderer(report)

    return render


FORMATS: dict[str, Renderer] = {
    "markdown": _on_demand("markdown", "render_markdown"),
    "text": _on_demand("text", "render_text"),
    "html": _on_demand("pages", "render_html"),
    "svg": _on_demand("pages", "render_svg"),
    "json": _on_demand("json_report", "render_json"),
}
FILES: dict[str, Renderer] = {
    "report.json": FORMATS["json"],
    "report.md": FORMATS["markdown"],
    "report.txt": FORMATS["text"],
    "report.html": FORMATS["html"],
    "report.svg": FORMATS["svg"],
}
