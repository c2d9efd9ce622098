"""Where a run's files go. No run that is already there is ever overwritten.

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
_JOB = "job"
_LONGEST_BETWEEN_RANKS = 600  # seconds, where the launcher does not name the job


def default_folder(name: str, rank: Rank | None = None) -> Path:
    """Ranks start at different times, and must still choose the same one."""
    plain = re.sub(r"[^\w.-]+", "_", name).strip(".-")[:80] or "job"
    suffix = f"job-{rank.cluster}" if rank else time.strftime("%Y%m%d-%H%M%S")
    return Path("tfleak-reports", f"{plain}-{suffix}")


def claim(folder: Path, rank: Rank | None = None) -> Path:
    """Make a run's folder with an empty recording in it. A used one gets a new attempt inside."""
    try:
        if folder.exists() and not folder.is_dir():
            raise Misuse(f"{folder} is a file. Give -o a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not _is_run(folder):
            raise Misuse(f"{folder} holds other files. Give -o a new or empty folder.")
        for number in itertools.count(max(_numbered(folder, "attempt"), default=1)):
            attempt = folder if number == 1 else folder / f"attempt-{number}"
            if not _has_room(attempt, rank):
                continue
            chosen = attempt / f"rank-{rank.number}" if rank else attempt
            try:
                # This is atomic, so two runs never share one.
                (chosen / RECORDING).mkdir(mode=FOLDER_MODE, parents=True)
            except FileExistsError:
                continue
            if rank and rank.job:
                (chosen / _JOB).write_text(rank.job)
            break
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
    if not (folder / RECORDING).is_dir() and not ranks_in(folder):
        runs = sorted(found.parent for found in folder.glob(f"*/{RECORDING}"))
        hint = f" Did you mean {runs[-1]}?" if runs else ""
        raise Misuse(f"{folder} is not the folder of a tfleak run: it has no {RECORDING}/.{hint}")
    attempts = _numbered(folder, "attempt")
    return attempts[max(attempts)] if attempts else folder


def earlier_attempts(folder: Path) -> list[Path]:
    """Oldest first."""
    attempts = _numbered(folder, "attempt")
    return (
        [folder, *attempts.values()][:-1] if attempts else [*_numbered(folder, "earlier").values()]
    )


def is_bundle(path: Path) -> bool:
    """Zipped or unzipped. A manifest.json beside a recording that was made here is the user's."""
    if path.is_file():
        return True
    recordings = [run / RECORDING for run in ranks_in(path).values() or [path]]
    return (path / MANIFEST).is_file() and all(
        each.is_dir() and not (each / "origin").exists() for each in recordings
    )


def ranks_in(attempt: Path) -> dict[int, Path]:
    return _numbered(attempt, "rank")


def _numbered(folder: Path, word: str) -> dict[int, Path]:
    found = {path: path.name.removeprefix(f"{word}-") for path in folder.glob(f"{word}-*")}
    numbered = ((int(n), path) for path, n in found.items() if n.isdecimal() and path.is_dir())
    return dict(sorted(numbered))


def _has_room(attempt: Path, rank: Rank | None) -> bool:
    """Whether the ranks that are there are this rank's own job."""
    others = ranks_in(attempt).values()
    if rank is None or (attempt / RECORDING).exists():
        return rank is None and not others
    jobs = {
        text for other in others if (other / _JOB).exists() and (text := (other / _JOB).read_text())
    }
    if jobs and rank.job:
        return jobs == {rank.job}
    written = [
        path.stat().st_mtime
        for other in others
        for path in (other, *other.glob(f"{RECORDING}/supervisor-*"))
    ]
    return time.time() - max(written, default=time.time()) < _LONGEST_BETWEEN_RANKS


def _is_run(folder: Path) -> bool:
    recording = folder / RECORDING
    if not recording.is_dir():
        ranks = ranks_in(folder).values()
        return bool(ranks) and all((r / RECORDING).is_dir() or not any(r.iterdir()) for r in ranks)
    just_claimed = not any(recording.iterdir()) and not any(p.is_file() for p in folder.iterdir())
    return just_claimed or any(recording.glob("supervisor-*"))
