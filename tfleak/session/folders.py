"""Where a run's files go. Nothing that is already there is ever overwritten."""

import itertools
import re
import time
from pathlib import Path

from tfleak.session.errors import Misuse

RECORDING = "recording"
_ATTEMPT = re.compile(r"attempt-(\d+)")


def default_folder(name: str) -> Path:
    plain = re.sub(r"[^\w.-]+", "_", name).strip(".-")[:80] or "job"
    return Path("tfleak-reports", f"{plain}-{time.strftime('%Y%m%d-%H%M%S')}")


def claim(folder: Path) -> Path:
    """Make a run's folder with an empty recording in it. A used one gets a new attempt inside."""
    try:
        if folder.exists() and not folder.is_dir():
            raise Misuse(f"{folder} is a file. Give -o a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not _is_run(folder):
            raise Misuse(f"{folder} holds other files. Give -o a new or empty folder.")
        for attempt in itertools.count(1):
            chosen = folder if attempt == 1 else folder / f"attempt-{attempt}"
            try:
                (chosen / RECORDING).mkdir(parents=True)  # atomic, so two runs never share one
                break
            except FileExistsError:
                continue
    except OSError as error:
        raise Misuse(
            f"Cannot write to {folder}: {error.strerror}. Choose a folder with -o."
        ) from error
    return chosen


def latest_attempt(folder: Path) -> Path:
    if not folder.is_dir():
        raise Misuse(
            f"{folder} is not a folder." if folder.exists() else f"There is no folder {folder}."
        )
    if not (folder / RECORDING).is_dir():
        runs = sorted(found.parent for found in folder.glob(f"*/{RECORDING}"))
        hint = f" Did you mean {runs[-1]}?" if runs else ""
        raise Misuse(f"{folder} is not the folder of a tfleak run: it has no {RECORDING}/.{hint}")
    names = (_ATTEMPT.fullmatch(found.parent.name) for found in folder.glob(f"*/{RECORDING}"))
    numbers = [int(name[1]) for name in names if name]
    return folder / f"attempt-{max(numbers)}" if numbers else folder


def _is_run(folder: Path) -> bool:
    recording = folder / RECORDING
    if not recording.is_dir():
        return False
    just_claimed = not any(recording.iterdir()) and not any(p.is_file() for p in folder.iterdir())
    return just_claimed or any(recording.glob("supervisor-*"))
