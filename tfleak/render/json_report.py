"""report.json."""

import dataclasses
import json
import re

from tfleak.report import Report
from tfleak.report.comparison import Comparison

# No JSON string has a line break in it, so this matches only real lists.
_NUMBERS = re.compile(r"\[\n((?: +-?\d[\d.e+-]*,?\n)+) +\]")


def render_json(report: Report | Comparison) -> str:
    """A list of numbers takes one line."""
    text = json.dumps(dataclasses.asdict(report), indent=2)
    return _NUMBERS.sub(lambda found: f"[{' '.join(found[1].split())}]", text) + "\n"
