"""Compares what runs of a job printed, apart from what varies between runs of the same program.

Lines have the same *form* if they differ only in words that have a digit or a slash. A word that
varies in one line is ignored in every line of that form, since two timings can agree by chance.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

Line = tuple[str, ...]  # its words, and the separators between them

_SEPARATOR = re.compile(r"( +|[\t,;=|])")
_NUMBER_OR_PATH = re.compile(r"[\d/]")
_ANY = "\0"
# A progress bar goes back with these, and draws itself again as often as time allows.
_REDRAW = re.compile(r".*[\r\x08]", re.DOTALL)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_KERAS_TIMING = re.compile(r"(?:\d+s (?:- )?)?\d+(?:us|ms|s)/(?:step|epoch|sample)")


def split_lines(output: bytes, *, is_complete: bool) -> list[Line]:
    """Return the lines of a job's output as they end up on a terminal, without Keras's timings."""
    texts = output.decode(errors="surrogateescape").split("\n")
    if not (is_complete and texts[-1]):
        texts.pop()
    lines = []
    for text in texts:
        text = _COLOUR.sub("", text).rstrip("\r")
        if redrawn := _REDRAW.match(text):
            text = text[redrawn.end() :].rstrip()  # it is padded to cover the longest version
        lines.append(tuple(_SEPARATOR.split(_KERAS_TIMING.sub(_ANY, text))))
    return lines


@dataclass
class Variation:
    """The parts of a job's output that differ between two runs of it."""

    indexes: dict[Line, set[int]] = field(default_factory=dict)  # of the words, for each form
    forms: set[Line] = field(default_factory=set)  # of which the runs print different numbers

    @classmethod
    def between(cls, first: list[Line], second: list[Line], *, end_alike: bool) -> "Variation":
        """Find what varies. Unless the runs `end_alike`, one may simply have printed more."""
        variation = cls()
        firsts, seconds = _by_form(first), _by_form(second)
        for form in firsts.keys() | seconds.keys():
            if end_alike and len(firsts[form]) != len(seconds[form]):
                variation.forms.add(form)
                continue
            for one, other in zip(firsts[form], seconds[form], strict=False):
                for index, word in enumerate(one):
                    if word != other[index]:
                        variation.indexes.setdefault(form, set()).add(index)
        return variation

    def affects(self, line: Line) -> bool:
        form = _form(line)
        return form in self.indexes or form in self.forms

    def remove_from(self, lines: list[Line]) -> list[tuple[int, Line]]:
        """Return the number and the steady words of each line that every run prints."""
        steady = []
        for number, line in enumerate(lines, 1):
            form = _form(line)
            if form in self.forms:
                continue
            words = list(line)
            for index in self.indexes.get(form, ()):
                words[index] = _ANY
            steady.append((number, tuple(words)))
        return steady


def _by_form(lines: list[Line]) -> dict[Line, list[Line]]:
    groups = defaultdict(list)
    for line in lines:
        groups[_form(line)].append(line)
    return groups


def _form(line: Line) -> Line:
    words = []
    for word in line:
        if _NUMBER_OR_PATH.search(word):
            words.append(_ANY)
        elif word.startswith(" "):
            words.append(" ")
        else:
            words.append(word)
    return tuple(words)
