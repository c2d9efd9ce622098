"""Finds what happens inside libraries, below the line that a finding points to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tfleak.analysis.arbiter import Candidate
from tfleak.analysis.model import libraries
from tfleak.analysis.model.lines import place_of
from tfleak.recording.events import Call, Handler, LibraryFrame, LibraryStore
from tfleak.report import LibraryLine, Verdict
from tfleak.report.fixes import Advice, Effect, Fix, Hoist
from tfleak.report.words import format_location


@dataclass(frozen=True)
class LibraryOrigin:
    """A finding's library path, the sentences about it, and its fixes in the light of that."""

    lines: list[LibraryLine]
    evidence: list[str]
    fixes: Sequence[Fix]


def find_library_origin(candidate: Candidate) -> LibraryOrigin:
    """Return the path of the finding's own call, or else the one that allocated its memory."""
    call, fixes = candidate.description.call, candidate.description.fixes
    if call is None or not call.frames:
        return LibraryOrigin([], [], fixes)
    role = "that builds it" if candidate.description.stage else "that makes the call"
    if not call.library_path:
        role = "that allocates most of it"
        call = replace(call, library_path=_allocating_path(candidate, call))
    evidence = libraries.describe_library_line(call, role)

    looping = _repeating_frame(candidate, call)
    if looping and any(isinstance(fix, Hoist) for fix in fixes):
        fixes = _fixes_for_library_loop(call, looping)
    if store := _library_store(candidate):
        storing_call = replace(call, library_path=[store])
        evidence += libraries.describe_library_line(storing_call, "that stores it")
        fixes = [*_change_setting(storing_call), *fixes]
    return LibraryOrigin(libraries.library_lines(call), evidence, fixes)


def _repeating_frame(candidate: Candidate, call: Call) -> LibraryFrame | None:
    """Return the path's outermost frame that is in a loop, if the user's code repeats nothing."""
    handlers = candidate.space.process.timeline.all(Handler)
    if {handler.frame.file for handler in handlers} & {frame.file for frame in call.frames}:
        return None  # a server or a search may be calling the user's line again and again
    return next((record for record in reversed(call.library_path or []) if record.loop_line), None)


def _fixes_for_library_loop(call: Call, looping: LibraryFrame) -> list[Fix]:
    """Return what to do in place of moving a call out of a loop that the user cannot edit."""
    location = format_location(libraries.library_file(looping), looping.loop_line)
    report_it = Advice(
        f"The loop that repeats this is {looping.package}'s own, at {location}, so the call should"
        " be moved out of it there. Until it is, run the work in shorter parts, each in a process"
        " of its own."
    )
    if looping.guards:  # a condition inside the loop decides whether the call is repeated
        call = replace(call, library_path=[looping])
    return [*_change_setting(call), report_it]


def _change_setting(call: Call) -> list[Fix]:
    """Return the advice to keep a path's innermost line from running, if it has a condition."""
    deciding = libraries.deciding_guard(call)
    if deciding is None:
        return []
    record, guard = deciding
    text = (
        f"If a setting of {record.package} makes `{guard.condition}` {str(guard.outcome).lower()},"
        f" change it, so that {libraries.innermost_location(call)} does not run. That can change"
        " results."
    )
    return [Advice(text, effect=Effect.POSSIBLE)]


def _allocating_path(candidate: Candidate, call: Call) -> list[LibraryFrame]:
    """Return the path of the fault's main account, if that is below the line that is shown."""
    if candidate.group is None:
        return []
    case = candidate.group.footprint.main_case
    line = case.account.line
    if line is None or line.place != place_of(call.frames[0]):
        return []
    timeline = case.process.timeline
    if candidate.verdict is not Verdict.LEAK:
        return libraries.path_of_bytes(timeline, line.id)
    if case.account.is_worker:  # its shape counts its lead's samples, and not its own
        return libraries.path_of_growth(timeline, line.id, 0, len(line.bytes))
    return libraries.path_of_growth(timeline, line.id, case.shape.onset, case.shape.end)


def _library_store(candidate: Candidate) -> LibraryFrame | None:
    """Return the library's line that adds to the object which the finding names as the keeper."""
    process = candidate.space.process
    stores = {store.keeper: store.line for store in process.timeline.all(LibraryStore)}
    for history in process.heap.histories:
        if history.keeper.reference.expression == candidate.description.kept_by:
            return stores.get(history.keeper.id)
    return None
