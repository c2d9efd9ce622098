"""What docs/ takes from the declarations. `pytest --update-goldens` rewrites it."""

import json
import re

import pytest
from support import ROOT

from tfleak.analysis import large_peaks, shortages
from tfleak.analysis.rules import BY_SUBJECT, RULES
from tfleak.analysis.rules.unexplained import UNEXPLAINED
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
    if name == "kindless":
        return [f"- {rule.cause}" for rule in RULES if rule.kind is None]
    rows = sorted(ROWS[name], key=lambda row: list(Kind).index(row[0]))
    header = ["| kind | cause | fix |", "| --- | --- | --- |"]
    return [*header, *(f"| `{kind}` | {cause} | {fix} |" for kind, cause, fix in rows)]


def causes(page):
    assert {match[2] for match in GENERATED.finditer(page)} == {*ROWS, "kindless"}
    return GENERATED.sub(lambda match: "\n".join([match[1], *block(match[2]), "", match[3]]), page)


def schema(_):
    return json.dumps(json_schema(), indent=2) + "\n"


@pytest.mark.parametrize(
    ("name", "generate"), [("causes.md", causes), ("report.schema.json", schema)]
)
def test_it_is_up_to_date(name, generate, request):
    path = ROOT / "docs" / name
    expected = generate(path.read_text())
    if request.config.getoption("--update-goldens"):
        path.write_text(expected)
    assert path.read_text() == expected


def test_every_kind_is_declared_under_one_subject():
    kinds = [kind for rows in ROWS.values() for kind in {kind for kind, *_ in rows}]
    assert sorted(kinds) == sorted(Kind)
