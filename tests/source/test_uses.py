import libcst as cst
import pytest

from tfleak.patches.program import Program
from tfleak.source.uses import Untraceable, Use, is_binding, uses_of, uses_of_attribute


def program_of(**files):
    return Program("/job", {f"/job/{name}.py": text for name, text in files.items()})


def uses_of_first(name, **files):
    program = program_of(**files)
    document = program.document("/job/main.py")
    node = next(node for node in document.find_all(cst.Name) if node.value == name)
    return uses_of(program, Use(document, node))


def test_a_variable_is_found_in_closures_and_not_where_it_is_shadowed():
    text = (
        "x = []\n"
        "def reads(): return f'{x}'\n"
        "def shadows(x): return x\n"
        "def sets():\n"
        "    global x\n"
        "    x = g(x=1).x\n"
    )
    found = [(use.line, is_binding(use)) for use in uses_of_first("x", main=text)]
    assert found == [(1, True), (2, False), (5, True), (6, True)]


def test_a_read_above_the_assignment_in_a_loop_is_found():
    text = "def f():\n    for i in r:\n        print(x)\n        x = i\n"
    assert [use.line for use in uses_of_first("x", main=text)] == [3, 4]


def test_a_global_is_found_through_each_kind_of_import():
    found = uses_of_first(
        "x",
        main="x = []\n",
        dotted="import main\nmain.x\n",
        renamed="def f():\n    from main import x as y\n    return y\n",
        starred="from main import *\nx\n",
        unrelated="x = 1\n",
    )
    locations = [f"{use.document.path[5:]}:{use.line}" for use in found]
    assert locations == ["main.py:1", "dotted.py:2", "renamed.py:3", "starred.py:2"]


def test_an_attribute_is_found_on_any_object_and_in_a_class():
    program = program_of(main="class A:\n    x = 1\nx = 2\nA().x\n")
    assert sorted(use.line for use in uses_of_attribute(program, "x")) == [2, 4]


def test_reflection_makes_the_search_fail():
    with pytest.raises(Untraceable, match="globals"):
        uses_of_first("x", main="x = 1\nprint(globals())\n")
    with pytest.raises(Untraceable, match="by its name"):
        uses_of_attribute(program_of(main="getattr(a, 'x')\n"), "x")
