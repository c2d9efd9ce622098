"""Turns a report's dataclasses into the values that report.json holds."""

import dataclasses
from typing import Any

from tfleak.report.notes import Note

# The metadata of a field that only tfleak's own code reads.
NOT_IN_JSON = {"in_json": False}


def published_fields(record: Any) -> list[dataclasses.Field[Any]]:
    """Return the fields of a dataclass that report.json and its schema have."""
    return [field for field in dataclasses.fields(record) if field.metadata.get("in_json", True)]


def to_json_value(value: Any) -> Any:
    """Return a report, or a part of one, as dicts, lists and scalars. A note becomes a sentence."""
    if isinstance(value, Note):
        return str(value)
    if dataclasses.is_dataclass(value):
        fields = published_fields(value)
        return {field.name: to_json_value(getattr(value, field.name)) for field in fields}
    if isinstance(value, (list, tuple)):
        return [to_json_value(item) for item in value]
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    return value
