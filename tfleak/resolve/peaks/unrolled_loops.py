"""Finds the loop in the user's source that added the same ops to a graph again and again."""

import libcst as cst

from tfleak.recording.events import Frame, RepeatedOps
from tfleak.recording.streams import Stream
from tfleak.resolve.call_sites import frame_at
from tfleak.source.index import Sources

_LOOPS = (cst.For, cst.While, cst.BaseComp)


def find_unrolled_loops(stream: Stream, sources: Sources) -> None:
    """Give each RepeatedOps the innermost loop around any of its lines, if there is one."""
    for repeated in stream.all(RepeatedOps):
        loops = (_loop_around(frame, sources) for frame in repeated.frames)
        repeated.loop = next(filter(None, loops), None)


def _loop_around(frame: Frame, sources: Sources) -> Frame | None:
    """Return the first line of the innermost loop that has this line, in the same function."""
    file = sources.file(frame.file)
    enclosing: list[cst.CSTNode] = file.nodes_at(frame.line, (*_LOOPS, cst.FunctionDef))
    if not enclosing or isinstance(enclosing[-1], cst.FunctionDef):
        return None
    return frame_at(file, file.first_line(enclosing[-1]), frame.function)
