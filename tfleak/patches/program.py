"""The text of a job's own source files."""

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import libcst as cst

from tfleak.patches import notebooks
from tfleak.report.fixes import Site
from tfleak.report.words import format_location
from tfleak.source.document import CannotEdit, Document

# Successive versions of a program share most of their files.
_parse = functools.lru_cache(maxsize=256)(Document)


@dataclass(frozen=True)
class Program:
    """The files that a patch may change. Installed packages are not among them.

    It includes the local modules that those import, whether or not the recorded run reached them,
    so that an argument about "every use of this name" can search all of them. A notebook is one
    file of plain Python here, so only `locate` and `location` can convert its line numbers.
    """

    directory: str  # in which the job ran
    texts: Mapping[str, str]  # by absolute path, with their own line endings

    def document(self, path: str) -> Document:
        """Return a parsed file. Raise CannotEdit if it cannot be parsed."""
        return _parse(path, self.texts[path])

    def documents_mentioning(self, word: str) -> Iterator[Document]:
        """Yield each file whose text has `word` anywhere. The others are not even parsed."""
        for path, text in self.texts.items():
            if word in text:
                yield self.document(path)

    def path_of(self, file: str | None) -> str | None:
        """Return the key in `texts` of a file as a report shows it, if it is the user's own."""
        if file is None:
            return None
        cell = notebooks.parse_cell_name(file)
        name = cell[0] if cell else file
        path = os.path.normpath(os.path.join(self.directory, name))
        if path in self.texts:
            return path
        # A report shortens the path of a file that is outside the job's directory.
        matches = [path for path in self.texts if path.endswith(os.sep + name)]
        return matches[0] if len(matches) == 1 else None

    def locate(self, site: Site | None) -> tuple[Document, int]:
        """Return the file and line of a site. Raise CannotEdit if it is not in the user's code."""
        if site is None or site.line is None:
            raise CannotEdit("the line to change is not known")
        if site.library:
            raise CannotEdit(f"the call to change is inside {site.library}")
        path = self.path_of(site.file)
        if path is None:
            raise CannotEdit(f"{site.location} is not in the job's own source")
        cell = notebooks.parse_cell_name(site.file or "")
        lines_before = notebooks.marker_lines(self.texts[path])[cell[1]] if cell else 0
        return self.document(path), lines_before + site.line

    def location(self, document: Document, line: int) -> str:
        """Return a document's line as the user knows it, such as "train.py:7"."""
        name = document.path.removeprefix(self.directory + os.sep)
        for number, marker in reversed(notebooks.marker_lines(document.text).items()):
            if marker < line:
                return format_location(notebooks.cell_name(name, number), line - marker)
        return format_location(name, line)

    def call_at(self, site: Site | None) -> tuple[Document, cst.Call]:
        """Return the call that a site names. Raise CannotEdit unless its line has exactly one."""
        document, line = self.locate(site)
        assert site
        calls = document.calls_at(line, site.name)
        if not calls:
            raise CannotEdit(f"{site.location} does not call `{site.name}` by that name")
        if len(calls) > 1:
            raise CannotEdit(f"{site.location} calls `{site.name}` more than once")
        return document, calls[0]

    def with_texts(self, changed: Mapping[str, str]) -> "Program":
        return replace(self, texts={**self.texts, **changed})

    def changes_from(self, original: "Program") -> dict[str, str]:
        """Return the texts that differ from those of another version of the program."""
        return {path: text for path, text in self.texts.items() if text != original.texts[path]}
