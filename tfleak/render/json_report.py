"""Renders report.json."""

import dataclasses
import json
import re

from tfleak.report import Report
from tfleak.report.comparison import Comparison

# A JSON string cannot contain a line break, so this never matches inside a string.
_NUMBER_LIST = re.compile(r"\[\n((?: +-?\d[\d.e+-]*,?\n)+) +\]")


def render_json(report: Report | Comparison) -> str:
    """Return indented JSON, with each list of numbers on a single line."""
    text = json.dumps(dataclasses.asdict(report), indent=2)
    return _NUMBER_LIST.sub(lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"
