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
from tfleak.cli.messages import say
from tfleak.cli.param_types import Changes, Size
from tfleak.session.errors import Misuse

if TYPE_CHECKING:
    from tfleak.report import Report
    from tfleak.supervisor.supervise import Outcome

_PRELOAD_DELAY_SECONDS = 0.3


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
    options = Options(
        output=output,
        ledger=not no_ledger,
        max_steps=max_steps,
        max_seconds=max_seconds,
        min_retained=min_retained,
        changes=changes,
        max_memory=max_memory,
        limit=limit,
        gpu_limit=gpu_limit,
    )
    with _preload_report_modules():
        folder, outcome = record(command, options)
    report = show_report(folder, outcome, verbose)
    exit_code = exit_code_of(outcome)
    if exit_code == 0 and not gates.passes(folder, report, fail_on, fail_over, outcome):
        exit_code = gates.GATE_FAILED
    ctx.exit(exit_code)


def exit_code_of(outcome: "Outcome") -> int:
    """Return the exit code that tfleak should pass on. After Ctrl-C, die of SIGINT instead."""
    from tfleak.supervisor.signals import die_of_sigint

    if outcome.died_of_ctrl_c:
        die_of_sigint()
    if outcome.ended.end == "limit":
        return 0
    return outcome.ended.exit_code or 0


@contextlib.contextmanager
def _preload_report_modules() -> Iterator[None]:
    """Import the analysis and rendering modules on another thread while the job starts.

    A job starts by importing TensorFlow on a single core, so these imports add no time then.
    """

    def load() -> None:
        for name in ("session.reports", "render.terminal", "render.pages", "render.markdown"):
            with contextlib.suppress(Exception):  # the error is shown when the report is made
                importlib.import_module(f"tfleak.{name}")

    timer = threading.Timer(_PRELOAD_DELAY_SECONDS, load)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def show_report(
    folder: Path, outcome: "Outcome | None" = None, verbose: bool = False
) -> "Report | None":
    """Analyse a run, save its report files and print the report. Return None if that fails."""
    from rich.console import Console

    from tfleak.render.terminal import print_report
    from tfleak.session import folders, reports

    try:
        report, shared = reports.own_and_shareable([folder], outcome)
    except Exception as problem:  # the job has run, and its exit code still stands
        reason = _why_no_report(problem, folder, outcome)
        with contextlib.suppress(OSError):
            say(f"tfleak: no report: {reason}", err=True)
        return None
    try:
        reports.save(folder, shared)
        closing = closing_lines(folder, verbose)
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


def _why_no_report(problem: Exception, folder: Path, outcome: "Outcome | None") -> str:
    from tfleak.analysis.sections.outcome import why_not_written
    from tfleak.session import folders

    if not (folder / folders.RECORDING).is_dir():
        return f"{folder} was deleted while the job ran. The job went on."
    if outcome and outcome.write_error:
        return (
            f"nothing could be recorded, as {why_not_written(outcome.write_error)}."
            " The job went on. Choose another folder with -o."
        )
    cause = str(problem) if isinstance(problem, Misuse) else f"analysis failed with {problem!r}"
    return f"{cause}. The recording is in {folder}."


def closing_lines(folder: Path, verbose: bool = False) -> list[str]:
    """Return the closing lines that point to the HTML report and the full terminal report."""
    lines = [f"Report: {folder / 'report.html'}"]
    if not verbose:
        lines.append(f"Details: tfleak report {shlex.quote(str(folder))} --verbose")
    return lines
