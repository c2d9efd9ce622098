"""However a program is formatted, its patch means the same and disturbs nothing else."""

import ast
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from python_objects import propose_for

# In these, "<" and ">" surround an expression that may be parenthesized, and "~" stands where a
# line may be broken. The lines that must survive unchanged are those with "keep".
PROGRAMS = {
    "slice": """\
import numpy as np  # keep
kept = []
for step in range(9):  # keep
    whole = np.ones((9, 9))  # made keep
    kept.append(~(step, <whole[:, 0]>)~)  # store
print(np.stack([row for _, row in kept]))  # keep
""",
    "exception": """\
kept = []  # keep
try:
    work()  # keep
except ValueError as error:  # keep
    kept.append(~<error>~)  # store
print(kept)  # keep
""",
    "cache": """\
import functools  # keep
@functools.lru_cache(~maxsize=<None>~)  # unbounded
def f(key):  # keep
    return key  # keep
""",
    "items": """\
kept = []  # keep
for step in range(9):  # keep
    kept.append(~<step>~)  # store keep
    print(kept[-3:])  # keep
""",
    "figure": """\
import matplotlib.pyplot as plt  # keep
for step in range(9):  # keep
    figure = plt.figure(~figsize=<(9, 9)>~)  # keep
    figure.savefig(~<"a">~)  # keep
print(step)  # keep
""",
}
PROGRAMS["items unread"] = (
    PROGRAMS["items"].replace("kept[-3:]", "step").replace(" keep\n", "\n", 1)
)
PROGRAMS["items unread"] = PROGRAMS["items unread"].replace("store keep", "store")


@st.composite
def formatted(draw, template):
    indent = draw(st.sampled_from(["    ", "  ", "\t"]))
    lines = []
    for number, line in enumerate(template.splitlines()):
        line = line.replace("    ", indent)
        margin = line[: len(line) - len(line.lstrip())]
        opening, closing = draw(st.sampled_from([("", ""), ("(", ")"), ("( ", " )")]))
        line = line.replace("<", opening).replace(">", closing)
        if "~" in line:
            start, middle, end = line.split("~")
            middle += draw(st.sampled_from(["", ","]))
            line = start + middle + end
            if draw(st.booleans()):
                code, _, comment = end.partition("  ")
                line = f"{start}  {comment}\n{margin}{indent}{middle}  # inner\n{margin}{code}"
        lines += draw(st.sampled_from([[], [""], [f"{margin}# note {number}"]]))
        lines.append(line)
    text = "\n".join(lines) + draw(st.sampled_from(["\n", ""]))
    return text.replace("\n", draw(st.sampled_from(["\n", "\r\n"])))


def patched(name, text):
    proposals, _ = propose_for(name.split()[0], text)
    return [proposal.texts["/job/main.py"] for proposal in proposals]


@pytest.mark.parametrize("name", PROGRAMS)
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_formatting_does_not_matter(name, data):
    text = data.draw(formatted(PROGRAMS[name]))
    plain = patched(name, re.sub("[<>~]", "", PROGRAMS[name]))
    for result, expected in zip(patched(name, text), plain, strict=True):
        assert ast.dump(ast.parse(result)) == ast.dump(ast.parse(expected))
        assert sorted(re.findall("#[^\r\n]*", result)) == sorted(re.findall("#[^\r\n]*", text))
        untouched = [line for line in text.splitlines() if line.endswith("keep")]
        assert [line for line in result.splitlines() if line in untouched] == untouched
        assert result.count("\r") == (result.count("\n") if "\r" in text else 0)
