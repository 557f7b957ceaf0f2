"""Where each arm of a panel stands: its size, and how far it lies from the teacher and from the others."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from enginecompare.blocks.precision.clusters import is_broken
from enginecompare.blocks.precision.differences import PanelSide, clusters_of, panel_difference, row_difference
from enginecompare.sources.record import SourceRecord
from enginecompare.stats.bootstrap import supports_quantile
from enginecompare.stats.difference import Difference
from enginecompare.stats.intervals import Interval
from enginecompare.stats.quantiles import clustered_quantile

TAIL = 0.99


@dataclass(frozen=True, eq=False)
class Standing:
    name: str
    side: PanelSide
    unit: str
    checkpoint: SourceRecord | None

    @property
    def is_teacher(self) -> bool:
        return not self.side.labels

    @property
    def is_broken(self) -> bool:
        return not self.is_teacher and is_broken(self.side.table)

    @property
    def size(self) -> int | None:
        """Of its checkpoint's weights, in bytes."""
        return self.checkpoint.facts.checkpoint_bytes if self.checkpoint else None

    def over(self, baseline: "Standing | None", metric: str) -> Difference:
        """This arm less another, or else less the teacher, row by row."""
        first = baseline.side if baseline else PanelSide(self.side.panel, [])
        difference = panel_difference(first, self.side, metric, self.unit)
        assert difference
        return difference

    @cached_property
    def kl(self) -> Difference:
        return self.over(None, "kl")

    @property
    def nll(self) -> Difference:
        side = self.side
        mean = row_difference(side.panel, side.table, side.values("nll"), self.unit, side.rows())
        assert mean
        return mean

    @property
    def tail(self) -> Interval | None:
        """The 99th percentile of KL, if there are rows and clusters enough for it."""
        side = self.side
        group = clusters_of(side.panel, side.table, self.unit, side.rows())
        if not (self.kl.is_claimable and supports_quantile(len(group.rows), TAIL)):
            return None
        return clustered_quantile(group, side.values("kl"), TAIL)


def by_size(arms: list[Standing]) -> list[Standing]:
    """The largest first, and among equals the closest to the teacher."""
    return sorted(arms, key=lambda arm: (-(arm.size or 0), arm.kl.estimate))


def differ_in_size(arms: list[Standing]) -> bool:
    return len({arm.size for arm in arms if arm.size}) > 1


def best_trade_offs(arms: list[Standing]) -> list[Standing]:
    """Those that no other beats in size or in mean KL without losing in the other. The smallest comes first."""
    sound = [arm for arm in arms if arm.size and not arm.is_broken]
    best: list[Standing] = []
    for arm in sorted(sound, key=lambda arm: (arm.size, arm.kl.estimate)) if differ_in_size(sound) else ():
        if not best or arm.kl.estimate < best[-1].kl.estimate:
            best.append(arm)
    return best


def neighbours(arms: list[Standing]) -> list[tuple[Standing, Standing]]:
    """Arms that are next to each other in size or in mean KL, each pair with the larger first."""
    ordered = by_size(arms)
    pairs = [*pairwise(ordered), *pairwise(sorted(ordered, key=lambda arm: arm.kl.estimate))]
    places = sorted({(min(both), max(both)) for both in (list(map(ordered.index, pair)) for pair in pairs)})
    return [(ordered[first], ordered[second]) for first, second in places]
