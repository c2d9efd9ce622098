"""Checks that the ledger library loads before a job gets it.

A library in LD_PRELOAD that fails to load can stop every program from starting.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tfleak.agent.ledger.library import LIBRARY

_TIMEOUT_SECONDS = 60  # a cluster's file system can be slow


class Preload(NamedTuple):
    """The path to put in LD_PRELOAD, or the reason why the library failed to load."""

    path: str | None = None
    error: str | None = None


@contextlib.contextmanager
def ledger_for(program: str, environment: Mapping[str, str], is_wanted: bool) -> Iterator[Preload]:
    """Test the ledger library for this program. The path is valid until the context exits."""
    if not is_wanted:
        yield Preload()
        return
    with _preloadable_path() as path:
        error = _load_error(path, program, environment) if path else None
        if error:
            yield Preload(error=error)
        else:
            yield Preload(path)


@contextlib.contextmanager
def _preloadable_path() -> Iterator[str | None]:
    """Yield a path to the library that LD_PRELOAD can hold, or None if there is none.

    LD_PRELOAD splits at spaces and colons and has no way to quote them, so a path that has either
    is replaced by a temporary link.
    """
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


def _load_error(path: str, program: str, environment: Mapping[str, str]) -> str | None:
    """Start Python with the library preloaded, and return what went wrong, if anything.

    The job's own Python is used if `program` is one, since it may have its own glibc. No other
    program is safe to start twice, so tfleak's interpreter stands in for it.
    """
    is_python = re.fullmatch(r"python[\d.]*", os.path.basename(program))
    preload = f"{path} {environment.get('LD_PRELOAD', '')}"
    try:
        completed = subprocess.run(
            [program if is_python else sys.executable, "-S", "-c", ""],
            env={**environment, "LD_PRELOAD": preload},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"Python did not start in {_TIMEOUT_SECONDS} seconds"
    except OSError:  # starting the job will report it
        return None
    for line in completed.stderr.splitlines():
        if path in line:
            return line
    if completed.returncode:
        return f"Python ended with status {completed.returncode}"
    return None
