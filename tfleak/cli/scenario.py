"""tfleak scenario."""

from collections.abc import Sequence
from pathlib import Path

import click

from tfleak.cli.run import python_option, run_and_report
from tfleak.experiments import scenarios


@click.group()
def scenario() -> None:
    """Small scripts that each hold too much memory in a classic way."""


@scenario.command("list")
def list_() -> None:
    """List the scenarios."""
    for each in scenarios.all_scenarios():
        click.echo(f"{each.name:<16}{each.summary}")


@scenario.command()
@click.argument("name")
def show(name: str) -> None:
    """Print a scenario's source."""
    click.echo(scenarios.find(name).source, nl=False)


@scenario.command("run")
@click.argument("names", nargs=-1, metavar="NAME...")
@click.option("--all", "run_all", is_flag=True, help="Run every scenario.")
@click.option(
    "-o",
    "output",
    type=click.Path(path_type=Path, readable=False),
    metavar="DIR",
    help="Put each report in DIR/NAME.  [default: tfleak-reports/NAME-TIME]",
)
@python_option
@click.pass_context
def run_(
    ctx: click.Context, names: Sequence[str], run_all: bool, output: Path | None, python: str | None
) -> None:
    """Run scenarios and diagnose them, as any other script."""
    from tfleak.session import commands
    from tfleak.session.run import Options

    if not names and not run_all:
        raise click.UsageError("Name a scenario (see `tfleak scenario list`), or give --all.")
    chosen = scenarios.all_scenarios() if run_all else [scenarios.find(name) for name in names]
    interpreter = scenarios.interpreter_with_tensorflow(python)
    for each in chosen:
        click.echo(f"Scenario {each.name}: {each.summary}", err=True)
        command = commands.Command([interpreter, str(each.script)], each.name)
        exit_code, _ = run_and_report(command, Options(output and output / each.name))
        if exit_code:
            ctx.exit(exit_code)
