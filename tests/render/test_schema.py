import dataclasses
import json

import jsonschema
import pytest
from sample_reports import SAMPLES, sample
from support import ROOT

from tfleak.analysis.diagnose import diagnose
from tfleak.recording.reader import read_recording
from tfleak.render.json_report import render_json

SCHEMA = json.loads((ROOT / "docs/report.schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)


def test_the_schema_is_valid():
    VALIDATOR.check_schema(SCHEMA)


@pytest.mark.parametrize("name", SAMPLES)
def test_reports_of_made_up_runs_follow_it(name):
    written = json.loads(render_json(sample(name)))
    VALIDATOR.validate(written)
    assert written == dataclasses.asdict(sample(name))


@pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests/recordings").iterdir()), ids=lambda f: f.name
)
def test_reports_of_real_runs_follow_it(folder):
    VALIDATOR.validate(json.loads(render_json(diagnose(read_recording(str(folder))))))


def test_verdicts_and_kinds_compare_and_print_as_plain_strings():
    report = sample("leak")
    for name in (report.verdict, report.findings[0].kind, report.findings[0].method):
        text = json.loads(json.dumps(name))
        assert (name, str(name), f"{name:>30}", repr(name)) == (
            text,
            text,
            f"{text:>30}",
            repr(text),
        )
        assert {text: 1}[name] == 1


def test_it_allows_new_fields_but_not_wrong_or_missing_ones():
    report = json.loads(render_json(sample("leak")))
    first = report["findings"][0]
    assert VALIDATOR.is_valid({**report, "new": 1, "findings": [{**first, "new": 1}]})
    assert not VALIDATOR.is_valid({**report, "findings": [{**first, "held_bytes": "1 MiB"}]})
    del first["fix"]
    assert not VALIDATOR.is_valid(report)
