"""Ways to learn that the job did something, without standing between it and what it called.

A plain wrapper would show in the job's tracebacks and shift the `stacklevel` of its warnings.
The call hooks here are descriptors instead: they run when the method is looked up, and have left
the stack by the time that it runs.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any, Callable, Iterable, Iterator

from tfleak.agent.python import frames


def find(module: str, *names: str) -> Any:
    """The first of these that exists in a module of TensorFlow's that is already imported."""
    found = getattr(sys.modules.get("tensorflow.python." + module), "__dict__", {})
    return next((found[name] for name in names if name in found), None)


def hooked_caller() -> FrameType:
    """The frame that called the hooked method."""
    stack = frames.outward(sys._getframe())
    return next(frame for frame in stack if frames.owner(frame) != frames.PYTHON)


class _Hook:
    """One for each method, however many agents listen to it."""

    def __init__(self, method: Any) -> None:
        self._method = method
        self.listeners: list[Callable[..., object]] = []
        self._notify: Callable[..., object] = self._notify_all

    def stand_in(self) -> Any:
        return self

    def set_listeners(self, listeners: list[Callable[..., object]]) -> None:
        self.listeners = listeners
        self._notify = listeners[0] if len(listeners) == 1 else self._notify_all

    def _notify_all(self, *arguments: Any) -> None:
        for notify in self.listeners:
            notify(*arguments)


class _BeforeCall(_Hook):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is not None:
            self._notify(instance)
        return self._method.__get__(instance, owner)


class _AfterCall(_Hook):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self._method
        # partial, next and map are all C, so the method's caller is still the job's own frame.
        results = map(self._method, itertools.repeat(instance))
        return functools.partial(next, map(self._passing_on, results, itertools.repeat(instance)))

    def _passing_on(self, result: Any, instance: Any) -> Any:
        self._notify(instance)
        return result


class _AfterConstruction(_Hook):
    def stand_in(self) -> Any:
        @functools.wraps(self._method)
        def wrapper(instance: Any, *args: Any, **kwargs: Any) -> None:
            self._method(instance, *args, **kwargs)
            self._notify(instance, (*args, *kwargs.values()))

        wrapper.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph leaves it be
        return wrapper


class _AfterReading(_Hook):
    def stand_in(self) -> Any:
        return property(self._read)

    def _read(self, instance: Any) -> Any:
        value = self._method.fget(instance)
        self._notify(instance, value)
        return value


# By class and name: the hook, what stands in the class for it, and what stood there before.
_installed: dict[tuple[type, str], tuple[_Hook, Any, Any]] = {}
_undoing: list[contextlib.ExitStack] = []


@contextlib.contextmanager
def undone_by(stack: contextlib.ExitStack) -> Iterator[None]:
    """The hooks that are set within this go again when the stack is closed."""
    _undoing.append(stack)
    try:
        yield
    finally:
        _undoing.remove(stack)


def _listen(owner: type, name: str, kind: type[_Hook], notify: Callable[..., object]) -> None:
    if (owner, name) not in _installed:
        hook = kind(getattr(owner, name))
        _installed[owner, name] = (hook, hook.stand_in(), vars(owner).get(name))
        setattr(owner, name, _installed[owner, name][1])
    hook = _installed[owner, name][0]
    hook.set_listeners([*hook.listeners, notify])
    if _undoing:
        _undoing[-1].callback(_stop_listening, owner, name, notify)


def _stop_listening(owner: type, name: str, notify: Callable[..., object]) -> None:
    hook, stand_in, original = _installed[owner, name]
    hook.set_listeners([each for each in hook.listeners if each is not notify])
    # Where someone has since wrapped it, it stays, for the next listener.
    if not hook.listeners and vars(owner).get(name) is stand_in:
        del _installed[owner, name]
        delattr(owner, name) if original is None else setattr(owner, name, original)


def before_call(owner: type, name: str, notify: Callable[[Any], object]) -> None:
    """Call `notify(instance)` just before each call of the method."""
    _listen(owner, name, _BeforeCall, notify)


def after_next(owner: type, notify: Callable[[Any], None]) -> None:
    """Call `notify(iterator)` each time that `next` on it has given an element."""
    _listen(owner, "__next__", _AfterCall, notify)


def after_construction(owner: type, notify: Callable[[Any, tuple[Any, ...]], None]) -> None:
    """Call `notify(instance, arguments)`. A real wrapper: for constructors that seldom raise."""
    _listen(owner, "__init__", _AfterConstruction, notify)


def after_reading(owner: type, name: str, notify: Callable[[Any, Any], None]) -> None:
    """Call `notify(instance, value)` before a property's value is returned."""
    _listen(owner, name, _AfterReading, notify)


class ImportWatcher:
    """Calls `notify(module)` when one of the named modules has finished importing."""

    def __init__(self, names: Iterable[str], notify: Callable[[ModuleType], None]) -> None:
        self._names = frozenset(names)
        self._notify = notify
        self._asking = False
        sys.meta_path.insert(0, self)

    def close(self) -> None:
        self._names = frozenset()
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or self._asking:
            return None
        self._asking = True  # another finder may ask them all in turn, as this one does
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._asking = False
        # Only a loader made for this one module can be changed. Any other goes unwatched.
        if spec is not None and getattr(spec.loader, "name", None) == name:
            self._watch(spec.loader)
        return spec

    def _watch(self, loader: Any) -> None:
        execute = loader.exec_module  # perhaps another watcher's

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            if self._names:
                self._notify(module)

        loader.exec_module = exec_module
