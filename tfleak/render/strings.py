"""Transforms every string in a report, however deeply it is nested."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from typing import Any, TypeVar

from tfleak.report.notes import Note

T = TypeVar("T")


def map_strings(root: T, transform: Callable[[str], str], max_items: int | None = None) -> T:
    """Return a copy of nested dataclasses and containers with `transform` applied to each string.

    Each list of strings or notes is also cut to `max_items`. Enum members are left as they are.
    """

    def copy(value: Any) -> Any:
        if isinstance(value, str) and not isinstance(value, Enum):
            return transform(value)
        if isinstance(value, list):
            if value and isinstance(value[0], (str, Note)):
                value = value[:max_items]
            return [copy(item) for item in value]
        if isinstance(value, tuple):
            return tuple(copy(item) for item in value)
        if isinstance(value, dict):
            return {copy(key): copy(item) for key, item in value.items()}
        if is_dataclass(value) and not isinstance(value, type):
            copies = {field.name: copy(getattr(value, field.name)) for field in fields(value)}
            return replace(value, **copies)
        return value

    result: T = copy(root)
    return result


def escape_unencodable(root: T, encoding: str) -> T:
    """Replace the characters that `encoding` lacks with backslash escapes.

    Call this before laying out columns, because an escape is wider than its character.
    """
    if encoding.lower().startswith("utf"):
        return root

    def escape(text: str) -> str:
        return text.encode(encoding, "backslashreplace").decode(encoding)

    return map_strings(root, escape)
