"""Lists the renderer for each output format and each file that a run saves, and renders JSON."""

import importlib
import json
import re
from collections.abc import Callable

from tfleak.report import Report
from tfleak.report.comparison import Comparison
from tfleak.report.json_values import to_json_value

# A JSON string cannot contain a line break, so this never matches inside a string.
_NUMBER_LIST = re.compile(r"\[\n((?: +-?\d[\d.e+-]*,?\n)+) +\]")

Renderer = Callable[[Report], str]


def render_json(report: Report | Comparison) -> str:
    """Return indented JSON, with each list of numbers on a single line."""
    text = json.dumps(to_json_value(report), indent=2)
    return _NUMBER_LIST.sub(lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"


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
    "json": render_json,
}
FILES: dict[str, Renderer] = {
    "report.json": FORMATS["json"],
    "report.md": FORMATS["markdown"],
    "report.txt": FORMATS["text"],
    "report.html": FORMATS["html"],
    "report.svg": FORMATS["svg"],
}
