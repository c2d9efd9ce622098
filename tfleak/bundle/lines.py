"""Redacts a line of source code: drops its comment, and keeps only harmless literals."""

import keyword
import re
from collections.abc import Callable

from tfleak.bundle import harmless, secret_literals
from tfleak.bundle.harmless import OMITTED

_TRUNCATED_LENGTH = 200  # the agent truncates source lines to this length
# Matches a string, which may be unterminated, a number or a comment.
_TOKEN = re.compile(
    r"""(?P<start>(?P<prefix>\b[a-zA-Z]{1,2})?(?P<quote>"{3}|'{3}|["']))"""
    r"(?P<text>(?:\\.?|.)*?)(?P<end>(?P=quote)|$)"
    r"|(?P<number>\b0[xXbBoO]\w+|(?<![\w.])\d[\d_]*\.?\d*)|#.*",
    re.DOTALL,
)
_SUBSCRIPTED = re.compile(r"(\b\w+|[\])])\[$")
_PLAIN_NUMBER = re.compile(r"[\d_.]+")
_LONGEST_BIT_MASK = len("0xffffffff")


def redact_line(line: str, clean: Callable[[str], str]) -> str:
    """Return the line as it may be shared. `clean` is applied to the strings that stay."""
    secret_spans = secret_literals.spans(line)
    shown = ""
    copied_to = 0
    for token in _TOKEN.finditer(line):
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
            if _ends_in_a_field(token):
                return shown + " " + OMITTED
    return (shown + line[copied_to:]).rstrip()


def _is_quantity(number: str) -> bool:
    if _PLAIN_NUMBER.fullmatch(number):
        return harmless.is_quantity(number, harmless.DIGITS_IN_CODE)
    return len(number) <= _LONGEST_BIT_MASK


def _is_key(string: re.Match[str]) -> bool:
    """Return whether a string is a name used as a key: `history["loss"]`, `{"loss": loss}`."""
    line = string.string
    before = line[: string.start()][-80:]
    after = line[string.end() :]
    owner = _SUBSCRIPTED.search(before)
    is_subscript = owner and not keyword.iskeyword(owner[1]) and after.startswith("]")
    is_in_a_dict = before.rstrip()[-1:] in ("", "{", ",") and re.match(r": *[^\s#]", after)
    return bool(is_subscript or is_in_a_dict) and harmless.is_name(string["text"])


def _ends_in_a_field(string: re.Match[str]) -> bool:
    """Return whether the string's closing quote is inside an f-string's replacement field.

    Since Python 3.12, `f"{get("name")}"` is one string, so the rest of the line may be its text.
    """
    braces = re.sub(r"\{\{|\}\}", "", string["text"])
    is_formatted = re.search("[ft]", (string["prefix"] or "").lower())
    return bool(is_formatted) and braces.count("{") > braces.count("}")
