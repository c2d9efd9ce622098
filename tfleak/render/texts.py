"""Changes every text in a report at once."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from typing import Any, TypeVar

T = TypeVar("T")


def with_texts(whole: T, change: Callable[[str], str], most_items: int | None = None) -> T:
    """`most_items` shortens each list of texts."""

    def copy(value: Any) -> Any:
        if isinstance(value, str) and not isinstance(value, Enum):
            return change(value)
        if isinstance(value, list):
            is_texts = bool(value) and isinstance(value[0], str)
            return [*map(copy, value[:most_items] if is_texts else value)]
        if isinstance(value, tuple):
            return tuple(map(copy, value))
        if isinstance(value, dict):
            return {copy(key): copy(item) for key, item in value.items()}
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{f.name: copy(getattr(value, f.name)) for f in fields(value)})
        return value

    changed: T = copy(whole)
    return changed


def in_encoding(whole: T, encoding: str) -> T:
    """With escapes for what a terminal cannot show, before any column's width is reckoned."""
    if encoding.lower().startswith("utf"):
        return whole
    return with_texts(whole, lambda t: t.encode(encoding, "backslashreplace").decode(encoding))
