"""The middle and the range of some figures."""

from collections.abc import Iterable
from statistics import median

from enginecompare.base.stored import Number, Stored


class Spread(Stored):
    """The median and the range of some figures."""

    median: Number
    min: Number
    max: Number
    n: int

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread | None":
        ordered = sorted(values)
        return cls(median=median(ordered), min=ordered[0], max=ordered[-1], n=len(ordered)) if ordered else None


def median_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
