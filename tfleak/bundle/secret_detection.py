"""Finds secrets in names and in lines of code, by their checksums, their look or their label."""

import keyword
import re
from collections.abc import Collection
from itertools import pairwise

from tfleak.bundle import arguments, harmless
from tfleak.bundle.harmless import OMITTED
from tfleak.bundle.vocabulary import COMMON_NAMES, VALUES
from tfleak.recording import secrets
from tfleak.recording.events import Launch
from tfleak.recording.secrets import is_secret_name

# `setattr` and `type` accept any string, and many tokens have a hyphen or a plus sign.
_NAME = re.compile(r"\w+(?:[-+]+\w+)*")
_LONGEST_LABEL = 40
_NUMBER_IN_A_NAME = re.compile(r"(?:(?<=[A-Za-z])|(?<=[A-Za-z][-_]))[0-9]{3,}")
# A layer's or a thread's name is free text, such as "pin: 4821".
_LABELLED_NUMBER = re.compile(r"(?<![\w-])(?P<label>[\w-]+)(?:[=:] ?| )(?P<number>\d{3,})\b")

# The letters that commonly follow each letter. These are the pairs that occur in 8 or more of the
# words in the identifiers of Python's standard library and of Keras.
_FOLLOWERS = {
    "a": "bcdfgiklmnoprstuvwxy", "b": "acdegijlmoprstuy", "c": "acdefhiklmnoprstuvy",
    "d": "abcdefilmnoprstu", "e": "abcdefghiklmnopqrstuvwxyz", "f": "acdefilmnoprstuy",
    "g": "acdeghilmnoprstu", "h": "adeilmorstu", "i": "abcdefglmnoprstvxz", "j": "eou",
    "k": "adeilnpstuw", "l": "abcdefilmnopstuy", "m": "abdeilmnopstuy",
    "n": "abcdefghiklmnoprstuvy", "o": "abcdefgiklmnoprstuvwx", "p": "abcdefhiklnoprstuwy",
    "q": "u", "r": "abcdefgiklmnoprstuvwy", "s": "abcdefghiklmnopqrstuvwy",
    "t": "abcdefhilmnoprstuvwxyz", "u": "abcdefgilmnoprst", "v": "aeimo", "w": "adefhilnorst",
    "x": "aceilopty", "y": "befilmnpst", "z": "aeio",
}  # fmt: skip
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+|[^A-Za-z0-9]")
# What each feature adds to the score of a part of the name.
_RARE_PAIR, _COMMON_PAIR, _ABRUPT_CHANGE, _SEPARATOR = 3, -1, 2, -2
_RANDOM_SCORE = 10  # `EfficientNetV2B0` reaches 8
_SHORTEST_TOKEN = 10  # shorter names, such as `x1y1x2y2`, are often cryptic

_CODE_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?|[\w.]+|[=!]=|:=|\S""")
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")
_BINDS = ("=", "==", "!=", ":", ":=")
# In machine learning these are nearly always a dict's key, attention's keys or a piece of text.
_USUALLY_INNOCENT = ("key", "token")
_WRAP_A_LITERAL = ("(", "[", "-", "b", "int", "str", "bytes")
# The keywords by which a call gives a value to the name in its first argument.
_VALUE_KEYWORDS = ("default", "default_value", "value", "fallback", "const", "type", "help")


class SecretNames:
    """Hides the secrets that the job was started with, and the names that look like secrets.

    A name always gets the same placeholder, because analysis joins things by their names.
    """

    def __init__(self, launches: Collection[Launch]) -> None:
        known = []
        for launch in launches:
            known += launch.secret_checksums
            known += secrets.checksums(arguments.secret_values(launch.command))
        self._checksums: dict[int, set[int]] = {}  # by the secret's length
        for length, checksum in (pair for pair in known if len(pair) == 2):
            if secrets.SHORTEST <= length <= secrets.LONGEST:
                self._checksums.setdefault(length, set()).add(checksum)
        self._placeholders: dict[str, str] = {}

    def hide(self, text: str) -> str:
        """Return the text with a placeholder for each name that has a secret in it."""
        spans = self._known_secrets(text)
        spans += (name.span() for name in _NAME.finditer(text) if _looks_secret(name))
        for found in _LABELLED_NUMBER.finditer(text):
            if secrets.is_secret_name(found["label"]):
                spans.append(found.span("number"))
        shown, copied_to = "", 0
        for start, end in _whole_names(text, spans):
            shown += text[copied_to:start] + self._placeholder(text[start:end])
            copied_to = end
        return shown + text[copied_to:]

    def _known_secrets(self, text: str) -> list[tuple[int, int]]:
        """Return where the text has one of the job's secrets, in any case or punctuation."""
        if not self._checksums:
            return []
        letters = secrets.normalised(text)
        positions = [found.start() for found in re.finditer("[A-Za-z0-9]", text)]
        spans = []
        for length, checksums in self._checksums.items():
            for start in range(len(letters) - length + 1):
                candidate = letters[start : start + length]
                if secrets.checksum(candidate) not in checksums:
                    continue
                # `SORT_KEY=loss` must not hide every name that has "loss" in it.
                if candidate not in VALUES and candidate not in COMMON_NAMES:
                    spans.append((positions[start], positions[start + length - 1] + 1))
        return spans

    def _placeholder(self, name: str) -> str:
        if name.isdigit():
            return OMITTED
        return self._placeholders.setdefault(name, f"<name-{len(self._placeholders) + 1}>")


def _looks_secret(name: re.Match[str]) -> bool:
    text = name[0]
    if harmless.is_harmless(text):  # a shape such as 1x224x224x3 reads like a token
        return False
    if looks_random(text):
        return True
    is_script = name.string.startswith((".py", ".ipynb"), name.end())  # often has a date in it
    for number in _NUMBER_IN_A_NAME.finditer(text):
        if secrets.is_secret_name(text[: number.start()][-_LONGEST_LABEL:]):
            return True
        if not is_script and not harmless.is_quantity(number[0]):
            return True
    return False


def _whole_names(text: str, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Widen each span to the names at its ends, and merge the spans that then overlap."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and end <= merged[-1][1]:
            continue
        while start > 0 and _is_in_a_name(text[start - 1]):
            start -= 1
        while end < len(text) and _is_in_a_name(text[end]):
            end += 1
        if merged and start <= merged[-1][1]:
            start = merged.pop()[0]
        merged.append((start, end))
    return merged


def _is_in_a_name(character: str) -> bool:
    return character.isalnum() or character == "_"


def looks_random(name: str) -> bool:
    """Return whether a part of the name reads like an API key, and not like a person's words."""
    if len(name) < _SHORTEST_TOKEN:
        return False
    score = 0
    for points in _randomness_points(name):
        score = max(score + points, 0)
        if score >= _RANDOM_SCORE:
            return True
    return False


def _randomness_points(name: str) -> list[int]:
    """Return, from left to right, the evidence for and against the name being random."""
    points = []
    for previous, piece in pairwise(["_", *_PIECE.findall(name)]):
        if not (piece.isascii() and piece.isalnum()):
            points.append(_SEPARATOR)
            continue
        is_fragment = len(piece) <= 2 or piece.isdigit() or previous.isdigit()
        if previous.isalnum() and is_fragment:
            points.append(_ABRUPT_CHANGE)
        if piece.isalpha():
            for letter, following in pairwise(piece.lower()):
                points.append(_COMMON_PAIR if following in _FOLLOWERS[letter] else _RARE_PAIR)
    return points


def secret_literal_spans(line: str) -> list[tuple[int, int]]:
    """Return the start and end of each part of the line in which a literal may be a secret.

    Those are the values given to a secret-like name, as in `pin=4821`. The line may be any one line
    of a longer statement, and may be cut short, so it cannot be parsed.
    """
    matches = list(_CODE_TOKEN.finditer(line))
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
