"""Files of different sizes. Each loses something and no margin suits every purse, so they are ranked and not judged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from enginecompare.base import figures
from enginecompare.base.files import format_bytes
from enginecompare.compare.measure import Difference


class Rung(NamedTuple):
    arm: str
    size: int
    kl: float


@dataclass(frozen=True)
class Ladder:
    part: str
    teacher: str
    rungs: Sequence[Rung]
    """The smallest first, and among equals the closest to the teacher."""
    log_ratio: Callable[[str, str], Difference | None]
    """Of the second arm's mean KL over the first's, on the same rows."""
    max_size: int | None

    def is_closer(self, arm: str, than: str) -> bool:
        ratio = self.log_ratio(than, arm)
        return bool(ratio and ratio.is_claimable and ratio.widest.high < 0)

    @cached_property
    def beaten(self) -> dict[str, str]:
        """Each arm with the closest of those that are no larger and decidedly closer to the teacher."""
        by_kl = sorted(self.rungs, key=lambda rung: rung.kl)
        rivals = (
            (one, [rival for rival in by_kl if rival.size <= one.size and rival.kl < one.kl]) for one in self.rungs
        )
        found = {one.arm: next((r.arm for r in own if self.is_closer(r.arm, one.arm)), "") for one, own in rivals}
        return {arm: rival for arm, rival in found.items() if rival}

    @property
    def unbeaten(self) -> list[Rung]:
        return [rung for rung in self.rungs if rung.arm not in self.beaten]

    def in_words(self) -> str:
        def stated(rung: Rung) -> str:
            return f"{figures.nats(rung.kl)} nats for {rung.arm} ({format_bytes(rung.size)})"

        if len(self.rungs) < 2:
            return (
                f"Mean KL from {self.teacher} is {stated(self.rungs[0])}." if self.rungs else "No file can be ranked."
            )
        closest = min(self.rungs, key=lambda rung: rung.kl)
        furthest = max(reversed(self.rungs), key=lambda rung: rung.kl)
        beaten = [f"{arm} is beaten by {rival}, which is no larger." for arm, rival in self.beaten.items()]
        span = f"Mean KL from {self.teacher} goes from {stated(furthest)} to {stated(closest)}."
        return " ".join([span, *(beaten or ["No file is beaten by one that is no larger."])])
