"""Bounds a `functools` cache, so that an evicted result is computed again when it is needed."""

import libcst as cst

from tfleak.patches.candidate import Candidate, Problem
from tfleak.patches.program import Program
from tfleak.patches.python import keepers
from tfleak.report.fixes import BoundCache
from tfleak.source import callers, definitions, edits, imports, index, statements, writes
from tfleak.source.document import CannotEdit, Document
from tfleak.source.origins import Held, origins_of, returned_values
from tfleak.source.purity import why_impure
from tfleak.source.uses import (
    Use,
    assigned_value,
    is_binding,
    is_variable,
    uses_of,
    where,
)

_CACHE, _LRU_CACHE = "functools.cache", "functools.lru_cache"


def bounded_cache(name: str, size: int, texts: dict[str, str], doubt: str | None) -> Candidate:
    """Return the candidate for a cache of any kind. `doubt` is a clause on why it is not safe."""
    summary = f"Limit the cache of `{name}` to {size:,} {'item' if size == 1 else 'items'}."
    if doubt:
        risk = f"A result may be computed again, and {doubt}."
        return Candidate(summary=summary, texts=texts, risk=risk)
    argument = "A result depends only on its key, and no code changes it or tests its identity."
    return Candidate(summary=summary, texts=texts, argument=argument)


def bound_decorator(problem: Problem, fix: BoundCache) -> Candidate:
    program = problem.program
    name = keepers.name_in(fix.function)
    if wrapped := _bound_wrapper(program, name, fix.maxsize):
        return wrapped
    function, decorator = _cached_function(problem, name)
    assert isinstance(function.node, cst.FunctionDef)
    text = _with_maxsize(function.document, decorator, fix.maxsize)
    doubt = keepers.doubt_from(lambda: _why_function_needs_cache(program, function))
    return bounded_cache(
        function.node.name.value, fix.maxsize, {function.document.path: text}, doubt
    )


def _bound_wrapper(program: Program, name: str, maxsize: int) -> Candidate | None:
    """Return the edit for `name = functools.cache(function)`, or None if there is no such line."""
    found = []
    for statement in keepers.find_all(program, cst.Assign, name):
        assert isinstance(statement.node, cst.Assign)
        target, value = statement.node.targets[0].target, statement.node.value
        is_named = len(statement.node.targets) == 1 and index.last_name(target) == name
        if not (is_named and isinstance(value, cst.Call) and value.args):
            continue
        if _is_unbounded(statement.at(value.func)):
            found.append((statement.at(target), value))
    if len(found) != 1:
        return None
    [(wrapper, call)] = found
    text = _with_maxsize(wrapper.document, call.func, maxsize)
    doubt = keepers.doubt_from(lambda: _why_wrapper_needs_cache(program, wrapper))
    return bounded_cache(name, maxsize, {wrapper.document.path: text}, doubt)


def _why_wrapper_needs_cache(program: Program, wrapper: Use) -> str | None:
    call = assigned_value(wrapper)
    assert isinstance(call, cst.Call)
    found = definitions.resolve(program, wrapper.document, call.args[0].value)
    function = Use(found.document, found.node) if found else None
    if not (function and isinstance(function.node, cst.FunctionDef)) or function.node.decorators:
        return f"tfleak cannot see what {where(program, wrapper)} caches"
    results = []
    for use in uses_of(program, wrapper):
        if isinstance(use.parent, cst.Call) and use.parent.func is use.node:
            results.append(use.at(use.parent))
        elif not is_binding(use) and index.last_name(use.parent) != "cache_clear":
            return f"{where(program, use)} does more than call it"
    return (
        why_impure(program, function)
        or why_result_is_used_up(program, returned_values(function))
        or why_result_is_shared(program, results)
    )


def _cached_function(problem: Problem, name: str) -> tuple[Use, cst.BaseExpression]:
    """Return the `def` with this name that has an unbounded cache, and that decorator."""
    found = []
    for function in keepers.find_all(problem.program, cst.FunctionDef, name):
        assert isinstance(function.node, cst.FunctionDef)
        for decorator in function.node.decorators:
            expression = decorator.decorator
            if function.node.name.value == name and _is_unbounded(function.at(expression)):
                found.append((function, expression))
    if len(found) > 1:
        document, line = keepers.finding_line(problem)
        found = [pair for pair in found if pair[0].node in document.nodes_at(line, cst.FunctionDef)]
    if len(found) != 1:
        raise CannotEdit(f"tfleak cannot find the decorator that caches `{name}`")
    return found[0]


def _is_unbounded(decorator: Use) -> bool:
    names = decorator.document.imported_names(decorator.node)
    return _CACHE in names or (_LRU_CACHE in names and isinstance(decorator.node, cst.Call))


def _with_maxsize(document: Document, decorator: cst.BaseExpression, maxsize: int) -> str:
    if isinstance(decorator, cst.Call):
        bounded = edits.with_argument(decorator, "maxsize", 0, str(maxsize))
        return document.edited({decorator: bounded})
    replacements: statements.Replacements = {}
    name = imports.name_or_import(document, "functools", "lru_cache", decorator)
    alias = _only_import_of(Use(document, decorator))
    if alias and edits.unused_name(document, ["lru_cache"]) == "lru_cache":
        replacements[alias] = alias.with_changes(name=cst.Name("lru_cache"), asname=None)
        name = imports.ImportedName("lru_cache")
    elif alias and not name.missing_import:
        return _without_alias(document, alias, decorator, f"{name.text}(maxsize={maxsize})")
    replacements[decorator] = cst.parse_expression(f"{name.text}(maxsize={maxsize})")
    return name.imported_into(document.path, document.edited(replacements))


def _only_import_of(decorator: Use) -> cst.ImportAlias | None:
    """Return the `cache` in `from functools import cache`, if only this decorator needs it."""
    if not isinstance(decorator.node, cst.Name):
        return None
    document = decorator.document
    others = [
        node
        for node in document.find_all(cst.Name)
        if node.value == decorator.node.value and node is not decorator.node
    ]
    variables = [node for node in others if is_variable(decorator.at(node))]
    return document.enclosing(variables[0], cst.ImportAlias) if len(variables) == 1 else None


def _without_alias(
    document: Document, alias: cst.ImportAlias, decorator: cst.CSTNode, new_decorator: str
) -> str:
    """Replace the decorator, and drop its import if that is one of several on a single line."""
    replacements: statements.Replacements = {decorator: cst.parse_expression(new_decorator)}
    statement = document.parent(alias)
    assert isinstance(statement, cst.ImportFrom) and not isinstance(statement.names, cst.ImportStar)
    kept = [other for other in statement.names if other is not alias]
    if kept and "\n" not in document.code(statement):
        kept[-1] = kept[-1].with_changes(comma=cst.MaybeSentinel.DEFAULT)
        replacements[statement] = statement.with_changes(names=kept)
    return document.edited(replacements)


def _why_function_needs_cache(program: Program, function: Use) -> str | None:
    assert isinstance(function.node, cst.FunctionDef)
    name = function.node.name
    for use in uses_of(program, function.at(name)):
        if isinstance(use.parent, cst.Attribute) and use.parent.attr.value != "cache_clear":
            return f"{where(program, use)} reads `{use.parent.attr.value}`"
    if reason := why_impure(program, function):
        return reason
    found = callers.callers_of(program, function)
    if not found.is_complete:
        return f"tfleak cannot see every call of `{name.value}`"
    return why_result_is_used_up(program, found.calls) or why_result_is_shared(program, found.calls)


def why_result_is_used_up(program: Program, results: list[Use]) -> str | None:
    for result in results:
        for origin in origins_of(program, result):
            if not origin.layers and writes.is_iterator(origin.use):
                return f"{where(program, origin.use)} makes an iterator, which is read only once"
    return None


def why_result_is_shared(program: Program, results: list[Use]) -> str | None:
    for write in writes.possible_writes(program, map(Held, results)):
        return f"{where(program, write)} may change a result, or test its identity"
    return None
