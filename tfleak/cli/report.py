"""tfleak report."""

from pathlib import Path

import click


@click.command()
@click.argument("folder", type=click.Path(path_type=Path, readable=False), metavar="DIR")
@click.option(
    "--format",
    "form",
    type=click.Choice(["terminal", "markdown", "json"]),
    default="terminal",
    show_default=True,
)
def report(folder: Path, form: str) -> None:
    """Print a run's report again, from its recording.

    Also writes report.json and report.md if DIR lacks them.
    """
    from rich.console import Console

    from tfleak.render.cells import printable
    from tfleak.render.json_report import render_json
    from tfleak.render.markdown import render_markdown
    from tfleak.render.terminal import print_report
    from tfleak.session import folders, reports

    latest = folders.latest_attempt(folder)
    if latest != folder:
        click.echo(printable(f"tfleak: showing the latest attempt, {latest}"), err=True)
    diagnosis = reports.load(latest)
    if form == "terminal":
        print_report(diagnosis, Console())
    else:
        click.echo((render_json if form == "json" else render_markdown)(diagnosis), nl=False)
    if diagnosis.run.end is not None:  # a run that is still going will write its own
        try:
            reports.save(diagnosis, latest)
        except OSError as error:
            click.echo(printable(f"tfleak: cannot save in {latest}: {error.strerror}"), err=True)
