"""tfleak attach."""

from pathlib import Path

import click

from tfleak.cli import gates, options
from tfleak.cli.messages import say, show_report


@click.command()
@click.argument("pid", type=click.IntRange(min=1, max=1 << 30))
@click.option(
    "--inject",
    is_flag=True,
    help="Load tfleak into the job, to name the line of what grows from now on, and why.",
)
@options.output
@options.max_seconds
@options.fail_on
@options.metrics_file
@options.metrics_port
@options.tensorboard
@options.verdict_file
@options.verbose
@click.pass_context
def attach(
    ctx: click.Context,
    pid: int,
    inject: bool,
    output: Path | None,
    max_seconds: float | None,
    fail_on: frozenset[str],
    metrics_file: str | None,
    metrics_port: str | None,
    tensorboard: str | None,
    verdict_file: Path | None,
    verbose: bool,
) -> None:
    """Watch a job that is already running.

    It watches until the job ends or you press Ctrl-C, and the job goes on afterwards. Without
    --inject it never touches the job, so it can say how fast memory grows but not at which line.

    \b
    Examples:
      tfleak attach 4242
      tfleak attach --inject --max-seconds 120 4242
    """
    from tfleak.session.attach import record

    monitor = options.live_options(metrics_file, metrics_port, tensorboard, verdict_file, output)
    folder = record(pid, output, max_seconds, inject, _print_status, monitor)
    reports = show_report(folder, verbose=verbose)
    monitor.finish(reports.shared if reports else None, folder)
    ctx.exit(0 if gates.passes(reports, fail_on) else gates.GATE_FAILED)


def _print_status(text: str) -> None:
    for line in text.splitlines():
        say(f"tfleak: {line}", err=True)
