"""Percentiles of a time, as far as the number of requests supports them."""

from collections.abc import Iterable

from enginecompare.base.stored import Stored
from enginecompare.stats.bootstrap import quantile, supports_quantile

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
