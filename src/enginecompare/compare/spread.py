"""The middle, the range and the percentiles of some figures."""

from collections.abc import Iterable
from statistics import median

from enginecompare.base.stored import Number, Stored
from enginecompare.compare.bootstrap import quantile, supports_quantile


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


_LEVELS = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


class Percentiles(Stored):
    """Of a time, over the requests that succeeded. One with fewer than ten values beyond it is null."""

    p50: float | None
    p90: float | None
    p99: float | None
    n: int

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Percentiles | None":
        if not (ordered := sorted(value for value in values if value is not None)):
            return None
        known = {name: q for name, q in _LEVELS.items() if supports_quantile(len(ordered), q)}
        return cls(
            **{name: quantile(ordered, known[name]) if name in known else None for name in _LEVELS}, n=len(ordered)
        )
