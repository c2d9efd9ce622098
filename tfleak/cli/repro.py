"""tfleak repro."""

import itertools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tfleak.cli.messages import say
from tfleak.session.errors import Misuse

if TYPE_CHECKING:
    from tfleak.experiments.repro.check import CheckResult
    from tfleak.experiments.repro.plan import ReproPlan, Script
    from tfleak.report import Finding

# Exit codes.
_NOT_REPRODUCED = 1
_NOTHING_TO_REBUILD = 3


@click.command()
@click.argument("run", type=click.Path(path_type=Path, readable=False), metavar="DIR")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE.py",
    help="Where to write it.  [default: repro.py in DIR, or beside a bundle]",
)
@click.option(
    "--python", metavar="PATH", help="The interpreter to run it.  [default: one with TensorFlow]"
)
@click.option("--no-run", is_flag=True, help="Only write the script. This needs no TensorFlow.")
@click.pass_context
def repro(
    context: click.Context, run: Path, output: Path | None, python: str | None, no_run: bool
) -> None:
    """Write a standalone script that shows a run's finding.

    DIR is a run's folder or a bundle. The script has synthetic data and none of your code. tfleak
    runs it, to check that it shows the same finding.

    Exits 1 if it does not, and 3 if the run has no finding that can be rebuilt.

    \b
    Examples:
      tfleak repro before
      tfleak repro ticket.zip --no-run -o repro.py
    """
    from tfleak.experiments.repro import check, plan
    from tfleak.session import reports

    if output and (output.exists() or output.is_symlink()):
        raise _already_exists_error(output)
    with reports.opened(run) as folder:
        recording = plan.read_worst_recording(folder)
    budget = check.MAX_BUDGET if no_run else check.available_budget()
    planned = plan.plan(recording, budget)
    for finding, reason in planned.skipped:
        say(f"Cannot rebuild the finding ({_describe(finding)}), because {reason}.")
    script = planned.script
    if script is None:
        _explain_no_script(planned, run)
        context.exit(_NOTHING_TO_REBUILD)
    interpreter = None if no_run else _interpreter(python)
    path = _save(script.text, output, run.parent if run.is_file() else folder)
    say(f"Wrote {path}, for the finding: {_describe(script.finding)}.")
    if script.resized:
        say(script.resized)
    if interpreter is None:
        say(f"It has not been run. To check it: tfleak run {shlex.quote(str(path))}")
        return
    say(f"Running it with {interpreter}, for at most {check.MAX_SECONDS} seconds.", err=True)
    outcome = check.run(script, interpreter, budget)
    _print_outcome(script, outcome)
    context.exit(0 if outcome.in_common else _NOT_REPRODUCED)


def _explain_no_script(planned: "ReproPlan", run: Path) -> None:
    if not planned.skipped:
        say(f"The run is {planned.verdict}: it has no finding, so there is nothing to rebuild.")
        return
    if run.is_file():
        attachment = "this bundle"
    else:
        attachment = f"the result of `tfleak bundle {shlex.quote(str(run))}`"
    say(f"No script was written. For a ticket, attach {attachment}.")


def _interpreter(python: str | None) -> str:
    from tfleak.session.commands import interpreter_with_tensorflow

    only_write = " To only write the script, give --no-run."
    return interpreter_with_tensorflow(python, "Running the script", only_write)


def _save(text: str, output: Path | None, folder: Path) -> Path:
    """Write the script to `output`, or to the first free name of repro.py, repro-2.py and so on."""
    numbered = (folder / f"repro-{number}.py" for number in itertools.count(2))
    candidates = [output] if output else itertools.chain([folder / "repro.py"], numbered)
    for path in candidates:
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
            return path
        except FileExistsError:
            continue
        except OSError as error:
            raise Misuse(f"Cannot write {path}: {error.strerror}. Choose a file with -o.") from None
    raise _already_exists_error(path)


def _already_exists_error(path: Path) -> Misuse:
    return Misuse(f"{path} already exists. Give -o the name of a new file.")


def _print_outcome(script: "Script", outcome: "CheckResult") -> None:
    """Say whether the script reproduced the finding, and show the two side by side."""

    def version_suffix(version: str | None) -> str:
        return f", on TensorFlow {version}" if version else ""

    if outcome.in_common:
        say(f"REPRODUCED  The script shows the same finding. In both, {outcome.in_common}.")
    else:
        say("NOT REPRODUCED  The script does not show the same finding.")
    shown = _describe(outcome.finding) if outcome.finding else f"{outcome.verdict}, no finding"
    job = _describe(script.finding)
    if outcome.signature and not outcome.in_common:
        job, shown = f"{job}, {script.signature}", f"{shown}, {outcome.signature}"
    say(f"  the job:     {job}{version_suffix(script.tensorflow)}")
    say(f"  the script:  {shown}{version_suffix(outcome.tensorflow)}")
    if outcome.failure:
        say(f"  {outcome.failure}")
    same_version = f"{outcome.tensorflow}.".startswith(f"{script.tensorflow}.")
    if not outcome.in_common and script.tensorflow and not same_version:
        say(f"  To try it on TensorFlow {script.tensorflow}, name an interpreter with --python.")


def _describe(finding: "Finding") -> str:
    from tfleak.report.words import size

    stage = f" in `{finding.stage}`" if finding.stage else ""
    held = f", {size(finding.held_bytes)}" if finding.held_bytes else ""
    device = "" if finding.device == "host" else f" on {finding.device_in_words}"
    return f"{finding.verdict}, {finding.kind}{stage}{held}{device}"
