"""Proposes patches for a piece of source and a fix, as a finding on that source would.

In the source, a comment with `store` marks the line that adds to the keeper. One with `made` marks
the line that allocates, if that is another.
"""

import textwrap
from types import SimpleNamespace

from patching import changed_lines

from tfleak.patches import python
from tfleak.patches.candidate import Candidate, Problem
from tfleak.patches.program import Program
from tfleak.report import fixes

HEADER = """\
import functools, logging, pickle, random, sys, traceback
from collections import defaultdict, namedtuple
from dataclasses import dataclass, field
import numpy as np
import tensorflow as tf
"""

FIXES = {
    "slice": lambda site: fixes.WrapExpression(
        site=site, wrapper=fixes.Wrapper.COPY_ARRAY, destination="kept"
    ),
    "tensor": lambda site: fixes.WrapExpression(
        site=site, wrapper=fixes.Wrapper.COPY_TENSOR, destination="kept"
    ),
    "exception": lambda site: fixes.WrapExpression(
        site=site, wrapper=fixes.Wrapper.DROP_TRACEBACK, destination="kept"
    ),
    "cache": lambda _: fixes.BoundCache(function="f", maxsize=8),
    "items": lambda site: fixes.KeepFewerItems(
        "", site=site, container="kept", cache_size=8, has_plain_items=True
    ),
    "figure": lambda _: fixes.InsertCall(call=fixes.NewCall.CLOSE_FIGURE),
    "collect": lambda _: fixes.InsertCall(call=fixes.NewCall.COLLECT),
    "clear": lambda site: fixes.InsertCall(site=site, call=fixes.NewCall.CLEAR_SESSION),
    "del": lambda site: fixes.DeleteReferrers(site=site, variables=("kept",), of_dataset=False),
}


def marked_line(text, word):
    for number, line in enumerate(text.split("\n"), start=1):
        if word in line.partition("#")[2]:
            return number
    return None


def propose_for(kind, text, **others):
    """Return the proposals for a whole file, and its program."""
    texts = {f"/job/{name}.py": textwrap.dedent(other) for name, other in others.items()}
    program = Program("/job", {"/job/main.py": text, **texts})
    store = marked_line(text, "store")
    fix = FIXES[kind](fixes.Site("main.py", store) if store else None)
    line = marked_line(text, "made") or store or 1
    finding = SimpleNamespace(file="main.py", line=line, called_from=[], fixes=(fix,))
    return list(python.propose(Problem(finding, None, program))), program


def outcome(kind, source, **others):
    """Return "safe", "unsafe" or "none" for the first proposal, its added lines, and the reason."""
    proposals, program = propose_for(kind, HEADER + textwrap.dedent(source), **others)
    first = proposals[0]
    if not isinstance(first, Candidate):
        return "none", [], first.reason
    for path, text in first.texts.items():
        compile(text, path, "exec")
    added = [line[1:] for line in changed_lines(first, program) if line.startswith("+")]
    added = [line.partition("#")[0].strip() for line in added]
    return ("unsafe" if first.risk else "safe"), added, first.risk or first.argument


def assert_safe(kind, source, expected, **others):
    safety, added, reason = outcome(kind, source, **others)
    assert (safety, added) == ("safe", expected), reason


def assert_not_safe(kind, source, because, **others):
    """Check that there is no safe patch, and that the reason has the words in `because`."""
    safety, _, reason = outcome(kind, source, **others)
    assert safety != "safe"
    assert because in reason
