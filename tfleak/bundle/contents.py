"""Removes data from code: the values of tensors and arrays, and keys that came from data."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tfleak.bundle.harmless import OMITTED

_NUMBER = r"[-+]?(?:\d[\d.]*(?:e[-+]?\d+)?|\.\d+|nan|inf)"
_STRING = r""""[^"]*"?|'[^']*'?"""
_MAKES_A_TENSOR = re.compile(
    r"(?:constant|array|asarray|convert_to_tensor|Variable|[tT]ensor|from_tensors"
    r"|from_tensor_slices|DataFrame|Series)"
)
# Matches a string, an opening bracket with the name before it, or a closing bracket.
_TOKEN = re.compile(rf"{_STRING}|(\b\w+=?|(?<=[\])]))?([(\[{{])|[)\]}}]")
_LITERALS = re.compile(rf"b?(?:{_STRING})|{_NUMBER}|True|False")
_NUMBER_LIST = re.compile(rf"\[\s*{_NUMBER}(?:\s*,\s*{_NUMBER})+[\s,]*(?:\]|$)")
_LONGEST_SHAPE = 6

KEY = re.compile(r"""\[(?:"((?:[^"\\]|\\.?)*)"?\]?|-?\d{5,}\]?)""", re.DOTALL)


def without_values(text: str) -> str:
    """Return the code without its tensor literals and lists of numbers, but for shapes."""
    return _NUMBER_LIST.sub(_redact_number_list, _without_tensor_literals(text))


def without_keys(expression: str, is_code: Callable[[str], bool]) -> str:
    """Omit long numeric subscripts, and the string subscripts that `is_code` rejects.

    `history["loss"]` names a part of the program, but `notes["Jo Bloggs"]` a part of the data.
    """

    def redact_key(subscript: re.Match[str]) -> str:
        key = subscript[1]
        if key and is_code(key):
            return subscript[0]
        return f"[{OMITTED}]"

    return KEY.sub(redact_key, expression)


def _redact_number_list(found: re.Match[str]) -> str:
    """Omit a list of numbers, unless it is a few integers and so probably a shape."""
    is_shape = found[0].count(",") < _LONGEST_SHAPE and "." not in found[0]
    return found[0] if is_shape else f"[{OMITTED}]"


def _without_tensor_literals(text: str) -> str:
    """Omit the bracketed literals that are passed to calls such as `tf.constant`."""
    pieces = []
    copied_to = 0
    for start, end in sorted(_tensor_data_spans(text)):
        if start < copied_to:
            continue
        # A list of variables, or a comprehension, is code.
        has_code = re.search(r"\w", _LITERALS.sub("", text[start:end]))
        if not has_code:
            pieces += [text[copied_to:start], f"[{OMITTED}]"]
            copied_to = end
    return "".join(pieces) + text[copied_to:]


class _OpenBracket(NamedTuple):
    literal_start: int | None  # its position, if it may open a literal of a tensor's data
    has_tensor_data: bool


def _tensor_data_spans(text: str) -> list[tuple[int, int]]:
    """Return the spans of the lists and tuples among the arguments of calls that make tensors.

    The text may be cut short anywhere, so a bracket that is never closed extends to its end.
    """
    stack = [_OpenBracket(None, False)]
    spans = []
    for token in _TOKEN.finditer(text):
        name, opening = token.groups()
        if not opening:
            if token[0] in ")]}" and len(stack) > 1:
                start = stack.pop().literal_start
                if start is not None:
                    spans.append((start, token.end()))
        elif name is None or (name.endswith("=") and name != "shape="):
            has_tensor_data = stack[-1].has_tensor_data
            start = token.start(2) if has_tensor_data and opening != "{" else None
            stack.append(_OpenBracket(start, has_tensor_data))
        else:  # a call, a subscript or a shape
            makes_tensor = opening == "(" and bool(_MAKES_A_TENSOR.fullmatch(name))
            stack.append(_OpenBracket(None, makes_tensor))
    for bracket in stack:
        if bracket.literal_start is not None:
            spans.append((bracket.literal_start, len(text)))
    return spans
