"""Counts the moments at which the job changes a variable, which tell training from loading."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from tfleak.agent.tensorflow.hooks import find


class Updates:
    def __init__(self) -> None:
        self.count = 0
        self._is_eager: Callable[[], bool] | None = None
        self._called: weakref.ref[Any] | None = None  # the latest tf.function
        self._updating: weakref.WeakSet[Any] = weakref.WeakSet()

    def seen(self, _: object = None) -> None:
        """An assignment or a gradient tape. In a trace, it stands for every call of the function
        that is being traced."""
        self.count += 1
        self._is_eager = self._is_eager or find("eager.context", "executing_eagerly")
        function = self._called and self._called()
        if function is not None and not self._is_eager():
            self._updating.add(function)

    def function_called(self, function: Any) -> None:
        """From eager code."""
        self._called = weakref.ref(function)
        self.count += function in self._updating
