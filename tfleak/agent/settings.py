"""How the agent gets into a job, and what it is told: all through the environment."""

from __future__ import annotations

import json
import os
from typing import Mapping, NamedTuple, Sequence

_VARIABLE = "_TFLEAK_SETTINGS"
_FOR_BOOT = "_TFLEAK_RECORDING"  # where sitecustomize reports, if it cannot even import this
_BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__spec__.origin or "")), "boot")


class Settings(NamedTuple):
    recording: str
    ledger: bool = True
    max_steps: int | None = None
    min_retained: int = 0
    changes: Sequence[str] = ()  # to try
    max_rounds: int | None = None  # of the job's own loops, for one that makes no steps
    in_block: bool = False  # of `tfleak.watch()`, which has no supervisor and comes to an end

    def applied_to(self, environment: Mapping[str, str], preload: str | None) -> dict[str, str]:
        ahead = {"PYTHONPATH": _BOOT_FOLDER, "LD_PRELOAD": preload}
        return {
            **environment,
            **{
                name: os.pathsep.join(filter(None, (ours, environment.get(name))))
                for name, ours in ahead.items()
                if ours
            },
            _VARIABLE: json.dumps(self),
            _FOR_BOOT: self.recording,
        }


def from_environment() -> Settings | None:
    given = os.environ.get(_VARIABLE)
    return Settings(*json.loads(given)) if given else None
