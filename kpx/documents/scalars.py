"""Unquoted YAML values, typed as kubectl types them.

PyYAML's own rules differ: it reads 1:2:3:4:5:6:7:8 as a base-60 number and 2024-01-01 as a date.
"""

import math
import re

Scalar = str | int | float | bool | None

_WORDS: dict[str, Scalar] = {
    spelling: value
    for value, words in ((True, "y yes true on"), (False, "n no false off"), (None, "~ null"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
_WORDS[""] = None
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO][0-7]+|(?P<octal>0[0-7]*)|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def resolve(text: str) -> Scalar:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789" or len(text) > 80:
        return text
    digits = text.replace("_", "")
    if match := _INTEGER.fullmatch(digits):
        return int(digits, 8 if match["octal"] else 0)
    return real_number(digits) if _FLOAT.fullmatch(digits) else text


def real_number(text: str) -> Scalar:
    """kubectl sends 80.0 as 80. What JSON cannot hold stays text: it would otherwise turn into null."""
    number = float(text)
    return text if not math.isfinite(number) else int(number) if number.is_integer() else number


def as_key(value: Scalar) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return "null" if value is None else str(value)
