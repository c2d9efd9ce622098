"""Finds what a finding is about in the source: its line, its container and what that gets."""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import libcst as cst

from tfleak.patches.candidate import Problem
from tfleak.patches.program import Program
from tfleak.report.fixes import Site
from tfleak.source import callers, index
from tfleak.source.document import CannotEdit, Document
from tfleak.source.flow import Flow, function_name, method_called_on
from tfleak.source.origins import Held, Holder, Layer, origins_of
from tfleak.source.uses import Untraceable, Use, assigned_value, is_binding

N = TypeVar("N", bound=cst.CSTNode)

# Freeing an object earlier or later can matter to a program that has one of these.
_WATCHES_LIFETIMES = re.compile(
    r"\b(__del__|weakref|ctypes|cffi|mmap|SharedMemory|getrefcount|id(?=\()"
    r"|(?<!with )(?<!with tempfile\.)\w*Temporary(?:File|Directory)(?=\(| as ))\b"
)


def finding_line(problem: Problem) -> tuple[Document, int]:
    """Return the file and line that allocate a finding's memory."""
    return problem.program.locate(Site(problem.finding.file, problem.finding.line))


def find_all(program: Program, kind: type[N], word: str) -> Iterator[Use]:
    """Yield the nodes of one kind in each file that has `word` in its text."""
    for document in program.documents_mentioning(word):
        for node in document.find_all(kind):
            yield Use(document, node)


def name_in(expression: str) -> str:
    """Return the variable or attribute in a keeper's expression: "logs" for "run.logs['a'][i]"."""
    names = re.findall(r"\w+", re.sub(r"\[[^\]]*\]|\(.*\)", "", expression))
    if not names:
        raise CannotEdit("what keeps the memory has no name in the source")
    return str(names[-1])


def root_of(node: cst.CSTNode) -> cst.CSTNode:
    """Return `logs` for `logs["a"][i]` or `logs.setdefault("a", [])`, and `a.b` for itself."""
    if isinstance(node, cst.Subscript):
        return root_of(node.value)
    if isinstance(node, cst.Call) and index.called_name(node) == "setdefault":
        return root_of(node.func.value) if isinstance(node.func, cst.Attribute) else node
    return node


def container_at(program: Program, site: Site | None, expression: str) -> Use:
    """Return the expression for a keeper in the statement that adds to it, which is at `site`."""
    if site is None:
        return _container_under_another_name(program, expression)
    document, line = program.locate(site)
    nodes = document.nodes_at(line, (cst.Name, cst.Attribute, cst.Subscript, cst.Call))
    found = [Use(document, node) for node in nodes if _is_added_to(Use(document, node))]
    named = [use for use in found if index.last_name(root_of(use.node)) == name_in(expression)]
    if not named and len(found) != 1:
        place = program.location(document, line)
        raise CannotEdit(f"tfleak cannot see how {place} adds to `{expression}`")
    return (named or found)[0]


def _is_added_to(use: Use) -> bool:
    parent = use.parent
    if isinstance(parent, cst.AugAssign):
        return parent.target is use.node
    if isinstance(parent, cst.Subscript):
        return is_binding(use.at(parent))
    return index.called_name(method_called_on(use)) in ("append", "extend")


def _container_under_another_name(program: Program, expression: str) -> Use:
    """Follow a keeper to the code that adds to it, such as a helper that it is passed to."""
    name = name_in(expression)
    subscripts = re.findall(r"\[([^\]]*)\]", expression.rpartition(name)[2])
    keys = [key[1:-1] if key.startswith(("'", '"')) else None for key in subscripts]
    layers = tuple(Layer(Holder.UNKNOWN, key) for key in keys)
    starts = []
    for use in find_all(program, cst.Name, name):
        if use.code == name:
            target = use.at(use.parent) if isinstance(use.parent, cst.Attribute) else use
            if index.last_name(target.node) == name and assigned_value(target):
                starts.append(Held(target, layers))
    for end in Flow(program, starts).ends:
        if not end.layers and _is_added_to(end.use):
            return end.use
    raise CannotEdit(f"tfleak cannot find the code that adds to `{expression}`")


def reaches(flow: Flow, program: Program, site: Site | None, expression: str) -> bool:
    """Return whether a value gets into a keeper, which the line at `site` adds to, if known."""
    if _reaches_directly(flow, program, site, expression):
        return True
    # The keeper may have objects that have the value as an attribute.
    owners: list[Held] = []
    for held in flow.reached:
        use = held.use
        if isinstance(use.node, cst.Attribute) and is_binding(use):
            cls = use.document.enclosing(use.node, cst.ClassDef)
            if cls and index.last_name(use.node.value) == "self":
                owners += map(Held, callers.callers_of(program, use.at(cls)).calls)
            else:
                owners.append(Held(use.at(use.node.value)))
                owners += origins_of(program, use.at(use.node.value))
    return bool(owners) and _reaches_directly(Flow(program, owners), program, site, expression)


def _reaches_directly(flow: Flow, program: Program, site: Site | None, expression: str) -> bool:
    name = name_in(expression)
    if any(index.last_name(held.use.node) == name for held in flow.reached):
        return True
    if site is None:
        return False
    document, line = program.locate(site)
    return any(
        held.layers and held.use.document is document and held.use.line == line
        for held in flow.reached
    )


def doubt_from(check: Callable[[], str | None]) -> str | None:
    """Return the clause that a check gives, or the reason why the check could not be made."""
    try:
        return check()
    except Untraceable as error:
        return str(error)


def why_lifetimes_matter(program: Program) -> str | None:
    """Return a clause on why the program may notice when an object is freed, if it may."""
    for text in program.texts.values():
        if found := _WATCHES_LIFETIMES.search(text):
            return f"the program uses `{found[1]}`, so it may notice when an object is freed"
    return None


def is_set_to_empty(use: Use) -> bool:
    """Return whether a mention sets its variable to a new list or dict that has no items."""
    value = assigned_value(use)
    if value is None or (isinstance(use.parent, cst.AssignTarget) and _has_several_targets(use)):
        return False
    return is_empty_container(use.at(value))


def _has_several_targets(use: Use) -> bool:
    statement = use.document.enclosing(use.node, cst.Assign)
    return statement is not None and len(statement.targets) > 1


def is_empty_container(value: Use) -> bool:
    node = value.node
    if isinstance(node, (cst.List, cst.Dict)):
        return not node.elements
    if not isinstance(node, cst.Call):
        return False
    name = function_name(value)
    if name == "dataclasses.field":
        return index.last_name(index.keyword_argument(node, "default_factory")) in ("list", "dict")
    if name == "collections.defaultdict":
        return [index.last_name(argument.value) for argument in node.args] == ["list"]
    return (
        name in ("list", "dict", "collections.OrderedDict", "collections.deque") and not node.args
    )
