import dataclasses
import json

import jsonschema
import pytest
from sample_reports import SAMPLES, sample
from support import ROOT

from tfleak.analysis.diagnose import diagnose
from tfleak.recording.reader import read_recording
from tfleak.render.formats import render_json

SCHEMA = json.loads((ROOT / "docs/report.schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)


def test_the_schema_is_valid():
    VALIDATOR.check_schema(SCHEMA)


@pytest.mark.parametrize("name", SAMPLES)
def test_reports_of_made_up_runs_follow_it(name):
    written = json.loads(render_json(sample(name)))
    VALIDATOR.validate(written)
    report = sample(name)
    expected = dataclasses.asdict(report)
    expected.update(notes=list(map(str, report.notes)), details=list(map(str, report.details)))
    del expected["call_paths"]
    for finding in expected["findings"]:
        del finding["fixes"], finding["holders"], finding["excerpt"], finding["starts_with_name"]
    if expected["history"]:
        del expected["history"]["step_unit"]
    for peak in expected["peaks"]:
        for saving in peak["savings"]:
            del saving["fix"]
    assert written == expected


@pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests/recordings").iterdir()), ids=lambda f: f.name
)
def test_reports_of_real_runs_follow_it(folder):
    VALIDATOR.validate(json.loads(render_json(diagnose(read_recording(str(folder))))))


def typed_fields(value, path=""):
    """Return (path, type) for each value in a JSON document, with the items of a list merged."""
    fields = set()
    if isinstance(value, dict):
        for name, member in value.items():
            fields |= typed_fields(member, f"{path}.{name}")
    elif isinstance(value, list):
        for item in value:
            fields |= typed_fields(item, f"{path}[]")
    fields.add((path, type(value).__name__))
    return fields


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_every_field_of_a_released_report_is_still_written(name):
    """schema-1/ has the report.json that version 0.1.0 made from each of these recordings."""
    released = json.loads((ROOT / f"tests/render/schema-1/{name}.json").read_text())
    recording = read_recording(str(ROOT / "tests/recordings" / name))
    current = json.loads(render_json(diagnose(recording)))
    current_fields = typed_fields(current)
    current_paths = {path for path, _ in current_fields}
    for path, type_name in typed_fields(released):
        if type_name == "NoneType":  # what was unknown then may be known now
            assert path in current_paths
        else:
            assert (path, type_name) in current_fields
    assert (current["schema"], current["verdict"]) == (released["schema"], released["verdict"])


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
