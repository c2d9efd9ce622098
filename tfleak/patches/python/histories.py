"""Trims a list of which only the end is read, and stops filling a container that is never read."""

import libcst as cst

from tfleak.patches.candidate import Candidate
from tfleak.patches.program import Program
from tfleak.patches.python import keepers, owners, windows
from tfleak.report.fixes import KeepFewerItems
from tfleak.source import callers, index, statements
from tfleak.source.document import CannotEdit, Document
from tfleak.source.flow import (
    Flow,
    call_that_takes,
    function_name,
    method_called_on,
)
from tfleak.source.origins import Held, origins_of
from tfleak.source.uses import Use, bindings_of, is_binding, scope_that_owns, where

_CONVERSIONS = ("numpy", "copy", "float", "int")


def keep_what_is_read(program: Program, fix: KeepFewerItems) -> Candidate:
    container = keepers.container_at(program, fix.site, fix.container)
    name = container.code
    origins = _made_at(program, container)
    flow = Flow(program, origins)
    needs: list[windows.Need] = []
    doubt = None
    for end in flow.ends:
        if not end.layers and _is_item_set(end.use):
            continue
        found = None if end.layers else windows.needs_of(end.use)
        length = call_that_takes(end.use)
        if found is None and length and function_name(length) == "len" and not end.layers:
            doubt = f"{where(program, end.use)} gets a smaller length"
            found = [windows.Need(end.use, None, 1)]
        if found is None:
            raise CannotEdit(f"{where(program, end.use)} may read any item of `{name}`")
        needs += found
    doubt = doubt or keepers.doubt_from(lambda: _why_items_matter(program, fix, flow))

    text = None if needs else _without_store(program, container, flow)
    summary = f"Stop adding to `{name}` at {where(program, container)}."
    argument = f"No code reads `{name}`."
    if text is None:
        _check_is_plain_list(program, container, origins, flow)
        window = windows.window_at(program, container, needs)
        statement = statements.statement_of(container.document, container.node)
        trim = f"del {name}[:-{window}]"
        text = container.document.edited(
            statements.insert_after(container.document, statement, trim)
        )
        last = "item" if window == "1" else f"{window if window.isdigit() else f'`{window}`'} items"
        summary = f"Keep only the last {last} of `{name}` at {where(program, container)}."
        argument = f"No code reads more than the last {last} of `{name}`."
    texts = {container.document.path: text}
    if doubt:
        return Candidate(summary=summary, texts=texts, risk=f"Old items are dropped, and {doubt}.")
    return Candidate(summary=summary, texts=texts, argument=argument)


def _made_at(program: Program, container: Use) -> list[Held]:
    """Return the expressions that make a container. Raise CannotEdit unless all are understood."""
    origins = []
    for origin in origins_of(program, container):
        node = origin.use.node
        if isinstance(origin.use.parent, cst.AugAssign) or index.last_name(node) == "None":
            continue
        if isinstance(node, cst.BinaryOperation) and not origin.layers:
            node = node.left  # as in `[first] * 4`
        is_literal = isinstance(node, (cst.List, cst.Dict, cst.ListComp))
        if isinstance(node, cst.DictComp) and len(origin.layers) == 1:
            is_literal = isinstance(node.value, cst.List)
        elif isinstance(node, cst.ListComp) and origin.layers:
            is_literal = isinstance(node.elt, cst.List)
        if not is_literal and not keepers.is_empty_container(origin.use):
            place = where(program, origin.use)
            raise CannotEdit(f"`{container.code}` comes from {place}, and may be read elsewhere")
        origins.append(origin)
    if not origins:
        raise CannotEdit(f"tfleak cannot see where `{container.code}` is made")
    return origins


def _is_item_set(use: Use) -> bool:
    """Return whether a use is the `x` in `x[key] = value`."""
    if not isinstance(use.parent, cst.Subscript):
        return False
    return isinstance(use.document.parent(use.parent), cst.AssignTarget)


def _check_is_plain_list(program: Program, container: Use, origins: list[Held], flow: Flow) -> None:
    """Raise CannotEdit unless `del container[:-n]` can follow the statement that adds to it."""
    name = container.code
    for end in flow.ends:
        if _is_item_set(end.use):
            raise CannotEdit(f"{where(program, end.use)} sets an item of `{name}` by its key")
    if any(index.called_name(origin.use.node) == "deque" for origin in origins):
        raise CannotEdit(f"`{name}` is a deque, which cannot be sliced")
    if _store_statement(container) is None or index.find_all(container.node, cst.Call):
        raise CannotEdit(f"{where(program, container)} adds to `{name}` within an expression")


def _store_statement(container: Use) -> tuple[cst.CSTNode, list[cst.CSTNode]] | None:
    """Return the statement that does nothing but add to a container, and the values in it."""
    statement = statements.statement_of(container.document, container.node)
    call, parent = method_called_on(container), container.parent
    if call and isinstance(statement, cst.Expr) and statement.value is call:
        return statement, [argument.value for argument in call.args]
    if isinstance(statement, cst.AugAssign) and statement is parent:
        return statement, [statement.value]
    if isinstance(statement, cst.Assign) and isinstance(parent, cst.Subscript):
        key = index.subscript_index(parent)
        if key and [each.target for each in statement.targets] == [parent]:
            return statement, [key, statement.value]
    return None


def _without_store(program: Program, container: Use, flow: Flow) -> str | None:
    """Return the text without the store, or None if what it stores cannot simply be left out."""
    found = _store_statement(container)
    is_iterated = index.called_name(method_called_on(container)) == "extend"
    if found is None or is_iterated or isinstance(container.parent, cst.AugAssign):
        return None
    statement, values = found
    document = container.document
    is_dict = any(_is_item_set(end.use) for end in flow.ends)
    if is_dict and not all(map(_makes_dict, origins_of(program, container))):
        return None  # Setting an item of a list depends on its length.
    if document.enclosing(statement, cst.Try):
        return None  # The program may rely on what a conversion raises.
    if any(_has_hidden_work(program, container.at(value)) for value in values):
        return None
    work = [part for value in values for part in _work_in(value)]
    if len(work) > 1 or index.find_all(container.node, cst.Call):
        return None
    if work:
        text = document.edited({statement: cst.Expr(work[0])})
    else:
        text = statements.without_statement(document, statement)
    if _count_comments(Document(document.path, text)) < _count_comments(document):
        return None
    return _without_definition(program.with_texts({document.path: text}), container)


def _has_hidden_work(program: Program, value: Use) -> bool:
    """Return whether an expression may run the user's code, or add a key, by only reading."""
    for node in index.walk(value.node):
        if isinstance(node, cst.Attribute):
            bindings = bindings_of(program, value.at(node))
            if any(isinstance(binding.parent, cst.FunctionDef) for binding in bindings):
                return True
        elif isinstance(node, cst.Subscript):
            for word in ("defaultdict(", "__getitem__", "__missing__"):
                if any(word in text for text in program.texts.values()):
                    return True
    return False


def _count_comments(document: Document) -> int:
    return len(statements.comments_in(document.module))


def _makes_dict(origin: Held) -> bool:
    node = origin.use.node
    return isinstance(node, cst.Dict) or (index.called_name(node) or "").lower().endswith("dict")


def _work_in(node: cst.CSTNode) -> list[cst.BaseExpression]:
    """Return the outermost parts of an expression that may do more than give a value."""
    if isinstance(node, cst.Call) and index.called_name(node) in _CONVERSIONS:
        return [part for child in index.children(node) for part in _work_in(child)]
    if isinstance(node, (cst.Call, cst.BaseComp, cst.NamedExpr, cst.Await, cst.Yield)):
        return [node]
    if isinstance(node, (cst.IfExp, cst.BooleanOperation, cst.Lambda)):
        return [node] if index.find_all(node, cst.Call) else []
    return [part for child in index.children(node) for part in _work_in(child)]


def _without_definition(program: Program, container: Use) -> str:
    """Return a file's text without the assignment of a container that has no other mention."""
    document = program.document(container.document.path)
    name = index.last_name(container.node)
    if name is None:
        return document.text
    mentions = [
        use
        for use in keepers.find_all(program, cst.Name, name)
        if index.last_name(use.node) == name
    ]
    if len(mentions) != 1 or mentions[0].document is not document:
        return document.text
    statement = statements.statement_of(document, mentions[0].node)
    if not isinstance(statement, cst.Assign) or len(statement.targets) > 1:
        return document.text
    is_alone = len(statements.siblings(document, statement)) == 1
    if is_alone or not keepers.is_empty_container(Use(document, statement.value)):
        return document.text
    return statements.without_statement(document, statement)


def _why_items_matter(program: Program, fix: KeepFewerItems, flow: Flow) -> str | None:
    """Return a clause on how the items may matter though no code reads them by the list's name."""
    if not fix.has_plain_items:
        return "they may have to stay alive, as an open file or a thread does"
    for held in flow.reached:
        use = held.use
        if not is_binding(use):
            continue
        is_field = isinstance(use.node, cst.Name) and callers.class_of_method(use)
        if isinstance(use.node, cst.Attribute) or is_field:
            if reason := owners.why_exposed(program, use):
                return reason
        elif not use.document.path.endswith(".py") and _is_global(use):
            return f"a cell that you run later may read `{use.code}`"
    return keepers.why_lifetimes_matter(program)


def _is_global(use: Use) -> bool:
    scope = scope_that_owns(use)
    return scope is scope.globals
