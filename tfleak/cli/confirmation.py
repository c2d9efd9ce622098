"""Asks the user before `fix`, `verify` or `forecast` runs their job again.

Everything goes to stderr, because stdout may be a diff that is being saved.
"""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from tfleak.cli.messages import say
from tfleak.report.words import counted, duration
from tfleak.session.errors import Misuse

if TYPE_CHECKING:
    from tfleak.experiments.rerun import RecordedJob
    from tfleak.session.run import Options


class NoTerminal(Misuse):
    """The user cannot be asked, and has not given --yes."""


def require_terminal_unless(yes: bool) -> None:
    if not yes and not sys.stdin.isatty():
        raise NoTerminal("There is no terminal to ask on. Give --yes to go ahead.")


def user_agrees(plan_lines: Sequence[str], yes: bool) -> bool:
    """Print what will be run, and return whether to go ahead. This may raise NoTerminal."""
    for line in plan_lines:
        say(line, err=True)
    require_terminal_unless(yes)
    if yes:
        return True
    click.echo("Go ahead? [y/N]: ", nl=False, err=True)  # click's prompt writes to stdout too
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def describe_rerun_length(job: "RecordedJob", options: "Options") -> str:
    """Return how far each rerun goes, as in "for at most 200 steps"."""
    if options.max_steps:
        return f"for at most {counted(options.max_steps, 'step')}"
    if options.max_rounds:
        return f"for at most {counted(options.max_rounds, 'iteration')}"
    if job.is_whole_run(options):
        return f"to its end, which took {duration(job.report.run.seconds or 0)}"
    return f"for at most {options.max_seconds:.0f} seconds"
