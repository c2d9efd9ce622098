"""Calls back when a module has been imported, by means of a finder in `sys.meta_path`."""

from __future__ import annotations

import _imp
import contextlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, Iterable


class ImportWatcher:
    """Calls `notify(module)` when one of the named modules has finished importing.

    It also calls `before_search()` whenever Python is about to look for a module in `sys.path`.
    """

    def __init__(
        self,
        names: Iterable[str],
        notify: Callable[[ModuleType], None],
        before_search: Callable[[], None] | None = None,
    ) -> None:
        self._before_search = before_search
        self._names = frozenset(names)
        self._notify = notify
        self._asking = False
        sys.meta_path.insert(0, self)

    def close(self) -> None:
        """Stop watching.

        The finder stays in `sys.meta_path`, idle, if another thread may be going through that list
        and would skip a finder.
        """
        self._names = frozenset()
        self._before_search = None
        importing = list(getattr(sys.modules.get("_frozen_importlib"), "_module_locks", ()))
        if all(name in sys.modules for name in importing):
            with contextlib.suppress(ValueError):
                sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if path is None and self._before_search:
            self._before_search()
        if name not in self._names or self._asking:
            return None
        self._asking = True  # another finder may ask them all in turn, as this one does
        try:
            spec = _ask_finders(name, path, target)
        finally:
            self._asking = False
        # Only a loader made for this one module can be changed. Any other goes unwatched.
        if spec is not None and getattr(spec.loader, "name", None) == name:
            self._watch(spec.loader)
        return spec

    def _watch(self, loader: Any) -> None:
        """Have the loader call back after it has next run its module."""
        execute = loader.exec_module  # perhaps another watcher's

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            if self._names:
                self._notify(module)

        # Tracebacks and warnings pass over the frames of this file, as they do without tfleak.
        vars(_imp)["_fix_co_filename"](exec_module.__code__, "<frozen importlib._bootstrap>")
        loader.exec_module = exec_module


def _ask_finders(name: str, path: Any, target: Any) -> ModuleSpec | None:
    """Return the spec that Python's import system would find."""
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path, target)
            if spec:
                return spec
    return None
