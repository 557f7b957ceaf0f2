"""Numbers as people, spreadsheets and models write them."""

import re
from fractions import Fraction

_DIGITS = r"(?:\d{1,3}(?:[,\u00a0\u202f]\d{3})+(?!\d)|\d{1,30})(?:\.\d{1,30})?|\.\d{1,30}"
_POWER = r"[eE]([-+]?\d{1,3})|\s?(?:[x\u00d7*]|\\times|\\cdot)\s?10\^[{(]?([-+]?\d{1,3})[})]?"
# A dash after a word or a number is a range or a subtraction, and no sign.
NUMBER = re.compile(rf"(?<![\w.])((?<![\w)])-)?[$\u20ac\u00a3]?({_DIGITS})(?:{_POWER}|/([1-9]\d{{0,15}}))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")


def plain_numbers(text: str) -> str:
    return _LATEX_FRACTION.sub(r"\1/\2", text).replace("\u2212", "-").replace("{,}", ",").replace("\\$", "$")


def value_of(match: re.Match[str]) -> Fraction:
    sign, digits, exponent, power, divisor = match.groups()
    value = Fraction(re.sub(r"[^\d.]", "", digits)) * Fraction(10) ** int(exponent or power or 0) / int(divisor or 1)
    return -value if sign else value


def as_number(text: str) -> Fraction | None:
    """If the whole text is one number. A spreadsheet of many countries writes 2.5 as 2,5."""
    text = re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$|^(-?0),(\d+)$", r"\1\3.\2\4", plain_numbers(text).strip())
    match = NUMBER.fullmatch(text.removesuffix(".").removesuffix("%").strip())
    return value_of(match) if match else None
