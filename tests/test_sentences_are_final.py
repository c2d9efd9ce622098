"""English is written last: no code edits, splits, searches or compares a finished sentence.

Code that needs a fact must get it from a typed value. This check reads the source. It follows a
sentence from the fields and functions below through a function's own variables, but not into
another function. Layout, escaping, shortening and dropping exact repeats treat all text alike, and
are allowed.
"""

import ast
import re

import pytest
from support import ROOT

PACKAGES = ("analysis", "cli", "experiments", "integrations", "render", "report", "session")
# The fields that hold a sentence, or a list of them.
SENTENCE_FIELDS = {
    "batch_summary", "details", "doubt", "ending", "evidence", "fix", "flush",
    "gpu_summary", "headline", "notes", "rank_summary", "reason", "remark", "remarks", "summary",
    "text", "words",
}  # fmt: skip
WRITES_A_SENTENCE = re.compile(r"^describe_fixes$|(summary|sentence|_note)$")
STRING_METHODS = {
    "capitalize", "count", "endswith", "find", "index", "lower", "lstrip", "partition",
    "removeprefix", "removesuffix", "replace", "rpartition", "rsplit", "rstrip", "split",
    "startswith", "strip", "title", "upper",
}  # fmt: skip
REGEX_METHODS = {"findall", "finditer", "fullmatch", "match", "search", "split", "sub"}


def is_sentence(node, variables):
    """Return whether an expression is a sentence field, or is made from one."""
    match node:
        case ast.Attribute(attr=field):
            return field in SENTENCE_FIELDS
        case ast.Name(id=name):
            return name in variables
        case ast.BoolOp(values=parts) | ast.JoinedStr(values=parts) | ast.Tuple(elts=parts):
            return any(is_sentence(part, variables) for part in parts)
        case ast.FormattedValue(value=inner) | ast.Subscript(value=inner):
            return is_sentence(inner, variables)
        case ast.Call(func=ast.Name(id="str" | "list"), args=[inner]):
            return is_sentence(inner, variables)
        case ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function)):
            return WRITES_A_SENTENCE.search(function) is not None
    return False


def sentence_variables(function):
    """Return the names that a function binds to sentences, by assignment or in a loop."""
    variables = set()
    for node in ast.walk(function):
        match node:
            case ast.Assign(targets=[target], value=value):
                pass
            case ast.For(target=target, iter=value) | ast.comprehension(target=target, iter=value):
                pass
            case _:
                continue
        pairs = [(target, value)]
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            pairs = zip(target.elts, value.elts, strict=False)
        for name, source in pairs:
            if isinstance(name, ast.Name) and is_sentence(source, variables):
                variables.add(name.id)
    return variables


def inspected_by(node):
    """Return the expressions whose text this node looks into."""
    match node:
        case ast.Call(func=ast.Attribute(attr=method, value=owner), args=arguments):
            found = [owner] if method in STRING_METHODS else []
            return found + arguments if method in REGEX_METHODS else found
        case ast.Compare(ops=[ast.In() | ast.NotIn() | ast.Eq() | ast.NotEq()]):
            return [node.left, *node.comparators]
        case ast.Subscript(value=ast.Attribute(attr=field) as text) if not field.endswith("s"):
            return [] if field == "evidence" else [text]  # A list of sentences may be cut short.
    return []


def find_inspections(source):
    """Return the lines on which the source looks into a sentence."""
    lines = set()
    for function in ast.walk(ast.parse(source)):
        if isinstance(function, ast.FunctionDef):
            variables = sentence_variables(function)
            for node in ast.walk(function):
                if any(is_sentence(operand, variables) for operand in inspected_by(node)):
                    lines.add(node.lineno)
    return sorted(lines)


@pytest.mark.parametrize("package", PACKAGES)
def test_no_code_looks_into_a_sentence(package):
    paths = sorted((ROOT / "tfleak" / package).rglob("*.py"))
    assert paths
    found = [f"{path}:{line}" for path in paths for line in find_inspections(path.read_text())]
    assert found == []


@pytest.mark.parametrize(
    "body",
    [
        "return report.headline.replace(old, new)",
        "return '--max-memory' in (run.ending or '')",
        "return first.fix == second.fix",
        "return [line for line in report.details if not line.startswith('Rank')]",
        "text = finding.summary; return SIZE.search(text)",
        "return saving.text[:1]",
        "return wording.finding_summary(finding).rstrip('.')",
        "return f'{problem} {forecast.summary}'.rstrip()",
    ],
)
def test_the_check_finds_each_way_of_doing_so(body):
    assert find_inspections(f"def function():\n    {body}") == [2]
