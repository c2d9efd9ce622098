"""Finds what each line of the user's code did repeatedly: traces, graph ops, models, fits."""

from dataclasses import dataclass

from tfleak.analysis.model.lines import Place, place_of
from tfleak.analysis.model.timeline import Series, Timeline
from tfleak.recording.events import (
    Activity,
    Call,
    Frame,
    FunctionCreation,
    LibraryFrame,
    LibraryPath,
    OpCounts,
    Traces,
)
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
    library_path: list[LibraryFrame] | None = None
    creation: Call | None = None  # for traces, the call that created their `tf.function`s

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
        return Call(self.activity.frames, self.activity.name, library_path=self.library_path)

    @property
    def written_call(self) -> Call:
        """Return the call, starting from its line in the function being traced if it has one."""
        if not self.activity.written:
            return self.call
        frames = [self.activity.written, *self.activity.frames]
        return Call(frames, self.activity.name, library_path=self.library_path)

    @property
    def creating_call(self) -> Call:
        """Return the call that created the traced functions, or else the one that traced them."""
        return self.creation or self.call

    @property
    def is_made_anew(self) -> bool:
        """Return whether the traces come from new functions, and not from new arguments."""
        functions = self.traces.functions if self.traces else 0
        return functions > 1 and functions * _TRACES_OF_A_NEW_FUNCTION >= self.count


def find_repeated_calls(timeline: Timeline) -> list[RepeatedCall]:
    """Return the process's repeated activities, the most frequent first."""
    traces = {event.activity: event for event in timeline.all(Traces)}
    ops = {event.activity: event.types for event in timeline.all(OpCounts)}
    paths = {event.subject: event.path for event in timeline.all(LibraryPath)}
    creations = {event.activity: event.call for event in timeline.all(FunctionCreation)}
    repeated_calls = [
        RepeatedCall(
            activity,
            timeline.to_series(timeline.censuses[activity.id], lambda census: census.made),
            timeline.alive(activity.id),
            traces.get(activity.id),
            ops.get(activity.id, {}),
            paths.get(activity.id),
            creations.get(activity.id),
        )
        for activity in timeline.all(Activity)
        if activity.frames and activity.id in timeline.censuses
    ]
    return sorted(repeated_calls, key=lambda repeated: -repeated.count)
