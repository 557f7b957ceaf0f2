"""How a step goes through its items: when it may stop, and in what order the arms take turns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product, takewhile
from typing import TypeVar

from enginecompare.base.hashing import fingerprint
from enginecompare.stats.looks import level_at, looks

ItemT = TypeVar("ItemT")


@dataclass(frozen=True)
class Pace:
    cap: int = 1
    """The most prompts, or rounds."""
    first_look: int | None = None
    """From this many on, the step stops at the first planned look that leaves nothing undecided."""
    in_rounds: bool = False
    """Whether the arms take turns in shuffled order, each launched afresh. Anything that is timed needs that."""
    side_by_side: bool = False
    """Whether they all run during a round, and take turns at each item."""
    most_passes: int = 1
    """A round may repeat its items this often, to be worth its launches."""
    seed: int = 0

    @property
    def looks(self) -> list[int]:
        return looks(self.cap, self.first_look) if self.first_look else [self.cap]

    def level(self, size: int, level: float) -> float:
        """Of the interval at one look, so that those of all looks hold together."""
        return level_at(size, self.cap, level, self.first_look) if self.first_look else level

    def end(self, is_whole: Callable[[int], bool], is_decided: Callable[[int], bool]) -> int:
        """The size at which the plan ends, as far as the records tell."""
        return next(filter(is_decided, takewhile(is_whole, self.looks[:-1])), self.cap)

    def turns(self, number: int, arms: Sequence[str], items: Mapping[str, ItemT]) -> list[tuple[str, ItemT]]:
        """Each arm with each item of a round, in the order in which they are measured. `items` is by key."""
        if self.side_by_side:
            return [(arm, item) for key, item in items.items() for arm in self._shuffled(arms, number, key)]
        return list(product(self._shuffled(arms, number), items.values()))

    def _shuffled(self, arms: Sequence[str], *occasion: object) -> list[str]:
        """Whether one arm comes before another does not depend on what other arms there are."""
        return sorted(arms, key=lambda arm: fingerprint(self.seed, *occasion, arm))
