"""tfleak compare."""

from pathlib import Path

import click

from tfleak.cli import gates, options
from tfleak.cli.options import Verdicts

_FOLDER = click.Path(path_type=Path, readable=False)


@click.command()
@click.argument("before", type=_FOLDER)
@click.argument("after", type=_FOLDER)
@click.option(
    "--fail-on",
    type=Verdicts(also=("new", "still-there", "not-seen", "peak")),
    default=frozenset(),
    metavar="WHAT[,...]",
    help="Exit 10 if a finding is new, still-there or not-seen, if the peak is a tenth higher, or"
    " if AFTER has this verdict.",
)
@options.format_option("markdown", "html", "json")
@click.pass_context
def compare(
    ctx: click.Context, before: Path, after: Path, fail_on: frozenset[str], output_format: str
) -> None:
    """Show what is fixed, still there or new between two runs.

    BEFORE and AFTER are each a run's folder or a bundle. Differences in versions, settings and
    arguments are listed too.

    \b
    Examples:
      tfleak compare before after
      tfleak compare before after --fail-on new,peak
      tfleak compare before after --format html > comparison.html
    """
    from rich.console import Console

    from tfleak.experiments.compare import compare as compare_reports
    from tfleak.render.comparison import comparison_as_markdown, print_comparison
    from tfleak.render.formats import render_json
    from tfleak.session import folders, reports

    with reports.opened(before) as first, reports.opened(after) as second:
        # Redact both runs alike, or what was removed from only one would show as a difference.
        no_source = reports.lacks_source(first) or reports.lacks_source(second)
        has_bundle = folders.is_bundle(before) or folders.is_bundle(after)
        if output_format == "terminal" and not has_bundle:
            old, new = reports.load(first), reports.load(second)
        else:
            old = reports.shareable(first, no_source=no_source)
            new = reports.shareable(second, no_source=no_source)
        result = compare_reports(old, new)
        if output_format == "terminal":
            print_comparison(result, Console())
        else:
            if output_format == "html":
                from tfleak.render.pages import render_comparison_html

                text = render_comparison_html(result, old, new)
            elif output_format == "json":
                text = render_json(result)
            else:
                text = comparison_as_markdown(result)
            click.echo(reports.as_bytes(text), nl=False)
        gap = reports.find_gap(second) if fail_on else None
        if gap:
            gates.refuse("--fail-on", str(after), gap)
            ctx.exit(gates.GATE_FAILED)
    ctx.exit(gates.GATE_FAILED if result.outcomes & fail_on else 0)
