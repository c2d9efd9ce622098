"""Says whether a value is plainly harmless. One that is not is never shared."""

import re

from tfleak.bundle.vocabulary import VALUES

OMITTED = "..."
# A PIN, or an account's or a phone's number, is more often typed as a value than written as code.
DIGITS_IN_A_VALUE, DIGITS_IN_CODE = 5, 9

_MAX_LENGTH, _MAX_ITEMS = 80, 8
_MAX_TRIVIAL_LENGTH = 2  # a text this short cannot identify anything
_MAX_ROUND_DIGITS = 15  # a longer number is taken for an identifier, however round it is
# A round number is a small one times a power of ten, as 125000 is, or of two, as 196608 is.
_MAX_SIGNIFICANT_DIGITS, _MAX_ODD_FACTOR = 3, 100
_QUANTITY = re.compile(r"[-+]?(\d*\.?\d+|\d+\.)(?:e[-+]?\d\d?)?(?:[kmgt]i?b?|b|m?s|h|%)?")
_ITEM_SEPARATOR = re.compile(r", ?|=|(?<=\d)x(?=\d)")
_WORD = r"(?:[a-z]{1,15}|[a-z]{1,5}\d\d?|\d\d?)"
_NAME = re.compile(rf"(?=[a-z]){_WORD}(?:[-_./ ]{_WORD}){{0,5}}")


def keep_or_omit(text: str) -> str:
    """Return the text if it is harmless, and otherwise the mark of omitted text."""
    return text if is_harmless(text) else OMITTED


def is_harmless(text: str) -> bool:
    """Return whether the text is a number, a size, a common term or a short list of those.

    Any text of up to two characters is harmless too.
    """
    if len(text) <= _MAX_TRIVIAL_LENGTH:
        return True
    items = _ITEM_SEPARATOR.split(text.lower().strip("()[]").removesuffix(","))
    if len(text) > _MAX_LENGTH or len(items) > _MAX_ITEMS:
        return False
    return all(_is_harmless_item(item) for item in items)


def is_quantity(digits: str, max_digits: int = DIGITS_IN_A_VALUE) -> bool:
    """Return whether a number is short or round, and so is unlikely to identify anything."""
    digits = re.sub(r"^0\.0*|[._]", "", digits)
    if len(digits) <= max_digits:
        return True
    if len(digits) > _MAX_ROUND_DIGITS:
        return False
    number = int(digits)
    lowest_set_bit = number & -number
    is_round_in_decimal = len(digits.rstrip("0")) <= _MAX_SIGNIFICANT_DIGITS
    is_round_in_binary = number < _MAX_ODD_FACTOR * lowest_set_bit
    return is_round_in_decimal or is_round_in_binary


def is_name(text: str) -> bool:
    """Return whether the text is harmless, or looks like the name of a key or an option.

    Such a name is a few words, either all in lower case or all in capitals.
    """
    folded = text.lower() if text.isupper() else text
    return bool(_NAME.fullmatch(folded)) or is_harmless(text)


def _is_harmless_item(text: str) -> bool:
    """Return whether the text is a quantity, or is made of common terms, as `/gpu:0` is."""
    if quantity := _QUANTITY.fullmatch(text):
        return is_quantity(quantity[1])
    parts = re.split(r"[-_/.:]", re.sub(r"^/(?=device:|[cg]pu:)|^\.", "", text))
    if not all(parts):
        return False
    without_digits = [re.sub(r"\d\d?$", "", part) for part in parts]
    words = [word for word in without_digits if word]
    bare_numbers = len(parts) - len(words)
    return bool(words) and bare_numbers <= 1 and VALUES.issuperset(words)
