"""Where each live dataset was built, for a block that begins later."""

from __future__ import annotations

import contextlib
import sys
import weakref
from typing import Any, NamedTuple

from tfleak.agent.python.calls import CallPath, plain_name
from tfleak.agent.python.imports import ImportWatcher
from tfleak.agent.tensorflow import hooks
from tfleak.recording.events import Stage


class Birth(NamedTuple):
    stage: Stage
    name: bytes | None  # under which the ledger can recognize it


known: weakref.WeakKeyDictionary[Any, Birth] = weakref.WeakKeyDictionary()


def remembered() -> contextlib.ExitStack:
    """Until it is closed, also for the datasets that are built while nothing is watched."""
    stack = contextlib.ExitStack()

    def attach(_: object = None) -> None:
        dataset = hooks.find("data.ops.dataset_ops", "DatasetV2")
        if dataset:
            with hooks.undone_by(stack):
                hooks.after_call(dataset, "__init__", _note)

    if "tensorflow" in sys.modules:
        attach()
    else:
        stack.callback(ImportWatcher(["tensorflow"], attach).close)
    return stack


def _note(dataset: Any) -> None:
    with contextlib.suppress(Exception):  # it is then placed at the line that uses it
        if dataset not in known:
            path = CallPath(sys._getframe(), plain_name(type(dataset).__name__))
            known[dataset] = Birth(Stage(0, path.describe(), path.by_tensorflow), None)
