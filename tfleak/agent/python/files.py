"""Reads small files without giving up the GIL, so that the job stands still meanwhile."""

from __future__ import annotations

import codecs
import contextlib
import ctypes
import functools
import os
import re
import sys
from io import StringIO

_CHUNK = 8 << 10
# An array type that nothing keeps is a reference cycle, which the job's collector would find.
_Buffer = ctypes.c_char * _CHUNK
_ENCODING = re.compile(rb"(?:[ \t\f]*(?:#.*)?\r?\n)??[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)")
_MAX_COPIED_BYTES = 4 << 20
_copies: dict[str, bytes] = {}  # of source files, by their paths
_substitutes: dict[str, bytes] = {}  # the patched source that runs in place of a file, by its path

if os.name == "posix":
    _libc = ctypes.PyDLL(None)
    _open, _read, _seek, _close = _libc.open, _libc.read, _libc.lseek, _libc.close
    _access = _libc.access


def exists(path: str) -> bool:
    if os.name != "posix":
        return os.path.exists(path)
    return bool(_access(os.fsencode(path), os.F_OK) == 0)


def read(path: str) -> bytes:
    """Return a file's bytes, or b"" if it cannot be read or is a pipe, whose data is the job's."""
    if os.name != "posix":
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read()
        return b""
    descriptor = _open(os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK | os.O_NOCTTY)
    if descriptor < 0:
        return b""
    try:
        if _seek(descriptor, ctypes.c_int64(0), os.SEEK_CUR) < 0:
            return b""  # it is a pipe or a terminal
        chunks: list[bytes] = []
        buffer = _Buffer()
        while True:
            count = _read(descriptor, buffer, ctypes.c_size_t(_CHUNK))
            if count <= 0:
                return b"".join(chunks)
            chunks.append(ctypes.string_at(buffer, count))
    finally:
        _close(descriptor)


def keep_copy(path: str) -> None:
    """Keep a source file's text, in case the process can no longer read it when it is needed."""
    if path.endswith(".py") and path not in _copies:
        room = _MAX_COPIED_BYTES - sum(map(len, _copies.values()))
        text = read(path) if room > 0 else b""
        _copies[path] = text if len(text) <= room else b""


def substitute(path: str, source: bytes) -> None:
    """Use `source` as the text of a source file from now on."""
    _substitutes[path] = source
    forget()


def source_lines(path: str) -> list[str]:
    """Return the lines of a source file or notebook cell, or [] if it cannot be read."""
    return lines_in_memory(path) or _lines_on_disk(path)


def lines_in_memory(path: str) -> list[str]:
    """Return the lines of code that is in `linecache` and in no file, such as a notebook's cell.

    Such an entry has no modification time. Those of IPython 7 do, but are also in a second dict.
    """
    linecache = sys.modules.get("linecache")  # the job's, since the agent has a copy of its own
    known = getattr(linecache, "cache", {}).get(path, ())
    is_of_ipython_7 = path in getattr(linecache, "_ipython_cache", ())
    if len(known) != 4:  # it is absent, or still to be loaded
        return []
    _, modified, lines, _ = known
    return list(lines) if modified is None or is_of_ipython_7 else []


def uncached_lines(path: str) -> list[str]:
    source = _substitutes.get(path) or read(path) or _copies.get(path, b"")
    try:
        return StringIO(_decoded(source), newline=None).readlines()
    except (LookupError, ValueError):
        return []


def _decoded(source: bytes) -> str:
    """Decode source as Python did. `importlib.util.decode_source` would import `tokenize`."""
    if source.startswith(codecs.BOM_UTF8):
        return source[len(codecs.BOM_UTF8) :].decode()
    declared = _ENCODING.match(source)
    encoding = declared[1].decode() if declared else "utf-8"
    return source.decode(re.sub("-(unix|dos|mac)$", "", encoding))  # Emacs adds the line ending


_lines_on_disk = functools.lru_cache(maxsize=128)(uncached_lines)
forget = _lines_on_disk.cache_clear
