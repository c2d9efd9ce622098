"""Patches for functions that are traced again, and graphs that grow."""

from collections.abc import Iterator

from tfleak.patches.candidate import Problem, Proposal


def propose(problem: Problem) -> Iterator[Proposal]:
    """Yield the edits for a finding, the best first. Yield nothing if it is of another subject."""
    yield from ()
