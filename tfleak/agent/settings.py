"""How the agent gets into a job, and what it is told: all through the environment."""

from __future__ import annotations

import os
from typing import Mapping, NamedTuple

_BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


class Settings(NamedTuple):
    recording: str
    ledger: bool = True
    max_steps: int | None = None

    def applied_to(self, environment: Mapping[str, str], preload: str | None) -> dict[str, str]:
        ahead = {"PYTHONPATH": _BOOT_FOLDER, "LD_PRELOAD": preload}
        return {
            **environment,
            **{
                name: os.pathsep.join(filter(None, (ours, environment.get(name))))
                for name, ours in ahead.items()
                if ours
            },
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
