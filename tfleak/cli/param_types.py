"""Click parameter types for sizes, durations, verdicts and changes."""

import math
from collections.abc import Iterable
from typing import Any

import click
from click.shell_completion import CompletionItem

from tfleak.agent.trials import changes
from tfleak.report import Verdict
from tfleak.session.sizes import parse_size


class Value(click.ParamType):  # type: ignore[type-arg]
    """The base of tfleak's types. Older versions of click take no type argument here."""


class Size(Value):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return parse_size(value)
        except ValueError as error:
            self.fail(str(error))


class Seconds(click.FloatRange):
    name = "number of seconds"

    def __init__(self) -> None:
        super().__init__(min=0, min_open=True)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        if math.isnan(seconds):  # NaN passes every range check
            self.fail(f"{value!r} is not a number of seconds.")
        return seconds


class Verdicts(Value):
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


class Changes(Value):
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
