"""Turns a one-shot iterator, which cannot be fed or started again, into an initializable one."""

from collections.abc import Sequence

import libcst as cst

from tfleak.patches.program import Program
from tfleak.patches.tracing import changes, feeds
from tfleak.patches.tracing.editor import Editor, Statement, assignment, line_around
from tfleak.patches.tracing.graph_code import INITIALIZABLE
from tfleak.source import index
from tfleak.source.document import CannotEdit
from tfleak.source.flow import Flow, method_called_on
from tfleak.source.origins import Held, origins_of, returned_values
from tfleak.source.uses import Use, bindings_of

_SESSIONS = ("Session", "InteractiveSession")


class OneShots:
    """The one-shot iterators of the statements that are moved out of one loop."""

    def __init__(self, program: Program, editor: Editor) -> None:
        self._program = program
        self._editor = editor
        self._helpers: list[Use] = []  # the functions that now make another kind of iterator
        self._statements: list[Use] = []

    def make_initializable(
        self, statement: Use, calls: Sequence[Use]
    ) -> tuple[str, list[Statement]]:
        """Edit an assignment that makes a one-shot iterator with `calls`, itself or in a helper.

        Return a variable that has the iterator, and any statement that must come first to set it.
        """
        editor, node, call = self._editor, statement.node, calls[0]
        assert isinstance(node, cst.Assign) and isinstance(call.node, cst.Call)
        is_method = isinstance(call.node.func, cst.Attribute)
        if len(calls) > 1 or call.document is not editor.document or not is_method:
            raise CannotEdit("the one-shot iterator cannot simply be replaced")
        assert isinstance(call.node.func, cst.Attribute)
        editor.replace(call.node.func.attr, INITIALIZABLE)
        self._statements.append(statement)
        helper = None if changes.contains(statement, call) else changes.function_around(call)
        is_new_helper = helper is not None and helper not in self._helpers
        if helper and is_new_helper:
            self._helpers.append(helper)

        target = node.targets[0].target
        origins = [origin.use for origin in origins_of(self._program, statement.at(node.value))]
        if origins == [call] and isinstance(target, cst.Name):
            return target.value, []
        name = editor.new_name("iterator", "data_iterator")
        if helper is None:
            first = assignment(name, editor.edited(call.node))
            editor.replace(call.node, name)
            return name, [first]

        is_direct = isinstance(node.value, cst.Call) and any(
            mention.parent is node.value for mention in changes.mentions_of(self._program, helper)
        )
        if not is_direct:
            raise CannotEdit("the one-shot iterator is made too far from the loop")
        if is_new_helper:
            self._return_iterator(helper, call, name)
        editor.change(target, lambda old: _pair(name, old))
        return name, []

    def _return_iterator(self, helper: Use, call: Use, unused_name: str) -> None:
        """Make a function return its iterator, before what it already returns."""
        editor = self._editor
        variable = changes.target_of(call)
        name = variable.code if variable else unused_name
        if variable is None:
            line = line_around(call.document, call.node)
            editor.insert_before(line, assignment(name, editor.edited(call.node)))
            editor.replace(call.node, name)
        elif len(bindings_of(self._program, variable)) > 1:
            raise CannotEdit(f"`{name}` is set in more than one place")
        editor.change(returned_values(helper)[0].node, lambda old: _pair(name, old))

    def check_callers(self) -> None:
        """Raise CannotEdit if other code calls a function whose iterator has changed."""
        for helper in self._helpers:
            for mention in changes.mentions_of(self._program, helper):
                if not any(changes.contains(moved, mention) for moved in self._statements):
                    raise CannotEdit(f"other code needs the one-shot iterator of `{mention.code}`")


def is_initializer(program: Program, fetch: Use) -> bool:
    """Return whether a fetch is an op that starts an iterator."""
    for origin in origins_of(program, fetch):
        node = origin.use.node
        if index.last_name(node) == "initializer" or index.called_name(node) == "make_initializer":
            return True
    return False


def is_only_run(program: Program, use: Use) -> bool:
    """Return whether a value is an iterator's next element, which goes on only to be run.

    It may go through parameters and returns. It may not be stored, or the job could later draw from
    an iterator that has since been started again.
    """
    origins = origins_of(program, use)
    if not all(index.called_name(origin.use.node) == "get_next" for origin in origins):
        return False
    flow = Flow(program, [Held(use)], view_of=lambda _: None)
    for held in flow.reached:
        is_stored = held.layers or isinstance(held.use.node, cst.Attribute)
        if is_stored and not feeds.find_fetch(held.use):
            return False
    for end in flow.ends:
        is_evaluated = index.called_name(method_called_on(end.use)) == "eval"
        if not (is_evaluated or feeds.find_fetch(end.use)):
            return False
    return True


def find_session(program: Program, region: Use, statement: Use) -> str:
    """Return an expression for the one session that a loop or function uses."""
    sessions = {}
    for use in changes.names_read(region):
        call = method_called_on(use)
        is_run = call is not None and feeds.fetches_of(use.at(call))
        if is_run or (isinstance(use.parent, cst.Arg) and _is_session(program, use)):
            sessions[use.code] = use
    if len(sessions) != 1:
        raise CannotEdit("it is not clear which session should start the iterator")
    name, use = sessions.popitem()
    for binding in bindings_of(program, use):
        if changes.contains(region, binding) and binding.line > statement.line:
            raise CannotEdit("the session is opened after the iterator is made")
    return name


def _is_session(program: Program, use: Use) -> bool:
    for origin in origins_of(program, use):
        item = origin.use.document.enclosing(origin.use.node, cst.WithItem)
        if index.called_name(item.item if item else origin.use.node) in _SESSIONS:
            return True
    return False


def _pair(name: str, second: cst.BaseExpression) -> cst.Tuple:
    """Return `name, second`."""
    if isinstance(second, cst.Tuple) and not second.lpar:
        second = second.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    return cst.Tuple([cst.Element(cst.Name(name)), cst.Element(second)], lpar=[], rpar=[])
