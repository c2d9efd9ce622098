"""The `tfleak` command."""

import importlib
import os
import sys
from typing import Any

import click

from tfleak import __version__
from tfleak.cli.messages import say
from tfleak.session.errors import Misuse, Stopped

_MISUSE_EXIT_CODE = 2
# Each command is defined in the module of the same name, which is imported only when needed.
_COMMANDS = (
    "run",
    "fix",
    "forecast",
    "report",
    "verify",
    "compare",
    "bundle",
    "repro",
    "attach",
    "doctor",
    "scenario",
)


class _LazyGroup(click.Group):
    """The group of all commands. It loads them lazily, and handles Misuse and Ctrl-C."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"tfleak.cli.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        if sys.stderr is None:  # it was closed, as with 2>&-
            sys.stderr = open(os.devnull, "w", errors="backslashreplace")  # noqa: SIM115
        try:
            return super().invoke(ctx)
        except Misuse as misuse:
            say(f"tfleak: {misuse}", err=True)
            ctx.exit(_MISUSE_EXIT_CODE)
        except Stopped:
            raise
        except KeyboardInterrupt:
            from tfleak.supervisor.signals import die_of_sigint

            click.echo("\nAborted!", err=True)
            die_of_sigint()


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="tfleak")
def main() -> None:
    """Find the tf.data stage or the line that holds a TensorFlow job's memory.

    Start with `tfleak run`. Each command has its own --help.

    \b
    Examples:
      tfleak run -o before train.py
      tfleak fix before
    """
