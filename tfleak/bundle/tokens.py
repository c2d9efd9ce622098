"""Tells a random token, such as an API key, from a name that a person made up."""

import re
from itertools import pairwise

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
# What each feature adds to the score of a stretch of the name.
_RARE_PAIR, _COMMON_PAIR, _ABRUPT_CHANGE, _SEPARATOR = 3, -1, 2, -2
_RANDOM_SCORE = 10  # `EfficientNetV2B0` reaches 8
_SHORTEST_TOKEN = 10  # shorter names, such as `x1y1x2y2`, are often cryptic


def looks_random(name: str) -> bool:
    """Return whether some stretch of the name reads like random characters and not like words."""
    if len(name) < _SHORTEST_TOKEN:
        return False
    score = 0
    for points in _points(name):
        score = max(score + points, 0)
        if score >= _RANDOM_SCORE:
            return True
    return False


def _points(name: str) -> list[int]:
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
