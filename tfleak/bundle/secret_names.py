"""Replaces the names that contain a secret, such as an attribute that is named after a token."""

import re
from collections.abc import Collection

from tfleak.bundle import arguments, harmless, tokens
from tfleak.bundle.harmless import OMITTED
from tfleak.bundle.vocabulary import COMMON_NAMES, VALUES
from tfleak.recording import secrets
from tfleak.recording.events import Launch

# `setattr` and `type` accept any string, and many tokens have a hyphen or a plus sign.
_NAME = re.compile(r"\w+(?:[-+]+\w+)*")
_LONGEST_LABEL = 40
_NUMBER_IN_A_NAME = re.compile(r"(?:(?<=[A-Za-z])|(?<=[A-Za-z][-_]))[0-9]{3,}")
# A layer's or a thread's name is free text, such as "pin: 4821".
_LABELLED_NUMBER = re.compile(r"(?<![\w-])(?P<label>[\w-]+)(?:[=:] ?| )(?P<number>\d{3,})\b")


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
    if tokens.looks_random(text):
        return True
    is_script = name.string.startswith((".py", ".ipynb"), name.end())  # often has a date in it
    for number in _NUMBER_IN_A_NAME.finditer(text):
        if secrets.is_secret_name(text[: number.start()][-_LONGEST_LABEL:]):
            return True
        if not is_script and not harmless.is_quantity(number[0]):
            return True
    return False


def _whole_names(text: str, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Widen each span to the names at its ends, and join the spans that then overlap."""
    joined: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if joined and end <= joined[-1][1]:
            continue
        while start > 0 and _is_in_a_name(text[start - 1]):
            start -= 1
        while end < len(text) and _is_in_a_name(text[end]):
            end += 1
        if joined and start <= joined[-1][1]:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _is_in_a_name(character: str) -> bool:
    return character.isalnum() or character == "_"
