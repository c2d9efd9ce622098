"""Generates the JSON Schema of report.json from the report's dataclasses."""

import dataclasses
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin

from tfleak.report.enums import Kind
from tfleak.report.json_values import published_fields
from tfleak.report.notes import Note
from tfleak.report.report import Report

Json = dict[str, Any]
_SCALAR_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}


def json_schema() -> Json:
    """Return the schema. It allows unknown fields and kinds, which a later release may add."""
    definitions: Json = {}
    root = _dataclass_schema(Report, definitions)
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "tfleak report"}
    return {**header, **root, "$defs": definitions}


def _dataclass_schema(record_type: Any, definitions: Json) -> Json:
    fields = published_fields(record_type)
    return {
        "description": record_type.__doc__,
        "type": "object",
        "required": [field.name for field in fields if _is_required(field)],
        "properties": {field.name: _type_schema(field.type, definitions) for field in fields},
    }


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def _type_schema(hint: Any, definitions: Json) -> Json:
    """Return the schema of a type hint, and add any dataclass that it uses to `definitions`."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return {**_type_schema(arguments[0], definitions), "description": arguments[1]}
    if origin is UnionType:
        if all(option in _SCALAR_TYPES for option in arguments):
            return {"type": [_SCALAR_TYPES[option] for option in arguments]}
        return {"anyOf": [_type_schema(option, definitions) for option in arguments]}
    if origin is list:
        return {"type": "array", "items": _type_schema(arguments[0], definitions)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _type_schema(arguments[1], definitions)}
    if hint in _SCALAR_TYPES:
        return {"type": _SCALAR_TYPES[hint]}
    if hint is Note:
        return {"type": "string"}
    if issubclass(hint, Enum):
        values = [member.value for member in hint]
        if hint is Kind:  # a later release may add kinds
            return {"type": "string", "examples": values}
        return {"enum": values}
    if hint.__name__ not in definitions:
        definitions[hint.__name__] = _dataclass_schema(hint, definitions)
    return {"$ref": f"#/$defs/{hint.__name__}"}
