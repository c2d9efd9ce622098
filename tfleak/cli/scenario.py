"""tfleak scenario."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tfleak.cli import options
from tfleak.cli.messages import closing_lines, say
from tfleak.cli.options import ParameterType, Size
from tfleak.experiments.scenarios import catalogue
from tfleak.experiments.scenarios.catalogue import Family, Variant
from tfleak.session.errors import Misuse

if TYPE_CHECKING:
    from tfleak.experiments.scenarios.results import Result
    from tfleak.experiments.scenarios.running import Scale

_FACTORS = {"small": "1", "medium": "4", "large": "16"}


class _Scale(ParameterType):
    """The value of --size: a word such as small, a multiple such as 3x, or a size."""

    name = "size"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> "Scale":
        from tfleak.experiments.scenarios.running import Scale

        text = str(value).strip().lower()
        try:
            factor = float(_FACTORS.get(text, text).removesuffix("x"))
        except ValueError:
            return Scale(bytes=Size().convert(value, param, ctx))
        if not 0 < factor < math.inf:
            self.fail(f"{value!r} is not a size. Write small, medium, large, 3x or 500M.")
        return Scale(factor)


def _complete_name(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    """Complete the name of a family, or of a variant once a slash has been typed."""
    names = [family.name for family in catalogue.FAMILIES]
    if "/" in typed:
        names = []
        for family in catalogue.FAMILIES:
            names += [f"{family.name}/{variant.name}" for variant in family.variants]
    return [name for name in names if name.startswith(typed)]


@click.group()
def scenario() -> None:
    """Run classic memory traps beside their remedies.

    A family is one trap and its remedies. Each of these is a variant: a short, plain script.

    \b
    Examples:
      tfleak scenario list
      tfleak scenario run retracing
    """


@scenario.command("list")
def list_() -> None:
    """List the families, each with the question it answers.

    \b
    Example:
      tfleak scenario list
    """
    for family in catalogue.FAMILIES:
        say(f"{family.name:<16}{family.question}")


@scenario.command()
@click.argument("name", metavar="FAMILY[/VARIANT]", shell_complete=_complete_name)
def show(name: str) -> None:
    """Print the source of one variant, or of a whole family.

    \b
    Examples:
      tfleak scenario show retracing
      tfleak scenario show reinit/placeholder
    """
    variants = catalogue.find(name).variants
    for variant in variants:
        if len(variants) > 1:
            role = "trap" if variant.is_trap else "remedy"
            click.echo(f"# ---- {variant.family}/{variant.name} ({role}) ----")
        click.echo(variant.source, nl=len(variants) > 1)


@scenario.command("run")
@click.argument("names", nargs=-1, metavar="FAMILY[/VARIANT]...", shell_complete=_complete_name)
@click.option("--all", "run_all", is_flag=True, help="Run every family.")
@click.option(
    "-o",
    "output",
    type=click.Path(path_type=Path, readable=False),
    metavar="DIR",
    help="Put each family's reports in DIR/FAMILY.  [default: tfleak-reports/FAMILY-TIME]",
)
@click.option(
    "--size",
    "scale",
    type=_Scale(),
    default="small",
    show_default=True,
    help="The data: small, medium (4x), large (16x), a multiple such as 3x, or an amount.",
)
@options.python
@click.pass_context
def run_(
    ctx: click.Context,
    names: Sequence[str],
    run_all: bool,
    output: Path | None,
    scale: "Scale",
    python: str | None,
) -> None:
    """Run each variant in a fresh process, and compare them.

    If you name a single variant, its whole diagnosis is printed instead.

    \b
    Examples:
      tfleak scenario run retracing
      tfleak scenario run reinit/rebuild --size medium
    """
    from tfleak.experiments.scenarios import running, summary
    from tfleak.session.commands import interpreter_with_tensorflow

    if not names and not run_all:
        raise click.UsageError("Name a scenario (see `tfleak scenario list`), or give --all.")
    chosen = catalogue.FAMILIES if run_all else [catalogue.find(name) for name in names]
    data_mib = {family: running.data_mib(family, scale) for family in chosen}
    interpreter = interpreter_with_tensorflow(python, "A scenario")
    chosen = _supported_families(chosen, running.tensorflow_version(interpreter), may_skip=run_all)
    variants = [variant for family in chosen for variant in family.variants]
    numbers = iter(range(1, len(variants) + 1))

    def announce(variant: Variant) -> None:
        progress = f"[{next(numbers)}/{len(variants)}]"
        say(f"{progress} {variant.family}/{variant.name}: {variant.summary}", err=True)

    results: list[Result] = []
    for family in chosen:
        folder = output / family.name if output else None
        family_results = list(
            running.run_family(family, interpreter, data_mib[family], folder, announce)
        )
        _show_results(family, family_results, data_mib[family])
        results += family_results
    if len(results) > 1:
        say(summary.tally(results))
    ctx.exit(0 if all(result.ran for result in results) else 1)


def _supported_families(
    chosen: Sequence[Family], version: tuple[int, ...], may_skip: bool
) -> list[Family]:
    """Return the families that this TensorFlow can run. The rest are an error unless `may_skip`."""
    supported = []
    for family in chosen:
        if version >= family.oldest_tensorflow:
            supported.append(family)
            continue
        oldest = ".".join(map(str, family.oldest_tensorflow))
        installed = ".".join(map(str, version))
        reason = f"{family.name} needs TensorFlow {oldest} or later, and this is {installed}."
        if not may_skip:
            raise Misuse(reason)
        say(f"tfleak: left out: {reason}", err=True)
    return supported


def _show_results(family: Family, results: Sequence["Result"], size_mib: float) -> None:
    """Print and save a family's table, or print the whole report if only one variant ran."""
    from rich.console import Console

    from tfleak.experiments.scenarios.summary import summarize
    from tfleak.render.scenario import print_summary, summary_as_markdown
    from tfleak.render.terminal import print_report

    console, folder = Console(), results[0].folder
    console.print()
    if len(results) == 1:
        print_report(results[0].report, console, closing=[*closing_lines(folder), ""])
        return
    table = summarize(family, results, size_mib)
    print_summary(table, console)
    closing = [
        f"For the diagnosis of {results[0].variant.name}: tfleak report {shlex.quote(str(folder))}",
        "The other variants' folders are inside that one.",
    ]
    try:
        (folder / "scenario.md").write_text(summary_as_markdown(table), encoding="utf-8")
    except OSError as error:
        closing.append(f"The table could not be saved there: {error.strerror}.")
    for line in [*closing, ""]:
        say(line)
