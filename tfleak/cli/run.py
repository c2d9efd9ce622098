"""tfleak run."""

import contextlib
import importlib
import os
import re
import shlex
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem

from tfleak.agent.trials.changes import Change
from tfleak.analysis.policy import LEAST_RETAINED
from tfleak.cli.values import Changes, Size, Verdicts, complete_path
from tfleak.session.errors import Misuse

if TYPE_CHECKING:
    from tfleak.session.commands import Command
    from tfleak.session.run import Options
    from tfleak.supervisor.supervise import Outcome

FOUND = 10
_SECONDS_FOR_THE_JOB_TO_START = 0.3
_AFTER_DASHES = "tfleak.after_dashes"
_SIZE_IN_TWO_WORDS = re.compile(r"(--[a-z-]+=)?[\d.]+ ([kmgt]i?b?|b)", re.IGNORECASE)

python_option = click.option(
    "--python",
    metavar="PATH",
    shell_complete=complete_path,
    help="The interpreter to use.  [default: this shell's `python`]",
)
output_option = click.option(
    "-o",
    "output",
    type=click.Path(path_type=Path, readable=False),
    metavar="DIR",
    help="The run's folder.  [default: tfleak-reports/SCRIPT-TIME]",
)
max_seconds_option = click.option(
    "--max-seconds",
    type=click.FloatRange(min=0, min_open=True),
    metavar="S",
    help="Stop after S seconds.",
)
fail_on_option = click.option(
    "--fail-on",
    type=Verdicts(),
    default=frozenset(),
    help="Exit 10 if the job succeeds and one of these is found.",
)


class _RunCommand(click.Command):
    """Options end at the script, at -m MODULE or at --. What follows is the job's, untouched."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [param for param in self.params if isinstance(param, click.Option)]
        take_a_value = {name for option in options if not option.is_flag for name in option.opts}
        args, end = list(args), 0
        while end < len(args) and args[end].startswith("-") and args[end] not in ("-", "--"):
            names_module = args[end].startswith("-m")
            end += 2 if args[end] in take_a_value else 1
            if names_module:
                break
            both = " ".join(args[end - 1 : end + 1])
            if _SIZE_IN_TWO_WORDS.fullmatch(both) and not os.path.exists(both.split()[1]):
                args[end - 1 : end + 1] = [both]  # 8 GiB, typed without quotes
        own, job = args[:end], args[end:]
        is_module = any(word.startswith("-m") for word in own[-2:])
        ctx.meta[_AFTER_DASHES] = job[:1] == ["--"] and not is_module
        if ctx.meta[_AFTER_DASHES]:
            del job[0]
        return super().parse_args(ctx, [*own, "--", *job] if job else own)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        has_begun = ctx.params.get("job") or ctx.params.get("module")
        return [] if has_begun else super().shell_complete(ctx, incomplete)


@click.command(cls=_RunCommand)
@output_option
@click.option("-m", "module", metavar="MODULE", help="Run a module, as python -m does.")
@python_option
@click.option("--max-steps", type=click.IntRange(min=1), metavar="N", help="Stop after N steps.")
@max_seconds_option
@click.option(
    "--max-memory", type=Size(), help="Stop when the job has this much, apart from mapped files."
)
@fail_on_option
@click.option(
    "--min-retained",
    type=Size(),
    default=LEAST_RETAINED,
    help="The smallest bounded holder to report.  [default: 75MiB]",
)
@click.option("--no-ledger", is_flag=True, help="Estimate stage sizes instead of measuring them.")
@click.option(
    "--try",
    "changes",
    type=Changes(),
    multiple=True,
    help="Apply a change from outside, such as gc, tcmalloc or shuffle@train.py:14=100.",
)
@click.argument(
    "job",
    nargs=-1,
    type=click.UNPROCESSED,
    metavar="SCRIPT [ARGS]...",
    shell_complete=complete_path,
)
@click.pass_context
def run(
    ctx: click.Context,
    output: Path | None,
    module: str | None,
    python: str | None,
    max_steps: int | None,
    max_seconds: float | None,
    max_memory: int | None,
    fail_on: frozenset[str],
    min_retained: int,
    no_ledger: bool,
    changes: Sequence[Change],
    job: Sequence[str],
) -> None:
    """Run a job unchanged, and report what holds its memory.

    \b
      tfleak run train.py --epochs 10
      tfleak run -m package.train
      tfleak run notebook.ipynb
      tfleak run -- bash launch.sh
    """
    from tfleak.session import commands
    from tfleak.session.run import Options

    if module is not None:
        command = commands.for_module(module, job, python)
    elif not job:
        raise click.UsageError("Name a script, or -m MODULE, or -- COMMAND.")
    elif ctx.meta[_AFTER_DASHES]:
        command = commands.for_program(job, python)
    else:
        command = commands.for_script(job[0], job[1:], python)
    options = Options(
        output, not no_ledger, max_steps, max_seconds, min_retained, changes, max_memory
    )
    exit_code, verdicts = run_and_report(command, options)
    ctx.exit(exit_code or (FOUND if verdicts & fail_on else 0))


def run_and_report(command: "Command", options: "Options") -> tuple[int, set[str]]:
    """Returns the job's exit code, and the verdicts of the run and its findings."""
    from tfleak.session.run import record
    from tfleak.supervisor.signals import die_of_sigint

    with _loading_the_report_meanwhile():
        folder, outcome = record(command, options)
    verdicts = show_report(folder, outcome)
    if outcome.died_of_ctrl_c:
        die_of_sigint()
    return 0 if outcome.ended.end == "limit" else outcome.ended.exit_code or 0, verdicts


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


def show_report(folder: Path, outcome: "Outcome | None" = None) -> set[str]:
    """Saves and prints it, and returns its verdicts."""
    from rich.console import Console

    from tfleak.analysis.sections.outcome import why_not_written
    from tfleak.render.cells import printable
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
            click.echo(printable(f"tfleak: no report: {cause}. {where}"), err=True)
        return set()
    try:
        reports.save(folder, shared)
        closing = [f"Report: {folder / 'report.md'}, with a chart in report.html"]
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
            print_report(report, console)
            console.out("\n".join(map(printable, closing)), highlight=False)
    return {report.verdict, *(finding.verdict for finding in report.findings)}
