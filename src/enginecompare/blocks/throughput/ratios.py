"""The speeds of a batch, and their ratios between two receipts: of two arms, or of an arm and its repeat."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from enginecompare.base import figures
from enginecompare.base.figures import Spelling
from enginecompare.base.stored import Stored
from enginecompare.blocks.throughput.records import Batch, BatchSummary, GridCell, GridReceipt
from enginecompare.compare.intervals import LEVEL, level_at, looks, t_interval
from enginecompare.compare.spread import Spread, median_of


@dataclass(frozen=True, kw_only=True)
class Speed:
    metric: str
    of: Callable[[BatchSummary], float | None]
    title: str
    """As in a sentence."""
    column: str
    unit: str
    decimals: int
    higher_is_better: bool = True
    is_main: bool = False
    """Whether it stands in the answer and the short summary, and is gated by default."""
    note: str = ""

    @property
    def heading(self) -> str:
        return f"{self.column}, {self.unit}"

    @property
    def spell(self) -> Spelling:
        return figures.fixed(self.decimals)

    def spell_closely(self, value: float) -> str:
        """With three digits at least, so that a change as large as a margin shows."""
        return figures.fixed(max(self.decimals, 2 - math.floor(math.log10(value))))(value)


DECODE = Speed(
    metric="decode",
    of=lambda batch: batch.decode_tok_s_per_stream_median,
    title="decode rate",
    column="Decode",
    unit="tokens/s a stream",
    decimals=1,
    is_main=True,
)
AGGREGATE = Speed(
    metric="aggregate",
    of=lambda batch: batch.aggregate_tok_s,
    title="aggregate rate",
    column="Aggregate",
    unit="tokens/s",
    decimals=1,
    note=" Includes queueing and prefill.",
)
FIRST_TOKEN = Speed(
    metric="ttft",
    of=lambda batch: batch.ttft_median_s,
    title="time to first token",
    column="First token",
    unit="s",
    decimals=2,
    higher_is_better=False,
    is_main=True,
)
PREFILL = Speed(
    metric="prefill",
    of=lambda batch: batch.aggregate_prefill_tok_s,
    title="prefill rate",
    column="Prefill",
    unit="tokens/s",
    decimals=0,
)
SPEEDS = (DECODE, AGGREGATE, FIRST_TOKEN, PREFILL)


Replicates = dict[tuple[int, int], Batch]
"""By replicate or round, and by pass within it."""
Drifts = dict[str, Spread | None]
"""By speed: the ratios of the repeated batches to their first measurement."""


class Ratio(Stored):
    """B over A."""

    ratio: float
    ci95: list[float] | None
    of_medians: float | None = None
    """In a cell, this is the ratio of the medians, which the published study gives. The interval is not of this
    figure."""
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
    """The ratios in one cell."""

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
    """This gives each speed's ratio as the geometric mean over the cells."""
    cells: list[CellRatios]


def batches_by_cell(receipt: GridReceipt) -> dict[GridCell, Replicates]:
    cells: dict[GridCell, Replicates] = {}
    for batch in sorted(receipt.measured, key=lambda batch: (batch.cell, batch.rep, batch.repeat)):
        cells.setdefault(batch.cell, {})[batch.rep, batch.repeat] = batch
    return cells


def by_replicate(batches: Replicates, speed: Speed) -> dict[tuple[int, int], float]:
    return {key: value for key, batch in batches.items() if (value := speed.of(batch.summary)) is not None}


def _mean_of_passes(logs: Mapping[tuple[int, int], float]) -> dict[int, float]:
    by_rep: dict[int, list[float]] = {}
    for (rep, _), value in logs.items():
        by_rep.setdefault(rep, []).append(value)
    return {rep: fmean(values) for rep, values in by_rep.items()}


def geometric_mean(receipt: GridReceipt, speed: Speed, cells: Collection[GridCell]) -> float | None:
    """Weighted as ratios are, so that the ratio of two arms' means is their ratio."""
    means = []
    for batches in (batches_by_cell(receipt).get(cell, {}) for cell in cells):
        if logs := {key: math.log(value) for key, value in by_replicate(batches, speed).items() if value > 0}:
            means.append(fmean(_mean_of_passes(logs).values()))
    return math.exp(fmean(means)) if means else None


def level_of(first: GridReceipt, second: GridReceipt, level: float = LEVEL, kind: str = "measured") -> float:
    """The level for an interval that is to hold at `level`: in rounds, that of the look which they have come to."""
    if not (first.round_cap and second.round_cap):
        return level
    return level_at(len({batch.rep for batch in first.of_kind(kind)}), looks(first.round_cap), level)


def log_ratios(first: GridReceipt, second: GridReceipt, speed: Speed) -> dict[GridCell, dict[int, float]]:
    """ln(second / first) for each cell and replicate that both measured."""
    first_cells, second_cells = batches_by_cell(first), batches_by_cell(second)
    ratios = {}
    for cell in sorted(first_cells.keys() & second_cells.keys()):
        a, b = by_replicate(first_cells[cell], speed), by_replicate(second_cells[cell], speed)
        if logs := {key: math.log(b[key] / a[key]) for key in a if a[key] > 0 and b.get(key, 0) > 0}:
            ratios[cell] = _mean_of_passes(logs)
    return ratios


def over_cells(by_cell: Mapping[GridCell, dict[int, float]]) -> list[float]:
    """Each replicate's mean log ratio, over the cells that have all replicates: a missing cell must not shift one."""
    cells = list(by_cell.values())
    reps = max(cells, key=len, default={}).keys()
    return [fmean(logs[rep] for logs in cells if logs.keys() == reps) for rep in reps]


def drifts_of(main: GridReceipt, *repeats: GridReceipt) -> Drifts:
    def ratios(speed: Speed) -> Iterator[float]:
        cells = (logs for repeat in repeats for logs in log_ratios(main, repeat, speed).values())
        return (math.exp(value) for logs in cells for value in logs.values())

    return {speed.metric: Spread.of(ratios(speed)) for speed in SPEEDS}


def noise_band(drifts: Iterable[Drifts], speed: Speed, least: float = 0) -> float | None:
    """The largest factor by which a repeat differed from the first measurement, either way; or a `least` share."""
    spreads = filter(None, (drift[speed.metric] for drift in drifts))
    factors = [max(spread.max, 1 / spread.min) for spread in spreads]
    return max([*factors, 1 + least]) if factors or least else None


def _interval(logs: Iterable[float], level: float) -> list[float] | None:
    interval = t_interval(list(logs), level)
    return interval.exp().bounds if interval else None


def compare_speeds(
    first: GridReceipt, second: GridReceipt, drifts: Sequence[Drifts], least_band: float = 0
) -> SpeedComparison:
    sides, level = (batches_by_cell(first), batches_by_cell(second)), level_of(first, second)
    cells = [CellRatios(**cell._asdict()) for cell in sorted(sides[0].keys() | sides[1].keys())]
    overall: dict[str, Ratio | None] = {}
    for speed in SPEEDS:
        logs = log_ratios(first, second, speed)
        for entry in cells:
            a, b = (median_of(by_replicate(side.get(entry.cell, {}), speed).values()) for side in sides)
            own = logs.get(entry.cell, {}).values()
            ratio = None
            if a and b and own:
                ratio = Ratio(ratio=math.exp(fmean(own)), ci95=_interval(own, level), of_medians=b / a)
            setattr(entry, speed.metric, ratio)
        overall[speed.metric] = None
        if means := over_cells(logs):
            mean, band = math.exp(fmean(means)), noise_band(drifts, speed, least_band)
            overall[speed.metric] = Ratio(
                ratio=mean, ci95=_interval(means, level), replicates=len(means), noise_band=band
            )

    pairs = first.paired_with(second)
    differing = {}
    for name in ("nonce", "seed", "prompt_sha256", "prompt_tokens"):
        values = [(getattr(one, name), getattr(other, name)) for _, one, other in pairs]
        differing[name] = sum(None not in both and both[0] != both[1] for both in values)
    pairing = Pairing(requests=len(pairs), differing=differing)
    return SpeedComparison(A=first.label, B=second.label, pairing=pairing, overall=overall, cells=cells)
