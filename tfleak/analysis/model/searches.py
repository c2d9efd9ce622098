"""Makes one phase of a search: a library's loop that trains a model again and again.

The loop is not in the user's code, so the recording has only the `fit` or the loop inside each
trial. This module puts the trials around those, as if the user had written the outer loop.

Trials that are known only as calls of the user's function need the ledger. A forecast takes later
trials to be like those seen. It does not know of a larger model that is yet to be tried, of a
callback that stops the search, or of work after it. A search that a loop starts again has no known
end.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tfleak.analysis.model.counters import Counters, handler_changes
from tfleak.analysis.model.phases import SEARCH, Phase
from tfleak.analysis.model.timeline import Series, Timeline
from tfleak.recording import events
from tfleak.recording.events import Branch, Handler, Loop, Sample, StepLabel, UserText

# A function that an unknown library calls is taken for a trial from this many calls on.
_MIN_CALLS = 3
# A function that makes fewer steps than this in a call is a step, and not a whole training run.
_MIN_STEPS_PER_CALL = 3


@dataclass(frozen=True)
class _Search:
    """A Handler whose calls are trials."""

    handler: Handler
    begun: Series  # the trials so far, at every sample of the process
    indices: Sequence[int]  # of its samples
    is_in_a_loop: bool  # of the user's, which may start the search again


def with_searches_as_phases(
    counters: Counters, phases: Sequence[Phase], is_injected: bool
) -> Timeline:
    """Return a timeline with a phase for each search, or the same object if there is none.

    `phases` has those that were found in the timeline as it is.
    """
    timeline = counters.timeline
    if timeline.indexed(StepLabel):
        return timeline
    taken: set[int] = set()
    for search in _find_searches(counters, phases):
        if taken.isdisjoint(search.indices):
            taken.update(search.indices)
            timeline = _add_phase(timeline, search, is_injected)
    return timeline


def _find_searches(counters: Counters, phases: Sequence[Phase]) -> Iterator[_Search]:
    """Yield each possible search, those of known tuners first."""
    timeline = counters.timeline
    changes = handler_changes(timeline)
    handlers = [
        handler
        for handler in timeline.all(Handler)
        if handler.unit != "request" and handler.id in changes
    ]
    handlers.sort(key=lambda handler: (handler.unit != "trial", handler.id))
    codes = timeline.all(events.Phase)
    for handler in handlers:
        if not changes[handler.id][-1][1].is_counted:
            continue
        begun = timeline.to_series(changes[handler.id], lambda handled: handled.begun)
        ended = counters.handlers[handler.id].series
        inner = {code.id for code in codes if handler.id in code.handlers}
        if handler.unit != "trial" and not _trains_in_each_call(begun, ended, phases, inner):
            continue

        in_calls = []
        for at, sample in enumerate(timeline.samples):
            # A function is recorded only from its second call on.
            is_in_first_call = not begun[at] and sample.phase in inner
            if at and (begun[at] > ended[at] or is_in_first_call):
                in_calls.append(at)
        if not in_calls:
            continue
        members = set(in_calls)
        span = range(in_calls[0], in_calls[-1] + 1)
        indices = [at for at in span if at in members or timeline.samples[at].phase is None]
        outer = {code.id for code in codes if code.kind == "loop"} - inner
        is_in_a_loop = any(timeline.samples[at].phase in outer for at in indices)
        yield _Search(handler, begun, indices, is_in_a_loop)


def _trains_in_each_call(
    begun: Series, ended: Series, phases: Sequence[Phase], inner: set[int]
) -> bool:
    """Return whether a function's calls are whole training runs. `inner` has its phases' ids."""
    calls = begun[-1]
    # Threads that each train a model all begin before any has ended.
    if calls < _MIN_CALLS or not ended[begun.index(calls)]:
        return False
    for phase in phases:
        is_a_run = phase.kind == "fit" or phase.steps >= _MIN_STEPS_PER_CALL * calls
        if phase.code and phase.code.id in inner and phase.trains and is_a_run:
            return True
    return False


def _add_phase(timeline: Timeline, search: _Search, is_injected: bool) -> Timeline:
    """Return a timeline in which a search is a phase, and its trials are the outermost loop."""
    handler, first, last = search.handler, search.indices[0], search.indices[-1]
    planned = handler.planned
    if is_injected or search.is_in_a_loop or search.begun[-1] > (planned or 0):
        planned = None  # the plan is not that of the trials which were counted
    code = events.Phase(-first, SEARCH, handler.frame, UserText(handler.unit), planned)
    loop = Loop(-first, "loop", handler.frame)

    members = set(search.indices)
    samples: list[Sample] = list(timeline.samples)
    counted = 0
    for at in range(first, len(samples)):
        before, sample = timeline.samples[at - 1], timeline.samples[at]
        outer_gain = sample.rounds - before.rounds
        inner_gain = sample.inner_rounds - before.inner_rounds
        if at in members:
            trial = max(round(search.begun[at]), 1)
            inner_loops = [] if search.is_in_a_loop else sample.loops or []
            sample = replace(
                sample, phase=code.id, loops=[[loop.id, trial - 1, planned], *inner_loops]
            )
            if not search.is_in_a_loop:
                inner_gain = outer_gain
            outer_gain, counted = trial - counted, trial
        samples[at] = replace(
            sample,
            rounds=samples[at - 1].rounds + outer_gain,
            inner_rounds=samples[at - 1].inner_rounds + inner_gain,
        )

    branches = []
    for at, branch in timeline.indexed(Branch):
        if not first - 1 <= at <= last:
            branches.append((at, branch))
        elif not search.is_in_a_loop:
            branches.append((at, _one_loop_deeper(branch)))
    timeline = timeline.with_phase(code, samples)
    timeline = timeline.with_events(Loop, [*timeline.indexed(Loop), (first, loop)])
    return timeline.with_events(Branch, branches)


def _one_loop_deeper(branch: Branch) -> Branch:
    alternatives = []
    for conditions in branch.alternatives:
        deeper = []
        for condition in conditions:
            if condition.loop_depth is not None:
                condition = replace(condition, loop_depth=condition.loop_depth + 1)
            deeper.append(condition)
        alternatives.append(deeper)
    return replace(branch, depth=branch.depth + 1, alternatives=alternatives)
