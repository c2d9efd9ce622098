"""The plain scripts in scenarios/, each of which shows one way to hold too much memory."""

import ast
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tfleak.session.commands import interpreter
from tfleak.session.errors import Misuse

_PACKAGE = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Scenario:
    name: str
    script: Path

    @property
    def source(self) -> str:
        return self.script.read_text(encoding="utf-8")

    @property
    def summary(self) -> str:
        return (ast.get_docstring(ast.parse(self.source)) or "").partition("\n")[0]


def all_scenarios() -> list[Scenario]:
    installed = _PACKAGE / "_scenarios"
    folder = installed if installed.is_dir() else _PACKAGE.parent / "scenarios"
    return [Scenario(path.stem.replace("_", "-"), path) for path in sorted(folder.glob("*.py"))]


def find(name: str) -> Scenario:
    known = {scenario.name: scenario for scenario in all_scenarios()}
    if name not in known:
        raise Misuse(f"There is no scenario {name}. Choose from: {', '.join(known)}.")
    return known[name]


def interpreter_with_tensorflow(python: str | None) -> str:
    """A scenario is not the user's script, so tfleak's own interpreter will do if it has to."""
    candidates = [interpreter(python)] + ([] if python else [sys.executable])
    probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('tensorflow'))"
    for candidate in candidates:
        if subprocess.run([candidate, "-c", probe], capture_output=True).returncode == 0:
            return candidate
    raise Misuse(
        f"Scenarios need TensorFlow, and {candidates[0]} does not have it. Install it there "
        "(pip install tensorflow), or name an interpreter that has it with --python."
    )
