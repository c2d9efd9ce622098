import ast
import inspect
import io
import tokenize

import libcst as cst
import pytest

from tfleak.source import index
from tfleak.source.index import SourceFile

AWKWARD = '''\
"""A docstring.
def not_a_function():
"""
import os; x = [
1,
]
# a comment with a " and a (
@first
@second(
)
def decorated(a, b="#"):
    for item in a:
        pass
# at the margin
    else:
        return \\
b
if x: y = 1
else: y = 2
try:
    pass
except Exception:
    pass
finally:
    elsewhere = 'it\\'s \\
continued'
'''


@pytest.mark.parametrize("text", [AWKWARD, inspect.getsource(index)], ids=["awkward", "real"])
def test_statements_have_the_lines_that_python_gives_them(text):
    file = SourceFile("job.py", text)
    found = []
    for statement in file.statements():
        is_simple = isinstance(statement, cst.SimpleStatementLine)
        for node in statement.body if is_simple else [statement]:
            found.append((file.first_line(node), file.last_line(node)))
    expected = []
    for node in ast.parse(text).body:
        first = getattr(node, "decorator_list", None) or [node]
        expected.append((first[0].lineno, node.end_lineno))
    assert found == expected


def test_lines_that_begin_inside_a_string_are_those_that_the_tokenizer_finds():
    expected = set()
    for token in tokenize.generate_tokens(io.StringIO(AWKWARD).readline):
        if token.type == tokenize.STRING:
            expected.update(range(token.start[0] + 1, token.end[0] + 1))
    file = SourceFile("job.py", AWKWARD)
    assert {line for line in range(1, 30) if file.begins_in_string(line)} == expected == {2, 3, 26}


def test_the_nodes_around_a_line_come_outermost_first():
    file = SourceFile("job.py", AWKWARD)
    function, loop = file.nodes_at(13, (cst.FunctionDef, cst.For))
    assert function is file.function_at(8) and function in file.ancestors(loop)
    assert loop.target.value == "item"


@pytest.mark.parametrize(
    "bad", ["%time x", "x = " + "(" * 5000 + ")" * 5000, "x = " + "1 + " * 2500 + "1"], ids=len
)
def test_a_statement_that_cannot_be_parsed_does_not_hide_the_others(bad):
    file = SourceFile("job.py", f"before = 1\n{bad}\nafter = 2\n")
    assert [file.first_line(statement) for statement in file.statements()] == [1, 3]
