"""Finds what each line of the user's code did repeatedly: traces, graph ops, models, fits."""

from dataclasses import dataclass

from tfleak.analysis.model.lines import Place, place_of
from tfleak.analysis.model.timeline import Series, Timeline
from tfleak.recording.events import Activity, Call, Frame, OpCounts, Traces
from tfleak.recording.events.kinds import ActivityKind

_TRACES_OF_A_NEW_FUNCTION = 2  # one that makes variables is traced again without them


@dataclass(frozen=True, eq=False)
class RepeatedCall:
    """A call that leaks if a loop repeats it, such as one that traces or builds a model.

    It is the recording's `Activity`, with how many of its objects had been made and were alive at
    each sample.
    """

    activity: Activity
    made: Series
    alive: Series
    traces: Traces | None
    ops: dict[str, int]

    @property
    def count(self) -> int:
        return round(self.made[-1])

    @property
    def frame(self) -> Frame:
        return self.activity.frames[0]

    @property
    def place(self) -> Place:
        return place_of(self.frame)

    @property
    def kind(self) -> ActivityKind:
        return self.activity.kind

    @property
    def call(self) -> Call:
        return Call(self.activity.frames, self.activity.name)

    @property
    def written_call(self) -> Call:
        """Return the call, starting from its line in the function being traced if it has one."""
        frames = list(self.activity.frames)
        if self.activity.written:
            frames.insert(0, self.activity.written)
        return Call(frames, self.activity.name)

    @property
    def is_made_anew(self) -> bool:
        """Return whether the traces come from new functions, and not from new arguments."""
        functions = self.traces.functions if self.traces else 0
        return functions > 1 and functions * _TRACES_OF_A_NEW_FUNCTION >= self.count


def find_repeated_calls(timeline: Timeline) -> list[RepeatedCall]:
    """Return the process's repeated activities, the most frequent first."""
    traces = {event.activity: event for event in timeline.all(Traces)}
    ops = {event.activity: event.types for event in timeline.all(OpCounts)}
    repeated_calls = [
        RepeatedCall(
            activity,
            timeline.to_series(timeline.censuses[activity.id], lambda census: census.made),
            timeline.alive(activity.id),
            traces.get(activity.id),
            ops.get(activity.id, {}),
        )
        for activity in timeline.all(Activity)
        if activity.frames and activity.id in timeline.censuses
    ]
    return sorted(repeated_calls, key=lambda repeated: -repeated.count)
