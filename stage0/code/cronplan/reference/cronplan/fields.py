import re

from .errors import CronError

KINDS = {
    "minute": (0, 59, ""),
    "hour": (0, 23, ""),
    "day": (1, 31, ""),
    "month": (1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    "weekday": (0, 7, "sun mon tue wed thu fri sat"),
}
_ITEM = re.compile(r"(?:\*|(\w+)(?:-(\w+))?)(?:/(\d+))?", re.ASCII)


def _value(text: str, kind: str) -> int:
    low, high, names = KINDS[kind]
    if text.lower() in names.split():
        return low + names.split().index(text.lower())
    if not text.isdigit() or not low <= int(text) <= high:
        raise CronError(f"not a {kind}: {text!r}")
    return int(text)


def parse_field(text: str, kind: str) -> list[int]:
    if kind not in KINDS:
        raise CronError(f"unknown kind: {kind!r}")
    low, high, _ = KINDS[kind]
    values: set[int] = set()
    for item in text.split(","):
        if not (match := _ITEM.fullmatch(item)):
            raise CronError(f"not an item: {item!r}")
        first = _value(match[1], kind) if match[1] else low
        last = _value(match[2], kind) if match[2] else high if match[3] or not match[1] else first
        step = int(match[3] or 1)
        if first > last or step == 0:
            raise CronError(f"empty range: {item!r}")
        values.update(range(first, last + 1, step))
    return sorted({value % 7 for value in values} if kind == "weekday" else values)
