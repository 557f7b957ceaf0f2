"""When the rounds stop: at the first look at which nothing that is asked of them is still open."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from enginecompare.blocks.throughput.differences import Timed, Timings
from enginecompare.blocks.throughput.measures import GOODPUT, OfTimings, throughput_measures
from enginecompare.protocol.model import Pair, with_default_pairs
from enginecompare.stats.decision import Outcome, outcome_of
from enginecompare.stats.difference import Difference
from enginecompare.stats.intervals import LEVEL
from enginecompare.stats.measure import Measure


@dataclass(frozen=True)
class Standing:
    """Where one measure of one pair stands."""

    pair: Pair
    measure: Measure
    difference: Difference
    is_declared: bool

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.measure, self.difference)

    @property
    def needs_load(self) -> bool:
        return self.measure.metric.startswith(GOODPUT)


def standings(timings: Timings) -> Iterator[Standing]:
    """Of the declared measures and the gate's default ones. More rounds cannot help one that has no difference."""
    protocol, arms = timings.protocol, list(timings.receipts)
    measures = throughput_measures(protocol)
    for pair in with_default_pairs(arms, protocol.declared_pairs("t", arms)):
        declared = {name for one in protocol.comparisons if one.pair == pair for name in one.measures}
        for measure in (measure for measure in measures if measure.name in declared or measure.gating == "by default"):
            assert isinstance(measure.compare, OfTimings)
            if difference := measure.compare.between(Timed(timings, pair[0]), Timed(timings, pair[1]), LEVEL):
                yield Standing(pair, measure, difference, measure.name in declared)


def still_open(all_standings: Sequence[Standing]) -> list[Standing]:
    """Once a pair has a loss, the gate's answer is known, and only what is declared is waited for."""
    failed = {standing.pair for standing in all_standings if standing.outcome == "worse"}
    return [one for one in all_standings if one.outcome == "undecided" and (one.is_declared or one.pair not in failed)]
