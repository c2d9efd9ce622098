"""Bounds a cache that is written by hand, as a dict."""

import re

import libcst as cst

from tfleak.patches.candidate import Candidate
from tfleak.patches.program import Program
from tfleak.patches.python import caches, keepers, owners
from tfleak.report.fixes import KeepFewerItems
from tfleak.source import callers, index, statements
from tfleak.source.flow import method_called_on
from tfleak.source.origins import returned_values
from tfleak.source.purity import why_impure
from tfleak.source.uses import Use, assigned_value, bindings_of, is_binding, uses_of, where

_MAY_USE_THREADS = re.compile(
    r"Thread|(?<!config\.)threading|_thread\b|concurrent|multiprocessing|workers|joblib"
    r"|py_func|numpy_function|flask|fastapi"
)
_JUMPS = (cst.Return, cst.Break, cst.Continue)


def bound_dict(program: Program, fix: KeepFewerItems) -> Candidate | None:
    """Return an edit that evicts the oldest entry, or None if the container is not a cache.

    It is one if the same function also tests for the key, with `in`, `get` or `try`.
    """
    cache = keepers.container_at(program, fix.site, fix.container)
    target = cache.parent
    if not isinstance(target, cst.Subscript) or not isinstance(
        cache.node, cst.Name | cst.Attribute
    ):
        return None
    key = _key_of(cache)
    function = cache.document.enclosing(target, cst.FunctionDef)
    nearby = [
        cache.at(node)
        for node in index.walk(function or cache.document.module)
        if index.is_same(node, cache.node)
    ]
    if key is None or not any(index.is_same(_key_of(use), key) for use in filter(_is_test, nearby)):
        return None

    name = cache.code
    evict = f"if len({name}) >= {fix.cache_size}:\n    del {name}[next(iter({name}))]"
    statement = statements.statement_of(cache.document, target)
    text = cache.document.edited(statements.insert_before(cache.document, statement, evict))
    doubt = keepers.doubt_from(lambda: _why_dict_is_needed(program, cache, key))
    return caches.bounded_cache(name, fix.cache_size, {cache.document.path: text}, doubt)


def _is_test(cache: Use) -> bool:
    """Return whether a mention can find out that a key is missing, and go on."""
    if not isinstance(cache.parent, cst.Subscript):
        return True
    attempt = cache.document.enclosing(cache.node, cst.Try)
    if attempt is None or attempt.body not in cache.document.ancestors(cache.node):
        return False
    return [index.last_name(handler.type) for handler in attempt.handlers] == ["KeyError"]


def _key_of(cache: Use) -> cst.CSTNode | None:
    """Return `key` for the `cache` in `cache[key]`, `key in cache` or `cache.get(key)`."""
    parent = cache.parent
    if isinstance(parent, cst.Subscript):
        if len(parent.slice) > 1:
            parts = [part.slice for part in parent.slice]
            values = [part.value for part in parts if isinstance(part, cst.Index)]
            return cst.Tuple([cst.Element(value) for value in values])
        return index.subscript_index(parent)
    if isinstance(parent, cst.ComparisonTarget) and isinstance(parent.operator, cst.In | cst.NotIn):
        comparison = cache.document.parent(parent)
        return comparison.left if isinstance(comparison, cst.Comparison) else None
    call = method_called_on(cache)
    return call.args[0].value if call and index.called_name(call) == "get" and call.args else None


def _why_dict_is_needed(program: Program, cache: Use, key: cst.CSTNode) -> str | None:
    if any(_MAY_USE_THREADS.search(text) for text in program.texts.values()):
        return "another thread may evict it between a test and a read"
    mentions = [use for use in uses_of(program, cache) if not keepers.is_set_to_empty(use)]
    guard = _guard_of(cache)
    function = cache.document.enclosing(cache.node, cst.FunctionDef)
    for use in mentions:
        is_other_store = use != cache and use.parent and is_binding(use.at(use.parent))
        if is_other_store or not index.is_same(_key_of(use), key) or not _is_near(use, cache):
            return f"{where(program, use)} may need an older entry"
    inputs = _key_variables(program, cache.at(key), mentions)
    if inputs is None:
        return f"the key at {where(program, cache)} may not stand for one result"
    if function and _may_run_again(program, cache.at(function), mentions):
        return f"`{function.name.value}` may evict an entry that it is about to read"
    if all(isinstance(use.node, cst.Attribute) for use in bindings_of(program, cache)):
        inputs.add("self")  # Each instance has a cache of its own.
    if isinstance(cache.node, cst.Attribute) and (exposed := owners.why_exposed(program, cache)):
        return exposed

    lookups = list(filter(None, map(method_called_on, mentions)))
    ignored = {*lookups, *(node for use in mentions for node in index.walk(use.node))}
    if guard:
        reason = why_impure(program, cache.at(guard.body), inputs, ignored)
    else:
        assert function
        reason = _why_not_memoized(cache.at(function), cache, inputs, mentions)
        reason = reason or why_impure(program, cache.at(function), ignored=ignored)
    results = [use.at(use.parent) for use in mentions if isinstance(use.parent, cst.Subscript)]
    results = [use for use in results if not is_binding(use)] + list(map(cache.at, lookups))
    stored = assigned_value(cache.at(cache.parent or cache.node))
    if stored is None:
        return f"{where(program, cache)} does more than store a result"
    reason = reason or caches.why_result_is_used_up(program, [cache.at(stored)])
    return reason or caches.why_result_is_shared(program, results)


def _guard_of(cache: Use) -> cst.If | None:
    """Return the `if key not in cache:` that a store is directly in, if it skips no other code."""
    guard = cache.document.enclosing(cache.node, cst.BaseCompoundStatement)
    if not isinstance(guard, cst.If) or guard.orelse or not isinstance(guard.test, cst.Comparison):
        return None
    if index.find_all(guard.body, _JUMPS):
        return None
    test, *others = guard.test.comparisons
    is_miss = isinstance(test.operator, cst.NotIn) and index.is_same(test.comparator, cache.node)
    return guard if is_miss and not others else None


def _is_near(use: Use, cache: Use) -> bool:
    """Return whether a mention is a part of the same lookup as the store."""
    document, guard = cache.document, _guard_of(cache)
    if not index.is_same(use.node, cache.node) or use.document is not document:
        return False
    function = document.enclosing(cache.node, cst.FunctionDef)
    if document.enclosing(use.node, (cst.FunctionDef, cst.Lambda)) is not function:
        return False
    if guard is None:
        return function is not None
    if not isinstance(use.parent, cst.Subscript):
        return document.parent(use.parent or use.node) is guard.test
    block = statements.siblings(document, guard)
    return any(outer in block[block.index(guard) :] for outer in document.ancestors(use.node))


def _key_variables(program: Program, key: Use, mentions: list[Use]) -> set[str] | None:
    """Return the variables that are equal whenever the key is, or None if that is not known."""
    first_line, last_line = min(use.line for use in mentions), max(use.line for use in mentions)
    parts = [key.node]
    if isinstance(key.node, cst.Name):
        bindings = bindings_of(program, key)
        value = assigned_value(bindings[0]) if len(bindings) == 1 else None
        if isinstance(value, cst.Tuple) and all(map(_is_name, value.elements)):
            parts += [element.value for element in value.elements]
            first_line = bindings[0].line + 1
    elif isinstance(key.node, cst.Tuple) and all(map(_is_name, key.node.elements)):
        parts = [element.value for element in key.node.elements]
    else:
        return None
    for part in parts:
        if any(first_line <= use.line <= last_line for use in bindings_of(program, key.at(part))):
            return None
    return {index.last_name(part) or "" for part in parts}


def _is_name(element: cst.BaseElement) -> bool:
    return isinstance(element, cst.Element) and isinstance(element.value, cst.Name)


def _may_run_again(program: Program, function: Use, mentions: list[Use]) -> bool:
    """Return whether a function may be entered again between a test and the last read."""
    first_line, last_line = min(use.line for use in mentions), max(use.line for use in mentions)
    code = [function.at(node) for node in index.walk(function.node)]
    code = [use for use in code if first_line <= use.line <= last_line]
    for use in code:  # It grows while it is read.
        if isinstance(use.node, (cst.Yield, cst.Await)) and use.line < last_line:
            return True
        if isinstance(use.node, cst.Call):
            for callee in callers.callees_of(program, use):
                if callee == function:
                    return True
                if callee not in code:
                    code += map(callee.at, index.walk(callee.node))
    return False


def _why_not_memoized(
    function: Use, cache: Use, inputs: set[str], mentions: list[Use]
) -> str | None:
    """Return a clause unless a function returns the entry, whether it has found it or made it."""
    assert isinstance(function.node, cst.FunctionDef) and cache.parent
    name = function.node.name.value
    parameters = [found.name.value for found in index.find_all(function.node.params, cst.Param)]
    if not inputs.issuperset(parameters):
        return f"the key does not have all the arguments of `{name}`"
    store = statements.statement_of(cache.document, cache.node)
    differs = f"`{name}` may return something else when it finds the key"
    if not isinstance(store, cst.Assign):
        return differs
    names = [store.value, *(each.target for each in store.targets)]
    entries = [node for node in names if isinstance(node, (cst.Name, cst.Subscript))]
    returned = returned_values(function)
    if not returned or index.find_all(function.node, cst.Return)[len(returned) :]:
        return differs
    for value in returned:
        if not any(index.is_same(value.node, entry) for entry in entries):
            return differs
    for node in index.find_all(function.node.body, cst.Name):
        use = function.at(node)
        is_entry = any(index.is_same(node, entry) for entry in entries)
        if is_entry and is_binding(use) and use.line > function.at(store).line:
            return differs
    tests = list(filter(_is_test, mentions))
    if len(tests) != 1 or not _only_returns_if_found(tests[0], cache):
        return differs
    return None if _always_returns(function.node.body) else differs


def _always_returns(block: cst.BaseSuite) -> bool:
    last = index.flatten(block)[-1]
    if isinstance(last, cst.Try) and not last.orelse and not last.finalbody:
        return all(map(_always_returns, [last.body, *(each.body for each in last.handlers)]))
    if isinstance(last, cst.If) and isinstance(last.orelse, cst.Else):
        return _always_returns(last.body) and _always_returns(last.orelse.body)
    return isinstance(last, cst.Return)


def _only_returns_if_found(test: Use, cache: Use) -> bool:
    """Return whether all that a function does once it has found its key is to return the entry."""
    steps = _steps_if_found(test)
    if not steps:
        return False
    first, *others = steps
    if isinstance(first, cst.Assign) and others and index.is_same(first.value, cache.parent):
        return isinstance(others[0], cst.Return)
    return isinstance(first, cst.Return)


def _steps_if_found(test: Use) -> list[cst.CSTNode] | None:
    """Return the statements that run if a test finds its key, or None for an unknown form."""
    document = test.document
    statement = statements.statement_of(document, test.node)
    if isinstance(test.parent, cst.Subscript):
        attempt = document.enclosing(test.node, cst.Try)
        return index.flatten(attempt.body) if attempt else None
    branch: cst.CSTNode | None = statement
    operator: cst.CSTNode | None = None
    if lookup := method_called_on(test):
        is_plain = isinstance(statement, cst.Assign) and statement.value is lookup
        if not is_plain or len(lookup.args) > 1:
            return None
        assert isinstance(statement, cst.Assign)
        branch = next(iter(_after(test.at(statement))), None)
        match branch:
            case cst.If(test=cst.Comparison(left, [cst.ComparisonTarget(found, cst.Name("None"))])):
                operator = found if index.is_same(left, statement.targets[0].target) else None
    elif isinstance(branch, cst.If) and isinstance(test.parent, cst.ComparisonTarget):
        operator = test.parent.operator if document.parent(test.parent) is branch.test else None
    if not isinstance(branch, cst.If) or isinstance(branch.orelse, cst.If):
        return None
    if isinstance(operator, (cst.In, cst.IsNot)):
        return index.flatten(branch.body) + _after(test.at(branch))
    if isinstance(operator, (cst.NotIn, cst.Is)):
        otherwise = index.flatten(branch.orelse.body) if branch.orelse else []
        return otherwise + _after(test.at(branch))
    return None


def _after(statement: Use) -> list[cst.CSTNode]:
    block = statements.siblings(statement.document, statement.node)
    return block[block.index(statement.node) + 1 :]
