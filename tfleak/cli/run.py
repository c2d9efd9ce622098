"""tfleak run."""

import contextlib
import importlib
import shlex
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tfleak.agent.trials.changes import Change
from tfleak.analysis.policy import LEAST_RETAINED
from tfleak.cli import gates, job_options
from tfleak.cli._saying import say
from tfleak.cli.values import Changes, Size
from tfleak.session.errors import Misuse

if TYPE_CHECKING:
    from tfleak.report import Report
    from tfleak.supervisor.supervise import Outcome

_SECONDS_FOR_THE_JOB_TO_START = 0.3


@click.command(cls=job_options.JobCommand)
@job_options.output
@job_options.module
@job_options.python
@click.option("--max-steps", type=click.IntRange(min=1), metavar="N", help="Stop after N steps.")
@job_options.max_seconds
@click.option(
    "--max-memory", type=Size(), help="Stop when the job has this much, apart from mapped files."
)
@job_options.limit
@job_options.gpu_limit
@job_options.fail_on
@click.option(
    "--fail-over",
    type=Size(),
    help="Exit 10 if the peak, or the forecast peak, is above this or cannot be known.",
)
@click.option(
    "--min-retained",
    type=Size(),
    default=LEAST_RETAINED,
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
@job_options.verbose
@job_options.job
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

    command = job_options.command(ctx, module, job, python)
    bounds = (max_steps, max_seconds, min_retained, changes, max_memory, limit, gpu_limit)
    with _loading_the_report_meanwhile():
        folder, outcome = record(command, Options(output, not no_ledger, *bounds))
    report = show_report(folder, outcome, verbose)
    exit_code = exit_code_of(outcome)
    if exit_code == 0 and not gates.passes(folder, report, fail_on, fail_over, outcome):
        exit_code = gates.GATE_FAILED
    ctx.exit(exit_code)


def exit_code_of(outcome: "Outcome") -> int:
    """After Ctrl-C it does not return."""
    from tfleak.supervisor.signals import die_of_sigint

    if outcome.died_of_ctrl_c:
        die_of_sigint()
    return 0 if outcome.ended.end == "limit" else outcome.ended.exit_code or 0


@contextlib.contextmanager
def _loading_the_report_meanwhile() -> Iterator[None]:
    """A job starts by importing TensorFlow, on one core. These imports then cost no time."""

    def load() -> None:
        for name in ("session.reports", "render.terminal", "render.pages", "render.markdown"):
            with contextlib.suppress(Exception):  # it fails again when the report is made
                importlib.import_module(f"tfleak.{name}")

    loading = threading.Timer(_SECONDS_FOR_THE_JOB_TO_START, load)
    loading.start()
    try:
        yield
    finally:
        loading.cancel()
        loading.join()


def show_report(
    folder: Path, outcome: "Outcome | None" = None, verbose: bool = False
) -> "Report | None":
    """Saves and prints it."""
    from rich.console import Console

    from tfleak.analysis.sections.outcome import why_not_written
    from tfleak.render.terminal import print_report
    from tfleak.session import folders, reports

    try:
        report, shared = reports.own_and_shareable([folder], outcome)
    except Exception as problem:  # the job has run, and its exit code still stands
        cause = str(problem) if isinstance(problem, Misuse) else f"analysis failed with {problem!r}"
        where = f"The recording is in {folder}."
        if not (folder / folders.RECORDING).is_dir():
            cause, where = f"{folder} was deleted while the job ran", "The job went on."
        elif outcome and outcome.write_error:
            cause = f"nothing could be recorded, as {why_not_written(outcome.write_error)}"
            where = "The job went on. Choose another folder with -o."
        with contextlib.suppress(OSError):
            say(f"tfleak: no report: {cause}. {where}", err=True)
        return None
    try:
        reports.save(folder, shared)
        closing = where_to_read_on(folder, verbose)
    except OSError as error:
        closing = [f"The report could not be saved in {folder}: {error.strerror}."]
    is_rank = report.run.rank is not None and folder in folders.ranks_in(folder.parent).values()
    if is_rank:
        reports.save_for_all_ranks(folder.parent)
        closing.append(f"For all ranks together: tfleak report {shlex.quote(str(folder.parent))}")
    with contextlib.suppress(OSError):  # the terminal may have hung up
        console = Console(stderr=True)
        with console:  # in one write, since other ranks share the log
            console.print(f"\ntfleak, rank {report.run.rank}:" if is_rank else "", highlight=False)
            print_report(report, console, verbose, closing)
    return report


def where_to_read_on(folder: Path, verbose: bool = False) -> list[str]:
    details = [] if verbose else [f"Details: tfleak report {shlex.quote(str(folder))} --verbose"]
    return [f"Report: {folder / 'report.html'}", *details]
