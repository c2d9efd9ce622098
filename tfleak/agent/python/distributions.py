"""Finds the packages that an installer put outside site-packages, as `pip install --target` does.

Only an installer's record of what it installed counts. An editable install records no source file,
and the `NAME.egg-info` of a source tree has no such record, so both stay the user's code. See
https://packaging.python.org/en/latest/specifications/recording-installed-packages/
"""

from __future__ import annotations

import os
import re
import sys

from tfleak.agent.ledger.library import STANDARD_LIBRARY
from tfleak.agent.python import collector, files

INSTALL_FOLDERS = ("site-packages", "dist-packages")  # all code in these is installed

_SOURCE_IN_RECORD = re.compile(rb"^(\w[^,\n]*\.py),", re.MULTILINE)
_SOURCE_IN_INSTALLED_FILES = re.compile(rb"^\.\./(\w.*\.py)\r?$", re.MULTILINE)
# `setup.py install` and Linux distributions put a version in the name. A source tree has none.
_VERSIONED_EGG_INFO = re.compile(r".+-\d.*\.egg-info")

# Maps each installed package's folder, with a final separator, and each single module's file to
# its top-level name. A path is here in each spelling that a code object may have for it.
installed: dict[str, str] = {}
_searched: set[str] = set()  # entries of `sys.path`


def search_new_folders() -> bool:
    """Read the metadata in each new entry of `sys.path`, and return whether it named a package.

    Listing a folder gives up the GIL, so do not call this during a sample.
    """
    count = len(installed)
    for entry in list(sys.path):
        if type(entry) is str and entry not in _searched:
            _searched.add(entry)
            with collector.paused(is_long=True):
                _search(entry)
    return len(installed) > count


def package_of(path: str) -> str | None:
    """Return the top-level name of the package that has this file, if a search has found one."""
    if path in installed:
        return installed[path]
    end = path.rfind(os.sep)
    while end > 0:
        package = installed.get(path[: end + 1])
        if package:
            return package
        end = path.rfind(os.sep, 0, end)
    return None


def _search(entry: str) -> None:
    if any(part in INSTALL_FOLDERS for part in entry.split(os.sep)):
        return
    if os.path.join(entry, "").startswith(STANDARD_LIBRARY):
        return
    try:
        folder = entry if os.path.isabs(entry) else os.path.join(os.getcwd(), entry)
        names = os.listdir(folder)
    except (OSError, ValueError):
        return
    sources: set[str] = set()
    for name in names:
        if name.endswith((".dist-info", ".egg-info", "EGG-INFO")):
            sources.update(_installed_sources(folder, name))
    spellings = {entry or folder, folder, os.path.normpath(folder)}
    for package in {_outermost_package(source, sources) for source in sources}:
        top_level = os.path.splitext(package.partition("/")[0])[0]
        for spelling in spellings:
            installed[os.path.join(spelling, package.replace("/", os.sep))] = top_level


def _installed_sources(folder: str, metadata: str) -> list[str]:
    """Return the source files that one distribution installed, relative to `folder`."""

    def read(name: str) -> bytes:
        return files.read(os.path.join(folder, metadata, name))

    if metadata.endswith(".dist-info"):
        found = _SOURCE_IN_RECORD.findall(read("RECORD"))
    elif metadata == "EGG-INFO" or _VERSIONED_EGG_INFO.fullmatch(metadata):
        found = _SOURCE_IN_INSTALLED_FILES.findall(read("installed-files.txt"))
        if not found:
            for name in read("top_level.txt").split():
                found += [name + b"/__init__.py", name + b".py"]
    else:
        found = []
    return [os.fsdecode(source) for source in found]


def _outermost_package(source: str, sources: set[str]) -> str:
    """Return the outermost folder around a file that has an `__init__.py`, or else the file.

    A folder without one is a namespace package, in which the user may have code too.
    """
    folder = ""
    for part in source.split("/")[:-1]:
        folder += part + "/"
        if folder + "__init__.py" in sources:
            return folder
    return source
