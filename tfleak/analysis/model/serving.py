"""Finds repetitions in a job that has no loop of its own: the calls of its handlers, or else time.

The agent counts the calls of any function that a library calls. This module decides when those
calls are the job's work, and makes them its steps, so that the rest of the analysis can go by steps
and phases.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from tfleak.analysis.model.counters import Counter, Counters, handler_changes
from tfleak.analysis.model.phases import BACKGROUND, CLOCKS, HANDLED, UNCOUNTED, Phase
from tfleak.analysis.model.timeline import Series, Timeline
from tfleak.analysis.policy import Policy
from tfleak.recording import events
from tfleak.recording.events import Frame, Listening, StepLabel, UserText
from tfleak.recording.events.kinds import HandlerUnit, PhaseKind

# A handler repeats if its count of ended calls has this many values: zero, and three more.
_MIN_END_COUNTS = 4
# Middleware is called about as often as its view. An inner handler with this many times as many
# calls is the real unit of work.
_INNER_CALLS_FACTOR = 3

_NOWHERE = Frame(UserText(""), 0, UserText(""), UserText(""))
_MAIN_HANDLER_SHARE = 0.1  # of the heaviest handler's weight, for another's calls to be counted
_REQUESTS_PER_ITERATION = 0.5  # a loop during which more are served is the one that sends them
_MAIN_WORK_SHARE = 0.5  # of the run's time, which plain calls must fill to be the job's work


@dataclass(frozen=True, eq=False)
class _Handler:
    """A function that a library calls, with its running totals at each sample."""

    event: events.Handler
    calls: Counter  # those that have ended
    begun: Series  # calls, including those in flight
    allocated: Series  # bytes
    kept: Series
    in_loop: Series  # the part of `allocated` that was allocated in a loop
    is_counted: bool

    @property
    def ended(self) -> Series:
        return self.calls.series


@dataclass(frozen=True)
class _Period:
    """A set of samples that is to become one phase."""

    kind: PhaseKind
    frame: Frame
    indices: Sequence[int]
    count: Series | None = None  # the repetitions so far, at every sample of the process

    def overlaps(self, indices: Sequence[int]) -> bool:
        return indices[0] <= self.indices[-1] and self.indices[0] <= indices[-1]


def has_requests(timeline: Timeline) -> bool:
    return any(handler.unit == "request" for handler in timeline.all(events.Handler))


def with_handlers_as_steps(
    counters: Counters, loops: Sequence[Phase], policy: Policy, is_injected: bool
) -> Timeline:
    """Return a timeline with a phase for each period of serving, or the same object if none.

    `loops` has the phases that were found in the timeline as it is.
    """
    timeline = counters.timeline
    if timeline.indexed(StepLabel):
        return timeline
    periods: list[_Period] = []
    for period in _Server(counters, loops, policy).periods(is_injected):
        if not any(period.overlaps(other.indices) for other in periods):
            periods.append(period)
    for period in periods:
        timeline = _add_phase(timeline, period)
    return timeline


class _Server:
    """Looks in one process for periods in which calls of handlers, or threads, did the work."""

    def __init__(self, counters: Counters, loops: Sequence[Phase], policy: Policy) -> None:
        self._timeline = counters.timeline
        self._steps = counters.steps.series
        self._elements = counters.elements.series
        self._loops = loops
        self._policy = policy
        self._handlers = {handler.event.id: handler for handler in _read_handlers(counters)}
        self._by_counter = {handler.calls: handler for handler in self._handlers.values()}
        self._trained_until = max((loop.indices[-1] for loop in loops if loop.trains), default=0)

    def periods(self, is_injected: bool) -> Iterator[_Period]:
        """Yield the possible periods of serving, those with the best way of counting first."""
        for unit in HANDLED:
            handlers = [
                handler
                for handler in self._handlers.values()
                if handler.event.unit == unit and self._is_entry_point(handler)
            ]
            if handlers:
                yield from self._period_of_calls(unit, handlers)
        yield from self._background_period()
        yield from self._uncounted_period(is_injected)

    def _repeats(self, handler: _Handler) -> bool:
        """Return whether a handler's calls ended at several different times.

        Threads that each run a loop also make many calls, but those all end together.
        """
        return handler.is_counted and len(set(handler.ended)) >= _MIN_END_COUNTS

    def _enclosing(self, handler: _Handler) -> Iterator[_Handler]:
        """Yield the handlers within whose calls this one runs, innermost first."""
        counter = handler.calls.parent
        while counter:
            yield self._by_counter[counter]
            counter = counter.parent

    def _is_entry_point(self, handler: _Handler) -> bool:
        """Return whether a handler's calls are units of work in their own right.

        A callback that a library calls for a handler, such as a sort key, is a part of its call.
        """
        if handler.event.unit == "request":
            return handler.is_counted
        return self._repeats(handler) and not any(map(self._repeats, self._enclosing(handler)))

    def _entry_point_of(self, handler: _Handler) -> _Handler | None:
        for candidate in (handler, *self._enclosing(handler)):
            if self._is_entry_point(candidate):
                return candidate
        return None

    def _with_callbacks(self, entry_point: _Handler) -> list[_Handler]:
        """Return an entry point, and the handlers that are a part of its calls."""
        handlers = self._handlers.values()
        return [handler for handler in handlers if self._entry_point_of(handler) is entry_point]

    def _weights(self, handlers: Sequence[_Handler]) -> dict[_Handler, float]:
        """Map each entry point to the bytes that it kept or, if all keep little, allocated."""
        gained, allocated = {}, {}
        for handler in handlers:
            parts = self._with_callbacks(handler)
            kept = self._timeline.total(part.kept for part in parts)
            gained[handler] = _steady_gain(handler, kept)
            allocated[handler] = sum(part.allocated[-1] for part in parts)
        return allocated if sum(gained.values()) < self._policy.least_noticeable else gained

    def _main_handlers(self, handlers: Sequence[_Handler]) -> list[_Handler]:
        """Return the handlers that keep memory, or else do the work, the heaviest first.

        A health check must neither dilute the growth per request, nor make a leak seem to stop.
        """
        weights = self._weights(handlers)
        ranked = sorted(handlers, key=lambda handler: -weights[handler])
        least_weight = _MAIN_HANDLER_SHARE * weights[ranked[0]]
        main = [handler for handler in ranked if weights[handler] >= least_weight]

        # A request that passes through middleware to its view must count only once.
        inner, outer = [], []
        for handler in main:
            if any(enclosing in main for enclosing in self._enclosing(handler)):
                inner.append(handler)
            else:
                outer.append(handler)
        inner_calls = sum(handler.begun[-1] for handler in inner)
        outer_calls = sum(handler.begun[-1] for handler in outer)
        if inner and inner_calls >= _INNER_CALLS_FACTOR * outer_calls:
            return inner
        return outer

    def _period_of_calls(
        self, unit: HandlerUnit, handlers: Sequence[_Handler]
    ) -> Iterator[_Period]:
        """Yield the period in which these handlers were called, if that is the job's work."""
        main = self._main_handlers(handlers)
        begun = self._timeline.total(handler.begun for handler in main)
        # Ended calls are what is counted: one in flight has not yet shown what it leaves behind.
        ended = self._timeline.total(handler.ended for handler in main)

        def counts(at: int) -> tuple[float, ...]:
            return begun[at], ended[at], self._steps[at], self._elements[at]

        taken = self._samples_of_loops(unit, ended)
        active = []
        for at in range(1, len(ended)):
            had_open_call = begun[at] and ended[at - 1] < begun[at]
            if at not in taken and had_open_call and counts(at) != counts(at - 1):
                active.append(at)
        if not active:
            return
        serves_only_requests = unit == "request" and not taken
        repeats = len({ended[at] for at in active}) >= self._policy.fewest_repetitions
        if serves_only_requests or (repeats and self._is_main_work(unit, active)):
            yield _Period(unit, main[0].event.frame, _with_idle_samples(active, taken), ended)

    def _samples_of_loops(self, unit: HandlerUnit, ended: Series) -> set[int]:
        """Return the samples at which a loop is a better measure of progress than calls are.

        A training job is not judged by the calls of its loaders or of its endpoint for metrics.
        """
        taken: set[int] = set()
        if unit != "request":
            taken.update(range(self._trained_until + 1))
        for loop in self._loops:
            if not loop.code:
                continue
            enclosing = (self._handlers.get(handler_id) for handler_id in loop.code.handlers)
            if any(handler and self._is_entry_point(handler) for handler in enclosing):
                continue
            first, last = loop.indices[0], loop.indices[-1]
            # A loop that sends the requests makes about as many iterations as there are requests.
            calls = ended[last] - ended[first]
            sends_requests = unit == "request" and calls > _REQUESTS_PER_ITERATION * loop.iterations
            is_counted = loop.long_enough and loop.axes[-1].unit not in CLOCKS
            if loop.trains or loop.steps > 1 or (is_counted and not sends_requests):
                taken.update(range(first, last + 1))
        return taken - {0}

    def _is_main_work(self, unit: PhaseKind, indices: Sequence[int]) -> bool:
        """Return whether these samples show the job's work, not its loading or a side task."""
        steps, times = self._steps, self._timeline.times
        if unit == "request":
            return True
        next_sample = min(indices[-1] + 1, len(steps) - 1)
        steps_follow = steps[-1] > steps[next_sample]
        if unit != "call":
            return not steps_follow
        share = (times[indices[-1]] - times[indices[0]]) / (times[-1] - times[self._timeline.start])
        fills_the_run = share > _MAIN_WORK_SHARE or not self._timeline.indexed(events.Exit)
        return fills_the_run and not steps_follow and not self._trained_until

    def _background_period(self) -> Iterator[_Period]:
        """Yield the period in which a thread or coroutine with a loop of its own was busy."""
        workers = [
            handler
            for handler in self._handlers.values()
            if handler.event.unit != "call" and handler.in_loop[-1]
        ]
        if not workers:
            return
        allocated = self._timeline.total(worker.in_loop for worker in workers)
        kept = self._timeline.total(worker.kept for worker in workers)
        most_kept = list(accumulate(kept, max))
        busy = []
        for at in range(self._trained_until + 1, len(allocated)):
            work = allocated[at] - allocated[at - 1]
            keeps_more = most_kept[at] > most_kept[at - 1]
            if work >= self._policy.least_work or (work > 0 and keeps_more):
                busy.append(at)
        if len(busy) >= self._policy.fewest_repetitions and self._is_main_work(BACKGROUND, busy):
            main = max(workers, key=lambda worker: (worker.kept[-1], worker.in_loop[-1]))
            period = _Period(BACKGROUND, main.event.frame, busy)
            if not any(loop.long_enough and period.overlaps(loop.indices) for loop in self._loops):
                yield period

    def _uncounted_period(self, is_injected: bool) -> Iterator[_Period]:
        """Yield a period for a server with no known handler, or an injected job with no loop."""
        samples = self._timeline.samples
        listening = self._timeline.indexed(Listening)
        if listening:
            first, _ = listening[0]
        elif is_injected and not any(loop.long_enough for loop in self._loops):
            first = 0
        else:
            return
        indices = range(max(first, self._trained_until) + 1, len(samples))
        stepping = [at for at in indices if self._steps[at] > self._steps[at - 1]]
        if len(stepping) >= self._policy.fewest_repetitions:
            yield _Period(UNCOUNTED, _NOWHERE, stepping, self._steps)
        elif indices and samples[-1].time - samples[first].time >= self._policy.shortest_by_clock:
            yield _Period(UNCOUNTED, _NOWHERE, indices)


def _read_handlers(counters: Counters) -> Iterator[_Handler]:
    """Yield each handler that has any recorded calls, with its totals as series."""
    timeline = counters.timeline
    changes_of = handler_changes(timeline)
    for event in timeline.all(events.Handler):
        changes = changes_of.get(event.id)
        if changes:
            yield _Handler(
                event,
                calls=counters.handlers[event.id],
                begun=timeline.to_series(changes, lambda handled: handled.begun),
                allocated=timeline.to_series(changes, lambda handled: handled.allocated),
                kept=timeline.to_series(changes, lambda handled: handled.kept),
                in_loop=timeline.to_series(changes, lambda handled: handled.allocated_in_loop),
                is_counted=changes[-1][1].is_counted,
            )


def _steady_gain(handler: _Handler, kept: Series) -> float:
    """Return twice what `kept` gained over the middle half of a handler's calls.

    That leaves out what the first call loads and what the last one frees.
    """
    lowest: dict[float, float] = {}
    for calls, size in zip(handler.ended, kept, strict=True):
        lowest[calls] = min(size, lowest.get(calls, size))
    sizes = [size for calls, size in lowest.items() if calls]
    if not sizes:
        return 0
    return max(sizes[len(sizes) * 3 // 4] - sizes[len(sizes) // 4], 0) * 2


def _with_idle_samples(active: list[int], taken: set[int]) -> list[int]:
    """Add the first sample of each idle period, which shows what was left without temporaries."""
    idle = [at + 1 for at, after in pairwise(active) if after > at + 1 and at + 1 not in taken]
    return sorted([*active, *idle])


def _add_phase(timeline: Timeline, period: _Period) -> Timeline:
    """Return a timeline in which a period is a phase, and its calls are counted as steps."""
    first, last = period.indices[0], period.indices[-1]
    code = events.Phase(-first, period.kind, period.frame)
    members = set(period.indices)
    loops_in_handlers = {phase.id for phase in timeline.all(events.Phase) if phase.handlers}
    samples = list(timeline.samples)
    extra_steps = 0
    for at in range(first, len(samples)):
        before, sample = timeline.samples[at - 1], timeline.samples[at]
        if at in members and period.count:
            # What was served before the process was first sampled counts too.
            calls_before = period.count[at - 1] if at > 1 else 0
            extra_steps += round(period.count[at] - calls_before) - (sample.steps - before.steps)
        samples[at] = replace(sample, steps=sample.steps + extra_steps)
        if at in members:
            samples[at] = replace(samples[at], phase=code.id, loops=None)
        elif at < last and (sample.phase in loops_in_handlers or period.count is None):
            samples[at] = replace(samples[at], phase=None, loops=None)
    return timeline.with_phase(code, samples)
