"""The options, parameter types and argument parsing that several commands share."""

import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import CompletionItem

from tfleak.agent.trials import changes
from tfleak.report import Verdict
from tfleak.report.words import parse_size

if TYPE_CHECKING:
    from tfleak.session.commands import Command
    from tfleak.session.live import LiveOptions

AFTER_DASHES = "tfleak.after_dashes"
_SIZE_IN_TWO_WORDS = re.compile(r"(--[a-z-]+=)?[\d.]+ ([kmgt]i?b?|b)", re.IGNORECASE)


class ParameterType(click.ParamType):  # type: ignore[type-arg]
    """The base of tfleak's types. Older versions of click take no type argument here."""


class Size(ParameterType):
    """A number of bytes, written as 200M or 2GiB."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return parse_size(value)
        except ValueError as error:
            self.fail(str(error))


class Seconds(click.FloatRange):
    """A positive number of seconds."""

    name = "number of seconds"

    def __init__(self) -> None:
        super().__init__(min=0, min_open=True)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        if math.isnan(seconds):  # NaN passes every range check
            self.fail(f"{value!r} is not a number of seconds.")
        return seconds


class Verdicts(ParameterType):
    """A comma-separated set of verdicts. `also` names further words to accept."""

    name = "verdict[,...]"

    def __init__(self, also: tuple[str, ...] = ()) -> None:
        self._choices = (*also, *tuple(Verdict))

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> frozenset[str]:
        if isinstance(value, frozenset):
            return value
        names = frozenset(name.strip().lower() for name in value.split(","))
        for name in names.difference(self._choices):
            self.fail(f"{name!r} is not a verdict. Choose from: {', '.join(self._choices)}.")
        return names

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        typed, comma, _ = incomplete.rpartition(",")
        remaining = (name for name in self._choices if name not in typed.split(","))
        return _starting_with(incomplete, (typed + comma + name for name in remaining))


class Changes(ParameterType):
    """A change to apply to the job, as given to --try."""

    name = "change"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> changes.Change:
        try:
            return value if isinstance(value, changes.Change) else changes.parse(value)
        except ValueError as error:
            self.fail(str(error))

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        return _starting_with(incomplete, (*changes.CALLS, *changes.VARIABLES, *changes.ALLOCATORS))


def complete_path(_: click.Context, __: click.Parameter, incomplete: str) -> list[CompletionItem]:
    """Ask the shell to complete a file name."""
    return [CompletionItem(incomplete, type="file")]


def _starting_with(incomplete: str, words: Iterable[str]) -> list[CompletionItem]:
    return [CompletionItem(word) for word in words if word.startswith(incomplete)]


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
no_source = click.option(
    "--no-source",
    is_flag=True,
    help="Also drop source text, and put placeholders for your files' and variables' names.",
)
metrics_file = click.option(
    "--metrics-file",
    metavar="PATH",
    shell_complete=complete_path,
    help="Keep the job's memory and largest holders in this file, in Prometheus's text format.",
)
metrics_port = click.option(
    "--metrics-port",
    metavar="[HOST:]PORT",
    help="Serve those metrics over HTTP. HOST is 127.0.0.1 unless it is given.",
)
tensorboard = click.option(
    "--tensorboard",
    metavar="LOGDIR",
    shell_complete=complete_path,
    help="Chart the job's memory and largest holders by step, in TensorBoard.",
)
verdict_file = click.option(
    "--verdict-file",
    type=click.Path(path_type=Path, readable=False),
    metavar="PATH",
    help="Keep the latest verdict in this file, in under 4 KiB, as for /dev/termination-log.",
)


def live_options(
    metrics_file: str | None,
    metrics_port: str | None,
    tensorboard: str | None,
    verdict_file: Path | None,
    output: Path | None,
) -> "LiveOptions":
    """Check the options for metrics and the verdict file, and return what they ask for."""
    from tfleak.session.live import LiveOptions
    from tfleak.session.verdict_file import VerdictFile

    exporter = None
    if any(value is not None for value in (metrics_file, metrics_port, tensorboard)):
        from tfleak.session.metrics import targets
        from tfleak.session.metrics.exporter import Exporter

        exporter = Exporter(targets.parse(metrics_file, metrics_port, tensorboard))
    return LiveOptions(exporter, VerdictFile(verdict_file, output) if verdict_file else None)


def format_option(*others: str) -> Callable[[Any], Any]:
    """Return a --format option that offers "terminal" and these other formats."""
    return click.option(
        "--format",
        "output_format",
        type=click.Choice(["terminal", *others]),
        default="terminal",
        show_default=True,
        help="All but terminal are redacted, and safe to share.",
    )


class JobCommand(click.Command):
    """A command whose own options end at the script, at -m MODULE or at --.

    Everything after that point is passed to the job untouched.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own_args, job_args = self.split_args(args)
        is_module = any(word.startswith("-m") for word in own_args[-2:])
        ctx.meta[AFTER_DASHES] = job_args[:1] == ["--"] and not is_module
        if ctx.meta[AFTER_DASHES]:
            del job_args[0]
        if not job_args:
            return super().parse_args(ctx, own_args)
        return super().parse_args(ctx, [*own_args, "--", *job_args])

    def split_args(self, args: list[str]) -> tuple[list[str], list[str]]:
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
    if ctx.meta[AFTER_DASHES]:
        return commands.for_program(job, python)
    return commands.for_script(job[0], job[1:], python)
