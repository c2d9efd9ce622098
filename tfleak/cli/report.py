"""tfleak report."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from tfleak.cli import options
from tfleak.cli.messages import say
from tfleak.render.formats import FORMATS


@click.command()
@click.argument(
    "runs",
    nargs=-1,
    required=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="DIR...",
)
@options.format_option(*FORMATS, "pprof")
@options.no_source
@options.verbose
def report(runs: Sequence[Path], output_format: str, no_source: bool, verbose: bool) -> None:
    """Print the report of a run again, in any format.

    DIR is a run's folder or a bundle, and the job may still be running. Several folders are merged
    as the ranks of one job. If a single run has ended, any report file that DIR lacks is written,
    and interim ones are replaced.

    \b
    Examples:
      tfleak report before
      tfleak report before.zip --format markdown
      tfleak report before --format pprof > heap.pb.gz
    """
    from rich.console import Console

    from tfleak.render.terminal import print_report
    from tfleak.session import folders, interim, reports

    if output_format == "pprof" and sys.stdout.isatty():
        raise click.UsageError("A pprof profile is binary. Send it to a file: > heap.pb.gz")
    with contextlib.ExitStack() as stack:
        attempts = [stack.enter_context(reports.opened(path)) for path in runs]
        for path, latest in zip(runs, attempts, strict=True):
            if latest.parent == path and path.is_dir():
                say(f"tfleak: showing the latest attempt, {latest}", err=True)
            interim.wait_for_a_sign_of_life(latest)
        is_redacted = output_format != "terminal" or no_source
        if is_redacted:
            merged = reports.shareable(*attempts, no_source=no_source)
        else:
            merged = reports.merge(attempts)
        if output_format == "terminal":
            closing = [] if verbose else ["Add --verbose for the whole report."]
            print_report(merged, Console(), verbose, closing)
        elif output_format == "pprof":
            from tfleak.render.pprof import render_pprof

            click.echo(render_pprof(merged), nl=False)
        else:
            click.echo(reports.as_bytes(FORMATS[output_format](merged)), nl=False)
    for path, latest in zip(runs, attempts, strict=True):
        if folders.is_bundle(path):
            continue
        try:
            # A run that is still going will write its own report files when it ends.
            if len(runs) == 1 and not merged.run.is_running:
                # The saved files are redacted but keep the source, so only such a report is reused.
                reports.save(latest, merged if is_redacted and not no_source else None)
            interim.replace_leftovers(path)
        except OSError as error:
            say(f"tfleak: cannot save in {latest}: {error.strerror}", err=True)
