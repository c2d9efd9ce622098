"""Reorders the stages of a pipeline in the source. `moves.py` decides whether that is safe.

Some stages are to come before others that they now follow. Either the former can go up or the
latter can come down, and which is possible depends on where their arguments are defined and on
what else reads the dataset.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import libcst as cst

from tfleak.patches.pipelines import dependencies, flow
from tfleak.patches.pipelines.flow import Handover, Link, Step
from tfleak.patches.pipelines.rewrite import Rewrite
from tfleak.patches.program import Program
from tfleak.source import index, uses
from tfleak.source.document import CannotEdit
from tfleak.source.edits import unused_name
from tfleak.source.uses import Use

_SAME_LENGTH = ("map", "prefetch", "with_options", "shuffle", "cache")
_EXITS = (cst.Return, cst.Continue, cst.Break)


@dataclass(frozen=True)
class Stretch:
    """A part of a pipeline, in the order in which data flows. It begins and ends with a stage."""

    steps: Sequence[Step]
    movers: Sequence[Link]  # the stages that are to come first

    @property
    def links(self) -> list[Link]:
        return [step for step in self.steps if isinstance(step, Link)]

    @property
    def crossed(self) -> list[Link]:
        return [link for link in self.links if link not in self.movers]

    @property
    def handovers(self) -> list[Handover]:
        return [step for step in self.steps if isinstance(step, Handover)]

    @property
    def passed(self) -> list[Use]:
        return [code for handover in self.handovers for code in handover.passed]


def find_stretch(program: Program, anchor: Link, movers: Sequence[Link]) -> Stretch:
    """Return the stages from `anchor` to the last of `movers`, with all of an `if` around it."""
    steps: list[Step] = []
    first: Link | None = None
    for step in flow.upstream(program, movers[-1]):
        if first and not (isinstance(step, Link) and step.optional_in is first.optional_in):
            break
        steps.insert(0, step)
        if isinstance(step, Link) and step == anchor:
            first = step
            if not step.optional_in:
                break
    found = [step for step in steps if isinstance(step, Link) and step in movers]
    if first is None or len(found) < len(movers) or not first.is_method:
        raise CannotEdit(f"the source does not show how {anchor.mention(program)} feeds the stage")
    return Stretch(steps, found)


def reordered(program: Program, stretch: Stretch) -> dict[str, str]:
    """Return the changed files, with the movers before all of the other stages."""
    try:
        return _raise_movers(program, stretch)
    except CannotEdit as obstacle:
        try:
            return lower_crossed(program, stretch)
        except CannotEdit:
            raise obstacle from None


def _raise_movers(program: Program, stretch: Stretch) -> dict[str, str]:
    first = stretch.links[0]
    for handover in stretch.handovers:
        if handover.is_shared and isinstance(handover.reader.node, cst.Call):
            function = index.called_name(handover.reader.node)
            raise CannotEdit(f"the earlier stages are built in `{function}`, which has other uses")
        if handover.is_shared:
            raise CannotEdit(
                f"the dataset at {uses.where(program, handover.reader)} has other uses"
            )
        if handover.is_measured and not _keep_length(stretch.movers):
            raise CannotEdit(f"the length of `{handover.reader.code}` is used, and would change")
        if handover.enters_loop:
            raise CannotEdit(
                f"the stage at {uses.where(program, handover.reader)} is built anew in a loop"
            )

    has_shuffle = any(mover.name == "shuffle" for mover in stretch.movers)
    if has_shuffle and (call := dependencies.find_use_of_seeds(program, stretch.passed)):
        raise CannotEdit(f"the shuffle would get another seed before {uses.where(program, call)}")

    conditions = [_conditions(stretch, mover) for mover in stretch.movers]
    measured = _measured_datasets(stretch)
    needed = [Use(mover.document, arg.value) for mover in stretch.movers for arg in mover.call.args]
    needed += [test for tests in conditions for test, _ in tests]
    _check_can_evaluate_earlier(program, stretch, needed, measured)

    rewrite = Rewrite(program)
    variable = _variable_extended_by(first)
    needs_statements = any(conditions) or measured or first.optional_in
    were_statements = all(mover.statement is not first.statement for mover in stretch.movers)
    if not needs_statements and not (variable and were_statements):
        rewrite.paste_before(first, rewrite.cut(stretch.movers))
        return rewrite.texts()

    # Without a variable that has the dataset at this point, the statement has to be split there.
    rest: list[Link] = []
    if variable is None:
        variable, rest = _stages_from(first)
    if any(use.code != variable for use in measured):
        raise CannotEdit(f"{stretch.movers[0].mention(program)} needs the length of a later stage")
    rest = [link for link in rest if link not in stretch.movers]
    pieces = rewrite.cut(stretch.movers)
    pieces = [
        replace(piece, condition=_as_source(tests))
        for piece, tests in zip(pieces, conditions, strict=True)
    ]
    pieces += rewrite.cut(rest, keep_statements=True)
    beside = Use(first.document, first.optional_in or first.statement)
    rewrite.paste_statements(beside, variable, pieces, goes_after=bool(rest))
    return rewrite.texts()


def _keep_length(links: Sequence[Link]) -> bool:
    return all(link.name in _SAME_LENGTH for link in links)


def _variable_extended_by(link: Link) -> str | None:
    """Return `data` if the stage is the first in `data = data.stage()...`."""
    assignment = flow.as_assignment(link.statement)
    if assignment and index.is_same(assignment[0], link.receiver):
        return link.document.code(assignment[0])
    is_returned = isinstance(link.statement, cst.Return) and isinstance(link.receiver, cst.Name)
    scope = link.document.scope_of(link.call)
    if is_returned and scope and link.document.code(link.receiver) in scope.assignments:
        return link.document.code(link.receiver)
    return None


def _stages_from(link: Link) -> tuple[str, list[Link]]:
    """Return the variable that a stage's chain is assigned to, and the chain from that stage on."""
    target, value = flow.as_assignment(link.statement) or (None, None)
    calls = flow.split_chain(value)[1] if value else []
    if target is None or link.call not in calls:
        raise CannotEdit(f"the statement at line {link.line} cannot be split")
    rest = [Link(link.document, call) for call in calls[calls.index(link.call) :]]
    variable = link.document.code(target)
    for later in rest:
        for argument in later.call.args:
            if any(index.is_same(node, target) for node in index.walk(argument.value)):
                raise CannotEdit(f"the statement at line {link.line} reads `{variable}` twice")
    return variable, rest


def _conditions(stretch: Stretch, mover: Link) -> list[tuple[Use, bool]]:
    """Return the tests that decide whether a stage is built, each with the outcome that it needs.

    Those that also decide about the stretch's first stage are left out.
    """
    first = stretch.links[0]
    if any(handover.changes_function for handover in stretch.handovers):
        if mover.optional_in or any(handover.enters_branch for handover in stretch.handovers):
            raise CannotEdit(f"`{mover.name}` depends on a condition in another function")
        return []
    place = first.optional_in or first.call
    common = set(first.document.ancestors(place))
    tests: list[tuple[Use, bool]] = []
    inner: cst.CSTNode = mover.call
    for outer in mover.document.ancestors(mover.call):
        if isinstance(outer, cst.If) and outer not in common:
            tests.insert(0, (Use(mover.document, outer.test), inner is not outer.orelse))
        inner = outer
    return tests


def _as_source(tests: Sequence[tuple[Use, bool]]) -> str:
    parts = []
    for test, outcome in tests:
        binds_loosely = isinstance(test.node, cst.BooleanOperation | cst.IfExp)
        code = f"({test.code})" if binds_loosely and (len(tests) > 1 or not outcome) else test.code
        parts.append(code if outcome else f"not {code}")
    return " and ".join(parts)


def _measured_datasets(stretch: Stretch) -> list[Use]:
    """Return `data` for each `len(data)` in the first mover, if the move keeps that length."""
    mover = stretch.movers[0]
    if not _keep_length(stretch.crossed):
        return []
    measured = []
    for argument in mover.call.args:
        for node in index.walk(argument.value):
            use = Use(mover.document, node)
            is_dataset = any(index.is_same(node, one.reader.node) for one in stretch.handovers)
            if is_dataset and flow.asks_only_for_length(use):
                measured.append(use)
    return measured


def _check_can_evaluate_earlier(
    program: Program, stretch: Stretch, needed: Sequence[Use], measured: Sequence[Use]
) -> None:
    """Raise CannotEdit unless the expressions have the same values at the stretch's beginning."""
    first = stretch.links[0]
    place = Use(first.document, first.call)
    exempt = {node for use in measured for node in index.walk(use.node)}
    # The statements of the pipeline run in between too, and they assign to its variables.
    assigned = []
    for link in stretch.links:
        assignment = flow.as_assignment(link.statement)
        if assignment and link.statement is not stretch.links[-1].statement:
            assigned.append(Use(link.document, assignment[0]))
    may_leave = any(isinstance(node, _EXITS) for node in _run_between(stretch))
    for code in needed:
        variables = [use for use in dependencies.variables_in(code) if use.node not in exempt]
        parts = [code.at(node) for node in index.walk(code.node) if node not in exempt]
        is_same = (
            dependencies.has_no_side_effects(code.node)
            and all(dependencies.means_the_same_at(use, place) for use in variables)
            and not dependencies.may_change(program, [*stretch.passed, *assigned], parts)
            and not (variables and may_leave)
        )
        if not is_same:
            raise CannotEdit(f"`{code.code}` may have another value at {first.mention(program)}")


def _run_between(stretch: Stretch) -> list[cst.CSTNode]:
    definitions = (cst.FunctionDef, cst.ClassDef)
    statements = [code.node for code in stretch.passed if not isinstance(code.node, definitions)]
    return [node for statement in statements for node in index.walk(statement, skip=definitions)]


def lower_crossed(program: Program, stretch: Stretch) -> dict[str, str]:
    """Return the changed files, with the crossed stages after the last mover.

    If other code reads the dataset on the way, it keeps the stages, and the movers get a copy.
    """
    last = stretch.links[-1]
    place = Use(last.document, last.call)
    if any(link.optional_in for link in stretch.links):
        raise CannotEdit("a stage on the way is built only in some runs")
    if any(step.is_measured for step in stretch.handovers) and not _keep_length(stretch.crossed):
        raise CannotEdit("the length of a dataset on the way is used, and would change")
    for link in stretch.crossed:
        arguments = [Use(link.document, argument.value) for argument in link.call.args]
        variables = [use for code in arguments for use in dependencies.variables_in(code)]
        needed = dependencies.reachable(program, arguments)
        is_same = (
            all(dependencies.means_the_same_at(use, place) for use in variables)
            and not dependencies.may_change(program, stretch.passed, needed)
            and all(_is_cheap_to_repeat(argument.node) for argument in arguments)
        )
        if not is_same:
            raise CannotEdit(f"the arguments of {link.mention(program)} may change on the way")

    rewrite = Rewrite(program)
    forks = [step for step in stretch.handovers if step.is_shared or step.enters_branch]
    copied: list[Link] = []
    if forks:
        before_fork = stretch.steps[: stretch.steps.index(forks[-1])]
        copied = [step for step in before_fork if isinstance(step, Link)]
        if any(link in stretch.movers for link in copied):
            raise CannotEdit(
                f"the dataset at {uses.where(program, forks[-1].reader)} has other uses"
            )
        rewrite.replace(forks[-1].reader, _name_for_input(program, stretch, forks[-1], rewrite))
    pieces = [rewrite.copy(link) for link in copied]
    pieces += rewrite.cut([link for link in stretch.crossed if link not in copied])
    rewrite.paste_after(last, pieces)
    return rewrite.texts()


def _is_cheap_to_repeat(argument: cst.CSTNode) -> bool:
    """Return whether an argument is the same if it is evaluated later, or more than once."""
    calls = index.find_all(argument, cst.Call, skip=(cst.Lambda,))
    return isinstance(argument, cst.Lambda) or all(
        index.called_name(call) == "partial" for call in calls
    )


def _name_for_input(program: Program, stretch: Stretch, fork: Handover, rewrite: Rewrite) -> str:
    """Return a variable that has the stretch's input at the fork. Add one if there is none."""
    first = stretch.links[0]
    before_fork = stretch.handovers[: stretch.handovers.index(fork) + 1]
    if any(handover.changes_function for handover in before_fork):
        raise CannotEdit(f"the dataset at {uses.where(program, fork.reader)} has other uses")
    source = Use(first.document, first.receiver)
    if isinstance(source.node, cst.Name):
        bindings = uses.bindings_of(program, source)
        first_line = first.document.line_of(first.statement)
        if all(use.document is first.document and use.line < first_line for use in bindings):
            return source.code
    name = unused_name(first.document, ["source", "inputs", "source_data"])
    rewrite.assign_receiver(first, name)
    return name
