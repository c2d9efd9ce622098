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
_WRAP_A_LITERAL = ("(", "[", "-", "b", "int", "str", "bytes")
# The keywords by which a call gives a value to the name in its first argument.
_VALUE_KEYWORDS = ("default", "default_value", "value", "fallback", "const", "type", "help")


def spans(line: str) -> list[tuple[int, int]]:
    """Return the start and end of each part of the line in which a literal may be a secret."""
    matches = list(_TOKEN.finditer(line))
    tokens = [match[0] for match in matches]
    found = []
    for index, token in enumerate(tokens):
        name = token.strip("\"'")
        if keyword.iskeyword(token) or not any(map(is_secret_name, name.split("."))):
            continue
        if index >= 2 and tokens[index - 1] in ("==", "!="):  # as in `4821 == pin`
            found.append(matches[index - 2].span())
        if name == token and not _is_given_a_value(tokens, index):
            continue
        if token.rpartition(".")[2] in _USUALLY_INNOCENT:
            last = _end_of_literal(tokens, index)
        else:
            last = _end_of_value(tokens, index)
        found.append((matches[index].end(), matches[last].end()))
    return found


def _is_given_a_value(tokens: list[str], name: int) -> bool:
    """Return False for a variable that is only read, as in `cache[user_key] = np.ones(5000)`."""
    if _next_is(tokens, name, (",",)):
        return _may_be_unpacking(tokens[:name])
    return _next_is(tokens, name, (*_BINDS, "(", "[", "in"))


def _may_be_unpacking(before: list[str]) -> bool:
    """Return whether these tokens can start the targets of `pin, user = 4821, 7`."""
    return not set(before) & {*_OPENING, ":", "="}


def _end_of_literal(tokens: list[str], name: int) -> int:
    """Return the index of the token that is bound to the name, or of the name if there is none."""
    if _next_is(tokens, name, _BINDS):
        for index in range(name + 2, len(tokens)):
            if tokens[index] not in _WRAP_A_LITERAL:
                return index
    return name


def _end_of_value(tokens: list[str], name: int) -> int:
    """Return the index of the last token that may be part of the name's value.

    The value ends with the brackets that the name is in, or where another name is given a value.
    """
    start = name + 1
    if tokens[start : start + 1] == ["]"] and _next_is(tokens, start, _BINDS):
        start += 1  # as in `config["pin"] = 4821`
    depth = 0
    for index in range(start, len(tokens)):
        if tokens[index] in _OPENING:
            depth += 1
        elif tokens[index] in _CLOSING:
            depth -= 1
        if depth < 0 or (depth == 0 and _starts_another_value(tokens, index)):
            return index - 1
    return len(tokens) - 1


def _starts_another_value(tokens: list[str], index: int) -> bool:
    if tokens[index] == ";":
        return True
    if tokens[index] != "," or not _next_is(tokens, index + 1, ("=", ":")):
        return False
    return not _may_be_unpacking(tokens[:index]) and tokens[index + 1] not in _VALUE_KEYWORDS


def _next_is(tokens: list[str], index: int, choices: tuple[str, ...]) -> bool:
    return index + 1 < len(tokens) and tokens[index + 1] in choices
