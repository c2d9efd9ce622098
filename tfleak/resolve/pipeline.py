"""Runs each step of `resolve` over a recording, and then removes the raw facts."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tfleak.recording.events import Note, UserText
from tfleak.recording.events.raw import (
    FrameValues,
    LoadedCode,
    LoopContext,
    LoopStates,
    RawFact,
    SourceText,
)
from tfleak.recording.snapshot import SharedStream
from tfleak.recording.streams import Recording, Stream
from tfleak.resolve import data_files

if TYPE_CHECKING:
    from tfleak.source.index import Sources

_Step = Callable[[Stream, "Sources"], None]


def resolve(recording: Recording) -> Recording:
    """Interpret a recording's raw facts in place, and return the recording.

    It may be thinned, cut short or still growing. One that has no raw facts is left as it is.
    """
    if recording.last(RawFact):
        data_files.add_sizes_to_nodes(recording)
        _resolve_agents(recording)
    for stream in recording.streams:
        stream.events = [event for event in stream.events if not isinstance(event, RawFact)]
    return recording


def _resolve_agents(recording: Recording) -> None:
    # A forked process does not write the files and tables that its parent has already written.
    shared_texts = {copy.file: copy.text for copy in recording.all(SourceText)}
    recording.source_texts = shared_texts
    recording.changed_files = _find_changed_files(recording)
    shared_tables = {table.id: table for table in recording.all(FrameValues)}
    steps = _steps()
    for stream in recording.agents:
        if not isinstance(stream, SharedStream):
            _add_inherited_tables(stream, shared_tables)
            own_texts = {copy.file: copy.text for copy in stream.all(SourceText)}
            _run_steps(steps, stream, shared_texts | own_texts)


def _find_changed_files(recording: Recording) -> set[str]:
    """Return the files that were written after the job began, or whose copies differ."""
    changed = {loaded.file for loaded in recording.all(LoadedCode)}
    for copy in recording.all(SourceText):
        if copy.text != recording.source_texts[copy.file]:
            changed.add(copy.file)
    return changed


def _add_inherited_tables(stream: Stream, tables: dict[int, FrameValues]) -> None:
    """Append the tables that a stream refers to and that another process wrote."""
    used = {state.table for event in stream.all(LoopStates) for state in event.states}
    for context in stream.all(LoopContext):
        used.add(context.state.table)
        used.update(caller.table for caller in context.callers)
    used.difference_update(table.id for table in stream.all(FrameValues))
    stream.events += [table for table in tables.values() if table.id in used]


def _steps() -> list[_Step]:
    # LibCST takes a third of a second and 20 MiB to import, so it waits until it is needed.
    from tfleak.resolve import call_sites, keepers, library_paths, loops, pending_work
    from tfleak.resolve.peaks import naming, unrolled_loops

    return [
        call_sites.drop_edited_files,  # first, so that no other step reads them
        loops.complete_loops,
        pending_work.PendingWorkStep().add_pending_work,
        call_sites.complete_frames,
        call_sites.place_calls,
        call_sites.place_adopted_stages,
        call_sites.find_cleanups,
        call_sites.count_handlers_loop_bytes,
        keepers.describe_keepers,
        naming.name_tensors,
        library_paths.find_library_stores,
        library_paths.complete_library_paths,
        unrolled_loops.find_unrolled_loops,
    ]


def _run_steps(steps: list[_Step], stream: Stream, texts: dict[str, str]) -> None:
    """Run the steps in order. One that fails becomes a note, so that there is still a report."""
    from tfleak.source.index import Sources

    sources = Sources(texts)
    for step in steps:
        try:
            step(stream, sources)
        except Exception as error:
            text = f"tfleak failed in {step.__name__}, so the report may be incomplete."
            stream.events.append(Note(text, UserText(f"{type(error).__name__}: {error}")))
