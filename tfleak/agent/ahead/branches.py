"""Records the costly branches of a running loop that depend on its progress, and their counters.

The source is read once for each loop. After that, a sample only reads a few numbers. Whether a
branch has run, and when it will, is worked out from those by the analysis.
"""

from __future__ import annotations

import ast
from types import FrameType
from typing import Sequence

from tfleak.agent.ahead import costs, keras_fit
from tfleak.agent.ahead.conditions import Comparison, Reducer, Variables, key_of
from tfleak.agent.ahead.statements import Lines, Reader, Statement, ends_the_job
from tfleak.agent.journal import Journal
from tfleak.agent.python import frames, plans, values
from tfleak.recording.events import Branch, Condition

_MOST_CONDITIONS = 40
_LARGEST_NUMBER = 1e18


class LoopReading:
    """What the source says of one loop, and of the loops within it in the same function."""

    def __init__(
        self, journal: Journal, frame: FrameType, loop: Sequence[ast.stmt], place: Lines, depth: int
    ) -> None:
        """`depth` is the number of loops around this one. `place` is its line, or that of `fit`."""
        self._journal, self._place, self._depth = journal, place, depth
        self._conditions: dict[int, tuple[Comparison, Condition]] = {}
        # The first lines of the loops that can end before their planned end.
        self.can_end_early: set[int] = set()

        is_users = frames.owner(frame) == frames.USER
        reader = Reader(frame)
        statements = reader.read(loop, place.file if is_users else keras_fit.FILE)
        reducer = Reducer(reader, Variables(statements, frame))
        recorded: set[tuple[int, str]] = set()
        for statement in statements:
            ended = _loops_ended_by(statement)
            if ended and reducer.of_statement(statement) and not _is_planned(statement, frame):
                self.can_end_early.update(each.lineno for each in ended)
            if statement.scope.tests and statement.scope.own_loops:
                self._record_branch(statement, reducer, frame, recorded)

    def read_counters(self, frame: FrameType) -> list[list[float | None]]:
        """Return the id, counter, limit and period of each Condition, as a Sample has them."""
        readings = []
        for comparison, condition in self._conditions.values():
            operands = (comparison.counter, comparison.limit, comparison.period)
            readings.append([condition.id, *(_number(operand, frame) for operand in operands)])
        return readings

    def _record_branch(
        self,
        statement: Statement,
        reducer: Reducer,
        frame: FrameType,
        recorded: set[tuple[int, str]],
    ) -> None:
        scope = statement.scope
        alternatives = reducer.of_statement(statement)
        if [] in alternatives:
            return  # it runs in every round
        comparisons = [[each for each in alternative if each] for alternative in alternatives]
        comparisons = [alternative for alternative in comparisons if alternative]
        kind = costs.kind_of_work(statement, frame) if comparisons else None
        if kind is None or len(self._conditions) >= _MOST_CONDITIONS:
            return
        # The innermost test that depends on progress is what makes it a branch.
        test = next(
            test
            for test in reversed(scope.tests)
            if any(any(alternative) for alternative in reducer.of_test(test, scope))
        )
        if (id(test), kind) in recorded:
            return
        recorded.add((id(test), kind))

        site = scope.site or test.guarded
        if site.file == keras_fit.FILE:
            site = self._place
        lines = None
        if test.guarded.file == site.file:
            lines = [test.guarded.first, test.guarded.last]
        self._journal.define(
            Branch(
                kind=kind,
                frame=frames.describe(site.file, site.first, ""),
                depth=self._depth + len(scope.own_loops) - 1 + scope.helper_loops,
                alternatives=[[*map(self._condition, each)] for each in comparisons],
                lines=lines,
            )
        )

    def _condition(self, comparison: Comparison) -> Condition:
        if id(comparison) not in self._conditions:
            loop_depth = comparison.loop_depth
            condition = Condition(
                id=self._journal.new_id(),
                sign=comparison.sign,
                is_periodic=comparison.period is not None,
                is_certain=comparison.is_certain,
                first=comparison.first,
                loop_depth=None if loop_depth is None else self._depth + loop_depth,
            )
            self._conditions[id(comparison)] = (comparison, condition)
        return self._conditions[id(comparison)][1]


def _number(node: ast.expr | None, frame: FrameType) -> float | None:
    number = values.number(node, frame)
    if number is None or not -_LARGEST_NUMBER < number < _LARGEST_NUMBER:
        return None
    return round(number, 4)  # type: ignore[no-any-return]


def _loops_ended_by(statement: Statement) -> Sequence[ast.stmt]:
    node, scope = statement.node, statement.scope
    if isinstance(node, ast.Break):
        return scope.own_loops[-1:] if scope.helper is None else ()
    if isinstance(node, ast.Return):
        return scope.own_loops if scope.helper is None else ()
    if isinstance(node, ast.Assign) and key_of(node.targets[0]) == "stop_training":
        return scope.own_loops if values.constant(node.value) is not False else ()
    return scope.own_loops if ends_the_job(node) else ()


def _is_planned(statement: Statement, frame: FrameType) -> bool:
    """Return whether an exit, such as `if step == 1000: break`, gives the loop its planned end."""
    scope = statement.scope
    if scope.helper is not None or len(_loops_ended_by(statement)) != 1:
        return False
    plan = plans.plans_in(scope.file).get(scope.own_loops[-1].lineno)
    bounds = plan.planned_exits.get(statement.node.lineno) if plan else None
    if not bounds:
        return False
    return all(values.whole(bound.limit, frame) is not None for bound in bounds)
