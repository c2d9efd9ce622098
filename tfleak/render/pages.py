"""Renders the HTML pages and report.svg. Each is one file that makes no network request."""

import base64
import functools
import hashlib
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2
from markupsafe import Markup, escape

from tfleak.render import comparison, diagram, peaks, relevance, tables, wording
from tfleak.render.drawing import Drawing
from tfleak.render.overlay import overlays
from tfleak.render.plots import Plot, Series, plots
from tfleak.report import Finding, Report, SourceLine, words
from tfleak.report.comparison import Comparison

_MAX_STAGES_DRAWN = 1000


@dataclass(frozen=True)
class _LinkedBand:
    """A band that has a finding's memory."""

    id: str  # that of its row in the legend
    series: Series
    is_shared: bool
    is_on_gpu: bool


def render_html(report: Report) -> str:
    """Return report.html. The diagrams stop once they have very many stages."""
    diagrams = []
    stages_drawn = 0
    for pipeline_diagram in diagram.diagrams(report):
        if stages_drawn >= _MAX_STAGES_DRAWN:
            break
        diagrams.append(pipeline_diagram)
        stages_drawn += len(pipeline_diagram.nodes)
    charts = sorted(plots(report), key=lambda plot: plot.main_series.first_finding)
    return _render(
        "report.html",
        report=report,
        plots=charts,
        bands_of=functools.partial(_bands_of, charts),
        diagrams=diagrams,
        stages_not_drawn=len(report.stages) - stages_drawn,
        command=shlex.join(report.run.command),
        y=diagram.NODE_Y,
    )


def render_comparison_html(result: Comparison, before: Report, after: Report) -> str:
    """Return a page with the `result` of comparing two reports, and their memory overlaid."""
    return _render(
        "comparison.html", result=result, before=before, after=after, plots=overlays(before, after)
    )


def render_svg(report: Report) -> str:
    headline = textwrap.wrap(wording.printable(report.headline), 100, max_lines=3)
    if report.interim_as_of and report.run.ending:  # it says that the job had not yet ended
        headline += textwrap.wrap(wording.printable(report.run.ending), 100, max_lines=3)
    return _render("report.svg", report=report, headline=headline, plots=plots(report))


def _bands_of(charts: Sequence[Plot], number: int) -> list[_LinkedBand]:
    """Return the bands of the finding with this number, the largest first."""
    bands = []
    for chart_index, plot in enumerate(charts):
        for series in plot.legend:
            for link in series.links:
                if link.number == number:
                    is_on_gpu = series.style == "area"
                    band_id = _band_id(chart_index, series)
                    bands.append(_LinkedBand(band_id, series, link.is_shared, is_on_gpu))
    return sorted(bands, key=lambda band: (band.is_shared, -band.series.peak))


def _band_id(chart_index: int, series: Series) -> str:
    return f"chart{chart_index}-{series.colour.replace(' ', '-')}"


def _quoted_lines(finding: Finding) -> Iterator[SourceLine]:
    """Yield a finding's excerpt without its common indentation, or else its one line."""
    if finding.excerpt:
        common = min(row.indent for row in finding.excerpt if row.source)
        for row in finding.excerpt:
            yield SourceLine(line=row.line, indent=max(row.indent - common, 0), source=row.source)
    elif finding.line and finding.source:
        yield SourceLine(line=finding.line, indent=0, source=finding.source)


def compile_templates() -> None:
    """Compile a report's templates ahead of time, which costs more than rendering them."""
    for name in ("report.html", "page.html", "parts.html", "finding.html", "chart.svg"):
        _templates().get_template(name)


def _render(template: str, **values: object) -> str:
    return _templates().get_template(template).render(values) + "\n"


@functools.cache
def _templates() -> jinja2.Environment:
    """Return the Jinja environment, which escapes every value that a template prints."""
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_template),
        autoescape=True,
        extensions=["jinja2.ext.do"],
        finalize=_format_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # a template is rendered only once, so optimizing it would not pay
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.globals.update(
        wording=wording,
        tables=tables,
        words=words,
        peaks=peaks,
        relevance=relevance,
        comparison=comparison,
        Drawing=Drawing,
        band_id=_band_id,
        quoted_lines=_quoted_lines,
        verbatim=lambda name: Markup(_read_template(name)),
        script_hash=_script_hash,
    )
    templates.filters.update(prose=_prose, elide=_elide_middle, size=wording.size_or_unknown)
    return templates


def _read_template(name: str) -> str:
    return (resources.files("tfleak.render") / "templates" / name).read_text(encoding="utf-8")


def _script_hash(name: str) -> str:
    """Return the source by which a Content-Security-Policy allows this script and no other."""
    digest = hashlib.sha256(_read_template(name).encode()).digest()
    return f"sha256-{base64.b64encode(digest).decode()}"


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
