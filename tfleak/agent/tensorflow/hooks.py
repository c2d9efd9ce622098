"""Calls a listener whenever the job calls one of TensorFlow's methods.

The method is not wrapped. Its code is replaced by a copy that has one more call in it, so the
function stays the same object and tracebacks gain no frame.
"""

from __future__ import annotations

import contextlib
import sys
from types import FrameType, FunctionType
from typing import Any, Callable, Iterator

from tfleak.agent.ledger.library import hide_from_tracers
from tfleak.agent.python import frames, rewriting

Listener = Callable[..., object]


def find(module: str, *names: str) -> Any:
    """Return the first of `names` that a module under `tensorflow.python` has, or None.

    The module is never imported for this.
    """
    namespace = getattr(sys.modules.get("tensorflow.python." + module), "__dict__", {})
    for name in names:
        if name in namespace:
            return namespace[name]
    return None


def eager_context() -> Any:
    """Return TensorFlow's eager context, or None if the job has not caused it to be created.

    https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/eager/context.py
    """
    return find("eager.context", "_context")


def function_of(member: Any) -> Any:
    """Return the plain function behind a class's property or decorated method."""
    function = getattr(member, "fget", member)
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def hooked_caller() -> FrameType:
    """Return the frame that called the hooked method, passing over the standard library's."""
    stack = frames.outward(sys._getframe())
    method = next(frame for frame in stack if not frames.is_agents(frame))
    for frame in frames.outward(method.f_back):
        if frames.owner(frame) != frames.PYTHON:
            return frame
    return method


class _Hook:
    """The hook of one method, which all the agents in the process share."""

    def __init__(self, function: FunctionType) -> None:
        self.original = function.__code__
        self.rewritten = self.original
        self.listeners: list[Listener] = []
        self.notify: Listener = self._notify_all  # the rewritten code calls this

    def set_listeners(self, listeners: list[Listener]) -> None:
        self.listeners = listeners
        if len(listeners) == 1:
            self.notify = hide_from_tracers(listeners[0], may_defer=True)
        else:
            self.notify = hide_from_tracers(self._notify_all)

    def _notify_all(self, *arguments: Any) -> None:
        for listener in self.listeners:
            listener(*arguments)


_hooks: dict[FunctionType, _Hook] = {}
_undo_stacks: list[contextlib.ExitStack] = []


@contextlib.contextmanager
def undone_by(stack: contextlib.ExitStack) -> Iterator[None]:
    """Make `stack` remove, when it is closed, the listeners that are added in this context."""
    _undo_stacks.append(stack)
    try:
        yield
    finally:
        _undo_stacks.remove(stack)


def before_call(cls: type, name: str, listener: Listener, *variables: str) -> None:
    """Call `listener(self, *variables)` whenever a method begins.

    `variables` are local variables of the method, or expressions of the names that it uses. An
    inherited method is hooked in the base class that defines it, so the listener may also get
    instances of other classes.
    """
    _add_listener(cls, name, listener, variables, after=False)


def after_call(cls: type, name: str, listener: Listener, *variables: str) -> None:
    """Call `listener(self, *variables)` whenever a method or property returns."""
    _add_listener(cls, name, listener, variables, after=True)


def _add_listener(
    cls: type, name: str, listener: Listener, variables: tuple[str, ...], after: bool
) -> None:
    """Add a listener to a method. Its first listener decides where the call goes in its code."""
    defining_class = next(base for base in cls.__mro__ if name in vars(base))
    function = function_of(vars(defining_class)[name])
    hook = _hooks.get(function)
    if hook is None:
        hook = _Hook(function)
        hook.rewritten = rewriting.insert_call(
            hook.original, defining_class.__name__, hook, variables, after
        )
        _hooks[function] = hook
    hook.set_listeners([*hook.listeners, listener])
    function.__code__ = hook.rewritten
    if _undo_stacks:
        _undo_stacks[-1].callback(_remove_listener, function, listener)


def _remove_listener(function: FunctionType, listener: Listener) -> None:
    hook = _hooks[function]
    hook.set_listeners([other for other in hook.listeners if other is not listener])
    if not hook.listeners:
        function.__code__ = hook.original
