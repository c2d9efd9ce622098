"""Assigns a role to each UserText field of the events, and redacts an event field by field."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tfleak.recording import events as e
from tfleak.recording.snapshot import Surge

T = TypeVar("T")

_LONGEST_TEXT = 8000

# A field's role is the name of the Redactor method that redacts it. A UserText field that is not
# listed here is treated as a message, and so its text is dropped.
ROLES: dict[type, dict[str, str]] = {
    e.Activity: {"name": "api"},
    e.Argument: {"name": "expression", "examples": "examples"},
    e.Call: {"name": "api", "library": "library", "library_call": "library_call"},
    e.Deleted: {"name": "expression"},
    e.Device: {"uuid": "uuid"},
    e.Exit: {"exception": "type"},
    e.Frame: {"file": "file", "function": "function", "source": "source"},
    e.Gpu: {"uuid": "uuid"},
    e.Guard: {"condition": "code"},
    e.Interpreter: {"executable": "executable"},
    e.Keeper: {
        "type": "type",
        "item_type": "type",
        "payload_type": "type",
        "native_type": "type",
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
    e.LibraryFrame: {"package": "library", "recorded_values": "raw_facts"},
    e.common.Lookups: {"name": "message"},
    e.Loop: {"resets": "expressions"},
    e.NamedValue: {"name": "expression", "value": "named_value"},
    e.NativeStacks: {"libraries": "native_libraries"},
    e.NoGpu: {"reason": "remark"},
    e.Node: {"op": "api", "size_argument": "size_argument", "stateful_ops": "ops"},
    e.Note: {"text": "remark", "detail": "message"},
    e.Part: {"layer": "layer", "op": "op"},
    e.PatchEffect: {"growth_unit": "unit"},
    e.PatchTrial: {"summary": "explanation", "reason": "explanation"},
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
    """Return a redacted copy of an event, a record inside one, or a list of those.

    A record that has no user text is returned as it is.
    """
    if isinstance(value, list):
        return typing.cast(T, [redacted(item, redactor) for item in value])
    changes = {}
    record_type = typing.cast(Any, type(value))
    for name, role in roles_of(record_type).items():
        field = getattr(value, name)
        if field is None:
            continue
        field = _map_strings(field, _truncate)
        if role == "record":
            changes[name] = redacted(field, redactor)
        elif role == "message":
            changes[name] = _map_strings(field, lambda text: redactor.message(text, value))
        else:
            changes[name] = getattr(redactor, role)(field, value)
    if not changes:
        return value
    return dataclasses.replace(value, **changes)  # type: ignore[type-var]


@functools.cache
def roles_of(kind: Any) -> dict[str, str]:
    """Map each field of a dataclass that needs redaction to its role.

    The role "record" marks a field whose own dataclasses have user text.
    """
    roles = {}
    for field in dataclasses.fields(kind):
        types = list(_nested_types(field.type))
        if e.UserText in types:
            roles[field.name] = "message"
        elif any(hasattr(hint, "__dataclass_fields__") and roles_of(hint) for hint in types):
            roles[field.name] = "record"
    return roles | ROLES.get(kind, {})


def _truncate(text: str) -> str:
    """Cut long text. A bundle is untrusted, and the patterns are slow on huge input."""
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."


def _nested_types(hint: Any) -> Iterator[Any]:
    """Yield a type hint and, recursively, all of its arguments."""
    yield hint
    for argument in typing.get_args(hint):
        yield from _nested_types(argument)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every string in the value, through its lists and dict values."""
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {key: _map_strings(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value
