"""How the agent gets into a job, and what it is told: all through the environment."""

from __future__ import annotations

import os
from typing import Mapping, NamedTuple

_BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


class Settings(NamedTuple):
    recording: str
    ledger: bool = True
    max_steps: int | None = None

    def applied_to(self, environment: Mapping[str, str]) -> dict[str, str]:
        own_path = environment.get("PYTHONPATH")
        return {
            **environment,
            "PYTHONPATH": _BOOT_FOLDER + (os.pathsep + own_path if own_path else ""),
            "_TFLEAK_RECORDING": self.recording,
            "_TFLEAK_LEDGER": "1" if self.ledger else "",
            "_TFLEAK_MAX_STEPS": str(self.max_steps or ""),
        }


def from_environment() -> Settings | None:
    recording = os.environ.get("_TFLEAK_RECORDING")
    if not recording:
        return None
    max_steps = int(os.environ.get("_TFLEAK_MAX_STEPS") or 0) or None
    return Settings(recording, bool(os.environ.get("_TFLEAK_LEDGER")), max_steps)
