"""Drops the traceback of an exception that is stored. Its type and its text stay the same."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from tfleak.patches.candidate import Candidate
from tfleak.patches.program import Program
from tfleak.patches.python import keepers
from tfleak.report.fixes import WrapExpression
from tfleak.source import callers, index, statements
from tfleak.source.document import CannotEdit, Document
from tfleak.source.flow import (
    Flow,
    call_that_takes,
    function_name,
    is_only_tested,
    method_called_on,
)
from tfleak.source.origins import Held, Holder, Layer, literal_key
from tfleak.source.uses import Use, is_binding, is_variable, where

_SHOW_ONLY_TEXT = ("str", "repr", "print", "format", "type", "isinstance", "bool", "sys.exit")
_METHODS_THAT_SHOW_TEXT = ("format", "debug", "info", "warning", "warn", "error", "critical")
_LOG_CURRENT_EXCEPTION = ("exception", "capture_exception", "print_exception", "log_exception")
_LINKS_TO_FRAMES = ("__traceback__", "__context__", "__cause__")


@dataclass(frozen=True)
class _Store:
    """An expression in an `except` clause that gives its exception, on the way to the keeper."""

    use: Use
    handler: cst.ExceptHandler
    is_triple: bool = False  # It is the whole result of `sys.exc_info()`.


def drop_tracebacks(program: Program, fix: WrapExpression) -> Iterator[Candidate]:
    """Yield an edit that clears the traceback, and one that also cuts off earlier exceptions."""
    stores = list(_stores(program, fix))
    if not stores:
        raise CannotEdit(f"tfleak cannot find the `except` clause that fills `{fix.destination}`")
    doubt = keepers.doubt_from(lambda: _why_traceback_matters(program, stores))
    places = " and ".join(dict.fromkeys(where(program, store.use) for store in stores))
    options = [True, False] if _raises_while_handling(program) else [False, True]
    for cuts_chain in options:
        texts = {}
        for document in dict.fromkeys(store.use.document for store in stores):
            own = [store for store in stores if store.use.document is document]
            texts[document.path] = _edit(document, own, cuts_chain)
        if all(text == program.texts[path] for path, text in texts.items()):
            continue
        what = "the traceback and the causes" if cuts_chain else "the traceback"
        summary = f"Drop {what} of the exception that is stored at {places}."
        yield dropped_traceback(summary, texts, doubt)


def dropped_traceback(summary: str, texts: dict[str, str], doubt: str | None) -> Candidate:
    """Return the candidate for such an edit. `doubt` is a clause on why it is not safe."""
    if doubt:
        risk = f"The exception no longer says where it came from, and {doubt}."
        return Candidate(summary=summary, texts=texts, risk=risk)
    argument = "The stored exception is never raised again, and no code reads its frames."
    return Candidate(summary=summary, texts=texts, argument=argument)


def _stores(program: Program, fix: WrapExpression) -> Iterator[_Store]:
    assert fix.destination
    for handler in keepers.find_all(program, cst.ExceptHandler, "except"):
        for store in _mentions(handler):
            if keepers.reaches(Flow(program, [_start(store)]), program, fix.site, fix.destination):
                yield store


def _mentions(handler: Use) -> Iterator[_Store]:
    """Yield the expressions in an `except` clause that give its exception."""
    clause = handler.node
    assert isinstance(clause, cst.ExceptHandler)
    name = index.last_name(clause.name.name) if clause.name else None
    for node in index.walk(clause.body, skip=(cst.ExceptHandler, cst.FunctionDef, cst.Lambda)):
        use = handler.at(node)
        if isinstance(node, cst.Name) and node.value == name:
            if is_variable(use) and not is_binding(use):
                yield _Store(use, clause)
        elif isinstance(node, cst.Call) and function_name(use) == "sys.exception":
            yield _Store(use, clause)
        elif isinstance(node, cst.Call) and function_name(use) == "sys.exc_info":
            if not isinstance(use.parent, cst.Subscript):
                yield _Store(use, clause, is_triple=True)
            elif literal_key(use.parent) == 1:
                yield _Store(use.at(use.parent), clause)


def _start(store: _Store, position: int = 1) -> Held:
    """Return the exception, or with `position` another member of the triple."""
    call = method_called_on(store.use)
    if call and _is_cleared(store.use):
        return Held(store.use.at(call))
    return Held(store.use, (Layer(Holder.SEQUENCE, position),) if store.is_triple else ())


def _is_cleared(use: Use) -> bool:
    return isinstance(use.parent, cst.Attribute) and use.parent.attr.value == "with_traceback"


def _raises_while_handling(program: Program) -> bool:
    """Return whether the program makes an exception that has an earlier one as its context."""
    return any(
        isinstance(use.node, cst.Raise)
        and use.node.exc is not None
        and use.document.enclosing(use.node, cst.ExceptHandler) is not None
        for use in keepers.find_all(program, cst.Raise, "raise")
    )


def _edit(document: Document, stores: list[_Store], cuts_chain: bool) -> str:
    text = document.text
    # Each edit is below those that are still to be made, so their positions stay valid.
    for store in sorted(stores, key=lambda store: _start_of(store.use), reverse=True):
        current = Document(document.path, text)
        kind = type(store.use.node)
        [node] = [
            node
            for node in current.nodes_at(store.use.line, kind)
            if current.position(node) == document.position(store.use.node)
        ]
        text = _edit_one(Use(current, node), store, cuts_chain)
    return text


def _start_of(use: Use) -> tuple[int, int]:
    start = use.document.position(use.node).start
    return start.line, start.column


def _edit_one(use: Use, store: _Store, cuts_chain: bool) -> str:
    document, node = use.document, use.node
    assert isinstance(node, cst.BaseExpression)
    error = document.code(node.with_changes(lpar=[], rpar=[]))
    if store.handler.name:
        error = document.code(store.handler.name.name)
    elif store.is_triple:
        error += "[1]"
    cleared = cst.parse_expression(f"{error}.with_traceback(None)")
    if store.is_triple:
        cleared = cst.parse_expression(f"(type({error}), {error}.with_traceback(None), None)")
    elif node.lpar:
        cleared = cleared.with_changes(lpar=node.lpar, rpar=node.rpar)
    text = document.text if _is_cleared(use) else document.edited({node: cleared})

    cut = f"{error}.__cause__ = {error}.__context__ = None"
    statement = statements.statement_of(document, node)
    if not cuts_chain or cut in document.code(store.handler):
        return text
    start = document.position(statement).start
    document = Document(document.path, text)
    [statement] = [
        found
        for found in document.nodes_at(start.line, type(statement))
        if document.position(found).start == start
    ]
    return document.edited(statements.insert_before(document, statement, cut))


def why_frames_are_needed(program: Program, flow: Flow) -> str | None:
    """Return a clause if an exception goes to code that may need more than its type and text."""
    for use in keepers.find_all(program, cst.Name, "self.__"):  # as in an exception's `__str__`
        attribute = use.parent
        if use.code == "self" and index.last_name(attribute) in _LINKS_TO_FRAMES:
            return f"{where(program, use)} may read its traceback"
    for end in flow.ends:
        if not _needs_no_frames(program, end):
            return f"{where(program, end.use)} may raise it or read its traceback"
    return None


def _why_traceback_matters(program: Program, stores: list[_Store]) -> str | None:
    for store in stores:
        if reason := why_frames_are_needed(program, Flow(program, [_start(store)])):
            return reason
        if store.is_triple:
            for end in Flow(program, [_start(store, position=2)]).ends:
                return f"{where(program, end.use)} may read its traceback"
        if reader := _reader_in_handler(program, store):
            return f"{where(program, reader)} may raise it or read its traceback"
    return None


def _needs_no_frames(program: Program, end: Held) -> bool:
    use, parent = end.use, end.use.parent
    method = method_called_on(use)
    taker = use.at(method) if method else call_that_takes(use)
    if taker and callers.callees_of(program, taker):
        return False  # The flow could not follow it into the user's code.
    if is_only_tested(use) or isinstance(parent, (cst.FormattedStringExpression, cst.Expr)):
        return True
    if isinstance(parent, cst.BinaryOperation):
        return isinstance(parent.operator, cst.Modulo) and isinstance(parent.left, cst.BaseString)
    if isinstance(parent, cst.Attribute):
        is_set = is_binding(use.at(parent))
        return not end.layers and (
            is_set or parent.attr.value not in (*_LINKS_TO_FRAMES, "with_traceback")
        )
    call = call_that_takes(use)
    if call is None or not isinstance(call.node, cst.Call):
        return False
    assert isinstance(parent, cst.Arg)
    if function_name(call) in ("sorted", "max", "min"):  # The flow follows what these return.
        return index.keyword_argument(call.node, "key") is None and len(call.node.args) == 1
    if function_name(call) == "map":
        return index.last_name(call.node.args[0].value) in _SHOW_ONLY_TEXT
    if function_name(call) in _SHOW_ONLY_TEXT:
        return True
    is_trace = index.last_name(parent.keyword) in ("exc_info", "extra")
    return index.called_name(call.node) in _METHODS_THAT_SHOW_TEXT and not is_trace


def _reader_in_handler(program: Program, store: _Store) -> Use | None:
    """Return code that may use the exception's frames while it is still being handled."""
    document = store.use.document
    statement = statements.statement_of(document, store.use.node)
    later = [
        store.use.at(node)
        for node in index.walk(store.handler.body)
        if _start_of(store.use.at(node)) >= _start_of(store.use.at(statement))
    ]
    if any(isinstance(outer, (cst.For, cst.While)) for outer in _within_handler(store)):
        later = [store.use.at(node) for node in index.walk(store.handler.body)]
    # Another mention of the exception is the same object, and may keep it somewhere else.
    for other in _mentions(store.use.at(store.handler)):
        if other.use != store.use:
            for position in (1, 2):
                for end in Flow(program, [_start(other, position)]).ends:
                    is_done = store.handler in end.use.document.ancestors(end.use.node)
                    if not _needs_no_frames(program, end) and (end.use in later or not is_done):
                        return end.use
    for use in later:  # It grows while it is read.
        if use.node is not store.use.node and _uses_current_exception(use, store):
            return use
        if isinstance(use.node, cst.Call):
            for callee in callers.callees_of(program, use):
                if callee not in later:
                    later += [callee.at(node) for node in index.walk(callee.node)]
    return None


def _within_handler(store: _Store) -> list[cst.CSTNode]:
    ancestors = list(store.use.document.ancestors(store.use.node))
    return ancestors[: ancestors.index(store.handler)]


def _uses_current_exception(use: Use, store: _Store) -> bool:
    node = use.node
    if isinstance(node, cst.Raise):
        return True  # Even a new exception prints this one's traceback, as its context.
    if not isinstance(node, cst.Call):
        return False
    name = function_name(use) or ""
    if name in ("sys.exc_info", "sys.exception"):
        is_mention = store.handler in use.document.ancestors(node)
        return not is_mention or (isinstance(use.parent, cst.Subscript) and _may_be_frames(use))
    is_logged = index.keyword_argument(node, "exc_info") or (
        index.called_name(node) in _LOG_CURRENT_EXCEPTION
    )
    return name.startswith(("traceback.", "inspect.", "pdb.")) or bool(is_logged)


def _may_be_frames(exc_info: Use) -> bool:
    assert isinstance(exc_info.parent, cst.Subscript)
    return literal_key(exc_info.parent) not in (0, 1)
