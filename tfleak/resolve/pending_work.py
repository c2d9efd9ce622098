"""Adds to a stream what its loops have yet to do, and whether they can end early.

Each costly branch becomes a Branch event, and each sample gets the numbers of its conditions. From
those, the analysis works out whether the branch has run, and when it will.

Some tests cannot be read, such as `datetime` arithmetic or a library's `should_save(step)`. Such a
branch is pending until it is seen to keep memory, loop or call Keras. An inner loop that is empty
at first, such as `for _ in range(step // 1000)`, is not seen as pending work.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from tfleak.recording.events import Branch, Condition, Event, Loop, Work
from tfleak.recording.events.kinds import WorkKind
from tfleak.recording.streams import Stream
from tfleak.resolve.call_sites import frame_at
from tfleak.resolve.loops import SeenLoop, samples_in_loops, seen_loops
from tfleak.source import branches, keras_fit, reachable
from tfleak.source.bindings import Expression
from tfleak.source.branches import CostlyBranch, LoopReading
from tfleak.source.conditions import Comparison
from tfleak.source.evaluate import ValueTable
from tfleak.source.index import Sources
from tfleak.source.reachable import Lines

_MAX_CONDITIONS = 40  # of one loop, since every sample has the numbers of each
_LARGEST_NUMBER = 1e18


@dataclass
class _ReadLoop:
    """The outermost loop of a frame, or a `fit`, whose source has been read."""

    reading: LoopReading
    fit: keras_fit.Fit | None = None
    conditions: dict[Comparison, Condition] = field(default_factory=dict)


@dataclass
class _Readings:
    """What has been read of each loop, by the key from `_reading_key`."""

    loops: dict[Hashable, _ReadLoop] = field(default_factory=dict)
    later_work: dict[Hashable, list[Work]] = field(default_factory=dict)


class PendingWorkStep:
    """The step for all the streams of one recording.

    A forked worker has the loops of its parent, so what has been read of a loop is kept.
    """

    def __init__(self) -> None:
        self._readings = _Readings()

    def add_pending_work(self, stream: Stream, sources: Sources) -> None:
        """Add the Branch events, each Loop's later work, and each sample's `counters`."""
        try:
            _add_pending_work(stream, sources, self._readings)
        except Exception:
            # What was not read may be costly, so no forecast may say that the job fits.
            for loop in stream.all(Loop):
                loop.followed_by = [Work("call", loop.frame)]
            raise


def _add_pending_work(stream: Stream, sources: Sources, readings: _Readings) -> None:
    seen = seen_loops(stream, sources)
    finder = _WorkFinder(sources, readings)
    new_branches = {loop_id: finder.complete(loop) for loop_id, loop in seen.items()}
    for sample, running in samples_in_loops(stream, seen):
        counters = []
        for loop, table in running:
            counters += finder.read_counters(loop, table)
        sample.counters = counters or None

    events: list[Event] = []
    for event in stream.events:
        if isinstance(event, Loop):
            events += new_branches.pop(event.id, [])
        events.append(event)
    stream.events = events


class _WorkFinder:
    """Reads the source of each loop once, though a loop has a Loop event for each dataset."""

    def __init__(self, sources: Sources, readings: _Readings) -> None:
        self._sources = sources
        self._readings = readings
        self._read_by_site: dict[Hashable, _ReadLoop] = {}
        self._read_by_id: dict[int, _ReadLoop] = {}
        self._later_work: dict[Hashable, list[Work]] = {}
        self._condition_count = 0

    def complete(self, loop: SeenLoop) -> list[Branch]:
        """Fill in a Loop event, and return the branches that are first found in it."""
        if loop.event.kind != "epoch":
            if loop.site not in self._later_work:
                self._later_work[loop.site] = self._later_work_of(loop)
            loop.event.followed_by = list(self._later_work[loop.site])

        new_branches = []
        if loop.is_outermost_in_frame and loop.has_begun:
            read = self._read_by_site.get(loop.site)
            if read is None:
                read = self._read_by_site[loop.site] = self._reading_of(loop)
                new_branches = self._branch_events(loop, read)
            self._read_by_id[loop.event.id] = read
        self._add_early_end(loop)
        return new_branches

    def read_counters(self, loop: SeenLoop, table: ValueTable) -> list[list[float | None]]:
        """Return the id, counter, limit and period of each of a loop's conditions, for a Sample."""
        read = self._read_by_id.get(loop.event.id)
        if read is None:
            return []
        counters = []
        for comparison, condition in read.conditions.items():
            operands = (comparison.counter, comparison.limit, comparison.period)
            counters.append([condition.id, *(_number(operand, table) for operand in operands)])
        return counters

    def _reading_of(self, loop: SeenLoop) -> _ReadLoop:
        key = _reading_key(loop)
        if key not in self._readings.loops:
            self._readings.loops[key] = self._read(loop)
        return replace(self._readings.loops[key], conditions={})  # each stream numbers its own

    def _later_work_of(self, loop: SeenLoop) -> list[Work]:
        key = _reading_key(loop)
        if key not in self._readings.later_work:
            self._readings.later_work[key] = self._find_later_work(loop)
        return self._readings.later_work[key]

    def _read(self, loop: SeenLoop) -> _ReadLoop:
        if loop.event.kind == "fit":
            fit = keras_fit.write_out(loop.table)
            return _ReadLoop(branches.read_loop(self._sources, loop.table, fit.file, fit.loop), fit)
        if loop.node is None:  # `evaluate`, `predict`, or a loop whose source is missing
            return _ReadLoop(LoopReading())
        return _ReadLoop(branches.read_loop(self._sources, loop.table, loop.file, loop.node))

    def _add_early_end(self, loop: SeenLoop) -> None:
        """Say whether a loop can end early, and add what follows a `fit` in its callbacks."""
        outermost = loop
        while not outermost.is_outermost_in_frame and outermost.enclosing:
            outermost = outermost.enclosing
        read = self._read_by_id.get(outermost.event.id)
        if read is None:
            return
        event, stopping_lines = loop.event, read.reading.may_stop_early
        if loop.node is not None:
            event.may_stop_early |= loop.file.first_line(loop.node) in stopping_lines
        elif event.kind == "epoch":
            event.may_stop_early = keras_fit.STEPS_LINE in stopping_lines
        elif read.fit is not None:
            fit = read.fit
            event.may_stop_early = bool(stopping_lines) or fit.fewest_epochs is not None
            if not stopping_lines:  # a callback of the user's may stop it at any time
                event.fewest_rounds = fit.fewest_epochs or 0
            table = loop.table
            if branches.find_work(self._sources, table, fit.file, [fit.loop], fit.after_training):
                event.followed_by.insert(0, Work("callback", event.frame))

    def _find_later_work(self, loop: SeenLoop) -> list[Work]:
        """Return the first work of each kind after a loop, up to the end of the one around it."""
        found: dict[WorkKind, Work] = {}
        for caller in loop.callers:
            last_line = None
            if loop.enclosing and caller is loop.callers[-1] and loop.enclosing.node:
                last_line = _last_line_of_body(loop.enclosing)
            running, following, unread = reachable.statements_around(
                caller.file, caller.line, last_line
            )
            sites = branches.find_work(self._sources, caller.table, caller.file, running, following)
            for kind, site in sites.items():
                found.setdefault(kind, Work(kind, frame_at(site.file, site.first)))
            if unread is not None:  # it may be costly, so no forecast may say that the job fits
                found.setdefault("call", Work("call", frame_at(caller.file, unread)))
        return list(found.values())

    def _branch_events(self, loop: SeenLoop, read: _ReadLoop) -> list[Branch]:
        events = []
        for branch in read.reading.branches:
            if len(read.conditions) >= _MAX_CONDITIONS:
                break
            alternatives = []
            for comparisons in branch.alternatives:
                alternatives.append([self._condition(part, loop, read) for part in comparisons])
            events.append(_branch_event(branch, loop, alternatives))
        return events

    def _condition(self, comparison: Comparison, loop: SeenLoop, read: _ReadLoop) -> Condition:
        """Return the Condition for a comparison, which gets an id when it is first met."""
        if comparison not in read.conditions:
            self._condition_count += 1
            condition = Condition(
                id=self._condition_count,
                sign=comparison.sign,
                is_periodic=comparison.period is not None,
                is_certain=comparison.is_certain,
                first=comparison.first,
            )
            if comparison.loop_depth is not None:
                condition.loop_depth = loop.depth + comparison.loop_depth
            read.conditions[comparison] = condition
        return read.conditions[comparison]


def _reading_key(loop: SeenLoop) -> Hashable:
    """Return a key that is equal for a loop's event in a process and in its forked children."""
    return loop.site, loop.event.id, loop.context.state.table


def _branch_event(
    branch: CostlyBranch, loop: SeenLoop, alternatives: list[list[Condition]]
) -> Branch:
    site, guarded = branch.site, branch.guard.guarded
    if site.file.path == keras_fit.PATH:  # Keras's own work is placed at the call of `fit`
        line = loop.event.frame.line
        site = Lines(loop.file, line, line)
    lines = [guarded.first, guarded.last] if guarded.file.path == site.file.path else None
    frame = frame_at(site.file, site.first)
    return Branch(branch.kind, frame, loop.depth + branch.depth, alternatives, lines)


def _last_line_of_body(loop: SeenLoop) -> int:
    assert loop.node
    return loop.file.last_line(loop.node.body)


def _number(expression: Expression | None, table: ValueTable) -> float | None:
    number = expression.number(table) if expression else None
    if number is None or abs(number) >= _LARGEST_NUMBER:
        return None
    return round(number, 4)
