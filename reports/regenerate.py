"""Rewrites the sample reports from real runs of the scenarios: `make reports`."""

import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent

with tempfile.TemporaryDirectory() as scratch:
    command = ["scenario", "run", "--all", "-o", scratch, "--python", sys.executable]
    subprocess.run([sys.executable, "-m", "tfleak", *command], cwd=HERE.parent, check=True)
    for report in Path(scratch).glob("*/report.md"):
        text = report.read_text(encoding="utf-8")
        text = text.replace(sys.executable, "python").replace(f"{HERE.parent}/", "")
        (HERE / f"{report.parent.name}.md").write_text(text, encoding="utf-8")
