"""Redacts source code: drops comments, and literals and keys that may be secrets or data."""

import keyword
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfleak.bundle import harmless
from tfleak.bundle.harmless import OMITTED
from tfleak.bundle.secret_detection import secret_literal_spans

_TRUNCATED_LENGTH = 200  # the agent truncates source lines to this length
# Matches a string, which may be unterminated, a number or a comment.
_LITERAL_OR_COMMENT = re.compile(
    r"""(?P<start>(?P<prefix>\b[a-zA-Z]{1,2})?(?P<quote>"{3}|'{3}|["']))"""
    r"(?P<text>(?:\\.?|.)*?)(?P<end>(?P=quote)|$)"
    r"|(?P<number>\b0[xXbBoO]\w+|(?<![\w.])\d[\d_]*\.?\d*)|#.*",
    re.DOTALL,
)
_SUBSCRIPTED = re.compile(r"(\b\w+|[\])])\[$")
_PLAIN_NUMBER = re.compile(r"[\d_.]+")
_LONGEST_BIT_MASK = len("0xffffffff")

_NUMBER = r"[-+]?(?:\d[\d.]*(?:e[-+]?\d+)?|\.\d+|nan|inf)"
_QUOTED = r""""[^"]*"?|'[^']*'?"""
_MAKES_A_TENSOR = re.compile(
    r"(?:constant|array|asarray|convert_to_tensor|Variable|[tT]ensor|from_tensors"
    r"|from_tensor_slices|DataFrame|Series)"
)
# Matches a string, an opening bracket with the name before it, or a closing bracket.
_STRING_OR_BRACKET = re.compile(rf"{_QUOTED}|(\b\w+=?|(?<=[\])]))?([(\[{{])|[)\]}}]")
_LITERALS = re.compile(rf"b?(?:{_QUOTED})|{_NUMBER}|True|False")
_NUMBER_LIST = re.compile(rf"\[\s*{_NUMBER}(?:\s*,\s*{_NUMBER})+[\s,]*(?:\]|$)")
_LONGEST_SHAPE = 6

KEY = re.compile(r"""\[(?:"((?:[^"\\]|\\.?)*)"?\]?|-?\d{5,}\]?)""", re.DOTALL)


def redact_line(line: str, clean: Callable[[str], str]) -> str:
    """Return the line as it may be shared. `clean` is applied to the strings that stay."""
    secret_spans = secret_literal_spans(line)
    shown = ""
    copied_to = 0
    for token in _LITERAL_OR_COMMENT.finditer(line):
        shown += line[copied_to : token.start()]
        copied_to = token.end()
        is_secret = any(start <= token.start() < end for start, end in secret_spans)
        if number := token["number"]:
            shown += number if _is_quantity(number) and not is_secret else OMITTED
        elif quote := token["quote"]:
            # With no end, the quote may itself be the end of a string from an earlier line.
            if not (token["end"] or shown.endswith(("(", " ")) or len(line) >= _TRUNCATED_LENGTH):
                return OMITTED
            is_harmless = harmless.is_harmless(token["text"]) and not is_secret
            stays = is_harmless or _is_key(token)
            text = clean(token["text"]) if stays and token["end"] else OMITTED
            shown += token["start"] + text + quote
            if _ends_inside_f_string_field(token):
                return shown + " " + OMITTED
    return (shown + line[copied_to:]).rstrip()


def is_redacted_alike(lines: Sequence[str]) -> bool:
    """Return whether consecutive lines lose the same literals one by one as they do together."""

    def redact(text: str) -> str:
        return "".join(without_values(redact_line(text, str)).split())

    code = [_without_comment(line).removesuffix("\\") for line in lines]
    return redact(" ".join(code)) == "".join(map(redact, code))


def _without_comment(line: str) -> str:
    return _LITERAL_OR_COMMENT.sub(lambda token: "" if token[0][0] == "#" else token[0], line)


def without_literals(line: str) -> str:
    """Omit every string and number from a line that is already redacted."""

    def omit(token: re.Match[str]) -> str:
        if token["quote"]:
            return token["start"] + OMITTED + token["quote"]
        return OMITTED

    return _LITERAL_OR_COMMENT.sub(omit, line)


def _is_quantity(number: str) -> bool:
    if _PLAIN_NUMBER.fullmatch(number):
        return harmless.is_quantity(number, harmless.DIGITS_IN_CODE)
    return len(number) <= _LONGEST_BIT_MASK


def _is_key(string: re.Match[str]) -> bool:
    """Return whether a string is a name used as a key: `history["loss"]`, `{"loss": loss}`."""
    line = string.string
    before = line[: string.start()][-80:]
    after = line[string.end() :]
    base = _SUBSCRIPTED.search(before)
    is_subscript = base and not keyword.iskeyword(base[1]) and after.startswith("]")
    is_in_a_dict = before.rstrip()[-1:] in ("", "{", ",") and re.match(r": *[^\s#]", after)
    return bool(is_subscript or is_in_a_dict) and harmless.is_name(string["text"])


def _ends_inside_f_string_field(string: re.Match[str]) -> bool:
    """Return whether the string's closing quote is inside an f-string's replacement field.

    Since Python 3.12, `f"{get("name")}"` is one string, so the rest of the line may be its text.
    """
    braces = re.sub(r"\{\{|\}\}", "", string["text"])
    is_formatted = re.search("[ft]", (string["prefix"] or "").lower())
    return bool(is_formatted) and braces.count("{") > braces.count("}")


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
    """A bracket that is still open at some point in a line of code."""

    literal_start: int | None  # its position, if it may open a literal of a tensor's data
    has_tensor_data: bool


def _tensor_data_spans(text: str) -> list[tuple[int, int]]:
    """Return the spans of the lists and tuples among the arguments of calls that make tensors.

    The text may be cut short anywhere, so a bracket that is never closed extends to its end.
    """
    stack = [_OpenBracket(None, False)]
    spans = []
    for token in _STRING_OR_BRACKET.finditer(text):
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
