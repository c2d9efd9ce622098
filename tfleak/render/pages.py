"""Renders report.html and report.svg. Each is one file that uses no script and no network."""

import functools
import shlex
import textwrap
from importlib import resources

import jinja2
from markupsafe import Markup, escape

from tfleak.render import diagram, drawing, peaks, tables, wording
from tfleak.render.plots import plots
from tfleak.report import Report, words

_MAX_STAGES_DRAWN = 1000


def render_html(report: Report) -> str:
    """Return report.html. The diagrams stop once they have very many stages."""
    diagrams = []
    stages_drawn = 0
    for pipeline_diagram in diagram.diagrams(report):
        if stages_drawn >= _MAX_STAGES_DRAWN:
            break
        diagrams.append(pipeline_diagram)
        stages_drawn += len(pipeline_diagram.nodes)
    return _render(
        "report.html",
        report=report,
        plots=plots(report),
        diagrams=diagrams,
        stages_not_drawn=len(report.stages) - stages_drawn,
        command=shlex.join(report.run.command),
        y=diagram.NODE_Y,
    )


def render_svg(report: Report) -> str:
    headline = textwrap.wrap(wording.printable(report.headline), 100, max_lines=3)
    return _render("report.svg", report=report, headline=headline, plots=plots(report))


def _render(template: str, **values: object) -> str:
    return _templates().get_template(template).render(values) + "\n"


@functools.cache
def _templates() -> jinja2.Environment:
    """Return the Jinja environment, which escapes every value that a template prints."""
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_template),
        autoescape=True,
        finalize=_format_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # a template is rendered only once, so optimizing it would not pay
    )
    templates.globals.update(
        wording=wording, tables=tables, words=words, drawing=drawing, peaks=peaks
    )
    templates.globals["stylesheet"] = lambda name: Markup(_read_template(name))
    templates.filters.update(prose=_prose, elide=_elide_middle, size=wording.size_or_unknown)
    return templates


def _read_template(name: str) -> str:
    return (resources.files("tfleak.render") / "templates" / name).read_text(encoding="utf-8")


def _format_value(value: object) -> object:
    """Prepare the value of a template expression for output: round it, or escape its controls."""
    if isinstance(value, float):
        return round(value, 1)
    if type(value) is str:  # not its subclass Markup, which must stay markup
        return wording.printable(value)
    return value


def _elide_middle(text: str, max_length: int) -> str:
    """Cut the middle out of a long label. Its ends have the stage, and the file and line."""
    text = wording.printable(text)
    if len(text) <= max_length:
        return text
    start = text[: max_length // 3]
    end = text[-(max_length * 2 // 3) :]
    return f"{start}\N{HORIZONTAL ELLIPSIS}{end}"


def _prose(text: str) -> Markup:
    """Escape a sentence for HTML, and turn its spans in backticks into <code> elements."""
    parts = []
    for index, part in enumerate(wording.printable(text).split("`")):
        is_code = index % 2 == 1
        parts.append(Markup("<code>{}</code>").format(part) if is_code else escape(part))
    return Markup().join(parts)
