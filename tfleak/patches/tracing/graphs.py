"""Builds ops or a dataset once, before the loop that built them again in each iteration.

In a TF1 graph, each value that differs between iterations becomes a placeholder, which is fed where
the ops are run. For a pipeline, that is where its iterator is initialized.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial

import libcst as cst

from tfleak.patches.candidate import Candidate
from tfleak.patches.program import Program
from tfleak.patches.tracing import assignments, changes, feeds, graph_code, iterators
from tfleak.patches.tracing.api import tensorflow_name
from tfleak.patches.tracing.editor import Editor, assignment, line_around, without_parentheses
from tfleak.patches.tracing.graph_code import INITIALIZABLE, ONE_SHOT, Plan, Planner
from tfleak.patches.tracing.loops import Repetition, loops_around, repetitions_of
from tfleak.source import callers, index
from tfleak.source.document import CannotEdit, Document
from tfleak.source.edits import find_argument, with_argument
from tfleak.source.flow import function_name
from tfleak.source.origins import origins_of
from tfleak.source.uses import Use, bindings_of, is_binding, uses_of, where

_DEFINITIONS = (cst.FunctionDef, cst.ClassDef, cst.Lambda)
_RECEIVERS = ("eval", "run", "save", "restore")  # as in `tf.argmax(y).eval()` and `Saver().save()`


@dataclass(frozen=True)
class Rebuilt:
    """What is known of code that a loop builds again and again."""

    program: Program
    statement: Use  # the one that the finding names
    lines: Collection[int] = ()  # those of its file that were seen to add ops
    elements: feeds.Elements | None = None  # None for eager code
    is_tensorflow_1: bool = False


@dataclass(frozen=True)
class _Feed:
    entries: tuple[tuple[str, str], ...]  # the keys and values for a `feed_dict`
    value: Use  # the expression that a placeholder has replaced
    is_for_iterator: bool
    is_stored: bool  # The loop still evaluates the expression where it did, into a variable.


@dataclass
class _Moved:
    """A variable that is now set before the loop."""

    bindings: list[Use] = field(default_factory=list)
    feeds: list[_Feed] = field(default_factory=list)  # all that running it depends on
    has_iterator: bool = False


def statement_at(document: Document, line: int) -> Use:
    """Return the simple statement that includes a line, or else the `for` that does."""
    statements: list[cst.CSTNode] = document.nodes_at(line, (cst.BaseSmallStatement, cst.For))
    if not statements:
        raise CannotEdit("the line to change has no statement")
    return Use(document, statements[-1])


def hoist_ops(rebuilt: Rebuilt) -> Candidate:
    """Return the patch for the outermost loop that the statement's ops can be moved out of."""
    errors = []
    for statement in _statements_that_build(rebuilt.program, rebuilt.statement):
        try:
            repetitions = repetitions_of(rebuilt.program, statement)
        except CannotEdit as error:
            errors.append(error)
            continue
        for repetition in repetitions:
            try:
                return _Hoisting(rebuilt, repetition).patch(statement)
            except CannotEdit as error:
                errors.append(error)
    if candidate := assignments.load_value(rebuilt.program, rebuilt.statement):
        return candidate
    raise errors[-1]


def _statements_that_build(program: Program, statement: Use) -> Iterator[Use]:
    """Yield the calls of a statement's function, if that only builds ops; then the statement."""
    function = changes.function_around(statement)
    if function and graph_code.is_builder(function):
        for mention in changes.mentions_of(program, function):
            outer = mention.document.enclosing(mention.node, cst.BaseSmallStatement)
            if outer and not changes.contains(function, mention):
                yield mention.at(outer)
    yield statement


class _Hoisting:
    """Moves all that it can out of one loop, statement by statement."""

    def __init__(self, rebuilt: Rebuilt, repetition: Repetition) -> None:
        self._rebuilt = rebuilt
        self._program = rebuilt.program
        self._repetition = repetition
        self._loop = repetition.loop
        self._region = repetition.helper or repetition.loop
        self._editor = Editor(self._loop.document)
        self._moved: dict[str, _Moved] = {}
        self._planner = Planner(rebuilt.program, repetition, rebuilt.elements, self._moved)
        self._gone: list[Use] = []  # the statements and expressions that have left the loop
        self._needed: list[str] = []  # the new variables that the remaining code reads
        self._feeds: list[_Feed] = []
        self._fed_at: dict[Use, list[_Feed]] = {}  # by the call of `run`
        self._one_shots = iterators.OneShots(rebuilt.program, self._editor)
        self._starts: list[tuple[Use, str, list[_Feed]]] = []  # of iterators that were one-shot
        self._errors: dict[Use, CannotEdit] = {}
        self._risk: str | None = None

    def patch(self, target: Use) -> Candidate:
        body = self._region.node.body  # type: ignore[attr-defined]
        for node in index.find_all(body, (cst.For, cst.BaseSmallStatement), skip=_DEFINITIONS):
            statement = self._loop.at(node)
            if not self._is_gone(statement):
                self._take(statement)
        if not any(
            changes.contains(target, one) or changes.contains(one, target) for one in self._gone
        ):
            earlier = [error for use, error in self._errors.items() if use.line <= target.line]
            raise next(
                reversed(earlier), CannotEdit("tfleak cannot tell how to build these ops only once")
            )
        for name, moved in self._moved.items():
            self._check_variable(name, moved)
        self._start_iterators()
        self._add_feeds()
        self._hand_to_helper()
        return self._candidate(target)

    def _candidate(self, target: Use) -> Candidate:
        program = self._program
        risk = self._risk
        if self._rebuilt.elements is not None:
            risk = risk or graph_code.find_later_ops(program, self._loop)
        fed = ", and feed it through placeholders" if self._feeds else ""
        argument = "Each iteration built the same ops, and none of them is random."
        if self._feeds:
            argument = (
                "Each iteration built the same ops from other values, which are now fed unchanged,"
                " and no random op gets another seed."
            )
        return Candidate(
            summary=(
                f"Build what {where(program, target)} builds once, before the loop at"
                f" {where(program, self._loop)}{fed}."
            ),
            texts=self._editor.texts(),
            argument=None if risk else argument,
            risk=risk,
        )

    def _is_gone(self, use: Use) -> bool:
        return any(changes.contains(gone, use) for gone in self._gone)

    def _plan(self, statement: Use, *values: Use, within: Use | None = None) -> Plan | None:
        """Return the plan for values that build ops and can move. Otherwise remember the reason."""
        try:
            plan = self._planner.plan(*values, within=within)
        except CannotEdit as error:
            has_ops = any(map(self._mentions_ops, values))
            if has_ops and not any(feeds.runs_in(value) for value in values):
                self._errors[statement] = error
            return None
        return plan if plan.builds_ops or any(map(self._computes_with_ops, values)) else None

    def _mentions_ops(self, value: Use) -> bool:
        calls = [value.at(node) for node in index.find_all(value.node, cst.Call)]
        is_known = value.line in self._rebuilt.lines or bool(self._moved_names_in(value))
        return is_known or any(map(tensorflow_name, calls))

    def _computes_with_ops(self, value: Use) -> bool:
        """Return whether an expression without calls belongs with the ops, as `scores[0]` may."""
        if isinstance(value.parent, cst.Assign) and self._moved_names_in(value):
            return True
        has_operator = isinstance(value.node, cst.BinaryOperation | cst.Subscript)
        return has_operator and value.line in self._rebuilt.lines

    def _moved_names_in(self, code: Use) -> list[_Moved]:
        names = [use.code for use in changes.names_read(code) if isinstance(use.node, cst.Name)]
        return [self._moved[name] for name in names if name in self._moved]

    # Moving

    def _take(self, statement: Use) -> None:
        """Move a statement, or those parts of it that build ops."""
        node = statement.node
        if isinstance(node, cst.For):
            iterable = statement.at(node.iter)
            if isinstance(node.iter, cst.Call) and function_name(iterable) == "enumerate":
                iterable = statement.at(node.iter.args[0].value)
            if self._rebuilt.elements is not None:
                self._take_inner_loop(statement, node)
            elif plan := self._plan(statement, iterable):
                self._extract(statement, iterable, None, plan)
            return
        if graph_code.assigned_names(node):
            assert isinstance(node, cst.Assign)
            value = statement.at(node.value)
            if plan := self._plan(statement, value):
                self._move_assignment(statement, value, plan)
                return
        for part, run in self._parts_that_run(statement):
            if not self._is_gone(part) and (plan := self._plan(statement, part)):
                self._extract(statement, part, run, plan)

    def _parts_that_run(self, statement: Use) -> Iterator[tuple[Use, Use | None]]:
        """Yield each expression whose ops a statement runs, with the call of `session.run`."""
        for node in index.find_all(statement.node, cst.Call, skip=_DEFINITIONS):
            call = statement.at(node)
            if fetches := feeds.fetches_of(call):
                for part in feeds.parts_of(fetches):
                    yield part, call
            elif isinstance(node.func, cst.Attribute) and node.func.attr.value in _RECEIVERS:
                yield statement.at(node.func.value), None

    def _move_assignment(self, statement: Use, value: Use, plan: Plan) -> None:
        line = line_around(statement.document, statement.node)
        inherited = self._moved_names_in(value)
        needs = [feed for one in inherited for feed in one.feeds] + self._apply(statement, plan)
        if one_shots := plan.calls_of(ONE_SHOT):
            iterator, before = self._one_shots.make_initializable(statement, one_shots)
            for new in before:
                self._editor.insert_before(self._loop.node, new)
            self._starts.append((statement, iterator, needs))
            self._needed.append(iterator)
        self._editor.insert_before(self._loop.node, self._editor.edited(line))
        self._editor.remove(line)
        self._gone.append(statement)
        has_iterator = any(one.has_iterator for one in inherited)
        for name in graph_code.assigned_names(statement.node):
            moved = self._moved.setdefault(name.value, _Moved())
            moved.bindings.append(statement.at(name))
            moved.feeds = needs
            moved.has_iterator = has_iterator or bool(plan.calls_of(ONE_SHOT, INITIALIZABLE))

    def _extract(self, statement: Use, part: Use, run: Use | None, plan: Plan) -> None:
        """Give a part of a statement a name, and build it before the loop."""
        if plan.calls_of(ONE_SHOT, INITIALIZABLE) or (plan.fed and run is None):
            self._errors[statement] = CannotEdit("the ops are built and run in one expression")
            return
        needs = self._apply(statement, plan)
        if run:
            self._fed_at.setdefault(run, []).extend(needs)
            self._feed_moved_names(part, run)
        name = self._editor.new_name(*_names_for(part))
        value = without_parentheses(self._editor.edited(part.node))
        self._editor.insert_before(self._loop.node, assignment(name, value))
        self._editor.replace(part.node, name)
        self._gone.append(part)
        self._needed.append(name)

    def _take_inner_loop(self, statement: Use, node: cst.For) -> None:
        """Move `for a, b in pairs: session.run(a.assign(b))`, or one that fills a list of ops."""
        *others, last = index.flatten(node.body)
        call = last.value if isinstance(last, cst.Expr) else None
        if node.orelse or not isinstance(call, cst.Call) or len(call.args) != 1:
            return
        if not all(map(graph_code.assigned_names, others)):
            return
        values = [node.iter, *(other.value for other in others), call.args[0].value]  # type: ignore[attr-defined]
        is_run = feeds.fetches_of(statement.at(call)) is not None and not others
        empty_list = _empty_list_before(statement, call)
        if not (is_run or empty_list):
            return
        if self._shares_variables(statement):
            return
        plan = self._plan(statement, *map(statement.at, values), within=statement)
        if plan is None or plan.fed or plan.calls_of(ONE_SHOT, INITIALIZABLE):
            return
        self._apply(statement, plan)
        if empty_list:
            self._move_list(statement, empty_list)
        else:
            self._move_fetches(statement, node, call)

    def _shares_variables(self, loop: Use) -> bool:
        """Return whether other code reads a variable that a loop sets."""
        for name in filter(is_binding, map(loop.at, index.find_all(loop.node, cst.Name))):
            for use in uses_of(self._program, name):
                if not (is_binding(use) or changes.contains(loop, use)):
                    return True
        return False

    def _move_list(self, loop: Use, empty_list: Use) -> None:
        for use in (empty_list, loop):
            line = line_around(use.document, use.node)
            self._editor.insert_before(self._loop.node, self._editor.edited(line))
            self._editor.remove(line)
            self._gone.append(use)
        name = graph_code.assigned_names(empty_list.node)[0]
        self._moved[name.value] = _Moved([loop.at(name)])

    def _move_fetches(self, loop: Use, node: cst.For, run: cst.Call) -> None:
        editor, fetch = self._editor, run.args[0].value
        ops, op = editor.new_name(_names_for(loop.at(fetch))[0] + "s"), editor.new_name("op")
        built = without_parentheses(editor.edited(fetch))
        pairs = cst.CompFor(node.target, editor.edited(node.iter))
        editor.insert_before(self._loop.node, assignment(ops, cst.ListComp(built, pairs)))
        for old, new in ((node.target, op), (node.iter, ops), (fetch, op)):
            editor.replace(old, new)
            self._gone.append(loop.at(old))
        self._needed.append(ops)

    def _apply(self, statement: Use, plan: Plan) -> list[_Feed]:
        """Make the edits inside some code that is about to move, and return what it must be fed."""
        editor = self._editor
        self._risk = self._risk or plan.risk or self._find_guarded_name(statement)
        for use, text in plan.renamed.items():
            editor.replace(use.node, text)
        for call in plan.calls_of("Saver"):
            assert isinstance(call.node, cst.Call)
            limit = find_argument(call.node, "max_to_keep", 3)
            if call.document is not editor.document or not changes.contains(statement, call):
                raise CannotEdit("the `Saver` is made in another function")
            if limit is None or editor.document.code(limit.value) not in ("None", "0"):
                # A new Saver knew of no earlier checkpoint, and so deleted none.
                editor.change(call.node, lambda old: with_argument(old, "max_to_keep", 3, "None"))
        return [self._make_placeholder(statement, value, form) for value, form in plan.fed]

    def _find_guarded_name(self, statement: Use) -> str | None:
        """Return a sentence on a variable that may have a value only when a statement's `if` holds.

        The statement's ops are about to be built whether it holds or not.
        """
        branch = statement.document.enclosing(statement.node, cst.If)
        if branch is None or not changes.contains(self._region, statement.at(branch)):
            return None
        for use in changes.names_read(statement):
            if use.code in self._moved or not isinstance(use.node, cst.Name):
                continue
            for binding in bindings_of(self._program, use):
                guard = binding.document.enclosing(binding.node, cst.If)
                if guard is None or changes.contains(binding.at(guard), statement):
                    continue
                if not changes.contains(self._region, binding):
                    place = where(self._program, statement)
                    return f"{place} would be built even in a run that does not set `{use.code}`."
        return None

    def _make_placeholder(self, statement: Use, value: Use, form: feeds.Form) -> _Feed:
        editor = self._editor
        stem = feeds.name_for(value, form)
        name = editor.new_name(f"{stem}_placeholder")
        source = value.code
        is_stored = not _is_simple(value)
        if is_stored:
            source = editor.new_name(stem, f"new_{stem}")
            line = line_around(value.document, statement.node)
            if not _is_always_evaluated(value, statement):
                raise CannotEdit(f"`{value.code}` cannot be computed before its statement")
            editor.insert_before(line, assignment(source, without_parentheses(value.node)))  # type: ignore[arg-type]
        text = feeds.write_placeholders(
            editor, form, self._loop.node, self._rebuilt.is_tensorflow_1
        )
        editor.insert_before(self._loop.node, assignment(name, text))
        editor.replace(value.node, name)
        self._needed.append(name)
        entries = [(name, source)]
        if isinstance(form, dict):
            entries = [(f'{name}["{key}"]', f'{source}["{key}"]') for key in form]
        feed = _Feed(tuple(entries), value, not isinstance(form, feeds.LikeVariable), is_stored)
        self._feeds.append(feed)
        return feed

    # The code that stays

    def _check_variable(self, name: str, moved: _Moved) -> None:
        """Check each remaining use of a moved variable, and feed the calls that run it."""
        last = moved.bindings[-1]
        if len({_block_around(binding) for binding in moved.bindings}) > 1:
            raise CannotEdit(f"`{name}` depends on which branch or inner loop runs")
        origins = [origin.use for origin in origins_of(self._program, last)]
        may_be_list = any(_may_be_list(origin) for origin in origins)
        in_loop = self._runs_within([self._loop])
        if may_be_list and (write := changes.find_write(self._program, last, in_loop)):
            raise CannotEdit(f"{where(self._program, write)} may change `{name}` inside the loop")
        for use in uses_of(self._program, last):
            if self._is_gone(use):
                continue
            if deletion := use.document.enclosing(use.node, cst.Del):
                self._stop_deleting(use.at(deletion))
                continue
            place = where(self._program, use)
            is_in_loop = self._planner.is_in_loop(use)
            is_after = use.document is last.document and use.line > last.line
            if is_binding(use) and (is_in_loop or not is_after):
                errors = [
                    error for one, error in self._errors.items() if changes.contains(one, use)
                ]
                raise next(iter(errors), CannotEdit(f"{place} also sets `{name}`"))
            if is_binding(use):
                break  # From here on, the name means something else.
            if not is_after or changes.function_around(use) != changes.function_around(last):
                raise CannotEdit(f"{place} may read an earlier `{name}`")
            self._needed.append(name)
            is_fed_dataset = not moved.has_iterator and any(
                feed.is_for_iterator for feed in moved.feeds
            )
            if not is_fed_dataset and (fetch := feeds.find_fetch(use)):
                self._feed_moved_names(*fetch)
            elif (moved.feeds or moved.has_iterator) and not iterators.is_only_run(
                self._program, use
            ):
                self._risk = (
                    f"{place} may keep `{name}`, which would no longer be a new one each time."
                )

    def _stop_deleting(self, deletion: Use) -> None:
        assert isinstance(deletion.node, cst.Del)
        if not self._planner.is_in_loop(deletion):
            return
        kept = [part.code for part in feeds.parts_of(deletion.at(deletion.node.target))]
        kept = [code for code in kept if code not in self._moved]
        if kept:
            self._editor.replace(deletion.node.target, ", ".join(kept))
        else:
            self._editor.remove(line_around(deletion.document, deletion.node))

    def _feed_moved_names(self, part: Use, run: Use) -> None:
        initializes = iterators.is_initializer(self._program, part)
        for moved in self._moved_names_in(part):
            for feed in moved.feeds:
                if initializes or not feed.is_for_iterator:
                    self._fed_at.setdefault(run, []).append(feed)

    def _start_iterators(self) -> None:
        """Run the initializer of each iterator where the loop made a one-shot iterator."""
        self._one_shots.check_callers()
        for statement, iterator, needs in self._starts:
            session = iterators.find_session(self._program, self._region, statement)
            run = cst.parse_expression(f"{session}.run({iterator}.initializer)")
            assert isinstance(run, cst.Call)
            if needs:
                run = feeds.with_feeds(run, _entries(needs))
            line = line_around(statement.document, statement.node)
            self._editor.insert_before(line, cst.SimpleStatementLine([cst.Expr(run)]))

    def _add_feeds(self) -> None:
        for run, needs in self._fed_at.items():
            if needs:
                self._editor.change(run.node, partial(feeds.with_feeds, entries=_entries(needs)))
        for feed in self._feeds:
            runs = [run for run, needs in self._fed_at.items() if feed in needs]
            runs += [statement for statement, _, needs in self._starts if feed in needs]
            if not runs:
                raise CannotEdit(
                    f"the call of `run` that must be fed `{feed.value.code}` was not found"
                )
            self._check_unchanged(feed, runs)

    def _check_unchanged(self, feed: _Feed, runs: list[Use]) -> None:
        """Check that a value stays as it was, from where a constant copied it to its last use.

        A session does not copy the array that it is fed, so an iterator would see later writes.
        """
        program, value = self._program, feed.value
        users = [moved for moved in self._moved.values() if feed in moved.feeds]
        reads = [use for moved in users for use in uses_of(program, moved.bindings[-1])]
        reads = [use for use in reads if not use.document.enclosing(use.node, cst.Del)]
        until_fed = self._runs_within(_statements_between(value, runs))
        until_read = self._runs_within(_statements_between(value, [*runs, *reads]))
        for use in changes.names_read(value):
            is_function = changes.is_called(use) or use.document.imported_names(use.node)
            if is_function:
                continue
            change = changes.find_write(program, use, until_read)
            if not feed.is_stored:
                change = change or changes.find_rebinding(program, use, until_fed)
            if change:
                self._risk = (
                    f"{where(program, change)} may change `{use.code}`, of which the graph no"
                    " longer has a copy."
                )

    def _runs_within(self, statements: list[Use]) -> changes.Matters:
        def matters(use: Use) -> bool:
            return not self._is_gone(use) and changes.may_run_within(self._program, statements, use)

        return matters

    def _hand_to_helper(self) -> None:
        """Let the function that the code has left reach the variables that it still needs."""
        helper, call = self._repetition.helper, self._repetition.call
        if helper is None or call is None:
            return
        scope = self._loop.document.scope_of(self._loop.node)
        assert scope is not None
        for gone in self._gone:
            for name in index.find_all(gone.node, cst.Name, skip=(cst.BaseComp, cst.Lambda)):
                if is_binding(gone.at(name)) and name.value in scope:
                    raise CannotEdit(f"`{name.value}` has another meaning around the loop")
        if changes.function_around(self._loop) or callers.class_of_method(helper):
            for name_text in dict.fromkeys(self._needed):
                self._editor.add_parameter(helper.node, [call.node], name_text)


def _block_around(use: Use) -> cst.CSTNode | None:
    """Return the innermost branch or loop, whose statements run equally often."""
    blocks = (cst.If, cst.Else, cst.For, cst.While, cst.ExceptHandler, cst.MatchCase)
    return use.document.enclosing(use.node, blocks)


def _entries(needs: list[_Feed]) -> list[tuple[str, str]]:
    return list(dict.fromkeys(entry for feed in needs for entry in feed.entries))


def _names_for(part: Use) -> list[str]:
    """Return names for the ops of an expression, such as "argmax_op"."""
    called = index.called_name(part.node)
    if called == "Saver":
        return ["saver"]
    if called in graph_code.STAGES:
        return ["dataset", "batches"]
    if called == "get_next":
        return ["next_element"]
    if called and "initializ" in called:
        return ["initializer_op"]
    inner = index.called_name(part.node.elt) if isinstance(part.node, cst.ListComp) else None
    return [f"{inner}_ops" if inner else f"{called or 'fetch'}_op"]


def _may_be_list(value: Use) -> bool:
    if isinstance(value.node, cst.Call):
        called = index.called_name(value.node) or ""
        return called in ("list", "get_collection") or called.endswith("_variables")
    return isinstance(value.node, cst.List | cst.Dict | cst.Set | cst.BaseComp)


def _is_simple(value: Use) -> bool:
    """Return whether an expression has no effects, so that it can be evaluated a little later."""
    calls = [value.at(node) for node in index.find_all(value.node, cst.Call)]
    return "\n" not in value.code and all(function_name(call) == "len" for call in calls)


def _is_always_evaluated(value: Use, statement: Use) -> bool:
    """Return whether a statement always evaluates a value, and only once."""
    for outer in value.document.ancestors(value.node):
        if outer is statement.node:
            return True
        if isinstance(outer, cst.IfExp | cst.BooleanOperation | cst.BaseComp):
            break
    return False


def _empty_list_before(loop: Use, call: cst.Call) -> Use | None:
    """Return the statement `ops = []` just before a loop that ends with `ops.append(...)`."""
    block = loop.parent
    if not isinstance(block, cst.IndentedBlock) or index.called_name(call) != "append":
        return None
    statements = index.flatten(block)
    earlier = statements[: statements.index(loop.node)]
    expected = cst.parse_statement(f"{loop.document.code(call.func).removesuffix('.append')} = []")
    assert isinstance(expected, cst.SimpleStatementLine)
    if (
        earlier
        and graph_code.assigned_names(earlier[-1])
        and index.is_same(earlier[-1], expected.body[0])
    ):
        return loop.at(earlier[-1])
    return None


def _statements_between(value: Use, ends: list[Use]) -> list[Use]:
    """Return the statements that may run between a value's own and the last of `ends`."""
    document = value.document
    own = document.enclosing(value.node, cst.BaseSmallStatement)
    assert own
    around = loops_around(value)
    last_line = 0
    for end in ends:
        inner = [loop for loop in loops_around(end) if loop not in around]
        last_line = max(last_line, document.position((inner or [end])[0].node).end.line)
    statements: list[cst.CSTNode] = document.find_all((cst.BaseSmallStatement, cst.For, cst.With))
    first_line = document.position(own).end.line + 1
    return [
        value.at(node) for node in statements if first_line <= document.line_of(node) <= last_line
    ]
