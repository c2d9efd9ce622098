"""tfleak run."""

import atexit
import contextlib
import gc
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from tfleak.agent.trials.changes import Change
from tfleak.cli import gates, options
from tfleak.cli.messages import exit_code_of, show_report
from tfleak.cli.options import Changes, Size
from tfleak.recording.events.supervisor import MIN_RETAINED_BYTES

_PRELOAD_DELAY_SECONDS = 0.3
# Nearly all of tfleak's objects live until it exits, so collecting after every 700 is wasted work.
_OBJECTS_PER_COLLECTION = 50_000


@click.command(cls=options.JobCommand)
@options.output
@options.module
@options.python
@click.option("--max-steps", type=click.IntRange(min=1), metavar="N", help="Stop after N steps.")
@options.max_seconds
@click.option(
    "--max-memory", type=Size(), help="Stop when the job has this much, apart from mapped files."
)
@options.limit
@options.gpu_limit
@options.fail_on
@click.option(
    "--fail-over",
    type=Size(),
    help="Exit 10 if the peak, or the forecast peak, is above this or cannot be known.",
)
@click.option(
    "--min-retained",
    type=Size(),
    default=MIN_RETAINED_BYTES,
    help="Report a buffer or cache that has a limit only from this size.  [default: 75MiB]",
)
@click.option(
    "--no-ledger",
    is_flag=True,
    help="Load no native code into the job. Stages are then estimated, and lines not measured.",
)
@click.option(
    "--try",
    "changes",
    type=Changes(),
    multiple=True,
    help="Apply a change from outside, such as gc, tcmalloc or shuffle@train.py:14=100.",
)
@options.metrics_file
@options.metrics_port
@options.tensorboard
@options.verdict_file
@options.verbose
@options.job
@click.pass_context
def run(
    ctx: click.Context,
    output: Path | None,
    module: str | None,
    python: str | None,
    max_steps: int | None,
    max_seconds: float | None,
    max_memory: int | None,
    limit: int | None,
    gpu_limit: int | None,
    fail_on: frozenset[str],
    fail_over: int | None,
    min_retained: int,
    no_ledger: bool,
    changes: Sequence[Change],
    metrics_file: str | None,
    metrics_port: str | None,
    tensorboard: str | None,
    verdict_file: Path | None,
    verbose: bool,
    job: Sequence[str],
) -> None:
    """Run a job unchanged, and report what holds its memory.

    Put tfleak's options before the script. Everything after the script goes to the job.

    \b
    Examples:
      tfleak run train.py --epochs 10
      tfleak run --max-seconds 300 -o before train.py
      tfleak run -m package.train
      tfleak run notebook.ipynb
      tfleak run -- bash launch.sh
    """
    from tfleak.session.run import Options, record

    # Python would otherwise spend a fifth of a second collecting the modules' objects as it exits.
    atexit.register(gc.freeze)
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    command = options.command(ctx, module, job, python)
    monitor = options.live_options(metrics_file, metrics_port, tensorboard, verdict_file, output)
    run_options = Options(
        output=output,
        ledger=not no_ledger,
        max_steps=max_steps,
        max_seconds=max_seconds,
        min_retained=min_retained,
        changes=changes,
        max_memory=max_memory,
        limit=limit,
        gpu_limit=gpu_limit,
        monitor=monitor,
    )
    with _preload_report_modules():
        folder, outcome = record(command, run_options)
    reports = show_report(folder, outcome, verbose, gate_limit=fail_over)
    monitor.finish(reports.shared if reports else None, folder)
    exit_code = exit_code_of(outcome)
    if exit_code == 0 and not gates.passes(reports, fail_on, fail_over, outcome.was_signalled):
        exit_code = gates.GATE_FAILED
    ctx.exit(exit_code)


@contextlib.contextmanager
def _preload_report_modules() -> Iterator[None]:
    """Import the analysis and rendering modules on another thread while the job starts.

    A job starts by importing TensorFlow on a single core, so these imports add no time then.
    """
    from tfleak.session.background import import_analysis_modules

    timer = threading.Timer(_PRELOAD_DELAY_SECONDS, import_analysis_modules)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
