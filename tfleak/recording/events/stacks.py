"""Events about the native call stacks that allocated memory which no Python object retains."""

from dataclasses import dataclass
from typing import List

from tfleak.recording.events.common import UserText

XLA = r"DeviceCompiler|XlaCompilationCache|xla::"  # matches the names of XLA's functions


@dataclass
class NativeFunction:
    library: int  # an index into the event's libraries
    offset: int  # of its first instruction, from the library's start


@dataclass
class NativeStacks:
    """A sample of a line's surviving blocks. It replaces the one before it for that line."""

    line: int
    blocks: int
    libraries: List[UserText]
    functions: List[NativeFunction]
    stacks: List[List[int]]  # indexes into `functions`, innermost first
    votes: List[int]  # for each stack, in proportion to its bytes


@dataclass
class Symbol:
    """The name of a NativeFunction, looked up outside the job. It is empty if it has none."""

    library: UserText
    offset: int
    name: UserText
