"""Finds what happens inside libraries, below the line that a finding points to."""

from dataclasses import dataclass, field, replace

from tfleak.analysis.arbiter import Candidate
from tfleak.analysis.model import libraries
from tfleak.analysis.model.lines import place_of
from tfleak.recording.events import Call, LibraryFrame, LibraryStore
from tfleak.report import LibraryLine, Verdict


@dataclass(frozen=True)
class LibraryOrigin:
    """A finding's library path, and the sentences about it."""

    lines: list[LibraryLine] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)


def find_library_origin(candidate: Candidate) -> LibraryOrigin:
    """Return the path of the finding's own call, or else the one that allocated its memory."""
    call = candidate.description.call
    if call is None or not call.frames:
        return LibraryOrigin()
    role = "that builds it" if candidate.description.stage else "that makes the call"
    if not call.library_path:
        role = "under which most of it is allocated"
        call = replace(call, library_path=_allocating_path(candidate, call))
    evidence = libraries.describe_library_line(call, role)
    if store := _library_store(candidate):
        storing_call = replace(call, library_path=[store])
        evidence += libraries.describe_library_line(storing_call, "that stores it")
    return LibraryOrigin(libraries.library_lines(call), evidence)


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
