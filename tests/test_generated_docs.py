"""What docs/ takes from the declarations. `pytest --update-goldens` rewrites it."""

import json
import re

import click
import pytest
from support import ROOT

from tfleak.analysis import large_peaks, shortages
from tfleak.analysis.rules import BY_SUBJECT
from tfleak.analysis.rules.unexplained import UNEXPLAINED
from tfleak.cli.main import main
from tfleak.report import Kind
from tfleak.report.schema import json_schema

GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
ROWS = {
    **{
        subject: [(rule.kind, rule.cause, rule.fix) for rule in rules if rule.kind]
        for subject, rules in BY_SUBJECT.items()
    },
    "unnamed": [
        (UNEXPLAINED.kind, UNEXPLAINED.cause, UNEXPLAINED.fix),
        *((kind, *words) for kind, words in shortages.KINDS.items()),
    ],
    "peaks": [(kind, *words) for kind, words in large_peaks.KINDS.items()],
}


def block(name):
    rows = sorted(set(ROWS[name]), key=lambda row: (list(Kind).index(row[0]), row))
    header = ["| kind | cause | fix |", "| --- | --- | --- |"]
    return [*header, *(f"| `{kind}` | {cause} | {fix} |" for kind, cause, fix in rows)]


def causes(page):
    assert {match[2] for match in GENERATED.finditer(page)} == set(ROWS)
    return GENERATED.sub(lambda match: "\n".join([match[1], *block(match[2]), "", match[3]]), page)


def commands(page):
    """Fill in each command's usage and options. An option of `run` is described only there."""
    root = click.Context(main, info_name="tfleak")
    assert {match[2] for match in GENERATED.finditer(page)} == set(main.list_commands(root))
    options_of_run = option_rows(subcommand(root, "run"))

    def fill(match):
        described = {} if match[2] == "run" else options_of_run
        lines = command_lines(subcommand(root, match[2]), described)
        return "\n".join([match[1], *lines, match[3]])

    return GENERATED.sub(fill, page)


def subcommand(parent, name):
    return click.Context(parent.command.get_command(parent, name), parent, info_name=name)


def option_rows(context):
    """Map each option's spelling to its help text, both as --help has them."""
    rows = {}
    for parameter in context.command.params:
        if isinstance(parameter, click.Option) and not parameter.hidden:
            spelling, meaning = parameter.get_help_record(context)
            meaning = re.sub(r" +\[x[<>=][^]]*]", "", meaning)  # a number's range
            meaning = re.sub(r" +\[default: ([^]]*)]", r" Default: \1.", meaning)
            rows[spelling] = re.sub(r"(?<![\w`])(--[a-z-]+)", r"`\1`", meaning)
    return rows


def command_lines(context, described):
    command = context.command
    if isinstance(command, click.Group):
        lines = []
        for name in command.list_commands(context):
            lines += command_lines(subcommand(context, name), described)
        return lines

    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    lines = [f"`{usage}`: {command.help.splitlines()[0]}", ""]
    rows, shared = [], []
    for spelling, meaning in option_rows(context).items():
        if described.get(spelling) == meaning:
            shared.append(f"`{spelling.split(', ')[-1].split()[0]}`")
        else:
            rows.append(f"- `{spelling}`: {meaning}")
    if shared:
        rows.append(f"- As for `run`: {', '.join(shared)}.")
    if rows:
        lines += [*rows, ""]
    return lines


def schema(_):
    return json.dumps(json_schema(), indent=2) + "\n"


@pytest.mark.parametrize(
    ("name", "generate"),
    [("causes.md", causes), ("commands.md", commands), ("report.schema.json", schema)],
)
def test_it_is_up_to_date(name, generate, request):
    path = ROOT / "docs" / name
    expected = generate(path.read_text())
    if request.config.getoption("--update-goldens"):
        path.write_text(expected)
    assert path.read_text() == expected


def test_no_cause_is_listed_twice_and_each_row_has_whole_sentences():
    page = (ROOT / "docs/causes.md").read_text()
    rows = re.findall(r"^\| `[\w-]+` \| (.*) \| (.*) \|$", page, re.MULTILINE)
    listed_causes = [cause for cause, _ in rows]
    assert len(Kind) <= len(listed_causes) == len(set(listed_causes))
    for cause, fix in rows:
        assert cause.endswith(".") and re.fullmatch(r"[A-Z].*\.", fix)
        assert not re.match(r"(So|It|They|This|That|These|Likewise|The same|Any other)\b", cause)


def test_every_kind_is_declared_under_one_subject():
    kinds = [kind for rows in ROWS.values() for kind in {kind for kind, *_ in rows}]
    assert sorted(kinds) == sorted(Kind)
