"""Ratios of speeds between two receipts: of two arms, or of an arm and its drift repeat."""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from enginecompare.base.stored import Stored
from enginecompare.blocks.throughput.receipt import Batch, GridCell, GridReceipt
from enginecompare.blocks.throughput.speeds import SPEEDS, Speed
from enginecompare.stats.intervals import t_interval
from enginecompare.stats.spread import Spread, median_of

Replicates = dict[int, Batch]
Drifts = dict[str, Spread | None]
"""By speed: the ratios of the repeated batches to their first measurement."""


class Ratio(Stored):
    """B over A."""

    ratio: float
    ci95: list[float] | None
    replicates: int | None = None
    noise_band: float | None = None
    """The largest factor by which a drift repeat differed from the first measurement."""


class InCell(Stored):
    """The cell that some figures are of."""

    length: int
    content: str
    level: int

    @property
    def cell(self) -> GridCell:
        return GridCell(self.length, self.content, self.level)


class CellRatios(InCell):
    """The ratios of one cell's medians."""

    decode: Ratio | None = None
    aggregate: Ratio | None = None
    ttft: Ratio | None = None
    prefill: Ratio | None = None

    def of(self, speed: Speed) -> Ratio | None:
        return getattr(self, speed.metric, None)


class Pairing(Stored):
    """How many requests have a counterpart, and how many of those differ from it in each field."""

    requests: int
    differing: dict[str, int]


class SpeedComparison(Stored):
    """B against A."""

    A: str
    B: str
    pairing: Pairing
    overall: dict[str, Ratio | None]
    """By speed: the geometric mean over the cells."""
    cells: list[CellRatios]


def batches_by_cell(receipt: GridReceipt) -> dict[GridCell, Replicates]:
    cells: dict[GridCell, Replicates] = {}
    for batch in sorted(receipt.measured, key=lambda batch: (batch.cell, batch.rep)):
        cells.setdefault(batch.cell, {})[batch.rep] = batch
    return cells


def by_replicate(batches: Replicates, speed: Speed) -> dict[int, float]:
    return {rep: value for rep, batch in batches.items() if (value := speed.of(batch.summary)) is not None}


def _log_ratios(first: GridReceipt, second: GridReceipt, speed: Speed) -> dict[GridCell, dict[int, float]]:
    """ln(second / first) for each cell and replicate that both measured."""
    first_cells, second_cells = batches_by_cell(first), batches_by_cell(second)
    ratios = {}
    for cell in sorted(first_cells.keys() & second_cells.keys()):
        a, b = by_replicate(first_cells[cell], speed), by_replicate(second_cells[cell], speed)
        if logs := {rep: math.log(b[rep] / a[rep]) for rep in a if a[rep] > 0 and b.get(rep, 0) > 0}:
            ratios[cell] = logs
    return ratios


def replicate_log_ratios(first: GridReceipt, second: GridReceipt, speed: Speed) -> list[float]:
    """Each replicate's mean log ratio, over the cells that have all replicates: a missing cell must not shift one."""
    cells = list(_log_ratios(first, second, speed).values())
    reps = max(cells, key=len, default={}).keys()
    return [fmean(logs[rep] for logs in cells if logs.keys() == reps) for rep in reps]


def drifts_of(main: GridReceipt, *repeats: GridReceipt) -> Drifts:
    def ratios(speed: Speed) -> Iterator[float]:
        cells = (logs for repeat in repeats for logs in _log_ratios(main, repeat, speed).values())
        return (math.exp(value) for logs in cells for value in logs.values())

    return {speed.metric: Spread.of(ratios(speed)) for speed in SPEEDS}


def noise_band(drifts: Iterable[Drifts], speed: Speed, least: float = 0) -> float | None:
    """The largest factor by which a repeat differed from the first measurement, either way; or a `least` share."""
    spreads = filter(None, (drift[speed.metric] for drift in drifts))
    factors = [max(spread.max, 1 / spread.min) for spread in spreads]
    return max([*factors, 1 + least]) if factors or least else None


def _interval(logs: Iterable[float]) -> list[float] | None:
    interval = t_interval(list(logs))
    return interval.exp().bounds if interval else None


def compare_speeds(
    first: GridReceipt, second: GridReceipt, drifts: Sequence[Drifts], least_band: float = 0
) -> SpeedComparison:
    sides = batches_by_cell(first), batches_by_cell(second)
    cells = [
        CellRatios(length=length, content=content, level=level)
        for length, content, level in sorted(sides[0].keys() | sides[1].keys())
    ]
    overall: dict[str, Ratio | None] = {}
    for speed in SPEEDS:
        logs = _log_ratios(first, second, speed)
        for entry in cells:
            a, b = (median_of(by_replicate(side.get(entry.cell, {}), speed).values()) for side in sides)
            ratio = Ratio(ratio=b / a, ci95=_interval(logs.get(entry.cell, {}).values())) if a and b else None
            setattr(entry, speed.metric, ratio)
        overall[speed.metric] = None
        if means := replicate_log_ratios(first, second, speed):
            mean, band = math.exp(fmean(means)), noise_band(drifts, speed, least_band)
            overall[speed.metric] = Ratio(ratio=mean, ci95=_interval(means), replicates=len(means), noise_band=band)

    pairs = first.paired_with(second)
    differing = {}
    for name in ("nonce", "seed", "prompt_sha256", "prompt_tokens"):
        values = [(getattr(one, name), getattr(other, name)) for _, one, other in pairs]
        differing[name] = sum(None not in both and both[0] != both[1] for both in values)
    pairing = Pairing(requests=len(pairs), differing=differing)
    return SpeedComparison(A=first.label, B=second.label, pairing=pairing, overall=overall, cells=cells)
