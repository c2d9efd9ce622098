"""Puts the user's own text back into a report of a redacted recording, for their own terminal.

A run is analysed once, and in this direction: what is missed here stays hidden, not shown.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tfleak.render.texts import with_texts
from tfleak.report import Report

_ONLY_A_MARK = re.compile(r"~|\.\.\.|<[a-z]+>")


def restored(report: Report, redactions: Iterable[tuple[str, str]]) -> Report:
    """Each is a text and what it became. One that several texts became stays as it is."""
    originals: dict[str, set[str]] = defaultdict(set)
    for own, hidden in (pair for whole in redactions for pair in _with_relative_paths(*whole)):
        originals[hidden].add(own)
    known = {
        hidden: own.pop()
        for hidden, own in originals.items()
        if len(own) == 1 and hidden not in own and hidden and not _ONLY_A_MARK.fullmatch(hidden)
    }
    if not known:
        return report
    pattern = re.compile("|".join(map(re.escape, sorted(known, key=len, reverse=True))))
    return with_texts(report, lambda text: pattern.sub(lambda found: known[found[0]], text))


def _with_relative_paths(own: str, hidden: str) -> Iterator[tuple[str, str]]:
    yield own, hidden
    if own.startswith("/") and hidden.startswith("/"):
        parts, marks = own.split("/"), hidden.split("/")
        for count in range(1, min(len(parts), len(marks)) - 1):
            yield "/".join(parts[-count:]), "/".join(marks[-count:])
