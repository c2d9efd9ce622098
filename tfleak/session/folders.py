"""Chooses and finds the folders of runs. An existing run is never overwritten.

DIR/recording                    one process tree
DIR/rank-R/recording             or one for each rank
DIR/attempt-N/...                the same again, for a later run
"""

import itertools
import re
import time
from pathlib import Path

from tfleak.agent.ranks import Rank
from tfleak.bundle.archive import MANIFEST
from tfleak.recording.private_files import FOLDER_MODE
from tfleak.session.errors import Misuse

RECORDING = "recording"
_JOB_ID_FILE = "job"  # the file in a rank's folder that holds the launcher's id for the job
# If the launcher gives no id, ranks belong to one job if they write within this many seconds.
_MAX_SECONDS_BETWEEN_RANKS = 600


def default_folder(name: str, rank: Rank | None = None) -> Path:
    """Return the folder to use when -o is not given.

    Ranks start at different times but must choose the same folder, so theirs has no timestamp.
    """
    safe_name = re.sub(r"[^\w.-]+", "_", name).strip(".-")[:80] or "job"
    suffix = f"job-{rank.cluster}" if rank else time.strftime("%Y%m%d-%H%M%S")
    return Path("tfleak-reports", f"{safe_name}-{suffix}")


def claim(folder: Path, rank: Rank | None = None) -> Path:
    """Create a run's folder with an empty recording, and return it.

    If `folder` already holds a run, the new one becomes a further attempt inside it.
    """
    try:
        if folder.exists() and not folder.is_dir():
            raise Misuse(f"{folder} is a file. Give -o a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not _is_run(folder):
            raise Misuse(f"{folder} holds other files. Give -o a new or empty folder.")
        for number in itertools.count(max(_numbered_folders(folder, "attempt"), default=1)):
            attempt = folder if number == 1 else folder / f"attempt-{number}"
            if not _can_use_attempt(attempt, rank):
                continue
            chosen = attempt / f"rank-{rank.number}" if rank else attempt
            try:
                # This is atomic, so two runs never share one.
                (chosen / RECORDING).mkdir(mode=FOLDER_MODE, parents=True)
            except FileExistsError:
                continue
            if rank and rank.job:
                (chosen / _JOB_ID_FILE).write_text(rank.job)
            break
    except OSError as error:
        raise Misuse(
            f"Cannot write to {folder}: {error.strerror}. Choose a folder with -o."
        ) from error
    return chosen


def latest_attempt(folder: Path) -> Path:
    """Return the folder of a run's latest attempt, or raise Misuse if `folder` is not a run."""
    if not folder.is_dir():
        if folder.exists():
            raise Misuse(f"{folder} is not a folder.")
        raise Misuse(f"There is no folder {folder}.")
    if not (folder / RECORDING).is_dir() and not ranks_in(folder):
        runs = sorted(found.parent for found in folder.glob(f"*/{RECORDING}"))
        hint = f" Did you mean {runs[-1]}?" if runs else ""
        raise Misuse(f"{folder} is not the folder of a tfleak run: it has no {RECORDING}/.{hint}")
    attempts = _numbered_folders(folder, "attempt")
    return attempts[max(attempts)] if attempts else folder


def earlier_attempts(folder: Path) -> list[Path]:
    """Return every attempt but the latest, oldest first."""
    attempts = _numbered_folders(folder, "attempt")
    if attempts:
        return [folder, *attempts.values()][:-1]
    return list(_numbered_folders(folder, "earlier").values())  # as an unzipped bundle names them


def is_bundle(path: Path) -> bool:
    """Return whether `path` should be read as a bundle, zipped or unzipped."""
    if path.is_file():
        return True
    if not (path / MANIFEST).is_file():
        return False
    # A manifest.json next to a recording that was made here is one of the user's own files.
    for run in runs_in(path):
        recording = run / RECORDING
        if not recording.is_dir() or (recording / "origin").exists():
            return False
    return True


def runs_in(attempt: Path) -> list[Path]:
    """Return the folders that hold an attempt's recordings: its ranks', or else its own."""
    return list(ranks_in(attempt).values()) or [attempt]


def ranks_in(attempt: Path) -> dict[int, Path]:
    """Map each rank to its folder. The result is empty for a job without ranks."""
    return _numbered_folders(attempt, "rank")


def interim_marker(folder: Path) -> Path:
    """Return the empty file that exists for as long as a run's report files are interim ones."""
    return folder / RECORDING / "interim"


def _numbered_folders(folder: Path, prefix: str) -> dict[int, Path]:
    """Return the subfolders that are named PREFIX-N, keyed and ordered by N."""
    found = []
    for path in folder.glob(f"{prefix}-*"):
        number = path.name.removeprefix(f"{prefix}-")
        if number.isdecimal() and path.is_dir():
            found.append((int(number), path))
    return dict(sorted(found))


def _can_use_attempt(attempt: Path, rank: Rank | None) -> bool:
    """Return whether a run may use this attempt: any ranks in it must be of the same job."""
    others = ranks_in(attempt).values()
    if rank is None:
        return not others
    if (attempt / RECORDING).exists():
        return False

    job_ids = set()
    for other in others:
        if (other / _JOB_ID_FILE).exists():
            job_ids.add((other / _JOB_ID_FILE).read_text())
    job_ids.discard("")  # another rank has created the file but not yet written it
    if job_ids and rank.job:
        return job_ids == {rank.job}

    write_times = []
    for other in others:
        for path in (other, *other.glob(f"{RECORDING}/supervisor-*")):
            write_times.append(path.stat().st_mtime)
    if not write_times:
        return True
    return time.time() - max(write_times) < _MAX_SECONDS_BETWEEN_RANKS


def _is_run(folder: Path) -> bool:
    """Return whether tfleak made this folder, even if its run has only just started."""
    recording = folder / RECORDING
    if not recording.is_dir():
        ranks = ranks_in(folder).values()
        return bool(ranks) and all((r / RECORDING).is_dir() or not any(r.iterdir()) for r in ranks)
    just_claimed = not any(recording.iterdir()) and not any(p.is_file() for p in folder.iterdir())
    return just_claimed or any(recording.glob("supervisor-*"))
