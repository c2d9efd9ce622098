"""Runs each step of `resolve` over a recording, and then removes the raw facts."""

from tfleak.recording.events import Note, UserText
from tfleak.recording.events.raw import RawFact, SourceText
from tfleak.recording.snapshot import SharedStream
from tfleak.recording.streams import Recording, Stream
from tfleak.resolve import data_files


def resolve(recording: Recording) -> Recording:
    """Interpret a recording's raw facts in place, and return the recording.

    It may be thinned, cut short or still growing. One that has no raw facts is left as it is.
    """
    # A forked process does not copy the files that its parent has already copied.
    shared_texts = {copy.file: copy.text for copy in recording.all(SourceText)}
    if recording.last(RawFact):
        data_files.add_sizes_to_nodes(recording)
        for stream in recording.agents:
            if not isinstance(stream, SharedStream):
                own_texts = {copy.file: copy.text for copy in stream.all(SourceText)}
                _run_steps(stream, shared_texts | own_texts)
    for stream in recording.streams:
        stream.events = [event for event in stream.events if not isinstance(event, RawFact)]
    return recording


def _run_steps(stream: Stream, texts: dict[str, str]) -> None:
    """Run the steps in order. One that fails becomes a note, so that there is still a report."""
    # LibCST takes a third of a second and 20 MiB to import, so it waits until it is needed.
    from tfleak.resolve import call_sites, keepers, loops, pending_work
    from tfleak.resolve.peaks import naming
    from tfleak.source.index import Sources

    steps = [
        call_sites.drop_edited_files,  # first, so that no other step reads them
        loops.complete_loops,
        pending_work.add_pending_work,
        call_sites.complete_frames,
        call_sites.place_calls,
        call_sites.place_adopted_stages,
        call_sites.find_cleanups,
        call_sites.count_handlers_loop_bytes,
        keepers.describe_keepers,
        naming.name_tensors,
    ]
    sources = Sources(texts)
    for step in steps:
        try:
            step(stream, sources)
        except Exception as error:
            text = f"tfleak failed in {step.__name__}, so the report may be incomplete."
            stream.events.append(Note(text, UserText(f"{type(error).__name__}: {error}")))
