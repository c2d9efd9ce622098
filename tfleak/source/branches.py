"""Finds what a running loop has yet to do: its costly branches, early exits, and later work."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import libcst as cst

from tfleak.recording.events.kinds import WorkKind
from tfleak.recording.events.progress import KERAS_RUNS
from tfleak.source import costs, evaluate
from tfleak.source.bindings import variable_key
from tfleak.source.conditions import Comparison, ConditionFinder
from tfleak.source.evaluate import Scope, ValueTable
from tfleak.source.index import SourceFile, Sources
from tfleak.source.loops import LoopNode, plan_of
from tfleak.source.reachable import Guard, Lines, Statement, StatementReader, ends_the_job


@dataclass(frozen=True)
class CostlyBranch:
    """Costly work that runs only at some points of a loop's progress."""

    kind: WorkKind
    site: Lines  # the statement that a report names
    guard: Guard  # the innermost test that depends on progress
    depth: int  # of the loop whose body has it, where the loop that was read is 0
    alternatives: list[list[Comparison]]  # it runs when all the comparisons of any one hold


@dataclass
class LoopReading:
    """What the source says of one loop, and of the loops within it in the same function."""

    branches: list[CostlyBranch] = field(default_factory=list)
    # The first lines of the loops that can end before their planned end.
    may_stop_early: set[int] = field(default_factory=set)


def read_loop(
    sources: Sources, table: ValueTable, file: SourceFile, loop: cst.CSTNode
) -> LoopReading:
    """Find a loop's costly branches and early exits. `table` has the values of its frame."""
    reader = StatementReader(sources, table)
    statements = reader.read(file, [loop])
    conditions = ConditionFinder(reader, statements)
    reading = LoopReading()
    branches: dict[tuple[Guard, str], CostlyBranch] = {}  # the first of each kind under a guard
    for statement in statements:
        ended = _loops_ended_by(statement)
        if ended and conditions.when_runs(statement) and not _is_planned_exit(statement, table):
            reading.may_stop_early.update(map(file.first_line, ended))
        branch = _as_branch(statement, conditions, table)
        if branch:
            branches.setdefault((branch.guard, branch.kind), branch)
    reading.branches = list(branches.values())
    return reading


def find_work(
    sources: Sources,
    table: ValueTable,
    file: SourceFile,
    running: Sequence[cst.CSTNode],
    following: Sequence[cst.CSTNode],
) -> dict[WorkKind, Lines]:
    """Map each kind of costly work in the `following` statements to its first site.

    They begin when the `running` ones have ended, so those can still change their tests.
    """
    reader = StatementReader(sources, table)
    statements = reader.read(file, following)
    conditions = None
    sites: dict[WorkKind, Lines] = {}
    for statement in statements:
        context = statement.context
        kind = costs.kind_of_work(statement, table, is_after_loop=True)
        if kind is None or context.site is None:
            continue
        if kind not in KERAS_RUNS and (context.loops or context.helper_loops):
            kind = "loop"
        if kind in sites:
            continue
        if context.guards:
            if conditions is None:  # it is made late, since most work has no guard
                earlier = StatementReader(sources, table).read(file, running)
                conditions = ConditionFinder(reader, [*earlier, *statements])
            if not conditions.when_runs(statement):
                continue
        sites[kind] = context.site
    return sites


def _as_branch(
    statement: Statement, conditions: ConditionFinder, table: ValueTable
) -> CostlyBranch | None:
    """Return a statement as a branch, or None if it is cheap or does not depend on progress."""
    context = statement.context
    ways = conditions.when_runs(statement)
    runs_always = [] in ways
    if not context.loops or runs_always:
        return None
    alternatives = []
    for way in ways:
        comparisons = [comparison for comparison in way if comparison is not None]
        if comparisons:
            alternatives.append(comparisons)
    if not alternatives:
        return None
    kind = costs.kind_of_work(statement, table)
    if kind is None:
        return None
    for guard in reversed(context.guards):
        if any(any(way) for way in conditions.when_passed(guard, context)):
            depth = len(context.loops) - 1 + context.helper_loops
            return CostlyBranch(kind, context.site or guard.guarded, guard, depth, alternatives)
    return None


def _loops_ended_by(statement: Statement) -> Sequence[LoopNode]:
    node, context = statement.node, statement.context
    value = statement.value.node if statement.value else None
    if isinstance(node, cst.Break | cst.Return):
        if context.helper_depth > 0:
            return ()
        return context.loops[-1:] if isinstance(node, cst.Break) else context.loops
    # Keras's callbacks end a `fit` by setting `self.model.stop_training`.
    if isinstance(node, cst.Assign) and variable_key(node.targets[0].target) == "stop_training":
        return () if evaluate.constant(value) is False else context.loops
    return context.loops if ends_the_job(node, value) else ()


def _is_planned_exit(statement: Statement, table: ValueTable) -> bool:
    """Return whether an exit, such as `if step == 1000: break`, gives the loop its planned end."""
    context = statement.context
    if context.helper_depth > 0 or len(_loops_ended_by(statement)) != 1:
        return False
    plan = plan_of(context.file, context.loops[-1])
    bounds = plan.planned_exits.get(context.file.first_line(statement.node))
    if not bounds:
        return False
    scope = Scope(table.variable)
    return all(scope.integer(bound.limit) is not None for bound in bounds)
