"""Reorders stages in the source alone, and sets their sizes, over many ways of writing them."""

import ast
import re
import textwrap

import libcst as cst
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfleak.patches.pipelines import placement
from tfleak.patches.pipelines.flow import Link
from tfleak.patches.pipelines.rewrite import Rewrite
from tfleak.patches.pipelines.sizes import resized
from tfleak.patches.program import Program
from tfleak.report.fixes import Site
from tfleak.source.document import CannotEdit

PATH = "/job/train.py"
HEAD = "import tensorflow as tf\n"


def program_of(text, **others):
    texts = {f"/job/{name}.py": HEAD + code for name, code in others.items()}
    return Program("/job", {PATH: text, **texts})


def link_named(program, name):
    """Return the first call of this method in the program."""
    for path in program.texts:
        document = program.document(path)
        links = [Link(document, call) for call in document.find_all(cst.Call)]
        for link in sorted(links, key=lambda link: link.line):
            if link.name == name:
                return link
    raise AssertionError(name)


def reorder(program):
    anchor, shuffle = link_named(program, "map"), link_named(program, "shuffle")
    return placement.reordered(program, placement.find_stretch(program, anchor, [shuffle]))


def moved(text):
    return reorder(program_of(HEAD + textwrap.dedent(text)))[PATH].removeprefix(HEAD)


def removed(text):
    program = program_of(text)
    rewrite = Rewrite(program)
    rewrite.cut([link_named(program, "cache")])
    return rewrite.texts()[PATH]


# Each is a program, with "-" before the lines that go and "+" before those that come.
MOVES = {
    "comments": """
         data = (
             source()
        +    # Mix well.
        +    .shuffle(9)  # all of it
             # Make images.
             .map(f)  # large
        -    # Mix well.
        -    .shuffle(9)  # all of it
             .batch(2)
         )
    """,
    "past other statements": """
         data = source()
        +data = data.shuffle(size)  # all of it
         data = data.map(f)
         print("built", len(data))
        -data = data.shuffle(size)  # all of it
    """,
    "attribute": """
         def build(self):
        +    self.data = self.data.shuffle(self.size)
             self.data = self.data.map(f)
        -    self.data = self.data.shuffle(self.size)
    """,
    "whole branch": """
         def build(data, training):
        +    if training:
        +        data = data.shuffle(9)
             data = data.map(f)
        -    if training:
        -        data = data.shuffle(9)
             return data
    """,
    "else branch": """
        +if not (a or b):
        +    data = data.shuffle(9)
         data = data.map(f)
         if a or b:
             data = data.batch(1)
         else:
        -    data = data.shuffle(9).batch(2)
        +    data = data.batch(2)
    """,
    "optional map": """
         data = source()
        +data = data.shuffle(9)
         if large:
             data = data.map(f)
        -data = data.shuffle(9)
    """,
    "early return": """
         def build(data, training):
        +    if training:
        +        data = data.shuffle(9)
             data = data.map(f)
             if training:
        -        return data.shuffle(9)
        +        return data
             return data
    """,
    "size changes on the way": """
         size = 1
        -data = source().map(f)
        +data = source()
         size = 9
        -data = data.shuffle(size)
        +data = data.shuffle(size).map(f)
    """,
    "size is changed by a call": """
         def grow():
             config.size = 9
        -data = source().map(f)
        +data = source()
         grow()
        -data = data.shuffle(config.size)
        +data = data.shuffle(config.size).map(f)
    """,
    "a variable for each stage": """
         raw = source()
        -rows = raw.map(f)
        -early = rows.prefetch(1)
         size = 9
        -train = early.shuffle(size)
        +train = raw.shuffle(size).map(f).prefetch(1)
    """,
    "read again": """
         raw = source()
         rows = raw.map(f)
        -train = rows.shuffle(9)
        +train = raw.shuffle(9).map(f)
         evaluate(rows)
    """,
    "read on the way": """
        -data = source().map(f)
        +inputs = source()
        +data = inputs.map(f)
         adapt(data)
        -data = data.shuffle(9)
        +data = inputs.shuffle(9).map(f)
    """,
    "read by a function": """
         def score():
             return evaluate(rows)
         raw = source()
         rows = raw.map(f)
        -train = rows.shuffle(9)
        +train = raw.shuffle(9).map(f)
    """,
    "read in the next iteration": """
         for epoch in epochs:
             if epoch:
                 evaluate(rows)
             rows = raw.map(f)
        -    train(rows.shuffle(9))
        +    train(raw.shuffle(9).map(f))
    """,
    "seeded on the way": """
        -data = source().map(f)
        +data = source()
         tf.random.set_seed(3)
        -data = data.shuffle(9)
        +data = data.shuffle(9).map(f)
    """,
    "size is checked on the way": """
         for size in sizes:
        -    data = source().map(f)
        +    data = source()
             if size == 0:
                 continue
        -    data = data.shuffle(size)
        +    data = data.shuffle(size).map(f)
    """,
    "conditional expression": """
         raw = source()
         data = raw.map(f)
        -data = data.shuffle(9) if training else data
        +data = raw.shuffle(9).map(f) if training else data
    """,
}


def sides(diff):
    lines = textwrap.dedent(diff).strip("\n").splitlines()
    return ["".join(line[1:] + "\n" for line in lines if line[0] != sign) for sign in "+-"]


@pytest.mark.parametrize("name", MOVES)
def test_a_shuffle_moves_before_a_map(name):
    before, after = sides(MOVES[name])
    assert moved(before) == after


REFUSED = {
    "two callers": "def load():\n return source().map(f)\na = load().shuffle(9)\nb = load()\n",
    "two arguments": "def mix(d):\n return d.shuffle(9)\nmix(source().map(f))\nmix(other)\n",
    "another source": "d = source().map(f)\nif x:\n d = other()\nd = d.shuffle(9)\n",
    "extended in a loop": "d = source().map(f)\nfor _ in x:\n d = d.shuffle(9)\n",
    "tried": "try:\n d = source().map(f)\nexcept E:\n d = other()\nd = d.shuffle(9)\n",
    "both change": "n = 1\nd = source().map(lambda x: x * n)\nn = 9\nd = d.shuffle(n)\n",
    "drawn seed": "d = source().map(make())\nd = d.shuffle(9, seed=draw())\n",
    "decorated": "@memo\ndef load():\n return source().map(f)\na = load().shuffle(9)\n",
    "reflection": "d = source().map(f)\nuse(globals())\nd = d.shuffle(9)\n",
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_move_that_would_alter_something_else_is_refused(name):
    with pytest.raises(CannotEdit):
        moved(REFUSED[name])


def test_a_dataset_whose_length_is_used_keeps_it():
    program = program_of("d = source().map(f)\nn = len(d)\nd = d.skip(3).shuffle(9)\n")
    anchor, *movers = (link_named(program, name) for name in ("map", "skip", "shuffle"))
    texts = placement.reordered(program, placement.find_stretch(program, anchor, movers))
    assert texts[PATH] == "d = source()\nn = len(d)\nd = d.skip(3).shuffle(9).map(f)\n"


def test_a_shuffle_moves_into_another_file():
    text = "from inputs import load\ndata = load().shuffle(9).batch(2)\n"
    texts = reorder(program_of(text, inputs="def load():\n    return source().map(f)\n"))
    assert texts[PATH].endswith("data = load().batch(2)\n")
    assert texts["/job/inputs.py"].endswith("return source().shuffle(9).map(f)\n")


def test_a_size_is_not_taken_to_a_file_that_lacks_it():
    text = "from inputs import load\nSIZE = 9\ndata = load().shuffle(SIZE)\n"
    loader = "def f(x):\n    return x\ndef load():\n    return source().map(f)\n"
    with pytest.raises(CannotEdit, match="`SIZE`"):
        reorder(program_of(text, inputs=loader))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a = 1\nif keep:\n    d = d.cache()\nuse(d)\n", "a = 1\nuse(d)\n"),
        ("a = 1\nif keep: d = d.cache()\nuse(d)\n", "a = 1\nuse(d)\n"),
        ("if keep:\n    d = d.cache()\nelse:\n    f()\n", "if keep:\n    pass\nelse:\n    f()\n"),
        ("a = f()\nb = a.cache()\nuse(b)\n", "a = f()\nuse(a)\n"),
        ("a = f()\nb = a.cache()\na = 1\nuse(b)\n", "a = f()\nb = a\na = 1\nuse(b)\n"),
        ("d = f()\nd = d.cache()", "d = f()\n"),
    ],
)
def test_removing_a_cache_leaves_no_dead_code(before, after):
    assert removed(before) == after


@st.composite
def layouts(draw):
    """Draw a function that applies `map`, `prefetch`, `shuffle` and `batch`, in any layout."""
    unit = draw(st.sampled_from(["    ", "  ", "\t"]))
    numbers = iter(range(100))

    def comment():
        return draw(st.sampled_from(["", f"  # note {next(numbers)} é"]))

    def stage(name, argument):
        own_line = f"(\n{unit * 3}{argument},{comment()}\n{unit * 2})"
        forms = [f"({argument})", f"( {argument}, )", own_line]
        return f".{name}{draw(st.sampled_from(forms))}"

    calls = [stage("map", "f"), stage("prefetch", 1), stage("shuffle", 9), stage("batch", 2)]
    statements = [["source()"]]
    for call in calls:
        if draw(st.booleans()):
            statements.append(["data"])
        statements[-1].append(call)
    lines = ["def build():  # untouched"]
    for first, *rest in statements:
        if draw(st.booleans()):
            lines.append(f"{unit}# note {next(numbers)} é")
        style = draw(st.sampled_from(["line", "brackets", "hanging", "backslashes"]))
        if style == "brackets":
            lines += [f"{unit}data = (", *(unit * 2 + part + comment() for part in (first, *rest))]
            lines.append(f"{unit}){comment()}")
        elif style == "hanging":
            lines.append(f"{unit}data = (" + f"\n{unit * 2}".join([first, *rest]) + f"){comment()}")
        else:
            separator = "" if style == "line" else f" \\\n{unit * 2}"
            lines.append(f"{unit}data = {separator.join([first, *rest])}{comment()}")
    lines.append(f"{unit}return data  # untouched\n")
    return "\n".join(lines).replace("\n", draw(st.sampled_from(["\n", "\r\n"])))


class Stages:
    """A stand-in for a dataset, which lists the calls that are made on it."""

    def __init__(self, *calls):
        self.calls = calls

    def __getattr__(self, name):
        return lambda argument: Stages(*self.calls, (name, argument))


def stages_in(text):
    namespace = {"source": Stages, "f": "f"}
    exec(compile(ast.parse(text), PATH, "exec"), namespace)
    return namespace["build"]().calls


@settings(derandomize=True, max_examples=120, deadline=None, database=None)
@given(layouts())
def test_a_move_keeps_the_comments_and_line_endings_of_any_layout(text):
    patched = reorder(program_of(text))[PATH]
    assert stages_in(patched) == (("shuffle", 9), ("map", "f"), ("prefetch", 1), ("batch", 2))
    assert sorted(re.findall("#[^\r\n]*", patched)) == sorted(re.findall("#[^\r\n]*", text))
    assert set(re.findall("\r?\n", patched)) == set(re.findall("\r?\n", text))
    before, after = text.splitlines(keepends=True), patched.splitlines(keepends=True)
    assert (after[0], after[-1]) == (before[0], before[-1])
    assert all(line.strip() for line in after)


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(layouts())
def test_resizing_changes_only_the_size_in_any_layout(text):
    program = program_of(text)
    site = Site("train.py", link_named(program, "shuffle").line, "shuffle")
    assert resized(program, site, 777).texts[PATH] == re.sub(r"(?<!note )\b9\b", "777", text)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("batch", "d.batch(SIZE, True)", "d.batch(4, True)"),
        ("interleave", "d.interleave(f)", "d.interleave(f, cycle_length=4)"),
        ("map", "d.map(f, num_parallel_calls=N)", "d.map(f, num_parallel_calls=4)"),
        ("fit", "model.fit(x, y, 64)", "model.fit(x, y, 4)"),
        ("predict", "model.predict(x)", "model.predict(x, batch_size=4)"),
    ],
)
def test_a_size_is_set_with_a_risk(name, before, after):
    candidate = resized(program_of(before), Site("train.py", 1, name), 4)
    assert candidate.texts == {PATH: after} and candidate.risk


@pytest.mark.parametrize(
    ("name", "text"), [("map", "d.map(f)"), ("cache", "d.cache()"), ("fit", "m.fit(x, **options)")]
)
def test_a_call_without_a_size_is_not_resized(name, text):
    with pytest.raises(CannotEdit):
        resized(program_of(text), Site("train.py", 1, name), 4)
