"""Hides who ran a job and where: the user's name, the hosts' names and the folders of paths."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping

from tfleak.bundle.harmless import OMITTED
from tfleak.bundle.vocabulary import COMMON_NAMES
from tfleak.recording.events import Launch

HOME, USER = "~", "<user>"

_IN_A_HOME = re.compile(r"/(?:home|Users)/([^/]+)")

PROJECT = "/project"

_SCRIPT = re.compile(r"\.(?i:py|ipynb|sh)$")
_INSTALLED_FILE = re.compile(r".*(/(?:site|dist)-packages/.+)|.*(/lib/python3[\d.]*t?/.+)")
_FOLDERS_IN_TEXT = re.compile(r"""(?<![^\s'"`(=:,<@])(?:~|\.+)?/(?![\s/])[^:;'"`()]*/""")


def regex_for_any(texts: Iterable[str]) -> str:
    """Return a regex that matches any of the texts, longest first, or nothing if there are none."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(re.escape(text) for text in longest_first) or "(?!)"


class Identity:
    """Replaces user and host names. One that is also a common word reveals nothing, and stays."""

    def __init__(self, launches: Mapping[int | None, Launch]) -> None:
        """Take each rank's launch. A host is numbered after the first rank that ran on it."""
        self._hosts: dict[str, str] = {}
        for rank, launch in launches.items():
            if launch.host and not launch.host.startswith("<"):
                self._hosts.setdefault(launch.host, "<host>" if rank is None else f"<host-{rank}>")
        names = {}
        for launch in launches.values():
            for user in _user_names(launch):
                names[user] = USER
        for host, placeholder in self._hosts.items():
            names[host] = placeholder
            names[host.partition(".")[0]] = placeholder
        self._placeholders = {name.lower(): placeholder for name, placeholder in names.items()}
        distinctive = regex_for_any(filter(_is_distinctive, self._placeholders))
        self._pattern = re.compile(rf"(?<![a-z<])(?:{distinctive})", re.IGNORECASE)

    def host(self, name: str) -> str:
        """Return the placeholder for a host."""
        if name.startswith("<"):  # it is a placeholder already
            return name
        return self._hosts.get(name, "<host>")

    def code(self, code: str) -> str:
        """Hide the names in code. An identifier that is just the name is an ordinary word."""
        return self.text(code, is_code=True)

    def text(self, text: str, is_code: bool = False) -> str:
        """Return the text with a placeholder for each user or host name in it."""

        def hide(found: re.Match[str]) -> str:
            name = found[0]
            start, end = found.span()
            before, after = text[start - 1 : start], text[end : end + 1]
            starts_longer_word = re.fullmatch(r"\d\d|[A-Za-z][a-z]|[A-Z][A-Z]", name[-1] + after)
            if starts_longer_word:
                return name
            stands_alone = name.isalpha() and not re.search(r"[\w-]", before + after)
            if stands_alone and (is_code or text.startswith(".py", end)):
                return name
            return self._placeholders.get(name.lower(), USER)

        return self._pattern.sub(hide, text)


def _is_distinctive(name: str) -> bool:
    return len(name) > 2 and name not in COMMON_NAMES and not name.isdigit()


def _user_names(launch: Launch) -> set[str]:
    """Return the names that the job's user may have.

    An older recording has no home folder. It may be the current user's, or its paths may tell.
    """
    home = launch.home or os.path.expanduser("~")
    names = {launch.user or "", os.path.basename(home.rstrip("/"))}
    if not launch.home:
        program_and_script = launch.command[:2]
        for path in (launch.directory, *program_and_script):
            if found := _IN_A_HOME.match(path):
                names.add(found[1])
    return names


def _installed_path(path: str) -> str | None:
    """Return an installed file's path inside its Python environment, or None for other files.

    The environment's own path is dropped because it may name a client, as the job's folder may.
    """
    installed = _INSTALLED_FILE.fullmatch(path)
    if not installed:
        return None
    return installed[1] or installed[2]


class Paths:
    """Keeps the names of files, and hides where on the machine they are."""

    def __init__(self, launches: Collection[Launch]) -> None:
        self._directory = next((launch.directory for launch in launches), "/")
        roots: dict[str, str] = {launch.directory: PROJECT for launch in launches}
        for launch in launches:
            if script := next(filter(_SCRIPT.search, launch.command), None):
                absolute = posixpath.normpath(posixpath.join(launch.directory, script))
                if not _INSTALLED_FILE.fullmatch(absolute):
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
        placeholder = f"/folder-{len(self._other_folders) + 1}"
        return f"{self._other_folders.setdefault(folder, placeholder)}/{name}"

    def typed(self, path: str) -> str:
        """Redact a path as it was typed, relative to the folder in which the job started."""
        absolute = posixpath.normpath(posixpath.join(self._directory, path))
        return self.file(absolute).removeprefix(PROJECT + "/")

    def text(self, text: str) -> str:
        """Omit the folders of every path in free text, and keep each path's last part."""
        for root in sorted(self._roots, key=len, reverse=True):
            text = re.sub(rf"(?<![\w.]){re.escape(root)}(?:/|(?![\w-]))", f"{OMITTED}/", text)
        return _FOLDERS_IN_TEXT.sub(f"{OMITTED}/", text)
