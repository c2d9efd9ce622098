"""Applies the --try changes that work through the job's environment variables."""

import ctypes.util
import os
from collections.abc import Iterable, Mapping

from tfleak.agent.trials.changes import ALLOCATORS, VARIABLES, Change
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
