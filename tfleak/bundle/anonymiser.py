"""Implements --no-source, which drops source text and numbers each of the user's names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping

from tfleak.bundle import source_lines
from tfleak.bundle.harmless import OMITTED
from tfleak.bundle.identity import PROJECT
from tfleak.bundle.redaction import FILE_IN_CHANGE, KEYWORD_VALUES, Redactor
from tfleak.bundle.vocabulary import API, LIBRARIES, OPS, TYPES, UNITS
from tfleak.recording.events import Call, Frame, Launch, Reference

_INSTALLED = re.compile(
    r"/(?:(?:site|dist)-packages|lib/python3[\d.]*t?(?!.*-packages/))/((\w+).*)"
)
_GENERIC_NAME = re.compile(r"(?:__\w+__|<\w+>|self|i|args|base|dtype|\?|)")
_PUBLIC_FILE = re.compile(r"python[\d.]*|(?:ba|z)?sh|lib(?:c|\w{2}malloc\w*|tfleak\w*)[.\w]*")
_SIZE_ARGUMENTS = re.compile(r"(?:(?:shuffle|prefetch|read|buffer|batch)_)+(?:size|bytes)")


class Anonymiser(Redactor):
    """A Redactor that replaces all of the user's names with numbered placeholders.

    The same name always gets the same placeholder, because analysis joins things by name.
    """

    def __init__(self, launches: Mapping[int | None, Launch]) -> None:
        super().__init__(launches)
        self._directory = next((launch.directory for launch in launches.values()), "/")
        self._placeholders: dict[str, dict[str, str]] = defaultdict(dict)

    def _placeholder(self, kind: str, name: str) -> str:
        assigned = self._placeholders[kind]
        return assigned.setdefault(name, f"{kind}{len(assigned) + 1}")

    def _hide_name(self, kind: str, name: str) -> str:
        """Return a placeholder for the name, unless it is generic, as `self` is."""
        return name if _GENERIC_NAME.fullmatch(name) else self._placeholder(kind, name)

    def message(self, text: str, _: object) -> str:
        exception = text.partition(":")[0]
        return exception if exception in TYPES else OMITTED

    reason = message

    def remark(self, text: str, _: object) -> str:
        return re.sub(r"(?<!\S)\S*/\S+", OMITTED, text)

    def explanation(self, text: str, _: object) -> str:
        return OMITTED

    def thread(self, name: str, _: object) -> str:
        return name if name == "MainThread" else self._placeholder("thread", name)

    def change(self, text: str, _: object) -> str:
        return FILE_IN_CHANGE.sub(lambda file: self._file_placeholder(file[0]), text)

    def file(self, path: str, _: object) -> str:
        if public := _public_library_path(path):
            return f"/site-packages/{self._identity.text(public)}"
        if _GENERIC_NAME.fullmatch(path):
            return path
        return f"{PROJECT}/{self._file_placeholder(path)}"

    def _file_placeholder(self, path: str) -> str:
        """Return a file's placeholder, which is the same for any spelling of its path."""
        absolute = posixpath.normpath(posixpath.join(self._directory, path))
        return self._placeholder("file", absolute) + ".py"

    def executable(self, path: str, _: object) -> str:
        name = posixpath.basename(path)
        return name if _PUBLIC_FILE.fullmatch(name) else self._placeholder("program", name)

    malloc = executable

    def source(self, line: str, _: object) -> str:
        return OMITTED

    def code(self, text: str, _: object) -> str:
        return OMITTED

    def named_value(self, text: str, _: object) -> str:
        return text if text in KEYWORD_VALUES else OMITTED

    def function(self, name: str, record: object) -> str:
        is_public = isinstance(record, Frame) and _public_library_path(record.file)
        return name if is_public else self._hide_name("function", name)

    def owner(self, name: str, record: object) -> str:
        if _is_in_library(record):
            return name
        is_module = isinstance(record, Reference) and record.scope in ("global", "library")
        return self._hide_name("module" if is_module else "function", name)

    def api(self, name: str, _: object) -> str:
        return name if name in API else self._hide_name("call", name)

    def library(self, name: str, _: object) -> str:
        return name if name in LIBRARIES else self._placeholder("module", name)

    def library_call(self, name: str, record: object) -> str:
        is_public = isinstance(record, Call) and record.library in LIBRARIES and name.islower()
        return name if is_public else self.api(name, record)

    def layer(self, name: str, _: object) -> str:
        return self._placeholder("layer", name)

    def op(self, name: str, _: object) -> str:
        """Keep the type of a well-known op. Its scopes, and any other name, are the user's."""
        own = re.sub(r"_\d+$", "", name.rpartition("/")[2])
        return own if own in OPS else self._placeholder("op", name)

    def size_argument(self, name: str, _: object) -> str:
        return name if _SIZE_ARGUMENTS.fullmatch(name) else self._hide_name("name", name)

    def type(self, name: str, _: object) -> str:
        return name if name in TYPES else self._placeholder("Class", name)

    def unit(self, text: str, _: object) -> str:
        """Keep the words that name a unit of repetition, and replace the others.

        A report gives growth per epoch because the loop's variable is `epoch` or `epoch_id`.
        """
        words = re.split(r"[_ ]", text.lower())
        return "_".join(word if word in UNITS else self._hide_name("label", word) for word in words)

    label = unit

    def expression(self, text: str, record: object) -> str:
        def hide(found: re.Match[str]) -> str:
            part = found[0]
            if part.startswith("["):
                return f'["{self._placeholder("key", part)}"]'
            if _is_in_library(record) and "[" not in text[: found.start()]:
                return part
            is_class = part in self._placeholders["Class"] or (part in TYPES and part[0].isupper())
            return self.type(part, record) if is_class else self._hide_name("name", part)

        return re.sub(rf"(?s:{source_lines.KEY.pattern})|[^\W\d]\w*", hide, text)

    def command(self, words: list[str], record: object) -> list[str]:
        if not words:
            return []
        shown = [self.executable(words[0], record)]
        for word in words[1:]:
            if word in ("-m", "-c", "-u"):
                shown.append(word)
            elif word.endswith(".py"):
                shown.append(self._file_placeholder(word))
            else:
                shown.append(self._placeholder("arg", word))
        return shown


def _public_library_path(path: str) -> str | None:
    """Return the path from the package's name on, if the package is well known."""
    found = _INSTALLED.search(path)
    return found[1] if found and found[2] in LIBRARIES else None


def _is_in_library(record: object) -> bool:
    """Return whether the record is a reference held by a well-known library."""
    return (
        isinstance(record, Reference)
        and record.scope == "library"
        and record.expression.partition(".")[0] in LIBRARIES
    )
