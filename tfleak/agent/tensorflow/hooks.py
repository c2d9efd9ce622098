"""Learns that the job called a method, without standing between the two."""

from __future__ import annotations

import contextlib
import sys
from types import FrameType, FunctionType
from typing import Any, Callable, Iterator

from tfleak.agent.ledger.library import hide_from_tracers
from tfleak.agent.python import frames, rewriting

Listener = Callable[..., object]


def find(module: str, *names: str) -> Any:
    """The first of these that exists in a module of TensorFlow's that is already imported."""
    found = getattr(sys.modules.get("tensorflow.python." + module), "__dict__", {})
    return next((found[name] for name in names if name in found), None)


def function_of(member: Any) -> Any:
    """The function itself, under a property or decorators."""
    function = getattr(member, "fget", member)
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def hooked_caller() -> FrameType:
    """The frame that called the hooked method."""
    method = next(f for f in frames.outward(sys._getframe()) if not frames.is_agents(f))
    callers = frames.outward(method.f_back)
    return next((frame for frame in callers if frames.owner(frame) != frames.PYTHON), method)


class _Hook:
    """One for each method, however many agents listen to it."""

    def __init__(self, function: FunctionType) -> None:
        self.original = function.__code__
        self.rewritten = self.original
        self.listeners: list[Listener] = []
        self.notify: Listener = self._notify_all

    def set_listeners(self, listeners: list[Listener]) -> None:
        self.listeners = listeners
        self.notify = hide_from_tracers(listeners[0] if len(listeners) == 1 else self._notify_all)

    def _notify_all(self, *arguments: Any) -> None:
        for notify in self.listeners:
            notify(*arguments)


_hooks: dict[FunctionType, _Hook] = {}
_undoing: list[contextlib.ExitStack] = []


@contextlib.contextmanager
def undone_by(stack: contextlib.ExitStack) -> Iterator[None]:
    """The hooks that are set within this go again when the stack is closed."""
    _undoing.append(stack)
    try:
        yield
    finally:
        _undoing.remove(stack)


def before_call(owner: type, name: str, notify: Listener, *variables: str) -> None:
    """Call `notify(self, *variables)` as the method begins, in whichever class inherits it."""
    _listen(owner, name, notify, variables, after=False)


def after_call(owner: type, name: str, notify: Listener, *variables: str) -> None:
    """The same as the method, or the property, returns."""
    _listen(owner, name, notify, variables, after=True)


def _listen(
    owner: type, name: str, notify: Listener, variables: tuple[str, ...], after: bool
) -> None:
    owner = next(base for base in owner.__mro__ if name in vars(base))
    function = function_of(vars(owner)[name])
    hook = _hooks.get(function)
    if hook is None:
        hook = _Hook(function)
        hook.rewritten = rewriting.insert_call(
            hook.original, owner.__name__, hook, variables, after
        )
        _hooks[function] = hook
    hook.set_listeners([*hook.listeners, notify])
    function.__code__ = hook.rewritten
    if _undoing:
        _undoing[-1].callback(_stop_listening, function, notify)


def _stop_listening(function: FunctionType, notify: Listener) -> None:
    hook = _hooks[function]
    hook.set_listeners([each for each in hook.listeners if each is not notify])
    if not hook.listeners:
        function.__code__ = hook.original
