import re

from .errors import BillError

_MONEY = re.compile(r"(-?)\$?(\d+|\d{1,3}(?:,\d{3})+)(?:\.(\d\d?))?", re.ASCII)


def parse_money(text: str) -> int:
    if not (match := _MONEY.fullmatch(text.strip())):
        raise BillError(f"not an amount: {text!r}")
    return int(match[1] + match[2].replace(",", "") + (match[3] or "").ljust(2, "0"))


def format_money(cents: int) -> str:
    whole, part = divmod(abs(cents), 100)
    return f"{'-' if cents < 0 else ''}${whole:,}.{part:02}"
