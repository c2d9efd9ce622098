"""Builds up the code for one dataset, and tracks what that dataset would produce."""

import math
from dataclasses import dataclass, replace
from typing import Any

from tfleak.experiments.repro import elements
from tfleak.experiments.repro.elements import Element

ENDLESS = math.inf
LENGTH_SLACK = 1.05  # a dataset up to this many times the wanted length is left as it is
_WIDTH = 100


@dataclass(frozen=True)
class DatasetCode:
    """The statements that build a dataset so far. Each method returns a changed copy.

    The target is the stage that the finding is about.
    """

    name: str  # the dataset's variable in the script
    lines: tuple[str, ...]
    element: Element
    count: float  # the number of elements, or ENDLESS
    # How many of the target's elements go into one element of this dataset.
    target_elements: float = 0
    copies: int = 0  # how many copies of the target one iterator over this dataset runs
    is_flat: bool = True  # whether an element is one tensor, or a plain tuple of tensors
    window: int = 0  # the length of each element, if the elements are themselves datasets

    def then(self, method: str, *arguments: object, **changes: Any) -> "DatasetCode":
        """Append a call of a Dataset method. `changes` are the fields that the call alters."""
        lines = _assignment(self.name, f"{self.name}.{method}", *arguments)
        return replace(self, lines=(*self.lines, *lines), **changes)

    def mapped(self, element: Element, *arguments: str) -> "DatasetCode":
        """Append a map that replaces every element with a newly allocated `element`."""
        function = f"lambda *_: {elements.as_tensors(element)}"
        return self.then("map", function, *arguments, element=element, is_flat=True, window=0)

    def batched(self, rows: int, method: str, *arguments: object) -> "DatasetCode":
        """Append a call of a method that combines `rows` elements into one."""
        return self.then(
            method,
            *arguments,
            element=elements.stacked(self.element, int(min(rows, max(self.count, 1)))),
            count=divide_count(self.count, rows),
            target_elements=self.target_elements * rows,
        )

    def cut_to(self, count: int) -> "DatasetCode":
        """Append a take(count) if the dataset is clearly longer than `count`."""
        if self.count > LENGTH_SLACK * count:
            return self.then("take", count, count=count)
        return self

    def with_comment(self, comment: str) -> "DatasetCode":
        """Put a comment above the dataset's last statement."""
        assignment = f"{self.name} = "
        last = max(index for index, line in enumerate(self.lines) if line.startswith(assignment))
        return replace(self, lines=(*self.lines[:last], f"# {comment}", *self.lines[last:]))

    def as_target(self) -> "DatasetCode":
        """Mark the last stage as the target."""
        marked = replace(self, target_elements=1, copies=1)
        return marked.with_comment("This stage holds the memory.")

    def with_preamble(self, *lines: str) -> "DatasetCode":
        """Put `lines` before the existing code."""
        return replace(self, lines=(*lines, *self.lines))


def source(
    name: str, function: str, *arguments: object, element: Element, count: float
) -> DatasetCode:
    """Start a dataset with a call of `tf.data.<function>`."""
    return DatasetCode(name, _assignment(name, f"tf.data.{function}", *arguments), element, count)


def _assignment(name: str, function: str, *arguments: object) -> tuple[str, ...]:
    """Return the lines of `name = function(arguments)`, wrapped if necessary."""
    line = f"{name} = {function}({', '.join(map(str, arguments))})"
    if len(line) <= _WIDTH and line.count("lambda") < 2:  # AutoGraph finds a lambda by its line
        return (line,)
    return (f"{name} = {function}(", *(f"    {argument}," for argument in arguments), ")")


def divide_count(count: float, by: float) -> float:
    """Divide a number of elements, rounding up. ENDLESS stays ENDLESS."""
    return count if count == ENDLESS else math.ceil(count / by)
