"""tfleak fix."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tfleak.cli import options
from tfleak.cli.confirmation import require_terminal_unless, user_agrees
from tfleak.cli.gates import GATE_FAILED
from tfleak.cli.messages import exit_code_of, say, show_report
from tfleak.cli.options import Size
from tfleak.session.errors import Misuse, Stopped

if TYPE_CHECKING:
    from tfleak.experiments.fix.plan import FixPlan
    from tfleak.experiments.fix.search import FixResult
    from tfleak.patches.diff import FileChange
    from tfleak.session.commands import Command


class _FixCommand(options.JobCommand):
    """Takes either a job, as `tfleak run` does, or a run's folder, which options may follow."""

    def split_args(self, args: list[str]) -> tuple[list[str], list[str]]:
        own_args, job_args = super().split_args(args)
        is_module = any(word.startswith("-m") for word in own_args[-2:])
        if job_args and not is_module and _names_a_run(job_args[0]):
            later_args, rest = super().split_args(job_args[1:])
            return [*own_args, *later_args], [job_args[0], *rest]
        return own_args, job_args


def _names_a_run(word: str) -> bool:
    """Return whether an argument is meant as a run's folder or a bundle, and not as a job."""
    path = Path(word)
    if path.is_dir():
        return not (path / "__main__.py").exists()
    if path.exists():
        return path.suffix.lower() == ".zip"
    return not word.startswith("-") and path.suffix.lower() not in (".py", ".ipynb", ".sh")


@click.command(cls=_FixCommand)
@click.option("--yes", "-y", is_flag=True, help="Run the job again without asking.")
@click.option("--write", is_flag=True, help="Apply the tested patch to your files.")
@click.option("--unsafe", is_flag=True, help="Also offer patches that can change the results.")
@click.option(
    "--limit",
    type=Size(),
    help="Say whether the patched job fits in this much memory. With --unsafe, make it fit.",
)
@click.option(
    "--max-steps",
    type=click.IntRange(min=1),
    metavar="N",
    help="Stop each run after N steps.  [default: a rerun takes about two minutes at most]",
)
@options.output
@options.module
@options.python
@click.argument(
    "job",
    nargs=-1,
    type=click.UNPROCESSED,
    metavar="DIR | SCRIPT [ARGS]...",
    shell_complete=options.complete_path,
)
@click.pass_context
def fix(
    ctx: click.Context,
    yes: bool,
    write: bool,
    unsafe: bool,
    limit: int | None,
    max_steps: int | None,
    output: Path | None,
    module: str | None,
    python: str | None,
    job: Sequence[str],
) -> None:
    """Write a patch for a job's findings, and test it.

    Give it a run's folder, or a script to run first. It reruns the job without and with each
    patch, and prints one diff of those that saved memory and left the results alone. No file of
    yours changes without --write, but the job's own side effects, such as writing checkpoints,
    happen again in each run. It exits 10 if there is a finding and no tested remedy.

    \b
    Examples:
      tfleak fix train.py --epochs 10
      tfleak fix before --yes > memory.patch
      tfleak fix before --write
      tfleak fix before --limit 16G --unsafe
    """
    from tfleak.cli import fix_messages
    from tfleak.experiments.fix import search, tested
    from tfleak.experiments.fix.plan import FixPlan, Request
    from tfleak.patches import diff
    from tfleak.patches.loading import SourceChanged

    if module is None and job and not ctx.meta[options.AFTER_DASHES] and _names_a_run(job[0]):
        if len(job) > 1 or python or output:
            raise Misuse("A run's folder takes no arguments, -o or --python. It has its own.")
        folder = Path(job[0])
    else:
        command = options.command(ctx, module, job, python)
        require_terminal_unless(yes)
        folder = _run_first(command, output, max_steps, limit)

    try:
        plan = FixPlan.load(folder, Request(unsafe, limit, max_steps))
        version = tested.load(plan) if write else None
        if version:
            changes = diff.file_changes(plan.program, version.program)
            fix_messages.show_earlier_result(plan, version, changes)
            fix_messages.write_patch(plan, version, changes)
            return
        if plan.needs_reruns and not user_agrees(fix_messages.describe_plan(plan), yes):
            raise click.Abort
        result = search.search(plan, lambda line: say(line, err=True))
        changes = diff.file_changes(plan.program, result.version.program)
        fix_messages.show_result(plan, result, changes)
        is_saved = _save(plan, result, changes)
        if write:
            fix_messages.write_patch(plan, result.version, changes)
        elif is_saved:
            fix_messages.say_how_to_apply(plan, changes)
    except SourceChanged as changed:
        raise Misuse(
            f"{changed} has changed since the run in {folder}. Run the job again."
        ) from changed
    if result.outcome.combined is None and (result.unfixed or result.fits is False):
        ctx.exit(GATE_FAILED)


def _run_first(
    command: "Command", output: Path | None, max_steps: int | None, limit: int | None
) -> Path:
    """Record the job as `tfleak run` does, and return the run's folder."""
    from tfleak.session.run import Options, record

    with _stdout_sent_to_stderr():
        folder, outcome = record(command, Options(output, max_steps=max_steps, limit=limit))
    # After Ctrl-C this ends tfleak, and the report then says how to go on from the folder.
    is_interrupted = outcome.ended.end == "interrupted" or outcome.was_signalled
    reports = show_report(folder, outcome, points_to_fix=is_interrupted)
    exit_code = exit_code_of(outcome)
    if is_interrupted:
        raise Stopped
    if reports is None or (exit_code and not reports.own.findings):
        raise Misuse("The job failed, and its run shows nothing to fix.")
    say("", err=True)
    return folder


@contextlib.contextmanager
def _stdout_sent_to_stderr() -> Iterator[None]:
    """Keep a job's own output off stdout, which is for the diff alone."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _save(plan: "FixPlan", result: "FixResult", changes: Sequence["FileChange"]) -> bool:
    """Save the result in the run's folder. It has been printed, so a failure is no error."""
    from tfleak.experiments.fix import tested

    try:
        tested.save(plan, result, changes)
    except OSError as error:
        say(f"tfleak: cannot save in {plan.job.folder}: {error.strerror}", err=True)
        return False
    return True
