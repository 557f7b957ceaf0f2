"""How far the rounds have come, and where they stop. It follows from the receipts alone."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from enginecompare.blocks.throughput.grid import Round, Schedule, declared_grid
from enginecompare.blocks.throughput.measures import GOODPUT, OfTimings, Timed, Timings, throughput_measures
from enginecompare.blocks.throughput.plan import BatchPlan
from enginecompare.blocks.throughput.records import Batch, GridReceipt
from enginecompare.client.targets import Target
from enginecompare.compare.decision import Outcome, outcome_of
from enginecompare.compare.intervals import LEVEL
from enginecompare.compare.measure import Difference, Measure
from enginecompare.engines.arms import is_launched
from enginecompare.prompts.prompt_set import prompt_counts
from enginecompare.protocol.model import Pair, with_default_pairs
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.coverage import Coverage


@dataclass(frozen=True)
class Interim:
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


def standings(timings: Timings) -> Iterator[Interim]:
    """Of the declared measures and the gate's default ones. More rounds cannot help one that has no difference."""
    protocol, arms = timings.protocol, list(timings.receipts)
    measures = throughput_measures(protocol)
    for pair in with_default_pairs(arms, protocol.declared_pairs("t", arms)):
        declared = {name for one in protocol.comparisons if one.pair == pair for name in one.measures}
        for measure in (measure for measure in measures if measure.name in declared or measure.gating == "by default"):
            assert isinstance(measure.compare, OfTimings)
            if difference := measure.compare.between(Timed(timings, pair[0]), Timed(timings, pair[1]), LEVEL):
                yield Interim(pair, measure, difference, measure.name in declared)


def still_open(all_standings: Sequence[Interim]) -> list[Interim]:
    """Once a pair has a loss, the gate's answer is known, and only what is declared is waited for."""
    failed = {standing.pair for standing in all_standings if standing.outcome == "worse"}
    return [one for one in all_standings if one.outcome == "undecided" and (one.is_declared or one.pair not in failed)]


ROUNDS_COMMAND = Command("block-t")


def schedule_of(run: Run) -> Schedule:
    return Schedule(run.protocol, prompt_counts(run, "t", declared_grid(run.protocol).contents))


def plan_in_rounds(run: Run, schedule: Schedule, target: Target) -> BatchPlan:
    return BatchPlan(run, target, order=["in rounds", schedule.rounds.cap, schedule.pace.side_by_side])


def _name(number: int) -> str:
    return f"round {number + 1}"


@dataclass
class _Held:
    """What the receipts hold of one round."""

    batches: dict[str, dict[str, Batch]] = field(default_factory=dict)
    """By arm and key."""
    stale: set[str] = field(default_factory=set)
    """Arms."""
    faults: dict[str, str] = field(default_factory=dict)
    """By arm."""

    @property
    def all_batches(self) -> list[Batch]:
        return [batch for own in self.batches.values() for batch in own.values()]


class RoundLog:
    def __init__(self, run: Run, receipts: Mapping[str, GridReceipt | None]) -> None:
        """`receipts` has every arm that is to take part."""
        self._run, self.schedule, self._arms = run, schedule_of(run), list(receipts)
        self._receipts = {arm: receipt for arm, receipt in receipts.items() if receipt and receipt.batches}
        self._held: dict[int, _Held] = {}
        for arm, receipt in self._receipts.items():
            for batch in receipt.batches:
                self._held.setdefault(batch.rep, _Held()).batches.setdefault(arm, {})[batch.key] = batch
        self._of_batches = {arm: self._hold_batches(arm, receipt) for arm, receipt in self._receipts.items()}

        self.end = self.load_end = 0
        """How many rounds are planned so far, and how many of them with sustained load."""
        self.whole: list[int] = []
        self.open: list[Interim] = []
        """What was undecided at the last look that could be taken."""
        self._look()

    @property
    def participants(self) -> list[str]:
        """The arms that have rounds. One that would not start has none, and does not hold up the others."""
        return list(self._receipts)

    def _round(self, number: int, is_sustained: bool) -> Round:
        passes = max((batch.passes for batch in self._held.get(number, _Held()).all_batches), default=1)
        return Round(number, min(passes, self.schedule.rounds.most_passes), is_sustained)

    def _hold_batches(self, arm: str, receipt: GridReceipt) -> Coverage:
        schedule, numbers = self.schedule, {batch.rep for batch in receipt.batches}
        rounds = (self._round(n, bool(schedule.block.sustained)) for n in numbers if 0 <= n < schedule.rounds.cap)
        allowed = [batch for round_ in rounds for _, batch in schedule.turns(round_, [arm])]
        coverage = plan_in_rounds(self._run, schedule, Target(label=arm)).held_against([], allowed, receipt)
        launches = Counter(launch for launch, _ in {(batch.launch, batch.rep) for batch in receipt.batches})
        outdated = {*coverage.stale, *coverage.surplus}
        for batch in receipt.batches:
            held = self._held[batch.rep]
            if batch.key in outdated:
                held.stale.add(arm)
            elif fault := coverage.faults.get(batch.key):
                held.faults.setdefault(arm, f"has a batch ({batch.key}) that {fault}")
            elif receipt.round_cap != schedule.rounds.cap:
                held.faults.setdefault(arm, "is in a receipt with another cap than the protocol's")
            elif launches[batch.launch] > 1 and is_launched(self._run.protocol, arm):
                held.faults.setdefault(arm, "shares its launch with another round")
        return coverage

    def _is_whole(self, round_: Round) -> bool:
        held = self._held.get(round_.number)
        if held is None or held.stale or held.faults:
            return False
        turns = self.schedule.turns(round_, self.participants)
        sent = [batch for arm, planned in turns if (batch := held.batches.get(arm, {}).get(planned.slot.key))]
        if len(sent) < len(turns):
            return False
        times = [batch.requests[0].t_send for batch in sent]
        if times != sorted(times) or len({(batch.attempt, batch.passes) for batch in sent}) > 1:
            held.faults = dict.fromkeys(held.batches, "was not sent in one stretch of time, in the planned order")
        return not held.faults

    def _look(self) -> None:
        needs_load = bool(self.schedule.block.sustained)
        for size in self.schedule.pace.looks:
            self.whole += [n for n in range(self.end, size) if self._is_whole(self._round(n, needs_load))]
            self.end, self.load_end = size, size if needs_load else self.load_end
            if len(self.whole) < size:
                return
            self.open = still_open(list(standings(self.timings(self.whole))))
            # Sustained load takes far longer than the grid, so it ends as soon as its own verdicts allow.
            needs_load &= any(standing.needs_load for standing in self.open)
            if not self.open:
                return

    def timings(self, numbers: Iterable[int]) -> Timings:
        chosen, sustained = set(numbers), range(self.load_end)
        receipts = {arm: receipt.in_rounds(chosen, sustained) for arm, receipt in self._receipts.items()}
        return Timings(self._run.protocol, receipts)

    @property
    def missing(self) -> list[int]:
        return [number for number in range(self.end) if number not in self.whole]

    @property
    def unusable(self) -> set[int]:
        """Rounds that are held, and have to be measured again."""
        return {number for number, held in self._held.items() if held.stale or held.faults}

    @property
    def failed(self) -> set[int]:
        return {number for number in self.whole if any(batch.failed for batch in self._held[number].all_batches)}

    @property
    def beyond_the_end(self) -> int:
        """Rounds that were measured before an amendment or a repeated round brought the end forward."""
        return sum(number >= self.end for number in self._held) if not self.missing else 0

    @cached_property
    def coverages(self) -> list[Coverage]:
        return list(map(self._coverage, self._arms))

    def _coverage(self, arm: str) -> Coverage:
        planned = list(map(_name, range(self.end)))
        coverage = Coverage(
            part="t", arm=arm, subject=f"Block T of {arm}", command=ROUNDS_COMMAND, items="rounds", planned=planned
        )
        if arm not in self._receipts:
            return replace(coverage, missing=planned)
        held = {number: self._held[number] for number in sorted(self._held)}
        coverage.stale = [_name(number) for number, one in held.items() if arm in one.stale]
        coverage.faults = {_name(number): one.faults[arm] for number, one in held.items() if arm in one.faults}
        coverage.missing = [name for name in map(_name, self.missing) if name not in coverage.unusable]
        coverage.identity = self._of_batches[arm].identity
        coverage.failed = len(self._receipts[arm].in_rounds(range(self.end), range(self.load_end)).failures)
        return coverage
