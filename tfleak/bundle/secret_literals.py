"""Finds the literals that a line of code gives to a secret-like name, as in `pin=4821`.

The line may be any one line of a longer statement, and may be cut short, so it cannot be parsed.
"""

import keyword
import re

from tfleak.recording.secrets import is_secret_name

_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?|[\w.]+|[=!]=|:=|\S""")
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")
_BINDS = ("=", "==", "!=", ":", ":=")
# In machine learning these are nearly always a dict's key, attention's keys or a piece of text.
_USUALLY_INNOCENT = ("key", "token")
# The keywords by which a call gives a value to the name in its first argument.
_VALUE_KEYWORDS = ("default", "default_value", "value", "fallback", "const", "type", "help")


def spans(line: str) -> list[tuple[int, int]]:
    """Return the start and end of each part of the line in which a literal may be a secret."""
    matches = list(_TOKEN.finditer(line))
    tokens = [match[0] for match in matches]
    found = []
    for at, token in enumerate(tokens):
        name = token.strip("\"'")
        if keyword.iskeyword(token) or not any(map(is_secret_name, name.split("."))):
            continue
        first = at
        if at >= 2 and tokens[at - 1] in ("==", "!="):  # as in `4821 == pin`
            first = at - 2
        if token.rpartition(".")[2] in _USUALLY_INNOCENT:
            last = _end_of_literal(tokens, at)
        else:
            last = _end_of_value(tokens, at)
        if first < at:
            found.append(matches[first].span())
        found.append((matches[at].end(), matches[last].end()))
    return found


def _end_of_literal(tokens: list[str], name: int) -> int:
    """Return the index of the token that is bound to the name, or of the name if there is none."""
    if name + 2 < len(tokens) and tokens[name + 1] in _BINDS:
        return name + 2
    return name


def _end_of_value(tokens: list[str], name: int) -> int:
    """Return the index of the last token that may be part of the name's value.

    The value ends with the brackets that the name is in, or where another name is given a value.
    """
    start = name + 1
    if tokens[start : start + 1] == ["]"] and _next_is(tokens, start, _BINDS):
        start += 1  # as in `config["pin"] = 4821`
    depth = 0
    for at in range(start, len(tokens)):
        if tokens[at] in _OPENING:
            depth += 1
        elif tokens[at] in _CLOSING:
            depth -= 1
        if depth < 0 or (depth == 0 and _starts_another_value(tokens, at)):
            return at - 1
    return len(tokens) - 1


def _starts_another_value(tokens: list[str], at: int) -> bool:
    if tokens[at] == ";":
        return True
    if tokens[at] != "," or not _next_is(tokens, at + 1, ("=", ":")):
        return False
    # In `pin, user = 4821, 7`, the values are still to come.
    is_unpacking = "=" not in tokens[:at] and not set(tokens[:at]) & {*_OPENING, ":"}
    return not is_unpacking and tokens[at + 1] not in _VALUE_KEYWORDS


def _next_is(tokens: list[str], at: int, choices: tuple[str, ...]) -> bool:
    return at + 1 < len(tokens) and tokens[at + 1] in choices
