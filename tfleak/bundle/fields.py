"""What sort of text each of a recording's UserText fields holds, and a walk over them all."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tfleak.recording import events as e
from tfleak.recording.snapshot import Surge

T = TypeVar("T")

_LONGEST = 8000

# By the method that redacts it. A UserText that is not here is taken for a message, and dropped.
ROLES: dict[type, dict[str, str]] = {
    e.Activity: {"name": "api"},
    e.Argument: {"name": "expression", "examples": "examples"},
    e.Call: {"name": "api", "library": "library", "library_call": "library_call"},
    e.Deleted: {"name": "expression"},
    e.Device: {"uuid": "uuid"},
    e.Exit: {"exception": "type"},
    e.Frame: {"file": "file", "function": "function", "source": "source"},
    e.Gpu: {"uuid": "uuid"},
    e.Interpreter: {"executable": "executable"},
    e.Keeper: {
        "type": "type",
        "item_type": "type",
        "payload_type": "type",
        "libraries": "libraries",
    },
    e.Launch: {
        "command": "command",
        "directory": "directory",
        "environment": "environment",
        "changes": "changes",
        "origin": "origin",
        "host": "host",
        "home": "home",
        "user": "user",
        "secret_checksums": "checksums",
    },
    e.Loop: {"resets": "expressions"},
    e.NativeStacks: {"libraries": "native_libraries"},
    e.NoGpu: {"reason": "remark"},
    e.Node: {"op": "api", "size_argument": "size_argument"},
    e.Note: {"text": "remark", "detail": "message"},
    e.Part: {"layer": "layer", "op": "op"},
    e.Phase: {"variable": "unit"},
    e.Reference: {"expression": "expression", "owner": "owner", "instance": "type"},
    e.Reserve: {"library": "library"},
    e.Setting: {"value": "setting"},
    e.StepLabel: {"label": "label"},
    e.Symbol: {"library": "native_library", "name": "symbol"},
    e.TensorFlow: {"malloc": "malloc", "environment": "environment"},
    e.Thread: {"name": "thread"},
    e.Traces: {"function": "function"},
    e.Trial: {"change": "change", "words": "change", "reason": "reason"},
    e.Tried: {"change": "change", "error": "message"},
    Surge: {"file": "file"},
}


def redacted(value: T, redactor: Any) -> T:
    """A copy of an event. One with no user's text in it is returned as it is."""
    if isinstance(value, list):
        return typing.cast(T, [redacted(item, redactor) for item in value])
    changes, kind = {}, typing.cast(Any, type(value))
    for name, role in roles_of(kind).items():
        if (field := getattr(value, name)) is None:
            continue
        field = _each(field, _shortened)
        if role == "record":
            changes[name] = redacted(field, redactor)
        elif role == "message":
            changes[name] = _each(field, lambda text: redactor.message(text, value))
        else:
            changes[name] = getattr(redactor, role)(field, value)
    return dataclasses.replace(value, **changes) if changes else value  # type: ignore[type-var]


@functools.cache
def roles_of(kind: Any) -> dict[str, str]:
    roles = {}
    for field in dataclasses.fields(kind):
        leaves = list(_leaves(field.type))
        if e.UserText in leaves:
            roles[field.name] = "message"
        elif any(hasattr(leaf, "__dataclass_fields__") and roles_of(leaf) for leaf in leaves):
            roles[field.name] = "record"
    return roles | ROLES.get(kind, {})


def _shortened(text: str) -> str:
    """Patterns take too long on text of any length, and a bundle may come from anyone."""
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


def _leaves(hint: Any) -> Iterator[Any]:
    yield hint
    for argument in typing.get_args(hint):
        yield from _leaves(argument)


def _each(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_each(item, change) for item in value]
    if isinstance(value, dict):
        return {key: _each(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value
