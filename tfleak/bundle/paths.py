"""Keeps the names of files, and hides where on the machine they are."""

import posixpath
import re
from collections.abc import Collection

from tfleak.bundle.harmless import OMITTED
from tfleak.recording.events import Launch

PROJECT = "/project"

_SCRIPT = re.compile(r"\.(?i:py|ipynb|sh)$")
_INSTALLED = re.compile(r".*(/(?:site|dist)-packages/.+)|.*(/lib/python3[\d.]*t?/.+)")
_FOLDERS_IN_TEXT = re.compile(r"""(?<![^\s'"`(=:,<@])(?:~|\.+)?/(?![\s/])[^:;'"`()]*/""")


def _installed_path(path: str) -> str | None:
    """Return an installed file's path inside its Python environment, or None for other files.

    The environment's own path is dropped because it may name a client, as the job's folder may.
    """
    installed = _INSTALLED.fullmatch(path)
    if not installed:
        return None
    return installed[1] or installed[2]


class Paths:
    def __init__(self, launches: Collection[Launch]) -> None:
        self._directory = next((launch.directory for launch in launches), "/")
        roots: dict[str, str] = {launch.directory: PROJECT for launch in launches}
        for launch in launches:
            if script := next(filter(_SCRIPT.search, launch.command), None):
                absolute = posixpath.normpath(posixpath.join(launch.directory, script))
                if not _INSTALLED.fullmatch(absolute):
                    roots.setdefault(posixpath.dirname(absolute), "/script")
        self._roots = {root: name for root, name in roots.items() if root.strip("/")}
        self._other_folders: dict[str, str] = {}

    def file(self, path: str) -> str:
        """Replace the folder of a file's path with a placeholder.

        An absolute path stays absolute, so that analysis derives the same relative path from it.
        """
        folder, name = posixpath.split(path)
        if not path.startswith("/"):  # it may be the end of a longer one
            first = folder.partition("/")[0]
            is_outside = first == ".." or any(first in root for root in self._roots)
            return name if is_outside else self.text(path)
        for root, placeholder in self._roots.items():
            if path.startswith(root + "/"):
                below = path.removeprefix(root)
                return placeholder + (_installed_path(below) or below)
        if installed := _installed_path(path):
            return installed
        return (
            self._other_folders.setdefault(folder, f"/folder-{len(self._other_folders) + 1}")
            + "/"
            + name
        )

    def typed(self, path: str) -> str:
        """Redact a path as it was typed, relative to the folder in which the job started."""
        absolute = posixpath.normpath(posixpath.join(self._directory, path))
        return self.file(absolute).removeprefix(PROJECT + "/")

    def text(self, text: str) -> str:
        """Omit the folders of every path in free text, and keep each path's last part."""
        for root in sorted(self._roots, key=len, reverse=True):
            text = re.sub(rf"(?<![\w.]){re.escape(root)}(?:/|(?![\w-]))", f"{OMITTED}/", text)
        return _FOLDERS_IN_TEXT.sub(f"{OMITTED}/", text)
