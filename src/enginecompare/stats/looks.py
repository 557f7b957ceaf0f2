"""Planned looks: when a growing sample may be judged, and at what level, so that stopping early costs no validity."""

from enginecompare.stats.intervals import LEVEL

FIRST_LOOK = 4
# Of the chance to miss, this share is spent on the early looks together, and the rest on the last.
_EARLY_SHARE = 0.4


def looks(cap: int, first: int = FIRST_LOOK) -> list[int]:
    """4, 6, 8, 12, 16, 24 and so on, from `first` to below the cap, and then the cap."""
    sizes = (size << doublings for doublings in range(cap.bit_length()) for size in (4, 6))
    return [*(size for size in sizes if first <= size < cap), cap]


def level_at(size: int, cap: int, level: float = LEVEL, first: int = FIRST_LOOK) -> float:
    """The level of one look's interval, with which those of all looks hold together at `level`."""
    early = len(looks(cap, first)) - 1
    if not early:
        return level
    share = 1 - _EARLY_SHARE if size >= cap else _EARLY_SHARE / early
    return 1 - share * (1 - level)
