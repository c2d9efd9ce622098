"""Reads the graph of a `tf.function`'s trace."""

from __future__ import annotations

import re
from typing import Any, Dict, Tuple

# An op that keeps its own generator. It restarts from its seed in each new trace.
_RANDOM_OP = re.compile(
    r"(?!Stateless|Stateful).*(Random|Multinomial|TruncatedNormal|SampleDistorted|CandidateSampler)"
)

Constants = Dict[str, Tuple[str, int]]  # each op's dtype and a hash of its value, by its name


def scalar_constants(graph: Any) -> Constants:
    """Return the constants that a Python number may have become."""
    constants = {}
    for op in graph.get_operations():
        if op.type == "Const":
            output = op.outputs[0]
            if output.shape.ndims == 0 and (output.dtype.is_floating or output.dtype.is_integer):
                value = op.get_attr("value").SerializeToString()
                constants[op.name] = (output.dtype.name, hash(value))
    return constants


def varying_dtypes(before: Constants, graph: Any) -> list[str]:
    """Return the dtypes of the scalar constants that had another value in an earlier trace."""
    dtypes = set()
    for name, constant in scalar_constants(graph).items():
        if before.get(name, constant) != constant:
            dtypes.add(constant[0])
    return sorted(dtypes)


def has_random_ops(graph: Any) -> bool:
    """Return whether a graph, or a function, branch or loop inside it, has a stateful random op."""
    types = {op.type for op in graph.get_operations()}
    for function in graph._functions.values():  # It includes those that are nested more deeply.
        types.update(node.op for node in function.definition.node_def)
    return any(_RANDOM_OP.match(name) for name in types)
