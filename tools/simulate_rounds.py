#!/usr/bin/env python
"""How often Block T's verdict on speed is wrong, on simulated machines.

The order of turns, the intervals, the looks and the gate are ec's own. Only the machine is made up.
"""

import argparse
import math
import random
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

from enginecompare.blocks.throughput.grid import Round, Schedule
from enginecompare.blocks.throughput.measures import Timed, Timings, speed_ratio, throughput_measures
from enginecompare.blocks.throughput.ratios import DECODE
from enginecompare.blocks.throughput.records import Batch, BatchSummary, GridReceipt
from enginecompare.compare.decision import outcome_of
from enginecompare.compare.intervals import LEVEL, looks
from enginecompare.protocol.model import Protocol
from enginecompare.report.gate import gate_status

ARMS, CAP, LIMIT = ("a", "b"), 32, 0.9
BATCH_S, LAUNCH_S = 1.0, 3.0


@dataclass(frozen=True)
class Machine:
    """Standard deviations of the log of a rate."""

    noise: float
    drift: float = 0
    drift_s: float = 1
    launch: float = 0
    second_place: float = 0
    """How much slower an arm is for coming second."""
    stalls: float = 0
    """The share of batches that take twice as long."""


MACHINES = {
    "Like the demo: drift of 12% over 6 s": Machine(0.07, 0.12, 6),
    "Slow drift: 10% over 60 s": Machine(0.03, 0.10, 60),
    "Hosted: 15% over 300 s": Machine(0.05, 0.15, 300),
    "Quiet, and launches differ by 3%": Machine(0.005, launch=0.03),
    "One batch in 20 stalls": Machine(0.03, stalls=0.05),
    "All of these": Machine(0.07, 0.12, 60, launch=0.03, stalls=0.05),
    "Quiet, and second place is 5% slower": Machine(0.005, second_place=0.05),
}


def protocol_of(side_by_side: bool, seed: int) -> Protocol:
    grid = {"lengths": [256], "levels": [1, 2], "max_tokens": 32, "contents": {"p": {"tasks": ["p"]}}, "seed": seed}
    return Protocol.model_validate(
        {
            "format": 1,
            "title": "Simulated",
            "arms": {arm: {"engine": "command"} for arm in ARMS},
            "block_t": grid | {"arms": ARMS, "rounds": {"cap": CAP, "side_by_side": side_by_side}},
        }
    )


class Trial:
    """One run, in which the second arm's true rate is `ratio` times the first's."""

    def __init__(self, machine: Machine, side_by_side: bool, ratio: float, generator: random.Random) -> None:
        self._machine, self._ratio, self._gauss, self._uniform = machine, ratio, generator.gauss, generator.random
        self._protocol = protocol_of(side_by_side, generator.randrange(10**9))
        self._schedule, self._level = Schedule(self._protocol, {"p": 1}), self._gauss(0, machine.drift)
        self._batches: dict[str, list[Batch]] = {arm: [] for arm in ARMS}

    def _pass_time(self, seconds: float) -> None:
        kept = math.exp(-seconds / self._machine.drift_s)
        self._level = kept * self._level + self._gauss(0, self._machine.drift * math.sqrt(1 - kept * kept))

    def _measure(self, number: int) -> None:
        machine, turns = self._machine, self._schedule.turns(Round(number), ARMS)
        launches = {arm: self._gauss(0, machine.launch) for arm in ARMS}
        stints = (
            [turns] if self._schedule.pace.side_by_side else [list(own) for _, own in groupby(turns, lambda t: t[0])]
        )
        seen = set()
        for stint in stints:
            self._pass_time(LAUNCH_S * len(ARMS) / len(stints))
            for arm, planned in stint:
                self._pass_time(BATCH_S)
                log = self._level + launches[arm] + self._gauss(0, machine.noise)
                log -= machine.second_place * (planned.slot.cell in seen) + math.log(2) * (
                    self._uniform() < machine.stalls
                )
                seen.add(planned.slot.cell)
                rate = math.exp(log) * (self._ratio if arm == ARMS[1] else 1)
                summary = BatchSummary(requests=1, errors=0, finish_reasons=[], decode_tok_s_per_stream_median=rate)
                self._batches[arm].append(Batch(**planned.slot.as_json(), summary=summary, groups=[]))

    def run(self) -> "Outcome":
        decode, done = throughput_measures(self._protocol)[0], 0
        for size in looks(CAP):
            for number in range(done, size):
                self._measure(number)
            done = size
            receipts = {
                arm: GridReceipt(label=arm, block="T", round_cap=CAP, batches=self._batches[arm]) for arm in ARMS
            }
            timings = Timings(self._protocol, receipts)
            difference = speed_ratio(DECODE, None, Timed(timings, ARMS[0]), Timed(timings, ARMS[1]), LEVEL)
            if (outcome := outcome_of(decode, difference)) != "undecided":
                break
        assert difference and difference.declared
        status = gate_status(outcome)
        return Outcome(not difference.declared.low <= math.log(self._ratio) <= difference.declared.high, status, size)


@dataclass(frozen=True)
class Outcome:
    missed: bool
    status: str
    rounds: int


def simulate(machine: Machine, side_by_side: bool, ratio: float, trials: int, seed: int = 0) -> list[Outcome]:
    generator = random.Random(seed)
    return [Trial(machine, side_by_side, ratio, generator).run() for _ in range(trials)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000)
    trials = parser.parse_args().trials
    print("Each cell: side by side, then one at a time.\n")
    print("| Machine | Interval misses, % | 0.90x passes, % | Rounds until equal arms pass | Until 0.80x is caught |")
    print("|---|--:|--:|--:|--:|")
    for seed, (name, machine) in enumerate(MACHINES.items()):
        columns = []
        for side_by_side in (True, False):
            # With the truth at the limit, a run stops early only by a miss, so this is the worst case.
            at_limit = simulate(machine, side_by_side, LIMIT, trials, seed)
            others = (simulate(machine, side_by_side, ratio, trials // 20, seed) for ratio in (1, 0.8))
            columns.append(
                [
                    100 * fmean(outcome.missed for outcome in at_limit),
                    100 * fmean(outcome.status == "pass" for outcome in at_limit),
                    *(fmean(outcome.rounds for outcome in outcomes) for outcomes in others),
                ]
            )
        print(f"| {name} | {' | '.join(f'{a:.1f}, {b:.1f}' for a, b in zip(*columns, strict=True))} |", flush=True)


if __name__ == "__main__":
    main()
