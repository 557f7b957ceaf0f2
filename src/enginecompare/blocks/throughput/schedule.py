"""What each round sends. All of it follows from the protocol's seeds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, product

from enginecompare.base.text import counted, listing
from enginecompare.blocks.throughput.grid import (
    PlannedBatch,
    PlannedRequest,
    cached_batches,
    cell_seed,
    declared_grid,
    grid_cells,
    skip_reason,
)
from enginecompare.blocks.throughput.receipt import BatchSlot
from enginecompare.engines.arms import is_launched
from enginecompare.protocol.grid import Rounds
from enginecompare.protocol.model import Protocol
from enginecompare.schedule.pace import Pace
from enginecompare.stats.draws import splitmix64
from enginecompare.stats.looks import FIRST_LOOK

_DRAWN_AT_ONCE = 256


@dataclass(frozen=True)
class Round:
    number: int
    """From 0."""
    passes: int = 1
    is_sustained: bool = False
    """Whether it sends the sustained load."""


@dataclass(frozen=True, kw_only=True)
class RoundsOutline:
    """What `--dry-run` prints."""

    looks: list[int]
    side_by_side: bool
    requests: int
    """In the first round, as is the plan."""
    plan: list[dict[str, object]]

    def lines(self) -> list[str]:
        lines = []
        for turn in self.plan:
            load = f"at {turn['rate']:g} a second" if "rate" in turn else f"x {turn['level']}"
            lines.append("{arm:12} {kind:9} {length:>7,} {content:10} ".format_map(turn) + load)
        how = "side by side" if self.side_by_side else "one at a time"
        return [
            *lines,
            f"That is the first round: {counted(self.requests, 'request')}, with the arms {how}.",
            f"The rounds can stop after {listing(self.looks, len(self.looks))}.",
        ]


def poisson_times(seed: int, rate: float, seconds: float) -> list[float]:
    """Arrivals with exponential gaps, to the microsecond. There is always one."""
    times, now = list[float](), 0.0
    for start in count(0, _DRAWN_AT_ONCE):
        for drawn in splitmix64(seed, start, _DRAWN_AT_ONCE).tolist():
            now -= math.log(((drawn >> 11) + 1) / 2**53) / rate
            if now > seconds:
                return times or [round(now % seconds, 6)]
            times.append(round(now, 6))
    raise AssertionError


class Schedule:
    def __init__(self, protocol: Protocol, prompts: Mapping[str, int]) -> None:
        """`prompts` has their number for each content."""
        self.protocol, self.block, self._prompts = protocol, declared_grid(protocol), prompts
        assert self.block.rounds
        self.rounds: Rounds = self.block.rounds
        self.pace = Pace(
            self.rounds.cap,
            FIRST_LOOK,
            in_rounds=True,
            side_by_side=self.rounds.side_by_side or not any(is_launched(protocol, arm) for arm in self.block.arms),
            most_passes=self.rounds.most_passes,
            seed=self.block.seed,
        )

    def turns(self, round_: Round, arms: Sequence[str]) -> list[tuple[str, PlannedBatch]]:
        """Each batch of each arm, in the order in which the scheduler sends them."""
        turns = self.pace.turns(round_.number, arms, {batch.slot.key: batch for batch in self.batches(round_)})
        return [(arm, batch) for arm, batch in turns if self.is_sent(arm, batch.slot)]

    def outline(self, arms: Sequence[str]) -> RoundsOutline:
        turns = self.turns(Round(0, is_sustained=bool(self.block.sustained)), arms)
        return RoundsOutline(
            looks=self.pace.looks,
            side_by_side=self.pace.side_by_side,
            requests=sum(len(batch.seeds) for _, batch in turns),
            plan=[{"arm": arm, **batch.slot.as_json(), "seeds": batch.seeds} for arm, batch in turns],
        )

    def is_sent(self, arm: str, slot: BatchSlot) -> bool:
        if slot.kind == "warmup":
            return slot.rep == 0 or is_launched(self.protocol, arm)
        return slot.kind != "measured" or not skip_reason(self.block, arm, slot.cell)

    def batches(self, round_: Round) -> list[PlannedBatch]:
        number, batches = round_.number, []
        if warmup := self.block.warmup:
            slot = BatchSlot(
                kind="warmup", rep=number, length=warmup.length, content=warmup.content, level=warmup.level
            )
            batches.append(PlannedBatch(slot, (self._group(slot, warmup.level, warmup.seed, 0),)))
        for repeat, cell in product(range(round_.passes), grid_cells(self.block)):
            slot = BatchSlot(kind="measured", rep=number, repeat=repeat, **cell._asdict())
            turn = number + repeat * (self.rounds.cap + 1)
            group = self._group(slot, cell.level, cell_seed(self.block, number, cell), turn * cell.level)
            batches.append(PlannedBatch(slot, (group,)))
        if round_.is_sustained:
            batches += self._sustained(number)
        return batches + cached_batches(self.block) if number == 0 else batches

    def _group(self, slot: BatchSlot, size: int, seed: int, first_prompt: int) -> tuple[PlannedRequest, ...]:
        prompts = self._prompts[slot.content]
        return tuple(PlannedRequest((first_prompt + stream) % prompts, stream, seed + stream) for stream in range(size))

    def _sustained(self, number: int) -> Iterator[PlannedBatch]:
        load = self.block.sustained
        assert load
        for place, rate in enumerate(load.rates):
            slot = BatchSlot(kind="sustained", rep=number, length=load.length, content=load.content, level=0, rate=rate)
            seed = load.seed + 10**6 * number + 10**5 * place
            due_s = poisson_times(seed, rate, load.seconds)
            group = self._group(slot, len(due_s), seed, number * len(due_s))
            yield PlannedBatch(slot, (group,), tuple(due_s), load.seconds)
