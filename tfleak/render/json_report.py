"""report.json."""

import dataclasses
import json

from tfleak.analysis.report import Report


def render_json(report: Report) -> str:
    return json.dumps(dataclasses.asdict(report), indent=2) + "\n"
