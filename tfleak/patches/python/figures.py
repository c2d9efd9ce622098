"""Closes a figure after its last use, because pyplot keeps it until then."""

from collections.abc import Iterator

import libcst as cst

from tfleak.patches.candidate import Candidate, Problem
from tfleak.patches.program import Program
from tfleak.patches.python import keepers
from tfleak.source import callers, edits, imports, index, statements
from tfleak.source.document import CannotEdit, Document
from tfleak.source.flow import Flow, function_name
from tfleak.source.origins import Held
from tfleak.source.uses import Use, is_binding, where

_PYPLOT = "matplotlib.pyplot"
_MAKERS = ("figure", "subplots", "subplot_mosaic")
# These functions of pyplot's neither use the current figure nor list the open ones.
_STATELESS = (
    *("close", "get_cmap", "imread", "imsave", "ioff", "rc", "rc_context", "rcdefaults", "setp"),
    *("switch_backend", "Circle", "Line2D", "Normalize", "Rectangle"),
)
_NEED_OPEN_FIGURES = ("show", "pause", "ion", "draw_all", "get_fignums", "fignum_exists", "sca")
# A pandas series has these methods, and draws on the current figure with them.
_DRAWING_METHODS = {"plot", "hist", "boxplot"}


def close_figures(problem: Problem) -> Candidate:
    program = problem.program
    makers = [owner for maker in _makers(problem) for owner in _owners(program, maker)]
    texts = {}
    for document in dict.fromkeys(maker.document for maker in makers):
        replacements: statements.Replacements = {}
        own = [maker for maker in makers if maker.document is document]
        close = imports.name_or_import(document, _PYPLOT, "close", own[0].node)
        for maker in own:
            replacements.update(_close(program, maker, close.text))
        texts[document.path] = close.imported_into(document.path, document.edited(replacements))

    places = " and ".join(where(program, maker) for maker in makers)
    summary = f"Close each figure that is made at {places}, after its last use."
    if doubt := keepers.doubt_from(lambda: _why_open_figures_matter(program, makers)):
        return Candidate(summary=summary, texts=texts, risk=f"pyplot forgets it, and {doubt}.")
    argument = "Nothing shows the figure, and no later call of pyplot's draws on it."
    return Candidate(summary=summary, texts=texts, argument=argument)


def _pyplot_name(use: Use) -> str | None:
    """Return "plot" for a call of `plt.plot`, and None for anything that is not pyplot's."""
    if not isinstance(use.node, cst.Call):
        return None
    module, _, name = (function_name(use) or "").rpartition(".")
    return name if module in (_PYPLOT, "pylab") else None


def _is_maker(use: Use) -> bool:
    return _pyplot_name(use) in _MAKERS


def _calls_in(use: Use) -> list[Use]:
    return [use.at(call) for call in index.find_all(use.node, cst.Call)]


def _makers(problem: Problem) -> list[Use]:
    """Return the calls that make figures repeatedly, and that nothing in their block closes."""
    program = problem.program
    makers = []
    for call in keepers.find_all(program, cst.Call, "pyplot"):
        repeats = call.document.enclosing(call.node, (cst.For, cst.While, cst.FunctionDef))
        if _is_maker(call) and repeats:
            later = [inner for statement in _span(call) for inner in _calls_in(statement)]
            if not any(_pyplot_name(inner) == "close" for inner in later):
                makers.append(call)
    if not makers:
        raise CannotEdit("tfleak cannot find the call of `figure` or `subplots` that is left open")
    return makers


def _owners(program: Program, maker: Use) -> list[Use]:
    """Return the calls after which to close a figure: its maker, or those that are returned it."""
    last = _last_use(program, maker).node
    function = maker.document.enclosing(maker.node, cst.FunctionDef)
    if function and isinstance(last, cst.Return):
        found = callers.callers_of(program, maker.at(function))
        returns = index.find_all(function, cst.Return)
        is_returned = len(returns) == 1 and index.is_same(last.value, _figure_variable(maker))
        if is_returned and found.is_complete and all(map(_figure_variable, found.calls)):
            return found.calls or [maker]
    return [maker]


def _span(maker: Use) -> list[Use]:
    """Return the statement that makes a figure, and the rest of its block up to the next maker."""
    first = statements.statement_of(maker.document, maker.node)
    block = statements.siblings(maker.document, first)
    span = [maker.at(first)]
    for statement in map(maker.at, block[block.index(first) + 1 :]):
        is_simple = isinstance(statement.node, cst.BaseSmallStatement)
        if is_simple and any(map(_is_maker, _calls_in(statement))):
            break
        span.append(statement)
    return span


def _figure_variable(maker: Use) -> cst.BaseExpression | None:
    """Return `figure` in `figure = plt.figure()` or `figure, axes = plt.subplots()`."""
    if not isinstance(maker.parent, cst.Assign):
        return None
    target: cst.BaseExpression = maker.parent.targets[0].target
    if _is_maker(maker) and _pyplot_name(maker) != "figure":
        if not isinstance(target, (cst.Tuple, cst.List)):
            return None
        target = target.elements[0].value
    return target if index.last_name(target) not in (None, "_") else None


def _last_use(program: Program, maker: Use) -> Use:
    """Return the last statement in a maker's span that may use its figure or its axes."""
    first, *others = _span(maker)
    names = _names_set_in(first) | _DRAWING_METHODS
    last = first
    for statement in others:
        mentioned = {name.value for name in index.find_all(statement.node, cst.Name)}
        calls = _calls_run_by(program, statement)
        mentioned |= _DRAWING_METHODS & {index.called_name(call.node) or "" for call in calls}
        if names & mentioned or any(map(_uses_current_figure, calls)):
            last = statement
            if isinstance(statement.node, (cst.Assign, cst.For)):
                names |= _names_set_in(statement)
    return last


def _names_set_in(statement: Use) -> set[str]:
    targets = index.find_all(statement.node, (cst.Name, cst.Attribute))
    return {index.last_name(node) or "" for node in targets if is_binding(statement.at(node))}


def _close(program: Program, maker: Use, close: str) -> statements.Replacements:
    document = maker.document
    figure = _figure_variable(maker)
    call = f"{close}({document.code(figure) if figure else ''})"
    last = _last_use(program, maker).node
    if not isinstance(last, cst.Return):
        return statements.insert_after(document, last, call)
    if last.value is None or not index.find_all(last.value, cst.Call):
        return statements.insert_before(document, last, call)
    return _close_before_return(document, last, call)


def _close_before_return(
    document: Document, last: cst.Return, call: str
) -> statements.Replacements:
    line = document.parent(last)
    if not isinstance(line, cst.SimpleStatementLine) or len(line.body) > 1 or last.value is None:
        raise CannotEdit("the figure is last used on a line that has several statements")
    name = edits.unused_name(document, ["result"])
    kept = line.with_changes(body=[cst.Assign([cst.AssignTarget(cst.Name(name))], last.value)])
    added = map(cst.parse_statement, (call, f"return {name}"))
    return {line: cst.FlattenSentinel([kept, *added])}


def _calls_run_by(program: Program, code: Use) -> list[Use]:
    """Return the calls in some code, and those in the user's functions that it may run."""
    calls = _calls_in(code)
    entered = set()
    for call in calls:  # It grows while it is read.
        for callee in callers.callees_of(program, call):
            if callee not in entered:
                entered.add(callee)
                calls += _calls_in(callee)
    return calls


def _uses_current_figure(call: Use) -> bool:
    assert isinstance(call.node, cst.Call)
    if name := _pyplot_name(call):
        is_bare_close = name == "close" and not call.node.args
        return is_bare_close or name not in (*_STATELESS, *_MAKERS)
    if index.keyword_argument(call.node, "ax"):
        return False
    if index.called_name(call.node) == "savefig" and not index.positional_arguments(call.node):
        return not index.keyword_argument(call.node, "figure")  # as `PdfPages` has it
    for argument in call.node.args:  # as in `wandb.log({"chart": plt})`
        for mention in map(call.at, index.find_all(argument, cst.Name)):
            is_whole = not isinstance(mention.parent, cst.Attribute)
            if is_whole and _PYPLOT in call.document.imported_names(mention.node):
                return True
    return (function_name(call) or "").startswith(("seaborn.", "librosa.display.", "networkx.draw"))


def _why_open_figures_matter(program: Program, makers: list[Use]) -> str | None:
    if not all(maker.document.path.endswith(".py") for maker in makers):
        return "a notebook shows only the figures that are open when a cell ends"
    for call in keepers.find_all(program, cst.Call, "import"):
        assert isinstance(call.node, cst.Call)
        name = _pyplot_name(call)
        has_number = index.keyword_argument(call.node, "num") or (
            name == "figure" and index.positional_arguments(call.node)
        )
        is_unclear = _is_maker(call) and (has_number or any(arg.star for arg in call.node.args))
        if name is None and index.called_name(call.node) == "show":
            name = "show"  # A figure has this method too.
        if name in _NEED_OPEN_FIGURES or is_unclear:
            return f"`{name}` at {where(program, call)} may need it to be open"
        if _uses_current_figure(call) and not _has_own_figure(program, call, set()):
            return f"{where(program, call)} may draw on it later"
    for maker in makers:
        last = _last_use(program, maker)
        if _figure_variable(maker) is None and _makes_figure(program, _span(maker)[1:]):
            return f"another figure may be the current one at {where(program, last)}"
        for use in _later_uses(program, maker):
            if index.last_name(use.parent) != "savefig":
                return f"{where(program, use)} may use it once it is closed"
    return None


def _later_uses(program: Program, maker: Use) -> Iterator[Use]:
    """Yield what is done with a figure that its function has returned or stored."""
    figure = _figure_variable(maker)
    if figure is None:
        return
    span = _span(maker)
    inside = {node for statement in span for node in index.walk(statement.node)}
    helpers = {
        callee.node
        for statement in span
        for call in _calls_run_by(program, statement)
        for callee in callers.callees_of(program, call)
    }
    block = set(statements.siblings(maker.document, span[0].node))
    for end in Flow(program, [Held(maker.at(figure))]).ends:
        outer = set(end.use.document.ancestors(end.use.node))
        is_next_figure = bool(outer & block) and end.use.line > span[-1].line
        if end.use.node not in inside and not outer & helpers and not is_next_figure:
            yield end.use


def _makes_figure(program: Program, code: list[Use]) -> bool:
    return any(_is_maker(call) for part in code for call in _calls_run_by(program, part))


def _has_own_figure(program: Program, call: Use, seen: set[Use]) -> bool:
    """Return whether the current figure at a call is always one that its block has just made."""
    document = call.document
    for outer in (call.node, *document.ancestors(call.node)):
        if isinstance(outer, cst.FunctionDef):
            found = callers.callers_of(program, call.at(outer))
            if call.at(outer) in seen or not found.is_complete:
                return False
            seen = {*seen, call.at(outer)}
            return all(_has_own_figure(program, caller, seen) for caller in found.calls)
        if not isinstance(outer, (cst.BaseSmallStatement, cst.BaseCompoundStatement)):
            continue
        if isinstance(outer, (cst.For, cst.While)) and _makes_figure(program, [call.at(outer)]):
            return False  # An earlier iteration has made a later one.
        block = statements.siblings(document, outer)
        for earlier in map(call.at, reversed(block[: block.index(outer)])):
            if isinstance(earlier.node, (cst.FunctionDef, cst.ClassDef)):
                continue
            is_simple = isinstance(earlier.node, cst.BaseSmallStatement)
            if is_simple and any(map(_is_maker, _calls_in(earlier))):
                return True
            if _makes_figure(program, [earlier]):
                return False
    return False
