"""Remembers where each live dataset was built, for a `watch()` block that begins later."""

from __future__ import annotations

import contextlib
import sys
import weakref
from typing import Any, NamedTuple

from tfleak.agent.python.calls import CallPath, plain_name
from tfleak.agent.python.imports import ImportWatcher
from tfleak.agent.tensorflow import hooks
from tfleak.recording.events import Stage


class DatasetOrigin(NamedTuple):
    """The call that built a dataset."""

    stage: Stage
    name: bytes | None  # by which the ledger recognizes the dataset


by_dataset: weakref.WeakKeyDictionary[Any, DatasetOrigin] = weakref.WeakKeyDictionary()


def track() -> contextlib.ExitStack:
    """Record where each dataset is built, even outside `watch()`, until the result is closed."""
    stack = contextlib.ExitStack()

    def attach(_: object = None) -> None:
        dataset_class = hooks.find("data.ops.dataset_ops", "DatasetV2")
        if dataset_class:
            with hooks.undone_by(stack):
                hooks.after_call(dataset_class, "__init__", _remember)

    if "tensorflow" in sys.modules:
        attach()
    else:
        stack.callback(ImportWatcher(["tensorflow"], attach).close)
    return stack


def _remember(dataset: Any) -> None:
    # No error may reach the job. A dataset with no origin is placed at the line that uses it.
    with contextlib.suppress(Exception):
        if dataset not in by_dataset:
            path = CallPath(sys._getframe(), plain_name(type(dataset).__name__))
            by_dataset[dataset] = DatasetOrigin(Stage(0, path.describe(), path.by_tensorflow), None)
