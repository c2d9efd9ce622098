"""Recognises the names that secrets are kept under, and makes checksums of their values.

A job may build an attribute's, a class's or a layer's name from a secret in its environment. The
recording must not hold that secret, and the report may be made long after the environment is gone.
So the recording holds a checksum, by which redaction can find the secret inside another name.

A short secret can be found from its length and checksum, so a bundle has neither.
"""

from __future__ import annotations

import re
import zlib
from typing import Iterable, Mapping

SHORTEST, LONGEST, MAX_SECRETS = 4, 200, 100

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# A name with one of these in it is a secret's, whatever its other words are.
_ALWAYS_SECRET = re.compile(
    r"pass(?:w|phrase|code)|secret(?!ar)|credential|(?:api|access|private)key|pwds?\b|psw"
)
# These have everyday meanings too, so the name's other words decide.
_OFTEN_SECRET = re.compile(
    r"\b(?:\w*(?<!mon)(?<!tur)(?<!hoc)key|\w*token|(?:db|user|admin)?(?:pass|pw|pins?)|pincode"
    r"|[th]?otp|mfa|cvv|cvc|ssn|iban|auth|authorization|bearer|creds?|salt|cookie|account|acct"
    r"|licen[cs]e|(?:access|security|verification|unlock|recovery|login) code|card n(?:o|umber))\b"
)
_EVERYDAY = re.compile(
    r"^(?:n|num|no)\b|\b(?:max|min|size|dims?|len|length|count|per|rate|limit|budget|depth|width"
    r"|memory|threads?|cores?|cpus?|gpus?|heads?|dropout|embeddings?|index|idx|ids|type|frames?"
    r"|pad|eos|bos|unk|mask|sep|cls|start|end|next|sort|rng|prng|forward|backward|low|high)\b"
)


def is_secret_name(name: str) -> bool:
    """Return whether an option, variable or key with this name is likely to hold a secret.

    `DB_PASSWORD`, `--pin` and `apiKey` are. `pin_memory`, `max_tokens` and `key_dim` are not.
    """
    words = " ".join(_WORD.findall(name)).lower()
    if _ALWAYS_SECRET.search(words) or _ALWAYS_SECRET.search(name.lower()):
        return True
    return bool(_OFTEN_SECRET.search(words)) and not _EVERYDAY.search(words)


def normalised(text: str) -> str:
    """Return the letters and digits in lower case. They survive when a value is made a name."""
    return re.sub(r"[^A-Za-z0-9]", "", text).lower()


def checksum(text: str) -> int:
    """Return the checksum of a normalised text."""
    return zlib.crc32(text.encode())


def checksums(values: Iterable[str]) -> list[list[int]]:
    """Return the length and the checksum of each value that is long enough to be recognised."""
    texts = sorted({normalised(value)[:LONGEST] for value in values})
    return [[len(text), checksum(text)] for text in texts if len(text) >= SHORTEST][:MAX_SECRETS]


def in_environment(environment: Mapping[str, str]) -> list[list[int]]:
    """Return the checksums of the variables that have secret-like names."""
    return checksums(
        value
        for name, value in environment.items()
        if is_secret_name(name) and name not in ("PWD", "OLDPWD")  # the shell's folders
    )
