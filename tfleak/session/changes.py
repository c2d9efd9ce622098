"""Prepares the --try changes before the job starts: its variables, and the calls to change."""

import ctypes.util
import importlib.util
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tfleak.agent.trials.changes import ALLOCATORS, VARIABLES, CallPosition, Change
from tfleak.session.errors import Misuse

_LIBRARIES = {"tcmalloc": ("tcmalloc_minimal", "tcmalloc"), "jemalloc": ("jemalloc",)}


def find_allocator(name: str) -> str | None:
    """Return the shared library of tcmalloc or jemalloc, or None if it is not installed."""
    for candidate in _LIBRARIES[name]:
        library = ctypes.util.find_library(candidate)
        if library:
            return library
    return None


def applied_to(environment: Mapping[str, str], changes: Iterable[Change]) -> dict[str, str]:
    """Return a copy of `environment` with the changes' variables and allocator set."""
    changed = dict(environment)
    for change in changes:
        if change.name in VARIABLES:
            changed[VARIABLES[change.name][0]] = str(change.value)
        elif change.name in ALLOCATORS:
            library = find_allocator(change.name)
            if library is None:
                raise Misuse(f"--try {change.name}: it is not installed on this machine.")
            changed["LD_PRELOAD"] = _replace_allocator(changed.get("LD_PRELOAD", ""), library)
    return changed


def _replace_allocator(ld_preload: str, library: str) -> str:
    """Return an LD_PRELOAD value that starts with `library` and has no other allocator."""
    entries = [library]
    for entry in ld_preload.replace(os.pathsep, " ").split():
        if not any(allocator in entry for allocator in ALLOCATORS):
            entries.append(entry)
    return os.pathsep.join(entries)


def call_positions(
    changes: Iterable[Change], command: Sequence[str], directory: str | None
) -> list[CallPosition | None]:
    """Find in the source the call that each change names.

    A change's file may be relative to the job's directory, or to a folder that has its script.
    """
    job_directory = Path(directory or ".")
    folders = [job_directory]
    for word in command:
        if word.endswith(".py"):
            folders += (job_directory / word).absolute().parents
    return [_call_position(change, folders) if change.file else None for change in changes]


def _call_position(change: Change, folders: Iterable[Path]) -> CallPosition | None:
    """Locate a change's call in the first of these folders that has it, or return None."""
    # LibCST is slow to import, and most runs try no change.
    from tfleak.source import calls
    from tfleak.source.index import SourceFile

    for folder in folders:
        try:
            text = importlib.util.decode_source((folder / change.file).read_bytes())
        except (OSError, SyntaxError, ValueError):
            continue
        chains = calls.chains_around(SourceFile(change.file, text), change.line, change.name)
        for chain in chains:
            is_chosen = [line == change.line for line in chain.lines_of(change.name)]
            if any(is_chosen):
                in_lambda = chain.is_lambda if len(chains) > 1 else None
                return CallPosition(chain.first_line, chain.last_line, in_lambda, is_chosen)
    return None
