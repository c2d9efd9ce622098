"""Options and argument parsing shared by the commands that start or watch a job."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem

from tfleak.cli.param_types import Seconds, Size, Verdicts, complete_path

if TYPE_CHECKING:
    from tfleak.session.commands import Command

_AFTER_DASHES = "tfleak.after_dashes"
_SIZE_IN_TWO_WORDS = re.compile(r"(--[a-z-]+=)?[\d.]+ ([kmgt]i?b?|b)", re.IGNORECASE)

python = click.option(
    "--python",
    metavar="PATH",
    shell_complete=complete_path,
    help="The job's interpreter. It need not have tfleak.  [default: this shell's `python`]",
)
output = click.option(
    "-o",
    "output",
    type=click.Path(path_type=Path, readable=False),
    metavar="DIR",
    help="Where to save the run.  [default: tfleak-reports/SCRIPT-TIME]",
)
max_seconds = click.option(
    "--max-seconds", type=Seconds(), metavar="S", help="Stop after S seconds."
)
fail_on = click.option(
    "--fail-on",
    type=Verdicts(),
    default=frozenset(),
    help="Exit 10 if the job succeeds with one of these verdicts, such as leak,retained.",
)
verbose = click.option(
    "--verbose", "-v", is_flag=True, help="Print the whole report, not one screen of it."
)
module = click.option("-m", "module", metavar="MODULE", help="Run a module, as python -m does.")
limit = click.option(
    "--limit",
    type=Size(),
    help="Say whether the job fits in this much memory, such as 64G.  [default: this machine's]",
)
gpu_limit = click.option(
    "--gpu-limit",
    type=Size(),
    help="Say whether its tensors fit in this much GPU memory. With no GPU here, it estimates.",
)
job = click.argument(
    "job",
    nargs=-1,
    type=click.UNPROCESSED,
    metavar="SCRIPT [ARGS]...",
    shell_complete=complete_path,
)


class JobCommand(click.Command):
    """A command whose own options end at the script, at -m MODULE or at --.

    Everything after that point is passed to the job untouched.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own_args, job_args = self._split_args(args)
        is_module = any(word.startswith("-m") for word in own_args[-2:])
        ctx.meta[_AFTER_DASHES] = job_args[:1] == ["--"] and not is_module
        if ctx.meta[_AFTER_DASHES]:
            del job_args[0]
        if not job_args:
            return super().parse_args(ctx, own_args)
        return super().parse_args(ctx, [*own_args, "--", *job_args])

    def _split_args(self, args: list[str]) -> tuple[list[str], list[str]]:
        """Return tfleak's own arguments and the job's."""
        options_with_value = set()
        for param in self.params:
            if isinstance(param, click.Option) and not param.is_flag:
                options_with_value.update(param.opts)
        args = list(args)
        end = 0
        while end < len(args) and args[end].startswith("-") and args[end] not in ("-", "--"):
            option = args[end]
            end += 2 if option in options_with_value else 1
            if option.startswith("-m"):
                break
            # Rejoin a size such as 8 GiB that was typed without quotes.
            two_words = " ".join(args[end - 1 : end + 1])
            if _SIZE_IN_TWO_WORDS.fullmatch(two_words) and not os.path.exists(two_words.split()[1]):
                args[end - 1 : end + 1] = [two_words]
        return args[:end], args[end:]

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if ctx.params.get("job") or ctx.params.get("module"):
            return []  # the remaining words are the job's
        return super().shell_complete(ctx, incomplete)


def command(
    ctx: click.Context, module: str | None, job: Sequence[str], python: str | None
) -> "Command":
    """Build the job's command from the module, script or program that the user named."""
    from tfleak.session import commands

    if module is not None:
        return commands.for_module(module, job, python)
    if not job:
        raise click.UsageError("Name a script, or -m MODULE, or -- COMMAND.")
    if ctx.meta[_AFTER_DASHES]:
        return commands.for_program(job, python)
    return commands.for_script(job[0], job[1:], python)
