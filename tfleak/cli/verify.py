"""tfleak verify."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tfleak.agent.trials.changes import Change
from tfleak.cli.confirmation import describe_rerun_length, user_agrees
from tfleak.cli.messages import say
from tfleak.cli.options import Changes
from tfleak.cli.side_effects import describe_written_files

if TYPE_CHECKING:
    from tfleak.experiments.verify import VerifyPlan

_MAX_EDITS_NAMED = 3  # the report has the rest


@click.command()
@click.argument("folder", type=click.Path(path_type=Path, readable=False), metavar="DIR")
@click.option("--yes", "-y", is_flag=True, help="Run the job again without asking.")
@click.option(
    "--try",
    "chosen",
    type=Changes(),
    multiple=True,
    help="Try only this change, such as gc or cache@train.py:12=off. May be repeated.",
)
@click.option(
    "--max-steps",
    type=click.IntRange(min=1),
    metavar="N",
    help="Stop each rerun after N steps.  [default: about two minutes' worth]",
)
def verify(folder: Path, yes: bool, chosen: Sequence[Change], max_steps: int | None) -> None:
    """Test a diagnosis by running the job again with changes.

    The job runs once unchanged, and then once for each change: the report's own fix if --try can
    express it, or else a smaller buffer for the suspected stage, and then the common remedies such
    as gc.collect(). After a change that saves nothing, it tries the next suspect. No file of yours
    is edited, but the job's own side effects, such as writing checkpoints, happen again each time.

    \b
    Examples:
      tfleak verify before
      tfleak verify before --yes --try shuffle@train.py:14=100
    """
    from tfleak.analysis import describe_trial
    from tfleak.experiments import verify as experiment

    plan = experiment.plan(folder, chosen, max_steps)
    if not user_agrees(_describe_plan(plan), yes):
        raise click.Abort
    has_saved = False
    for trial in experiment.run(plan):
        say(describe_trial(trial).text)
        has_saved = has_saved or experiment.has_saved_memory(trial)
    if not chosen and not has_saved and any(candidate.basis for candidate in plan.candidates):
        say("No change saved memory, so the diagnosis is not confirmed.")
    for finding in plan.needs_edit[:_MAX_EDITS_NAMED]:
        say(
            f"The fix for {finding.file}:{finding.line} cannot be applied from outside. Make the"
            " edit, run again, and check it with `tfleak compare"
            f" {shlex.quote(str(folder))} NEW`.",
            err=True,
        )
    say(f"Added to {plan.job.folder / 'report.md'}", err=True)


def _describe_plan(plan: "VerifyPlan") -> list[str]:
    """Return the lines that tell the user what will be run, before they agree to it."""
    length = describe_rerun_length(plan.job, plan.options)
    changes = "; ".join(candidate.change.in_words for candidate in plan.candidates)
    fallbacks = [fallback for candidate in plan.candidates for fallback in candidate.fallbacks]
    times = str(len(plan.candidates) + 1)
    order = f"First unchanged, then with each of: {changes}."
    if fallbacks:
        times += f" to {len(plan.candidates) + 1 + len(fallbacks)}"
        next_changes = "; ".join(fallback.change.in_words for fallback in fallbacks)
        order += f" Where a suspect's change saves nothing, it goes on to: {next_changes}."
    return [
        f"This runs your job {times} more times, each time {length}:",
        f"  {shlex.join(plan.job.launch.command)}",
        f"  in {plan.job.launch.directory}",
        order,
        (
            "Whatever the job does, such as overwriting checkpoints, it will do again. If that is"
            " not safe, use `tfleak run --try CHANGE` with other arguments."
        ),
        *describe_written_files(plan.job),
    ]
