"""Lists the statements that a block of code can run, with the tests that lead to each.

It follows calls into the user's own functions, which are called helpers here. It leaves out the
code that runs only when the job fails.
"""

import builtins
import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import libcst as cst

from tfleak.source import evaluate, index
from tfleak.source.bindings import UNREADABLE, Bindings, Expression
from tfleak.source.evaluate import UNKNOWN, JobObject, ValueTable
from tfleak.source.index import SourceFile, Sources
from tfleak.source.loops import LoopNode

CLOCKS = ("time", "monotonic", "perf_counter", "default_timer", "now", "utcnow")
# The result of each of these depends only on its arguments, or on the object that it is called on.
CONVERSIONS = ("int", "float", "bool", "len", "abs", "round", "min", "max", "numpy", "item")

_END_OF_DATA_ERRORS = ("StopIteration", "OutOfRangeError")
_NORMAL_END_EXCEPTION = re.compile("Stop|Prune|Converge|Done|Finish|SystemExit")
_EXIT_FUNCTIONS = ("exit", "quit", "_exit")
# These bound the work of reading one block.
_MAX_HELPERS = 100
_DEEPEST_HELPER = 4
_MAX_HOOKS = 8
_MAX_LINES_AFTER_LOOP = 1000  # each takes over a millisecond to parse and read
_LARGEST_ALIAS = 200  # nodes. A chain such as `b = a + a`, `c = b + b` would double in each line


class Lines(NamedTuple):
    """A range of lines in a file, with both ends included."""

    file: SourceFile
    first: int
    last: int

    @classmethod
    def spanning(cls, file: SourceFile, first: cst.CSTNode, last: cst.CSTNode) -> "Lines":
        return cls(file, file.first_line(first), file.last_line(last))


@dataclass(frozen=True, eq=False)
class Guard:
    """A test, and the outcome of it that leads to some lines."""

    test: Expression
    outcome: bool
    guarded: Lines
    is_in_helpers_loop: bool


@dataclass(frozen=True, eq=False)
class Context:
    """What is known at one point of the code."""

    file: SourceFile
    bindings: Bindings
    guards: tuple[Guard, ...] = ()  # outermost first
    helper_depth: int = 0  # 0 in the block's own function
    loops: tuple[LoopNode, ...] = ()  # the enclosing loops of the block's own function
    helper_loops: int = 0  # how many more enclose it in helpers
    # The line that a report names: the outermost statement within the innermost guard.
    site: Lines | None = None


@dataclass(frozen=True, eq=False)
class Statement:
    """A simple statement, or the header of a compound one."""

    node: cst.CSTNode
    value: Expression | None  # what it assigns, returns or raises, or the expression that it is
    expressions: list[Expression]  # all that it evaluates
    opaque_calls: list[Expression]  # its calls that were not followed into a helper
    context: Context


class _Helper(NamedTuple):
    file: SourceFile
    definition: cst.FunctionDef | cst.Lambda
    function: Expression | None  # None if the job has not defined it yet
    receiver: Expression | None  # its `self`


class StatementReader:
    """Reads blocks of one frame. `table` has that frame's values, which say what each call is."""

    def __init__(self, sources: Sources, table: ValueTable) -> None:
        self.table = table
        self._sources = sources
        self._helpers_read = 0

    def read(self, file: SourceFile, block: Sequence[cst.CSTNode]) -> list[Statement]:
        bindings = Bindings(_count_assignments(block))
        return list(self._read_block(block, Context(file, bindings)))

    def read_helper(self, file: SourceFile, call: Expression) -> list[Statement] | None:
        """Return the statements that a call runs, or None if it is not a call of a helper."""
        return self._read_call(call, Context(file, call.bindings))

    def _read_block(self, block: Sequence[cst.CSTNode], context: Context) -> Iterator[Statement]:
        """Yield the statements that a block can run, each with the context that it runs in."""
        for node in block:
            if isinstance(node, cst.If):
                yield from self._read_if(node, context)
                context = _after_if(node, block[-1], context)
            elif isinstance(node, cst.For | cst.While):
                yield from self._read_loop(node, _with_site(node, context))
            elif isinstance(node, cst.With):
                yield from self._read_header(node, [item.item for item in node.items], context)
                yield from self._read_block(index.flatten(node.body), context)
            elif isinstance(node, cst.Try | cst.TryStar):
                yield from self._read_try(node, context)
            elif isinstance(node, cst.Match):
                yield from self._read_header(node, [node.subject], context)
            elif isinstance(node, cst.BaseSmallStatement):
                yield from self._read_simple(node, _value_of(node), context)
                for name, value in _simple_assignments(node):
                    context = _with_alias(name, value, context)

    def _read_if(self, node: cst.If, context: Context) -> Iterator[Statement]:
        yield from self._read_header(node, [node.test], context)
        for outcome, arm in ((True, index.flatten(node.body)), (False, _else_block(node))):
            if arm and not _is_failure(arm[-1], _value_of(arm[-1])):
                guarded = Lines.spanning(context.file, arm[0], arm[-1])
                yield from self._read_block(arm, _with_guard(node.test, outcome, guarded, context))

    def _read_try(self, node: cst.Try | cst.TryStar, context: Context) -> Iterator[Statement]:
        """Read a `try` without its handlers, except for those that catch the end of the data."""
        block = [*index.flatten(node.body), *_else_block(node)]
        if node.finalbody:
            block += index.flatten(node.finalbody.body)
        yield from self._read_block(block, context)
        for handler in node.handlers:
            caught = index.walk(handler.type) if handler.type else ()
            if any(index.last_name(part) in _END_OF_DATA_ERRORS for part in caught):
                guarded = Lines.spanning(context.file, handler, handler)
                inside = _with_guard(None, True, guarded, context)
                yield from self._read_block(index.flatten(handler.body), inside)

    def _read_loop(self, node: LoopNode, context: Context) -> Iterator[Statement]:
        header = node.iter if isinstance(node, cst.For) else node.test
        yield from self._read_header(node, [header], context)
        body = index.flatten(node.body)
        for inside in self._unroll_hooks(node, context) or [_inside_loop(node, context)]:
            yield from self._read_block(body, inside)
        yield from self._read_block(_else_block(node), context)

    def _unroll_hooks(self, node: LoopNode, context: Context) -> list[Context]:
        """Return a context for each iteration of a loop such as `for hook in hooks: hook.run()`.

        Return [] for any other loop.
        """
        is_nested = bool(context.loops) or context.helper_depth > 0
        if not (is_nested and isinstance(node, cst.For) and isinstance(node.target, cst.Name)):
            return []
        name = node.target.value
        hooks = context.bindings.bind(node.iter)
        items = hooks.value(self.table)
        if isinstance(items, JobObject):
            items = items.items()
        if type(items) is not tuple or len(items) > _MAX_HOOKS or not _calls(node, name):
            return []
        return [_bind_name(name, hooks.item(position), context) for position in range(len(items))]

    def _read_simple(
        self, node: cst.CSTNode, value: cst.CSTNode | None, context: Context
    ) -> Iterator[Statement]:
        """Read a simple statement as if it had this value.

        `x = a() if due else b` and `due and save()` are read like an `if` statement.
        """
        choice = _choice_in(node, value)
        if choice is None:
            parts = [value] if value else []
            for child in index.children(node):
                if child is not _value_of(node):
                    parts.append(child)
            yield from self._read_parts(node, value, parts, _with_site(node, context))
            return
        test, arms = choice
        yield from self._read_parts(test, None, [test], _with_site(node, context))
        guarded = Lines.spanning(context.file, node, node)
        for outcome, arm in arms.items():
            if not _is_failure(node, arm):
                yield from self._read_simple(
                    node, arm, _with_guard(test, outcome, guarded, context)
                )

    def _read_header(
        self, node: cst.CSTNode, parts: Sequence[cst.CSTNode], context: Context
    ) -> Iterator[Statement]:
        return self._read_parts(node, None, parts, _with_site(node, context))

    def _read_parts(
        self,
        node: cst.CSTNode,
        value: cst.CSTNode | None,
        parts: Sequence[cst.CSTNode],
        context: Context,
    ) -> Iterator[Statement]:
        """Yield the statements of the helpers that these parts call, and then the statement."""
        bind = context.bindings.bind
        opaque_calls = []
        for part in parts:
            for call in map(bind, index.find_all(part, cst.Call)):
                statements = self._read_call(call, context)
                if statements is None:
                    opaque_calls.append(call)
                else:
                    yield from statements
        expressions = [bind(part) for part in parts]
        yield Statement(node, bind(value) if value else None, expressions, opaque_calls, context)

    def _read_call(self, call: Expression, context: Context) -> list[Statement] | None:
        """Return the statements of the helper that a call runs, or None if it is not followed."""
        if context.helper_depth >= _DEEPEST_HELPER or self._helpers_read >= _MAX_HELPERS:
            return None
        assert call.callee
        helper = self._find_helper(call.callee, context.file)
        if helper is None:
            return None
        self._helpers_read += 1
        inside = replace(
            context,
            file=helper.file,
            bindings=_bind_parameters(helper, call),
            helper_depth=context.helper_depth + 1,
        )
        definition = helper.definition
        if isinstance(definition, cst.Lambda):
            body = definition.body
            inside = _with_site(body, inside)
            return list(self._read_parts(cst.Return(), body, [body], inside))
        return list(self._read_block(index.flatten(definition.body), inside))

    def _find_helper(self, callee: Expression, file: SourceFile) -> _Helper | None:
        if callee.value(self.table) is UNKNOWN:
            later = _function_named(callee.node, file)
            return _Helper(file, later, None, None) if later else None
        function, receiver = self._function_and_receiver(callee)
        found = function.value(self.table)
        if not isinstance(found, JobObject) or not found.value.file or not found.value.line:
            return None
        file = self._sources.file(found.value.file)
        is_lambda = (found.value.name or "").endswith("<lambda>")
        definition = _function_starting_on(found.value.line, file, is_lambda)
        return _Helper(file, definition, function, receiver) if definition else None

    def _function_and_receiver(self, callee: Expression) -> tuple[Expression, Expression | None]:
        """Return expressions for the plain function behind a callable, and for its `self`."""
        target = callee.value(self.table)
        if not isinstance(target, JobObject) or target.kind == "class":
            return callee, None
        if target.kind == "function":
            return callee, callee.base if self._is_method_lookup(callee) else None
        if target.value.name == "method":
            return callee.attribute("__func__"), callee.attribute("__self__")
        if target.value.name == "classmethod":
            return callee.attribute("__func__"), callee.base
        if target.value.name == "staticmethod":
            return callee.attribute("__func__"), None
        return callee.attribute("__call__"), callee

    def _is_method_lookup(self, callee: Expression) -> bool:
        """Return whether this is `a.b`, where `b` belongs to the class of `a` and not to `a`."""
        if not isinstance(callee.node, cst.Attribute):
            return False
        name = callee.node.attr.value
        owner = callee.part(callee.node.value).value(self.table)
        if not isinstance(owner, JobObject) or owner.own_attribute(name) is not UNKNOWN:
            return False
        return evaluate.attribute(owner.class_object(), name) is not UNKNOWN


def ends_the_job(node: cst.CSTNode, value: cst.CSTNode | None) -> bool:
    """Return whether a statement with this value ends the job without an error."""
    if isinstance(node, cst.Raise):
        name = index.called_name(value) or index.last_name(value) or ""
        return bool(_NORMAL_END_EXCEPTION.search(name))
    if not _is_exit_call(node, value):
        return False
    assert isinstance(value, cst.Call)
    if not value.args:
        return True
    return evaluate.truth(evaluate.constant(value.args[0].value)) is not True


def _is_failure(node: cst.CSTNode, value: cst.CSTNode | None) -> bool:
    is_exit = isinstance(node, cst.Raise) or _is_exit_call(node, value)
    return is_exit and not ends_the_job(node, value)


def _is_exit_call(node: cst.CSTNode, value: cst.CSTNode | None) -> bool:
    return isinstance(node, cst.Expr) and index.called_name(value) in _EXIT_FUNCTIONS


def _value_of(node: cst.CSTNode) -> cst.CSTNode | None:
    if isinstance(node, cst.Raise):
        return node.exc
    if isinstance(node, cst.Expr | cst.Assign | cst.AugAssign | cst.AnnAssign | cst.Return):
        return node.value
    return None


def _choice_in(
    node: cst.CSTNode, value: cst.CSTNode | None
) -> tuple[cst.CSTNode, dict[bool, cst.CSTNode]] | None:
    """Return the test that decides a statement's value, and the value for each of its outcomes."""
    if isinstance(node, cst.Expr | cst.Assign) and isinstance(value, cst.IfExp):
        return value.test, {True: value.body, False: value.orelse}
    if isinstance(node, cst.Expr) and isinstance(value, cst.BooleanOperation):
        return value.left, {isinstance(value.operator, cst.And): value.right}
    return None


def _else_block(node: cst.If | cst.Try | cst.TryStar | LoopNode) -> list[cst.CSTNode]:
    if isinstance(node.orelse, cst.If):  # `elif`
        return [node.orelse]
    return index.flatten(node.orelse.body) if node.orelse else []


def _calls(node: cst.CSTNode, name: str) -> bool:
    """Return whether a node contains a call of this variable, or of one of its methods."""
    for call in index.find_all(node, cst.Call):
        called = call.func.value if isinstance(call.func, cst.Attribute) else call.func
        if index.last_name(called) == name:
            return True
    return False


def _function_starting_on(
    line: int, file: SourceFile, is_lambda: bool
) -> cst.FunctionDef | cst.Lambda | None:
    kind = cst.Lambda if is_lambda else cst.FunctionDef
    for node in file.nodes_at(line, kind):
        if isinstance(node, cst.FunctionDef | cst.Lambda) and file.first_line(node) == line:
            return node
    return None


def _function_named(callee: cst.CSTNode, file: SourceFile) -> cst.FunctionDef | None:
    """Find a function by its name, for a script that has not come to the definition yet."""
    if not isinstance(callee, cst.Name) or callee.value in vars(builtins):
        return None
    for statement in file.statements_matching(rf"def\s+{callee.value}\b"):
        for function in index.find_all(statement, cst.FunctionDef):
            if function.name.value == callee.value:
                return function
    return None


def _bind_parameters(helper: _Helper, call: Expression) -> Bindings:
    """Return the bindings at the start of a helper, where its parameters are the arguments."""
    assert isinstance(call.node, cst.Call)
    counts = _count_assignments([helper.definition.body])
    # A function that is not defined yet shares its globals with its caller.
    function = helper.function or call.bindings.function
    bindings = Bindings(counts, is_helper=True, function=function)

    parameters = helper.definition.params
    aliases = {}
    for parameter in index.children(parameters):
        if not isinstance(parameter, cst.Param):
            continue
        if parameter.default is None or any(argument.star for argument in call.node.args):
            aliases[parameter.name.value] = UNREADABLE
        elif helper.function is None:
            aliases[parameter.name.value] = Expression(parameter.default, bindings)
        # Otherwise the table has the default among the function's variables.

    arguments = [call.part(argument) for argument in index.positional_arguments(call.node)]
    if helper.receiver:
        arguments.insert(0, helper.receiver)
    positional = [*parameters.posonly_params, *parameters.params]
    for parameter, argument in zip(positional, arguments, strict=False):
        aliases[parameter.name.value] = argument
    for parameter in (*parameters.params, *parameters.kwonly_params):
        given = index.keyword_argument(call.node, parameter.name.value)
        if given:
            aliases[parameter.name.value] = call.part(given)
    never_assigned = {name: value for name, value in aliases.items() if name not in counts}
    return replace(bindings, aliases=never_assigned)


def targets_of(node: cst.CSTNode) -> list[cst.CSTNode]:
    """Return the variables, attributes and items that a node itself assigns."""
    if isinstance(node, cst.Assign):
        pending: list[cst.CSTNode] = [target.target for target in node.targets]
    elif isinstance(node, cst.AugAssign | cst.AnnAssign | cst.For | cst.CompFor | cst.NamedExpr):
        pending = [node.target]
    elif isinstance(node, cst.With):
        pending = [item.asname.name for item in node.items if item.asname]
    else:
        return []
    targets = []
    while pending:
        target = pending.pop()
        if isinstance(target, cst.Tuple | cst.List):
            pending += [element.value for element in target.elements]
        else:
            targets.append(target)
    return targets


def _count_assignments(block: Sequence[cst.CSTNode]) -> dict[str, int]:
    """Count the assignments of each name in a block, unless it is declared global or nonlocal."""
    counts: collections.Counter[str] = collections.Counter()
    not_local: set[str] = set()
    for node in itertools.chain.from_iterable(map(index.walk, block)):
        if isinstance(node, cst.Global | cst.Nonlocal):
            not_local.update(item.name.value for item in node.names)
        counts.update(target.value for target in targets_of(node) if isinstance(target, cst.Name))
    return {name: count for name, count in counts.items() if name not in not_local}


def _simple_assignments(node: cst.CSTNode) -> list[tuple[str, cst.CSTNode]]:
    """Return each name that a statement assigns with its expression, where that can be told."""
    if not isinstance(node, cst.Assign) or isinstance(node.value, cst.IfExp):
        return []
    target = node.targets[0].target
    if isinstance(target, cst.Name):
        return [(target.value, node.value)]
    if not isinstance(target, cst.Tuple):
        return []
    names = [part.value.value for part in target.elements if isinstance(part.value, cst.Name)]
    values = _unpacked(node.value)
    if not len(names) == len(target.elements) == len(values):
        return []
    if any(_mentions(node.value, name) for name in names):  # as in `a, b = b, a`
        return []
    return list(zip(names, values, strict=True))


def _unpacked(value: cst.CSTNode) -> list[cst.CSTNode]:
    """Return the items of a tuple, or the two results of `divmod`."""
    if isinstance(value, cst.Tuple):
        return [element.value for element in value.elements]
    if isinstance(value, cst.Call) and index.called_name(value) == "divmod":
        operands = index.positional_arguments(value)
        if len(operands) == 2:
            signs = (cst.FloorDivide(), cst.Modulo())
            return [cst.BinaryOperation(operands[0], sign, operands[1]) for sign in signs]
    return []


def _mentions(node: cst.CSTNode, name: str) -> bool:
    """Return whether an expression reads a variable. An attribute of that name does not count."""
    parts = Expression(node, Bindings()).walk()
    return any(isinstance(part.node, cst.Name) and part.node.value == name for part in parts)


def _with_alias(name: str, value: cst.CSTNode, context: Context) -> Context:
    """Let a name stand for the expression that is assigned to it, if that can be recomputed."""
    if context.bindings.assignment_counts.get(name) != 1 or _mentions(value, name):
        return context
    for part in index.walk(value):
        if isinstance(part, cst.List | cst.Dict | cst.Set):
            return context
        if isinstance(part, cst.Call) and index.called_name(part) not in CLOCKS + CONVERSIONS:
            return context
    expression = context.bindings.bind(value)
    if any(itertools.islice(expression.walk(), _LARGEST_ALIAS, None)):
        return context
    return _bind_name(name, expression, context)


def _bind_name(name: str, expression: Expression, context: Context) -> Context:
    aliases = {**context.bindings.aliases, name: expression}
    return replace(context, bindings=replace(context.bindings, aliases=aliases))


def _inside_loop(node: LoopNode, context: Context) -> Context:
    if context.helper_depth > 0:
        return replace(context, helper_loops=context.helper_loops + 1)
    # An alias such as `began = time.time()` is out of date after the first iteration.
    bindings = replace(context.bindings, aliases={})
    return replace(context, loops=(*context.loops, node), bindings=bindings)


def _with_site(node: cst.CSTNode, context: Context) -> Context:
    if context.site is not None:
        return context
    return replace(context, site=Lines.spanning(context.file, node, node))


def _with_guard(
    test: cst.CSTNode | None, outcome: bool, guarded: Lines, context: Context
) -> Context:
    expression = context.bindings.bind(test) if test else UNREADABLE
    guard = Guard(expression, outcome, guarded, context.helper_loops > 0)
    return replace(context, guards=(*context.guards, guard), site=None)


def _after_if(node: cst.If, last_of_block: cst.CSTNode, context: Context) -> Context:
    """Guard the rest of a block that follows `if test: continue`, or a helper's early `return`."""
    body = index.flatten(node.body)
    returns_from_helper = isinstance(body[-1], cst.Return) and context.helper_depth > 0
    if not (isinstance(body[-1], cst.Continue) or returns_from_helper):
        return context
    file = context.file
    guarded = Lines(file, file.last_line(node) + 1, file.last_line(last_of_block))
    return _with_guard(node.test, False, guarded, context)


def statements_around(
    file: SourceFile, line: int, last_line: int | None
) -> tuple[list[cst.CSTNode], list[cst.CSTNode], int | None]:
    """Return the statement that is running on a line, and those that follow it in its function.

    Another branch of an `if` does not follow it, nor does the body of a loop that begins there.
    Statements that begin after `last_line` are left out. If there are too many to read, the third
    result is the line of the first that was not returned.
    """
    enclosing = file.nodes_at(line, (cst.BaseCompoundStatement, cst.BaseSmallStatement))
    if not enclosing:
        return [], [], None
    running = next((node for node in enclosing if file.first_line(node) == line), enclosing[-1])
    following: list[cst.CSTNode] = []
    lines_read = 0
    for node in _statements_after(file, running):
        if last_line is not None and file.first_line(node) > last_line:
            break
        if lines_read >= _MAX_LINES_AFTER_LOOP:
            return [running], following, file.first_line(node)
        lines_read += file.last_line(node) - file.first_line(node) + 1
        if isinstance(node, cst.SimpleStatementLine):
            following += index.children(node)
        else:
            following.append(node)
    return [running], following, None


def _statements_after(file: SourceFile, start: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Yield the statements that run after this one, up to the end of its function or file."""
    for node in (start, *file.ancestors(start)):
        if isinstance(node, cst.FunctionDef):
            return
        parent = file.parent(node)
        if parent is None:
            yield from file.statements_run_after(file.last_line(node))
        elif isinstance(parent, cst.BaseSuite | cst.SimpleStatementLine):
            siblings = list(parent.body)
            yield from siblings[siblings.index(node) + 1 :]
        elif isinstance(parent, cst.Try) and node is parent.body:
            yield from _else_block(parent)
            if parent.finalbody:
                yield from index.flatten(parent.finalbody.body)
