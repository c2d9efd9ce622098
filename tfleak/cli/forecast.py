"""tfleak forecast."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tfleak.cli import options
from tfleak.cli.confirmation import NoTerminal, user_agrees
from tfleak.cli.messages import exit_code_of, say, show_report

if TYPE_CHECKING:
    from tfleak.experiments.batch_search import BatchSearchPlan


@click.command(cls=options.JobCommand)
@options.limit
@options.gpu_limit
@click.option("--yes", "-y", is_flag=True, help="Try other batch sizes without asking.")
@options.output
@options.module
@options.python
@options.verbose
@options.job
@click.pass_context
def forecast(
    ctx: click.Context,
    limit: int | None,
    gpu_limit: int | None,
    yes: bool,
    output: Path | None,
    module: str | None,
    python: str | None,
    verbose: bool,
    job: Sequence[str],
) -> None:
    """Say whether a job will fit in memory, from a short look.

    It watches up to a minute of the job's steps, or two if validation or a checkpoint is due by
    then, and predicts the peak of the whole run. It then offers to run the job again, briefly, to
    find the largest batch size that fits.

    \b
    Examples:
      tfleak forecast --limit 64G train.py --epochs 90
      tfleak forecast --gpu-limit 22G --yes train.py
    """
    from tfleak.experiments import batch_search
    from tfleak.experiments.forecast import watch
    from tfleak.session.run import Options

    command = options.command(ctx, module, job, python)
    _say("tfleak: the job really runs, for a short while, and may overwrite its files.")
    folder, outcome = watch(command, Options(output, limit=limit, gpu_limit=gpu_limit))
    reports = show_report(folder, outcome, verbose)
    exit_code = exit_code_of(outcome)
    if reports and outcome.ended.end != "interrupted":
        plan = batch_search.plan(folder)
        if isinstance(plan, str):
            _say(plan)
        elif _confirm_reruns(plan, yes):
            for line in batch_search.run(plan):
                _say(line)
    ctx.exit(exit_code)


def _confirm_reruns(plan: "BatchSearchPlan", yes: bool) -> bool:
    """Describe the reruns, and return whether the user agrees to them."""
    count, where = plan.sizing.max_reruns, plan.sizing.where
    lines = [
        "",
        f"To find the largest batch that fits, this runs your job up to {count} more times:",
        f"  {shlex.join(plan.command.words)}",
        f"Each run has another size in {where}, and stops after {plan.steps:,} steps.",
        "Whatever the job does by then, such as overwriting checkpoints, it will do again.",
    ]
    try:
        return user_agrees(lines, yes)
    except NoTerminal as error:  # The forecast itself has been made, so this is no failure.
        _say(str(error))
        return False


def _say(text: str) -> None:
    say(text, err=True)
