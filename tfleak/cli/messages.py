"""Prints what the commands show: their messages, and the report of a run that has just ended."""

import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tfleak.session.errors import Misuse

if TYPE_CHECKING:
    from tfleak.analysis import Analysis
    from tfleak.session.reports import RunReports
    from tfleak.supervisor.supervise import Outcome


def say(text: str, err: bool = False) -> None:
    """Print a message, wrapped between words on a terminal and as one line in a pipe or log."""
    from tfleak.render.wording import printable

    stream = sys.stderr if err else sys.stdout
    if stream and stream.isatty():
        click.echo(wrap_line(printable(text), shutil.get_terminal_size().columns), err=err)
    else:
        click.echo(printable(text), err=err)


def wrap_line(line: str, width: int) -> str:
    """Wrap a line to `width` columns, keeping its indentation."""
    from tfleak.render.layout import wrap

    words = line.lstrip(" ")
    return "\n".join(row.plain for row in wrap(words, width, len(line) - len(words)))


def show_report(
    folder: Path,
    outcome: "Outcome | None" = None,
    verbose: bool = False,
    gate_limit: int | None = None,
    *,
    points_to_fix: bool = True,
) -> "RunReports | None":
    """Analyse a run, save its report files and print the report. Return None if that fails.

    `gate_limit` is the size of --fail-over.
    """
    from rich.console import Console

    from tfleak.render.terminal import print_report
    from tfleak.session import folders, reports

    try:
        run_reports = reports.of_ended_run(folder, outcome, gate_limit)
    except Exception as problem:  # the job has run, and its exit code still stands
        reason = _why_no_report(problem, folder, outcome)
        with _if_stderr_works():
            say(f"tfleak: no report: {reason}", err=True)
        return None
    try:
        reports.write_files(folder, shared=run_reports.shared)
        closing = closing_lines(folder, verbose)
    except OSError as error:
        closing = [f"The report could not be saved in {folder}: {error.strerror}."]
    report = run_reports.own
    if points_to_fix and report.findings and run_reports.analysis:
        closing[:0] = _pointer_to_fix(folder, run_reports.analysis)
    is_rank = report.run.rank is not None and folder in folders.ranks_in(folder.parent).values()
    if is_rank:
        reports.save_for_all_ranks(folder.parent)
        closing.append(f"For all ranks together: tfleak report {shlex.quote(str(folder.parent))}")
    with _if_stderr_works():
        console = Console(stderr=True)
        with console:  # in one write, since other ranks share the log
            console.print(f"\ntfleak, rank {report.run.rank}:" if is_rank else "", highlight=False)
            print_report(report, console, verbose, closing)
    return run_reports


@contextlib.contextmanager
def _if_stderr_works() -> Iterator[None]:
    """Keep a stderr that has hung up, or is full, from changing the exit code."""
    try:
        yield
    except (OSError, SystemExit):  # rich exits with 1 when a pipe is broken
        # Python would try the buffered text again as it exits, and then exit with 120.
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), sys.stderr.fileno())


def _pointer_to_fix(folder: Path, analysis: "Analysis") -> list[str]:
    """Return a line that suggests `tfleak fix`, if it would have a patch to try."""
    try:
        from tfleak.experiments.fix.prospects import Prospect, prospect_for

        prospect = prospect_for(analysis)
    except Exception:  # the job has run, and its report and exit code matter more than this line
        return []
    command = f"tfleak fix {shlex.quote(str(folder))}"
    if prospect is Prospect.PATCH:
        return [f"Get a tested patch: {command}"]
    if prospect is Prospect.UNSAFE_PATCH:
        return [f"Test a patch that can change results: {command} --unsafe"]
    return []


def _why_no_report(problem: Exception, folder: Path, outcome: "Outcome | None") -> str:
    from tfleak.report.notes import describe_write_error
    from tfleak.session import folders

    if not (folder / folders.RECORDING).is_dir():
        return f"{folder} was deleted while the job ran. The job went on."
    if outcome and outcome.write_error:
        return (
            f"nothing could be recorded, as {describe_write_error(outcome.write_error)}."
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


def exit_code_of(outcome: "Outcome") -> int:
    """Return the exit code that tfleak should pass on. After Ctrl-C, die of SIGINT instead."""
    from tfleak.supervisor.signals import die_of_sigint

    if outcome.died_of_ctrl_c:
        die_of_sigint()
    if outcome.ended.end == "limit":
        return 0
    return outcome.ended.exit_code or 0
