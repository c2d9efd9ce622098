"""Every command's --help has examples that work."""

import re
import shlex

import click
import pytest
from click.testing import CliRunner

from tfleak.cli.main import main


def commands_under(command, path):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands_under(command.get_command(context, name), f"{path} {name}")


COMMANDS = dict(commands_under(main, "tfleak"))
every_command = pytest.mark.parametrize("path", COMMANDS)


def help_of(path):
    return CliRunner().invoke(main, [*path.split()[1:], "--help"], terminal_width=78).output


def parse(example):
    """Raises what the command would, but does not run it."""
    path = max((path for path in COMMANDS if f"{example} ".startswith(f"{path} ")), key=len)
    assert not isinstance(COMMANDS[path], click.Group), example
    arguments, _, _redirection = example.removeprefix(path).partition(" > ")
    COMMANDS[path].make_context(path, shlex.split(arguments))


@every_command
def test_its_help_has_examples_that_it_accepts(path):
    [block] = re.findall(r"^  Examples?:\n((?:    .+\n)+)", help_of(path), re.MULTILINE)
    for example in map(str.strip, block.splitlines()):
        assert example.startswith(path)
        parse(example)


@pytest.mark.parametrize("path", ["tfleak", "tfleak scenario"])
def test_no_summary_in_a_list_of_commands_is_cut_short(path):
    assert "..." not in help_of(path).partition("Commands:")[2]
