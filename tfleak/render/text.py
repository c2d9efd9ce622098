"""Renders report.txt as the fields of TensorFlow's bug form, which does not display Markdown."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tfleak.render import outline, wording
from tfleak.render.abridge import render_within_limit
from tfleak.render.tables import Table
from tfleak.report import Report
from tfleak.report.notes import NoGpuFound

_WIDTH = 96  # the form's text areas do not wrap
_MAX_COLUMN_WIDTH = 48
_UNKNOWN = "unknown"


def render_text(report: Report) -> str:
    return render_within_limit(report, _render_unabridged)


def _render_unabridged(report: Report) -> str:
    """Return the whole report as the fields of an issue form, with no limit on its length."""
    short_fields = [f"{name}: {wording.printable(value)}" for name, value in _short_fields(report)]
    headline = _wrap(f"{report.verdict.upper()}: {report.headline}")
    sections = [
        "\n".join(short_fields),
        _long_field("Current behavior?", [headline, *outline.answer_blocks(report, _STYLE)]),
        _long_field("Standalone code to reproduce the issue", _code_blocks(report)),
        _long_field("Relevant log output", outline.measurement_blocks(report, _STYLE)),
    ]
    return "\n\n\n".join(sections) + "\n"


def _long_field(name: str, blocks: Iterable[str]) -> str:
    return "\n\n".join([f"==== {name} ====", *filter(None, blocks)])


def _short_fields(report: Report) -> list[tuple[str, str]]:
    """Return the name and value of each of the form's one-line fields, in the form's order."""
    environment = report.environment
    version = environment.get("tensorflow", _UNKNOWN)
    if "keras" in environment:
        version += f" (Keras {environment['keras']})"
    installed_from = environment.get("tensorflow installed from", _UNKNOWN)
    system = ", ".join(environment[name] for name in ("OS", "platform") if name in environment)
    return [
        ("Issue type", "Bug" if report.verdict == "leak" else "Performance"),
        ("Have you reproduced the bug with TensorFlow Nightly?", _nightly_answer(environment)),
        ("Source", installed_from),
        ("TensorFlow version", version),
        ("Custom code", "Yes"),
        ("OS platform and distribution", system or _UNKNOWN),
        ("Mobile device", "not applicable"),
        ("Python version", environment.get("python", _UNKNOWN)),
        ("Bazel version", "not applicable" if installed_from == "binary" else _UNKNOWN),
        ("GCC/compiler version", environment.get("tensorflow compiler", _UNKNOWN)),
        ("CUDA/cuDNN version", _cuda_versions(environment)),
        ("GPU model and memory", _gpu_models(report)),
    ]


def _nightly_answer(environment: dict[str, str]) -> str:
    if "tensorflow" not in environment:
        return _UNKNOWN
    return "Yes" if "dev" in environment["tensorflow"] else "not tried"


def _cuda_versions(environment: dict[str, str]) -> str:
    libraries = []
    for name in ("CUDA", "cuDNN"):
        key = f"{name} build"
        if key in environment:
            libraries.append(f"{name} {environment[key]}")
    parts = []
    if libraries:
        parts.append(f"built for {' and '.join(libraries)}")
    if "GPU driver" in environment:
        parts.append(f"driver {environment['GPU driver']}")
    return ", ".join(parts) or _UNKNOWN


def _gpu_models(report: Report) -> str:
    """List the models and sizes of the job's GPUs, or say why there are none."""
    models = Counter(
        f"{gpu.name or 'unknown model'}, {wording.size_or_unknown(gpu.total_bytes)}"
        for gpu in wording.relevant_gpus(report)
    )
    entries = []
    for model, count in models.items():
        entries.append(model if count == 1 else f"{count} x {model}")
    if entries:
        return "; ".join(entries)
    for note in report.notes:
        if isinstance(note, NoGpuFound):
            return str(note)
    return "none in use" if report.gpus else _UNKNOWN


def _code_blocks(report: Report) -> Iterator[str]:
    """Yield the form's code field: a request for a script, and each finding's source line."""
    yield _wrap(
        "Paste your script here. If you cannot share it, `tfleak repro DIR` tries to write one"
        " that shows the same finding with none of your code or data."
    )
    sources = {}
    for finding in report.findings:
        if finding.source:
            sources[f"# {wording.location(finding)}"] = finding.source
    if sources:
        yield "The lines at fault, which do not run on their own:"
    for comment, source in sources.items():
        yield f"{wording.printable(comment)}\n{wording.printable(source)}"


def _wrap(text: str, prefix: str = "") -> str:
    return textwrap.fill(
        wording.printable(text),
        _WIDTH,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _heading(level: int, text: str) -> str:
    text = _wrap(text)
    if level >= 3:
        return f"{text}:"
    underline = "-" * min(len(text), _WIDTH)
    return f"{text}\n{underline}"


def _bullets(items: Sequence[str]) -> str:
    return "\n".join(_wrap(item, prefix="- ") for item in items)


def _table(table: Table) -> str:
    """Return a table as indented lines with aligned columns, leaving out empty rows."""
    rows = []
    for row in (table.header, *table.rows):
        if any(row):
            rows.append([wording.printable(cell) for cell in row])
    widths = []
    for column in zip(*rows, strict=True):
        longest = max(len(cell) for cell in column)
        widths.append(min(longest, _MAX_COLUMN_WIDTH))
    lines = []
    for row in rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append(("  " + "  ".join(padded)).rstrip())
    return "\n".join(lines)


_STYLE = outline.Style(
    heading=_heading,
    plain=_wrap,
    prose=_wrap,
    code=wording.printable,
    bold=wording.printable,
    bullets=_bullets,
    table=_table,
)
