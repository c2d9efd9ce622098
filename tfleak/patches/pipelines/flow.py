"""Follows a dataset upstream through the source: along chains, variables, branches and calls."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field

import libcst as cst

from tfleak.patches.program import Program
from tfleak.source import definitions, index, uses
from tfleak.source.document import CannotEdit, Document
from tfleak.source.uses import Use

# These start a pipeline, even if they are called on a variable that stands for `tf.data.Dataset`.
_CONSTRUCTORS = (
    "range", "from_tensor_slices", "from_tensors", "from_generator", "list_files", "zip", "counter",
    "random", "load", "sample_from_datasets", "choose_from_datasets",
)  # fmt: skip
_DEFINITIONS = (cst.FunctionDef, cst.ClassDef)
_RUN_LATER = (cst.Lambda, cst.BaseComp)
_MAX_CALLS = 8  # A pipeline is followed through this many functions, so that recursion ends.


@dataclass(frozen=True)
class Link:
    """A call that builds one stage of a pipeline."""

    document: Document
    call: cst.Call
    # The `if` statement that decides whether the dataset passes through this stage.
    optional_in: cst.If | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return index.called_name(self.call) or ""

    @property
    def line(self) -> int:
        return self.document.position(self.call.func).end.line

    @property
    def is_method(self) -> bool:
        """Return whether this is a method of a dataset, and not the start of a pipeline."""
        function = self.call.func
        if not isinstance(function, cst.Attribute) or self.name in _CONSTRUCTORS:
            return False
        root = function.value
        while isinstance(root, cst.Attribute):
            root = root.value
        return not (isinstance(root, cst.Name) and self.document.imported_names(root))

    @property
    def receiver(self) -> cst.BaseExpression:
        """Return the expression for the dataset whose method is called."""
        return cst.ensure_type(self.call.func, cst.Attribute).value

    @property
    def statement(self) -> cst.CSTNode:
        return statement_of(self.document, self.call)

    def mention(self, program: Program) -> str:
        return f"`{self.name}` at {program.location(self.document, self.line)}"


@dataclass
class Handover:
    """A place between two stages, where the dataset is in a variable or is a function's result."""

    reader: Use  # the variable or call from which the later stage gets it
    passed: list[Use] = field(default_factory=list)  # the code that runs in between
    is_shared: bool = False  # Other code may get the same dataset.
    is_measured: bool = False  # Other code may ask for its length.
    enters_branch: bool = False  # The reader is in a branch that the earlier stage is not in.
    enters_loop: bool = False
    changes_function: bool = False


Step = Link | Handover


class _Lost(Exception):
    """The source does not show where a value comes from."""

    def __init__(self, value: Use) -> None:
        self.value = value


def upstream(program: Program, link: Link) -> Iterator[Step]:
    """Yield a stage and then all that leads to it, ending with the call that starts the pipeline.

    Raise CannotEdit on reaching code that cannot be followed.
    """
    try:
        yield from _steps_before(program, Use(link.document, link.call))
    except _Lost as lost:
        place = uses.where(program, lost.value)
        raise CannotEdit(f"tfleak cannot follow the dataset upstream of {place}") from None


def _steps_before(program: Program, value: Use) -> Iterator[Step]:
    calls_followed = 0
    while calls_followed < _MAX_CALLS:
        document, node = value.document, value.node
        if isinstance(node, cst.Name | cst.Attribute):
            value, has_left_function = yield from _through_variable(program, value)
            calls_followed += has_left_function
        elif not isinstance(node, cst.Call):
            break
        elif function := definitions.called_function(program, document, node):
            returned = _returned_value(Use(function.document, function.node))
            is_shared = _only_call(program, Use(function.document, function.node)) is None
            yield Handover(value, is_shared=is_shared, changes_function=True)
            value = returned
            calls_followed += 1
        else:
            link = Link(document, node)
            yield link
            if not link.is_method:
                return
            value = value.at(link.receiver)
    raise _Lost(value)


def statement_of(document: Document, node: cst.CSTNode) -> cst.CSTNode:
    """Return the innermost statement that contains an expression."""
    for outer in document.ancestors(node):
        if isinstance(outer, cst.BaseSmallStatement | cst.BaseCompoundStatement):
            return outer
    raise AssertionError("Every expression is in a statement.")


def as_assignment(
    statement: cst.CSTNode,
) -> tuple[cst.BaseExpression, cst.BaseExpression] | None:
    """Return the target and the value of `x = value` or `x.y = value`, or else None."""
    match statement:
        case (
            cst.Assign(targets=[cst.AssignTarget(target=target)], value=value)
            | cst.AnnAssign(target=target, value=cst.BaseExpression() as value)
        ) if isinstance(target, cst.Name | cst.Attribute):
            return target, value
    return None


def split_chain(value: cst.BaseExpression) -> tuple[cst.BaseExpression, list[cst.Call]]:
    """Return `a` and the calls of `b` and `c`, in that order, for `a.b().c()`."""
    calls: list[cst.Call] = []
    while isinstance(value, cst.Call) and isinstance(value.func, cst.Attribute):
        calls.insert(0, value)
        value = value.func.value
    return value, calls


def asks_only_for_length(use: Use) -> bool:
    """Return whether a dataset is only measured, as in `len(data)` or `data.cardinality()`."""
    parent = use.parent
    if isinstance(parent, cst.Arg):
        return index.called_name(use.document.parent(parent)) in ("len", "cardinality")
    return isinstance(parent, cst.Attribute) and parent.attr.value == "cardinality"


# Variables


def _through_variable(program: Program, reader: Use) -> Generator[Step, None, tuple[Use, bool]]:
    """Yield the steps back to a variable's assignment.

    Return the assigned expression, and whether that is an argument in the function's caller.
    """
    document = reader.document
    statement = statement_of(document, reader.node)
    mentions = uses.uses_of(program, reader)
    handover = Handover(reader, is_shared=_is_read_afterwards(reader, mentions))
    for outer in document.ancestors(reader.node):
        if outer is statement:
            break
        if isinstance(outer, _RUN_LATER):
            handover.enters_loop = True
        if isinstance(outer, cst.Lambda):
            raise _Lost(reader)
        if isinstance(outer, cst.IfExp | cst.BooleanOperation):
            handover.is_shared = True

    def finished(step: Handover) -> Handover:
        if _is_read_in(step.passed, reader, mentions):
            step.is_shared = True
        step.is_measured = any(map(asks_only_for_length, mentions))
        return step

    for earlier, is_enclosing in _code_before(document, statement):
        bindings = [use for use in _within(earlier, reader, mentions) if uses.is_binding(use)]
        if is_enclosing and isinstance(earlier, cst.FunctionDef):
            argument = _only_argument(program, reader, earlier)
            handover.changes_function = True
            yield finished(handover)
            return argument, True
        if is_enclosing and isinstance(earlier, cst.If):
            handover.enters_branch = True
            handover.passed.append(reader.at(earlier.test))
        elif is_enclosing and isinstance(earlier, cst.For | cst.While) and not bindings:
            handover.enters_loop = True
            handover.passed.append(reader.at(earlier))
        elif is_enclosing:
            break
        elif not bindings:
            handover.passed.append(reader.at(earlier))
        elif isinstance(earlier, cst.If):
            links, others = _optional_links(reader, earlier, earlier, mentions)
            handover.passed += others
            yield finished(handover)
            yield from reversed(links)
            handover = Handover(reader.at(links[0].receiver))
        elif assignment := as_assignment(earlier):
            if not index.is_same(assignment[0], reader.node):
                break
            yield finished(handover)
            return reader.at(assignment[1]), False
        else:
            break
    raise _Lost(reader)


def _code_before(document: Document, statement: cst.CSTNode) -> Iterator[tuple[cst.CSTNode, bool]]:
    """Yield the statements before this one, nearest first, and whether each one contains it."""
    inner = statement
    for outer in document.ancestors(statement):
        if isinstance(outer, cst.Module | cst.BaseSuite | cst.SimpleStatementLine):
            siblings: list[cst.CSTNode] = [*outer.body]
            for sibling in reversed(siblings[: siblings.index(inner)]):
                for earlier in reversed(_in_order(sibling)):
                    yield earlier, False
        elif not isinstance(outer, cst.With | cst.Else):
            yield outer, True
        inner = outer


def _in_order(statement: cst.CSTNode) -> list[cst.CSTNode]:
    """Return the parts of a statement that run one after another. A `with` block always runs."""
    if isinstance(statement, cst.SimpleStatementLine):
        return [*statement.body]
    if isinstance(statement, cst.With):
        body = [part for inner in statement.body.body for part in _in_order(inner)]
        return [*statement.items, *body]
    return [statement]


def _optional_links(
    reader: Use, branch: cst.If | cst.Else, outermost: cst.If, mentions: list[Use]
) -> tuple[list[Link], list[Use]]:
    """Return the stages that an `if` adds with `data = data.stage()`, and its other code."""
    links: list[Link] = []
    others = [reader.at(branch.test)] if isinstance(branch, cst.If) else []
    parts = index.flatten(branch.body)
    if isinstance(branch, cst.If) and branch.orelse:
        parts.append(branch.orelse)
    for part in parts:
        if isinstance(part, cst.If | cst.Else):
            inner_links, inner_others = _optional_links(reader, part, outermost, mentions)
            links += inner_links
            others += inner_others
        elif not any(map(uses.is_binding, _within(part, reader, mentions))):
            others.append(reader.at(part))
        else:
            target, value = as_assignment(part) or (None, None)
            root, calls = split_chain(value) if value else (None, [])
            if not (calls and index.is_same(target, reader.node) and index.is_same(root, target)):
                raise _Lost(reader)
            links += [Link(reader.document, call, outermost) for call in calls]
            others += [reader.at(argument) for call in calls for argument in call.args]
    return links, others


def _within(code: cst.CSTNode, reader: Use, mentions: list[Use]) -> list[Use]:
    """Return the mentions of a variable that run as part of some code. A definition runs none."""
    if isinstance(code, _DEFINITIONS):
        return []
    nodes = set(index.walk(code, skip=_DEFINITIONS))
    return [use for use in mentions if use.node in nodes and index.is_same(use.node, reader.node)]


def _is_read(use: Use) -> bool:
    is_augmented = isinstance(use.parent, cst.AugAssign)
    return (is_augmented or not uses.is_binding(use)) and not asks_only_for_length(use)


def _reads_elsewhere(reader: Use, mentions: list[Use]) -> list[Use]:
    """Return the reads of a variable in other functions or files, which may run at any time."""

    def function_of(use: Use) -> cst.CSTNode:
        functions = (cst.FunctionDef, cst.Lambda)
        return use.document.enclosing(use.node, functions) or use.document.module

    return [
        use for use in mentions if _is_read(use) and function_of(use) is not function_of(reader)
    ]


def _is_read_in(passed: list[Use], reader: Use, mentions: list[Use]) -> bool:
    """Return whether some code, or a function that it calls, may read the reader's variable."""
    elsewhere = _reads_elsewhere(reader, mentions)
    for code in passed:
        for use in _within(code.node, reader, mentions):
            if _is_read(use) and use != reader:
                return True
        if elsewhere and not isinstance(code.node, _DEFINITIONS):
            for call in index.find_all(code.node, cst.Call):
                if not code.document.imported_names(call.func):
                    return True
    return False


def _is_read_afterwards(reader: Use, mentions: list[Use]) -> bool:
    """Return whether the reader's statement, or later code, may read the same value again."""
    document = reader.document
    statement = statement_of(document, reader.node)

    def replaces_it(code: cst.CSTNode) -> bool:
        assignment = as_assignment(code)
        return assignment is not None and index.is_same(assignment[0], reader.node)

    if any(_is_read(use) and use != reader for use in _within(statement, reader, mentions)):
        return True
    if replaces_it(statement):
        return False
    if isinstance(reader.node, cst.Attribute) or _reads_elsewhere(reader, mentions):
        return True
    if isinstance(statement, cst.Return):
        return False

    def is_read_in_next_iteration(loop: cst.For | cst.While) -> bool:
        for part in (part for line in loop.body.body for part in _in_order(line)):
            if any(_is_read(use) and use != reader for use in _within(part, reader, mentions)):
                return True
            if replaces_it(part):
                break
        return False

    inner = statement
    for outer in document.ancestors(statement):
        if isinstance(outer, cst.FunctionDef):
            break
        if isinstance(outer, cst.For | cst.While) and is_read_in_next_iteration(outer):
            return True
        if isinstance(outer, cst.Module | cst.BaseSuite | cst.SimpleStatementLine):
            siblings: list[cst.CSTNode] = [*outer.body]
            for sibling in siblings[siblings.index(inner) + 1 :]:
                for later in _in_order(sibling):
                    if any(map(_is_read, _within(later, reader, mentions))):
                        return True
                    if replaces_it(later):
                        return False
        inner = outer
    return False


# Functions


def _returned_value(function: Use) -> Use:
    """Return the expression in a function's only `return`, which must be its last statement."""
    node = cst.ensure_type(function.node, cst.FunctionDef)
    exits = index.find_all(node.body, (cst.Return, cst.Yield), skip=(*_DEFINITIONS, cst.Lambda))
    last = _in_order(node.body.body[-1])[-1]
    if exits != [last] or not isinstance(last, cst.Return) or not last.value or _is_wrapped(node):
        raise _Lost(function)
    return function.at(last.value)


def _is_wrapped(function: cst.FunctionDef) -> bool:
    names = {index.last_name(decorator.decorator) for decorator in function.decorators}
    return bool(names - {"staticmethod", "classmethod"})


def _only_call(program: Program, function: Use) -> Use | None:
    """Return the call of a function, if the program mentions the function nowhere else."""
    name = function.at(cst.ensure_type(function.node, cst.FunctionDef).name)
    mentions = [use for use in uses.uses_of(program, name) if use != name]
    if len(mentions) != 1:
        return None
    [mention] = mentions
    call = mention.parent
    return mention.at(call) if isinstance(call, cst.Call) and call.func is mention.node else None


def _only_argument(program: Program, reader: Use, function: cst.FunctionDef) -> Use:
    """Return what a function's only caller passes for the parameter that `reader` reads."""
    name = function.name.value
    parameters = [param.name.value for param in index.find_all(function.params, cst.Param)]
    if reader.code not in parameters or _is_wrapped(function):
        raise _Lost(reader)
    caller = _only_call(program, reader.at(function))
    if caller is None:
        raise CannotEdit(f"the dataset is a parameter of `{name}`, which has several callers")
    call = cst.ensure_type(caller.node, cst.Call)
    definition = definitions.called_function(program, caller.document, call)
    arguments = definitions.bind_arguments(call, definition) if definition else None
    if not arguments or reader.code not in arguments:
        raise _Lost(reader)
    return caller.at(arguments[reader.code].value)
