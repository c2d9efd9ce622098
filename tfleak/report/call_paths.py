"""The call paths that held memory, from which a flame graph is drawn."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PathFrame:
    """One level of a call path. A stage or a native function has no file and line."""

    name: str  # for a line of the user's code, its source
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True, kw_only=True)
class CallPath:
    """The memory that one call path held when its device was fullest."""

    device: str
    pid: int
    part: str  # the name of the field of Split that it counts towards
    frames: tuple[PathFrame, ...]  # innermost first. Memory that has no line has no frames
    bytes: int
