"""Describes a line's surviving blocks, from the sample that was taken with their native stacks."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TypeVar

from tfleak.analysis.model.lines import Stack
from tfleak.analysis.rules.rule import Case
from tfleak.report import NativeFrame
from tfleak.report.words import size

_Value = TypeVar("_Value")

# Functions that allocate on behalf of their callers: allocators, containers and strings.
_HELPERS = re.compile(
    r"^(operator new|std::|__gnu_cxx::|absl::|Eigen::|google::protobuf::|tsl::(gtl|tstring))"
    r"|alloc|strdup|Tensor::Tensor",
    re.IGNORECASE,
)
# The interpreter and the means of calling native code, which say nothing about what was called.
_PLUMBING = re.compile(r"^(lib)?python\d|^_ctypes|^libffi")
_ARRAY_DATA = "PyDataMem_"  # the start of the names of NumPy's allocator


def describe(case: Case) -> list[str]:
    """Return sentences on the function that allocated the blocks, and on their size and number."""
    sentences = []
    function, kernel = allocating_function(case), allocating_kernel(case)
    if case.stacks.share(_ARRAY_DATA) >= case.policy.cause_share:
        sentences.append("Most of it is the data of NumPy arrays.")
    elif function and function.function.startswith("0x"):
        sentences.append(f"The allocating code is in {function.library}.")
    elif function and not (kernel and kernel in function.function):
        sentences.append(f"The allocating code is `{function.function}` in {function.library}.")
    block_size = _majority(case, case.stacks.size_votes)
    if block_size:
        votes = case.stacks.size_votes
        count = case.shape.gained * votes[block_size] / sum(votes.values()) / block_size
        rounded = max(round(float(f"{count:.2g}")), 1)  # it comes from a sample
        sentences.append(f"It is in about {rounded:,} blocks, typically of {size(block_size)}.")
    return sentences


def allocating_function(case: Case) -> NativeFrame | None:
    """Return the function that asked for most of the line's memory, if one did."""
    return _in_most_stacks(case, _first_caller)


def allocating_kernel(case: Case) -> str | None:
    """Return the class of the op kernel that allocated most of the line's memory, if one did."""
    return _in_most_stacks(case, _kernel_in)


def _in_most_stacks(case: Case, find: Callable[[Stack], _Value | None]) -> _Value | None:
    votes = Counter[_Value | None]()
    for stack, count in case.stacks.votes.items():
        votes[find(stack)] += count
    return _majority(case, votes)


def _majority(case: Case, votes: Mapping[_Value, int]) -> _Value | None:
    """Return the value that has enough of the votes to stand for all of the line's memory."""
    for value, count in Counter(votes).most_common(1):
        if count >= case.policy.cause_share * sum(votes.values()):
            return value
    return None


def _first_caller(stack: Stack) -> NativeFrame | None:
    """Return the innermost function that allocates for itself, or None for a Python object."""
    for frame in stack:
        if _PLUMBING.search(frame.library) or frame.function.startswith(_ARRAY_DATA):
            return None
        if not (_HELPERS.search(frame.function) or frame.library.startswith("libstdc++")):
            return frame
    return None


def _kernel_in(stack: Stack) -> str | None:
    """Return the class of the innermost `Compute` method on a stack, other than a device's."""
    for frame in stack:
        scope, _, method = frame.function.rpartition("::")
        if method in ("Compute", "ComputeAsync") and not scope.endswith("Device"):
            return scope.rpartition("::")[2].removesuffix("<>")
    return None
