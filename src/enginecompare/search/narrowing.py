"""Which few of many changes make a gap. The number of trials grows with the logarithm of the number of changes."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

LEAST_SHARE = 0.2
"""Of the whole gap. Less is no cause."""
# Every tensor has some share of a quantisation's loss, so one that is only rounded has to have most of it.
_LEAST_SHARE_IF_SPREAD = 0.5
# With this share in one half, the other is not worth a trial.
_NEARLY_ALL = 0.85


@dataclass(frozen=True)
class Narrowing(Generic[T]):
    gap_of: Callable[[Sequence[T]], float]
    """What these changes add to the baseline's loss. NaN if that cannot be measured."""
    is_spread: Callable[[T], bool]
    """Whether a change is one of many that are alike. Those come last."""

    def smallest_sets(self, changes: Sequence[T]) -> list[list[T]]:
        """Each is a cause by itself, and needs all its members."""
        gap = self.gap_of(changes)
        return self._within(list(changes), [], gap, gap) if gap > 0 else []

    def _added(self, changes: list[T]) -> float:
        """What does not run shows no gap."""
        return 0 if math.isnan(gap := self.gap_of(changes)) else gap

    def _within(self, changes: list[T], context: list[T], gap: float, whole: float) -> list[list[T]]:
        """With the `context` made, the changes add `gap`."""
        if not gap >= whole * (_LEAST_SHARE_IF_SPREAD if self.is_spread(changes[0]) else LEAST_SHARE):
            return []
        if len(changes) == 1:
            return [changes]
        distinct = sum(not self.is_spread(one) for one in changes)
        middle = distinct if 0 < distinct < len(changes) else len(changes) // 2
        halves, start, gaps = (changes[:middle], changes[middle:]), self._added(context), []
        for half in halves:
            gaps.append(max(0, self._added([*context, *half]) - start))
            # Beside a fault so grave that nothing can add to it, another would go unseen.
            if gaps[-1] >= _NEARLY_ALL * gap and middle != distinct:
                return self._within(half, context, gaps[-1], whole)
        if sum(gaps) >= gap / 2:
            found = (self._within(half, context, own, whole) for half, own in zip(halves, gaps, strict=True))
            return [one for sets in found for one in sets]
        first = self._needed(halves[0], [*context, *halves[1]], gap - gaps[1])
        return [[*first, *self._needed(halves[1], [*context, *first], gap - gaps[0])]]

    def _needed(self, half: list[T], context: list[T], gap: float) -> list[T]:
        """Of a half that acts only together with the other."""
        return [one for found in self._within(half, context, gap, gap) for one in found] or half


def first_bad(count: int, is_bad: Callable[[int], bool]) -> int:
    """Among so many in order, of which the first is good and the last is bad."""
    return bisect_left(range(count), True, 1, count - 1, key=is_bad)
