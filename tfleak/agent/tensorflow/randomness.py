"""Tells whether a dataset's function draws random numbers. A cache after it would freeze them."""

from __future__ import annotations

import re
from typing import Any

_FUNCTION_ATTRIBUTES = ("_map_func", "_predicate", "_scan_func")
_RANDOM_OP = re.compile(r"Random|Rng|Multinomial|TruncatedNormal|SampleDistorted")
# These are marked as stateful, but give the same result for the same element.
_REPEATABLE_OP = re.compile(r"Dataset|LookupTable(Find|Size)|ReadFile|Assert|Print")


def describe(dataset: Any) -> dict[str, int | None]:
    """Return the Node argument `is_random`, or nothing if the dataset has no function.

    It is None if the function has other state or runs Python, so that there is no telling.
    """
    for attribute in _FUNCTION_ATTRIBUTES:
        traced = getattr(vars(dataset).get(attribute), "_function", None)
        graph = getattr(traced, "graph", None)
        if graph is not None:
            return {"is_random": _is_random(graph)}
    return {}


def _is_random(graph: Any) -> int | None:
    operations = graph.get_operations()
    # A call or a branch is stateful if anything inside it is.
    stateful = {op.type for op in operations if getattr(op, "_is_stateful", True)}
    if any(_RANDOM_OP.search(name) for name in stateful):
        return 1
    # Keras's random layers give stateless ops a seed from a variable, which they then advance.
    if "AssignVariableOp" in stateful and any(_RANDOM_OP.search(op.type) for op in operations):
        return 1
    if all(_REPEATABLE_OP.search(name) for name in stateful):
        return 0
    return None
