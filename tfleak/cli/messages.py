"""Prints the messages that commands show in addition to their reports."""

import shutil
import sys

import click


def say(text: str, err: bool = False) -> None:
    """Print a message, wrapped between words on a terminal and as one line in a pipe or log."""
    from tfleak.render.wording import printable

    stream = sys.stderr if err else sys.stdout
    if stream and stream.isatty():
        click.echo(wrap_line(printable(text), shutil.get_terminal_size().columns), err=err)
    else:
        click.echo(printable(text), err=err)


def wrap_line(line: str, width: int) -> str:
    """Wrap a line to `width` columns, keeping its indentation."""
    from tfleak.render.layout import wrap

    words = line.lstrip(" ")
    return "\n".join(row.plain for row in wrap(words, width, len(line) - len(words)))
