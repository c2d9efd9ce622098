"""The agent's settings, and the environment or script that carries them into a job."""

from __future__ import annotations

import json
import os
from typing import Any, Mapping, NamedTuple, Sequence

_VARIABLE = "_TFLEAK_SETTINGS"
# sitecustomize reports a failure to this folder, even if it cannot import this module.
_RECORDING_VARIABLE = "_TFLEAK_RECORDING"
_BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__spec__.origin or "")), "boot")


class Settings(NamedTuple):
    """What the agent has been asked to do. It travels as JSON, in an environment variable."""

    recording: str  # the folder to write to
    ledger: bool = True
    max_steps: int | None = None
    min_retained: int = 0
    changes: Sequence[str] = ()  # those given to `--try`
    max_rounds: int | None = None  # a limit on loop iterations, for a job that makes no steps
    in_block: bool = False  # started by `tfleak.watch()`, which has no supervisor
    injected: bool = False  # started by `tfleak attach --inject`, on a thread of its own
    # Why the ledger failed to load in a trial process. Loading it anyway could crash the job.
    ledger_error: str | None = None
    # For each of `changes`, the fields of its CallPosition, or None if it has none.
    call_positions: Sequence[Any] = ()
    is_patched: bool = False  # the recording has patched text to run in place of the user's
    may_be_stopped: bool = False  # the run has a limit, so the supervisor may ask for a pause
    records_results: bool = False  # seed the job, and record digests of what it computes

    def applied_to(self, environment: Mapping[str, str], preload: str | None) -> dict[str, str]:
        """Return a copy of `environment` in which Python starts the agent with these settings."""
        result = dict(environment)
        _prepend_path(result, "PYTHONPATH", _BOOT_FOLDER)
        if preload:
            _prepend_path(result, "LD_PRELOAD", preload)
        result[_VARIABLE] = json.dumps(self)
        result[_RECORDING_VARIABLE] = self.recording
        return result


def _prepend_path(environment: dict[str, str], name: str, path: str) -> None:
    existing = environment.get(name)
    environment[name] = path + os.pathsep + existing if existing else path


def from_environment(environment: Mapping[str, str] = os.environ) -> Settings | None:
    given = environment.get(_VARIABLE)
    return Settings(*json.loads(given)) if given else None


def injection_script(version: str, recording: str, min_retained: int) -> bytes:
    """Return the Python expression that starts the agent when a running job evaluates it.

    It runs in the job's `__main__`, where it must bind no name and raise nothing. The long script
    is nested as a string, so that it is compiled only after the prelude has turned the garbage
    collector off.
    """
    package = os.path.dirname(os.path.dirname(_BOOT_FOLDER))
    arguments = ", ".join(map(ascii, (package, version, recording, os.getpid(), min_retained)))
    call = f"inject(_JobThreads(gc, collector_was_on, count), {arguments})"
    main = _boot_script("inject") + call
    script = _boot_script("inject_prelude") + f"exec(compile({main!a}, '<tfleak>', 'exec'))"
    indented = script.replace("\n", "\n ")
    guarded = f"try:\n {indented}\nexcept BaseException: pass"
    return f"__import__('builtins').exec({guarded!a}, {{'turned_off': turned_off}})".encode("ascii")


def _boot_script(name: str) -> str:
    with open(os.path.join(_BOOT_FOLDER, name + ".py"), encoding="utf-8") as file:
        return file.read()
