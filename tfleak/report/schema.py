"""The JSON Schema of report.json, made from the report's own declarations."""

import dataclasses
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin

from tfleak.report.names import Kind
from tfleak.report.whole import Report

Json = dict[str, Any]
_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}


def json_schema() -> Json:
    """A later release may add fields and kinds, so it allows those."""
    definitions: Json = {}
    whole = _record(Report, definitions)
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "tfleak report"}
    return {**header, **whole, "$defs": definitions}


def _record(kind: Any, definitions: Json) -> Json:
    fields = dataclasses.fields(kind)
    return {
        "description": kind.__doc__,
        "type": "object",
        "required": [f.name for f in fields if f.default is f.default_factory],
        "properties": {field.name: _value(field.type, definitions) for field in fields},
    }


def _value(hint: Any, definitions: Json) -> Json:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return {**_value(arguments[0], definitions), "description": arguments[1]}
    if origin is UnionType:
        if all(each in _PLAIN for each in arguments):
            return {"type": [_PLAIN[each] for each in arguments]}
        return {"anyOf": [_value(each, definitions) for each in arguments]}
    if origin is list:
        return {"type": "array", "items": _value(arguments[0], definitions)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _value(arguments[1], definitions)}
    if hint in _PLAIN:
        return {"type": _PLAIN[hint]}
    if issubclass(hint, Enum):
        values = [member.value for member in hint]
        return {"type": "string", "examples": values} if hint is Kind else {"enum": values}
    if hint.__name__ not in definitions:
        definitions[hint.__name__] = _record(hint, definitions)
    return {"$ref": f"#/$defs/{hint.__name__}"}
