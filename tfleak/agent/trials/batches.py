"""Gives another batch size to the Keras call on one line."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from tfleak.agent.python import frames, source
from tfleak.agent.trials.changes import Change


def install(model: type, change: Change, applied: Callable[[], None]) -> None:
    method = getattr(model, change.name)
    inspect = sys.modules["inspect"]  # TensorFlow's copy, which made the method's `__signature__`
    signature = inspect.signature(method)

    @functools.wraps(method)
    def changed(*args: Any, **kwargs: Any) -> Any:
        if not _is_at(change):
            return method(*args, **kwargs)
        applied()
        bound = signature.bind(*args, **kwargs)
        bound.arguments["batch_size"] = change.value
        return method(*bound.args, **bound.kwargs)

    setattr(model, change.name, changed)


def _is_at(change: Change) -> bool:
    """A call that spans lines may be known by any of them."""
    own = (f for f in frames.outward(sys._getframe()) if frames.owner(f) == frames.USER)
    frame = next(own, None)
    return (
        frame is not None
        and change.is_in(frames.absolute(frame.f_code.co_filename))
        and (change.line in (frame.f_lineno, source.line_of_call(frame, change.name)))
    )
