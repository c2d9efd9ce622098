"""Tells the user which files a rerun is likely to write, before they agree to it."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfleak.experiments.rerun import RecordedJob

_MAX_LINES = 8  # so that the question stays on one screen with the rest of the plan
_MAX_FILES_NAMED = 2  # of one folder


def describe_written_files(job: "RecordedJob") -> list[str]:
    """Return a heading and a few lines about the files that a run wrote, if it was seen to."""
    lines = summarise_files(job.written_files, job.launch.directory)
    if not lines:
        return []
    return ["The recorded run was seen to write:", *(f"  {line}" for line in lines)]


def summarise_files(paths: Iterable[str], directory: str) -> list[str]:
    """Return a line for each file, or for each folder of many. Paths are relative to `directory`.

    A path that ends with a slash is a folder that has files which are not in `paths`.
    """
    prefix = os.path.join(os.path.realpath(directory), "")
    names_by_folder = defaultdict(list)
    for path in paths:
        folder, name = os.path.split(path)
        names_by_folder[os.path.join(folder, "").removeprefix(prefix)].append(name)

    # Sibling folders, such as one for each epoch, must not push the other places off the list.
    while len(names_by_folder) > _MAX_LINES and (parent := _busiest_parent(names_by_folder)):
        for folder in [folder for folder in names_by_folder if folder.startswith(parent)]:
            names = names_by_folder.pop(folder)
            inside = folder.removeprefix(parent)
            names_by_folder[parent] += [inside + name if name else "" for name in names]

    lines = []
    for folder in sorted(names_by_folder, key=lambda folder: (os.path.isabs(folder), folder)):
        lines.append(_describe_folder(folder, names_by_folder[folder]))
    if len(lines) > _MAX_LINES:
        shown = _MAX_LINES - 1
        lines[shown:] = [f"and files in {len(lines) - shown:,} more folders"]
    return lines


def _busiest_parent(folders: Iterable[str]) -> str | None:
    """Return the deepest folder that contains the most of these, if one contains several."""
    counts: dict[str, int] = defaultdict(int)
    for folder in folders:
        parent = os.path.dirname(folder.rstrip("/"))
        while parent not in ("", "/"):
            counts[parent + "/"] += 1
            parent = os.path.dirname(parent)
    busiest = max(counts, key=lambda parent: (counts[parent], len(parent)), default=None)
    return busiest if busiest and counts[busiest] > 1 else None


def _describe_folder(folder: str, names: list[str]) -> str:
    """Describe the files of one folder. An empty name stands for files that were not listed."""
    known = sorted(filter(None, names))
    is_complete = len(known) == len(names)
    if is_complete and len(known) <= _MAX_FILES_NAMED:
        return ", ".join(folder + name for name in known)
    place = folder or "./"
    if not known:
        return f"files in {place}"
    count = f"{len(known):,}" if is_complete else "many"
    return f"{count} files in {place}, such as {known[0]}"
