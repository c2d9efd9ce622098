"""tfleak bundle."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tfleak.cli import options
from tfleak.cli.messages import say

if TYPE_CHECKING:
    from tfleak.session.bundles import Bundle

_MAX_LISTED_FILES = 24


@click.command()
@click.argument("folder", type=click.Path(path_type=Path, readable=False), metavar="DIR")
@click.option(
    "-o",
    "output",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE.zip",
    help="The zip to write, which must not exist.  [default: DIR's name with .zip, here]",
)
@options.no_source
def bundle(folder: Path, output: Path | None, no_source: bool) -> None:
    """Pack a run into one zip, to attach to a bug report.

    The zip has the reports and the recording, without your home directory, user and host names,
    secrets or data. Anyone can open it with `tfleak report FILE.zip`.

    \b
    Examples:
      tfleak bundle before
      tfleak bundle before --no-source -o ticket.zip
    """
    from tfleak.session import bundles, folders, reports

    with reports.opened(folder) as attempt:
        packed = bundles.make(attempt, no_source, folders.earlier_attempts(folder))
    name = "tfleak-bundle" if no_source else re.sub(r"(?i)\.zip$", "", folder.resolve().name)
    path = bundles.write(packed, output, name)
    for line in _describe_bundle(packed, path):
        say(line)


def _describe_bundle(packed: "Bundle", path: Path) -> Iterator[str]:
    """Yield the lines that tell the user what the bundle contains and what was removed."""
    from tfleak.bundle.manifest import removed
    from tfleak.report.words import counted, size

    yield f"Wrote {path} ({size(len(packed.zipped))}). It holds:"
    listed = list(packed.sizes.items())
    for name, file_size in listed[:_MAX_LISTED_FILES]:
        yield f"{size(file_size):>10}  {name}"
    rest = [file_size for _, file_size in listed[_MAX_LISTED_FILES:]]
    if rest:
        more = counted(len(rest), "more recording file")
        yield f"{size(sum(rest)):>10}  {more}, which manifest.json lists"
    yield from packed.notes
    yield "Removed:"
    for item in removed(packed.no_source):
        yield f"  {item}"
    if not packed.no_source:
        yield "Your file names, variable names and quoted lines stay. --no-source drops them too."
    yield f"See what its reader will see: tfleak report {shlex.quote(str(path))}"
