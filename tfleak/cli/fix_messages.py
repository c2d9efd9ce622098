"""Prints what `tfleak fix` plans and finds. The diff goes to stdout, and all else to stderr."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from tfleak.analysis import describe_effect, describe_patch_trial
from tfleak.cli.confirmation import describe_rerun_length
from tfleak.cli.messages import say
from tfleak.cli.side_effects import describe_written_files
from tfleak.experiments.fix import settings
from tfleak.experiments.fix.plan import FixPlan
from tfleak.experiments.fix.search import FixResult
from tfleak.experiments.fix.versions import Version
from tfleak.patches import diff
from tfleak.patches.diff import FileChange
from tfleak.recording.events import PatchOutcome
from tfleak.render import wording
from tfleak.report import Verdict
from tfleak.report.words import size
from tfleak.session.errors import Misuse


def describe_plan(plan: FixPlan) -> list[str]:
    """Return the lines that tell the user what will be run, before they agree to it."""
    launch = plan.job.launch
    length = describe_rerun_length(plan.job, plan.options)
    return [
        f"This runs your job unchanged, and then with each patch that it tries, {length}:",
        f"  {shlex.join(launch.command)}",
        f"  in {launch.directory}",
        "Whatever the job does, it will do again in each run.",
        *describe_written_files(plan.job),
    ]


def show_result(plan: FixPlan, result: FixResult, changes: Sequence[FileChange]) -> None:
    """Print the remedy, what was measured with it, and the advice for what it leaves."""
    if plan.needs_reruns:
        _say("")
    _show_remedy(plan, result.version, changes, result.outcome)
    for trial in result.outcome.trials:
        if trial.effect is None:
            _say(describe_patch_trial(trial))
    for finding in result.unfixed:
        where = wording.location(finding)
        if where and len(plan.job.report.findings) > 1:
            _say(f"Advice for {where}: {finding.fix}")
        else:
            _say(f"Advice: {finding.fix}")
    if not plan.job.report.findings and result.outcome.combined is None:
        _say(_why_nothing_to_fix(plan))
    if plan.request.limit is not None:
        _say(_describe_fit(plan, result, plan.request.limit))


def show_earlier_result(plan: FixPlan, version: Version, changes: Sequence[FileChange]) -> None:
    """Print the remedy that an earlier `tfleak fix` has tested."""
    outcome = plan.job.recording.last(PatchOutcome) or PatchOutcome([])
    _show_remedy(plan, version, changes, outcome)


def _show_remedy(
    plan: FixPlan, version: Version, changes: Sequence[FileChange], outcome: PatchOutcome
) -> None:
    if outcome.combined is None:
        return
    if changes:
        _print_diff(diff.unified_diff(changes, plan.program.directory))
        _say("")
    for name, source in diff.changed_cells(plan.program, version.program).items():
        _say(f"Replace {name.removeprefix(plan.program.directory + '/')} with:")
        _say("")
        for line in source.splitlines():
            click.echo(_printable_code(line), err=True)
        _say("")
    if version.variables:
        _say("Run the job as:")
        command = settings.command_line(plan.job.launch, version.variables)
        click.echo(f"  {wording.printable(command)}\n", err=True)

    offered = [trial for trial in outcome.trials if trial.effect]
    is_safe = all(trial.verdict == "safe" for trial in offered)
    _say(f"{'SAFE' if is_safe else 'UNSAFE'}  {describe_effect(outcome.combined)}")
    for trial in offered:
        _say(f"  {describe_patch_trial(trial, with_effect=False)}")


def _print_diff(patch: bytes) -> None:
    """Write a diff exactly or, on a terminal, in colour and with no control characters."""
    if not sys.stdout.isatty():
        click.echo(patch, nl=False)
        return
    for line in patch.decode(errors="replace").splitlines():
        colour = {"+": "green", "-": "red", "@": "cyan"}.get(line[:1])
        click.secho(_printable_code(line), fg=colour)


def _printable_code(line: str) -> str:
    return "\t".join(map(wording.printable, line.split("\t")))


def _why_nothing_to_fix(plan: FixPlan) -> str:
    if plan.job.report.verdict is Verdict.INCONCLUSIVE:
        return f"There is no finding to fix. {plan.job.report.headline}"
    return "There is no finding to fix: the job is healthy."


def _describe_fit(plan: FixPlan, result: FixResult, limit: int) -> str:
    job = "With these changes the job" if result.outcome.combined else "The job"
    needed = size(result.needed_bytes)
    if result.fits:
        return f"{job} needs {needed}, as far as it has run, which is within {size(limit)}."
    problem = f"{job} needs {needed}, which is above {size(limit)}."
    if result.needed_bytes <= limit:
        problem = f"{job} keeps growing, so it would not stay within {size(limit)}."
    if plan.request.unsafe:
        return f"{problem} tfleak has nothing else to try."
    return f"{problem} With --unsafe, tfleak also tries smaller buffers and batches."


def say_how_to_apply(plan: FixPlan, changes: Sequence[FileChange]) -> None:
    """Print the command that applies the tested diff without running the job again."""
    if not changes:
        return
    request = plan.request
    words = ["tfleak", "fix", str(plan.job.folder), "--write"]
    if request.unsafe:
        words.append("--unsafe")
    if request.limit is not None:
        words += ["--limit", _exact_size(request.limit)]
    if request.max_steps:
        words += ["--max-steps", str(request.max_steps)]
    click.echo(f"Apply it: {wording.printable(shlex.join(words))}", err=True)
    root = diff.folder_to_apply_in(changes, plan.program.directory)
    if root != Path(plan.program.directory).resolve():
        _say(f"It changes a file outside the job's folder, so its paths start from {root}.")


def _exact_size(count: int) -> str:
    """Return a size as it can be typed, with nothing rounded away."""
    for suffix, shift in (("G", 30), ("M", 20), ("K", 10)):
        if count % (1 << shift) == 0:
            return f"{count >> shift}{suffix}"
    return f"{count}B"


def write_patch(plan: FixPlan, version: Version, changes: Sequence[FileChange]) -> None:
    """Apply a version's changes to the user's files, and say which have changed."""
    try:
        diff.write_atomically(changes)
    except OSError as error:
        raise Misuse(
            f"Cannot write {error.filename}: {error.strerror}. No file was changed."
        ) from error
    for change in changes:
        _say(f"Changed {str(change.path).removeprefix(plan.program.directory + '/')}")
    if diff.changed_cells(plan.program, version.program):
        _say("tfleak does not write to a notebook, which Jupyter may have open. Paste the cell.")


def _say(text: str) -> None:
    say(text, err=True)
