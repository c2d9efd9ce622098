"""Renders report.json."""

import json
import re

from tfleak.report import Report
from tfleak.report.comparison import Comparison
from tfleak.report.json_values import to_json_value

# A JSON string cannot contain a line break, so this never matches inside a string.
_NUMBER_LIST = re.compile(r"\[\n((?: +-?\d[\d.e+-]*,?\n)+) +\]")


def render_json(report: Report | Comparison) -> str:
    """Return indented JSON, with each list of numbers on a single line."""
    text = json.dumps(to_json_value(report), indent=2)
    return _NUMBER_LIST.sub(lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"
