"""Caps or bypasses the stage that one line builds."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from tfleak.agent.python.calls import CallPath
from tfleak.agent.tensorflow.hooks import find
from tfleak.agent.trials.changes import SIZE_ARGUMENTS, Change


def install(change: Change, applied: Callable[[], None]) -> None:
    if change.name.endswith("Dataset"):
        owner, attribute = find("data.ops.readers", change.name + "V2"), "__init__"
    else:
        owner, attribute = find("data.ops.dataset_ops", "DatasetV2"), change.name
    method = getattr(owner, attribute)
    inspect = sys.modules["inspect"]  # TensorFlow's copy, which made the method's `__signature__`
    signature = inspect.signature(method)

    @functools.wraps(method)
    def changed(*args: Any, **kwargs: Any) -> Any:
        if not _is_at(change):
            return method(*args, **kwargs)
        applied()
        if change.value is None:
            return args[0]
        bound = signature.bind(*args, **kwargs)
        _cap(bound.arguments, SIZE_ARGUMENTS[change.name], change.value)
        return method(*bound.args, **bound.kwargs)

    changed.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph leaves it as it is
    is_static = isinstance(inspect.getattr_static(owner, attribute), staticmethod)
    setattr(owner, attribute, staticmethod(changed) if is_static else changed)


def _is_at(change: Change) -> bool:
    own = CallPath(sys._getframe(), change.name).describe().frames
    return bool(own) and own[0].line == change.line and change.is_in(own[0].file)


def _cap(arguments: dict[str, Any], name: str, value: int) -> None:
    if name == "tensors":
        arguments[name] = _first_rows(arguments[name], value)
        return
    arguments[name] = value
    if name == "cycle_length" and arguments.get("num_parallel_calls") is not None:
        arguments["num_parallel_calls"] = value  # it may not be the greater


def _first_rows(data: Any, count: int) -> Any:
    if isinstance(data, dict):
        return {key: _first_rows(part, count) for key, part in data.items()}
    if isinstance(data, tuple):
        parts = [_first_rows(part, count) for part in data]
        return type(data)(*parts) if hasattr(data, "_fields") else tuple(parts)
    return None if data is None else data[:count]
