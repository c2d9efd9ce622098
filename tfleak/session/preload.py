"""Tries the ledger before a job gets it: a preload that fails can stop every program."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tfleak.agent.ledger.library import LIBRARY

LONGEST_TRIAL_SECONDS = 60  # a cluster's file system can be slow


class Preload(NamedTuple):
    path: str | None = None
    error: str | None = None


@contextlib.contextmanager
def ledger_for(program: str, environment: Mapping[str, str], is_wanted: bool) -> Iterator[Preload]:
    with _nameable_library() if is_wanted else contextlib.nullcontext() as path:
        error = path and _error_on_loading(path, program, environment)
        yield Preload(error=error) if error else Preload(path)


@contextlib.contextmanager
def _nameable_library() -> Iterator[str | None]:
    """LD_PRELOAD splits at spaces and colons, and has no way to quote them."""
    if not os.path.exists(LIBRARY):
        yield None
    elif " " not in LIBRARY and ":" not in LIBRARY:
        yield LIBRARY
    else:
        with tempfile.TemporaryDirectory(prefix="tfleak-") as folder:
            os.chmod(folder, 0o755)  # for a program that the job starts as another user
            link = os.path.join(folder, os.path.basename(LIBRARY))
            os.symlink(LIBRARY, link)
            yield None if " " in link or ":" in link else link


def _error_on_loading(path: str, program: str, environment: Mapping[str, str]) -> str | None:
    """The job's Python may have a glibc of its own. No other program is safe to start twice."""
    is_python = re.fullmatch(r"python[\d.]*", os.path.basename(program))
    preload = f"{path} {environment.get('LD_PRELOAD', '')}"
    try:
        tried = subprocess.run(
            [program if is_python else sys.executable, "-S", "-c", ""],
            env={**environment, "LD_PRELOAD": preload},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=LONGEST_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"Python did not start in {LONGEST_TRIAL_SECONDS} seconds"
    except OSError:  # starting the job will report it
        return None
    complaint = next((line for line in tried.stderr.splitlines() if path in line), None)
    return complaint or (
        f"Python ended with status {tried.returncode}" if tried.returncode else None
    )
