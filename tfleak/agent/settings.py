"""How the agent gets into a job, and what it is told: through the environment, or a script."""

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
    injected: bool = False  # into a running job, from a thread of its own. That ends too
    ledger_error: str | None = None  # from a trial. To load it anyway could crash the job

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


def from_environment(environment: Mapping[str, str] = os.environ) -> Settings | None:
    given = environment.get(_VARIABLE)
    return Settings(*json.loads(given)) if given else None


def arrival(version: str, recording: str, min_retained: int) -> bytes:
    """Return an expression for `Detour.run` that starts the agent, for as long as it is wanted.

    It runs in `__main__`, where it must bind no name and raise nothing.
    """
    package = os.path.dirname(os.path.dirname(_BOOT_FOLDER))
    arguments = ", ".join(map(ascii, (package, version, recording, os.getpid(), min_retained)))
    arrive = _boot_script("arrival") + f"arrive(_Job(gc, collector_was_on, count), {arguments})"
    script = _boot_script("prelude") + f"exec(compile({arrive!a}, '<tfleak>', 'exec'))"
    indented = script.replace("\n", "\n ")
    quietly = f"try:\n {indented}\nexcept BaseException: pass"
    return f"__import__('builtins').exec({quietly!a}, {{'turned_off': turned_off}})".encode("ascii")


def _boot_script(name: str) -> str:
    with open(os.path.join(_BOOT_FOLDER, name + ".py"), encoding="utf-8") as file:
        return file.read()
