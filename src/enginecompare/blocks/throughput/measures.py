"""Block T's measures: speeds, failures, and what is served within the limits."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any

from enginecompare.base import figures
from enginecompare.base.text import counted
from enginecompare.blocks.throughput.grid import declared_grid, grid_cells
from enginecompare.blocks.throughput.ratios import (
    SPEEDS,
    Drifts,
    Speed,
    batches_by_cell,
    geometric_mean,
    level_of,
    log_ratios,
    noise_band,
    over_cells,
)
from enginecompare.blocks.throughput.records import GridCell, GridReceipt, GridRequest
from enginecompare.blocks.throughput.sustained import is_within, share_within
from enginecompare.compare.intervals import clustered_rate_interval, paired_rate_interval, t_interval
from enginecompare.compare.measure import POINTS, RATIO, Difference, Measure, Question, Side, Unit
from enginecompare.engines.arms import is_launched
from enginecompare.protocol.model import Margins, Protocol

_REPLICATE = Unit("replicate")
_ROUND = Unit("round", has_floor=False)
_BATCH = Unit("batch", "batches", has_floor=False)


@dataclass(frozen=True)
class Timings:
    """The receipts that may go into figures: those of a run, or of its rounds up to a look."""

    protocol: Protocol
    receipts: Mapping[str, GridReceipt]
    drift: Mapping[str, Drifts] = field(default_factory=dict)

    @property
    def common_cells(self) -> list[GridCell]:
        cells = [set(batches_by_cell(receipt)) for receipt in self.receipts.values() if receipt.measured]
        return sorted(set.intersection(*cells)) if cells else []


@dataclass(frozen=True)
class Timed:
    """One arm of some timings."""

    timings: Timings
    arm: str

    @property
    def receipt(self) -> GridReceipt:
        return self.timings.receipts[self.arm]


def least_band(protocol: Protocol) -> float:
    block = protocol.block_t
    return block.drift.least_band if block and block.drift else 0


def _scope_of_rounds(baseline: Timed, candidate: Timed) -> tuple[str, ...]:
    running = [side.arm for side in (baseline, candidate) if not is_launched(side.timings.protocol, side.arm)]
    if len(running) == 2:
        return ("this is about these running servers at this hour",)
    return tuple(f"for {arm}, this is about one running server at this hour" for arm in running)


def _worst_cell(by_cell: Mapping[GridCell, dict[int, float]], speed: Speed) -> tuple[str, ...]:
    """A mean over cells hides a cliff in one of them."""
    means = {cell: fmean(logs.values()) for cell, logs in by_cell.items()}
    worst = (min if speed.higher_is_better else max)(means, key=means.__getitem__)
    return (f"its worst cell is {worst.name}, at {RATIO.spell(math.exp(means[worst]))}",) if len(means) > 1 else ()


def speed_ratio(
    speed: Speed, cell: GridCell | None, baseline: Timed, candidate: Timed, level: float
) -> Difference | None:
    """In one cell, or over all."""
    first, second = baseline.receipt, candidate.receipt
    by_cell = {one: logs for one, logs in log_ratios(first, second, speed).items() if cell in (None, one)}
    if not by_cell:
        return None
    if first.round_cap and second.round_cap:
        difference = Difference.of_gaps(over_cells(by_cell), _ROUND, level_of(first, second, level))
        remarks = *_worst_cell(by_cell, speed), *_scope_of_rounds(baseline, candidate)
        return difference and replace(difference, remarks=remarks)
    drifts = filter(None, (side.timings.drift.get(side.arm) for side in (baseline, candidate)))
    band = noise_band(drifts, speed, least_band(candidate.timings.protocol))
    difference = Difference.of_gaps(over_cells(by_cell), _REPLICATE, level, band and math.log(band))
    if difference is None:
        return None
    remarks = *_worst_cell(by_cell, speed), "this covers one launch of each, and one stretch of time"
    return replace(difference, needs_floor=True, remarks=remarks)


def ratio_over_cells(
    speed: Speed, tolerance: float, baseline: Timed, candidate: Timed, level: float
) -> Difference | None:
    """A mean must not hide a cliff. A cell that is really slower, and seems so beyond the margin, stands for all."""
    overall = speed_ratio(speed, None, baseline, candidate, level)
    cells = log_ratios(baseline.receipt, candidate.receipt, speed)
    harm = -1 if speed.higher_is_better else 1
    margin = abs(math.log1p(harm * tolerance))

    def least_loss(one: Difference) -> float:
        return min(harm * end for end in one.widest.bounds) if one.is_claimable else -math.inf

    if overall is None or len(cells) < 2 or least_loss(overall) > margin:
        return overall
    each = {cell: speed_ratio(speed, cell, baseline, candidate, 1 - (1 - level) / len(cells)) for cell in cells}
    slow = {cell: one for cell, one in each.items() if one and harm * one.estimate > margin and least_loss(one) > 0}
    if not slow:
        return overall
    cell = max(slow, key=lambda cell: least_loss(slow[cell]))
    over_all = RATIO.spell(math.exp(overall.estimate))
    remark = f"that is in {cell.name}, allowing for {len(cells)} cells; over all it is {over_all}"
    return replace(slow[cell], remarks=(remark, *slow[cell].remarks))


def failure_gap(baseline: Timed, candidate: Timed, level: float) -> Difference | None:
    """Requests that are sent together fail together, so the unit is the batch."""
    first, second = baseline.receipt, candidate.receipt
    batches = [[(one.is_lost, other.is_lost) for one, other in pairs] for _, pairs in first.pairs_by_batch(second)]
    if not batches:
        return None
    rate = clustered_rate_interval(batches, level_of(first, second, level))
    return Difference(rate.estimate, len(batches), _BATCH, rate)


def share_served(rates: Collection[float], side: Timed) -> float | None:
    """The share of requests within the limits: the mean of the rounds, as in a verdict."""
    load, by_round = declared_grid(side.timings.protocol).sustained, dict[int, list[GridRequest]]()
    assert load
    for batch in side.receipt.batches:
        if batch.rate in rates:
            by_round.setdefault(batch.rep, []).extend(batch.requests)
    shares = [share_within(requests, load) for requests in by_round.values()]
    return fmean(share or 0 for share in shares) if shares and None not in shares else None


def goodput_gap(rates: Collection[float], baseline: Timed, candidate: Timed, level: float) -> Difference | None:
    """In the share of requests within the limits. Both arms got the same arrivals, so that is goodput over the rate.

    Requests in one queue are not independent, so the unit is the round. Where no round differs, the interval for
    independent requests keeps a width.
    """
    first, second, load = baseline.receipt, candidate.receipt, declared_grid(candidate.timings.protocol).sustained
    shares = [share_served(rates, side) for side in (baseline, candidate)]
    if load is None or None in shares or not any(shares):
        return None
    by_round: dict[int, list[int]] = {}
    for batch, pairs in first.pairs_by_batch(second, "sustained"):
        for one, other in pairs if batch.rate in rates else ():
            a, b = is_within(one, load), is_within(other, load)
            if a is not None and b is not None:
                by_round.setdefault(batch.rep, []).append(b - a)
    if not by_round:
        return None
    level, gaps = level_of(first, second, level, "sustained"), [gap for own in by_round.values() for gap in own]
    means = list(map(fmean, by_round.values()))
    of_rounds = t_interval(means, level)
    of_requests = paired_rate_interval(gaps.count(-1), gaps.count(1), len(gaps), level)
    interval = of_rounds and replace(
        of_rounds, low=max(-1, min(of_rounds.low, of_requests.low)), high=min(1, max(of_rounds.high, of_requests.high))
    )
    return Difference(fmean(means), len(means), _ROUND, interval, remarks=_scope_of_rounds(baseline, candidate))


GOODPUT = "goodput"


@dataclass(frozen=True)
class OfTimings:
    """A measure's comparison. It takes a run's results, or through `between` the rounds up to a look."""

    between: Callable[[Timed, Timed, float], Difference | None]

    def __call__(self, baseline: Side[Any], candidate: Side[Any], question: Question) -> Difference | None:
        return self.between(_timed(baseline), _timed(candidate), question.level)


def _timed(side: Side[Any]) -> Timed:
    return Timed(side.results.timings, side.arm)


def _in_a_name(text: str) -> str:
    """A dot would end the block's part of a measure's name."""
    return text.replace(".", "_")


def _speed_figure(speed: Speed, cell: GridCell | None, side: Side[Any]) -> str | None:
    timed = _timed(side)
    mean = geometric_mean(timed.receipt, speed, [cell] if cell else timed.timings.common_cells)
    return None if mean is None else f"{speed.spell_closely(mean)} {speed.unit}"


def _failure_figure(side: Side[Any]) -> str:
    requests = [request for batch in _timed(side).receipt.measured for request in batch.requests]
    return f"{sum(request.is_lost for request in requests):,} of {counted(len(requests), 'request')}"


def _goodput_figure(rates: tuple[float, ...], side: Side[Any]) -> str | None:
    share = share_served(rates, _timed(side))
    return None if share is None else f"{figures.percent(share)} within the limits"


def _speed_measure(speed: Speed, margins: Margins, cell: GridCell | None = None) -> Measure:
    measure = Measure(
        part="t",
        metric=speed.metric,
        title=speed.title,
        scale=RATIO,
        higher_is_better=speed.higher_is_better,
        tolerance=margins.speed,
        compare=OfTimings(
            partial(speed_ratio, speed, cell) if cell else partial(ratio_over_cells, speed, margins.speed)
        ),
        gating="by default" if speed.is_main else "on request",
        figure=partial(_speed_figure, speed, cell),
        belongs_to_its_run=True,
        why_no_difference=f"the {speed.title} is not known of both in any cell",
    )
    if cell is None:
        return measure
    metric = f"{speed.metric}-in-{_in_a_name(cell.content)}-{cell.length}x{cell.level}"
    return replace(measure, metric=metric, title=f"{speed.title} in {cell.name}", gating="by name")


def _goodput_measures(rates: tuple[float, ...], margins: Margins) -> Iterator[Measure]:
    def of(chosen: tuple[float, ...]) -> Measure:
        return Measure(
            part="t",
            metric=GOODPUT,
            title="share of requests within the limits",
            short_title="requests within the limits",
            scale=POINTS,
            higher_is_better=True,
            tolerance=margins.goodput,
            compare=OfTimings(partial(goodput_gap, chosen)),
            gating="by default",
            figure=partial(_goodput_figure, chosen),
            belongs_to_its_run=True,
            why_no_difference="no request to either was within the limits, or their time per token is not known",
        )

    yield of(rates)
    for rate in rates:
        single, name = of((rate,)), f"{GOODPUT}-at-{_in_a_name(f'{rate:g}')}"
        title, short = f"{single.title} at {rate:g} a second", f"within the limits at {rate:g}/s"
        yield replace(single, metric=name, title=title, short_title=short, gating="by name")


def throughput_measures(protocol: Protocol) -> list[Measure]:
    block, margins = declared_grid(protocol), protocol.margins
    failures = Measure(
        part="t",
        metric="errors",
        title="share of failed requests in Block T",
        short_title="failed requests",
        scale=POINTS,
        higher_is_better=False,
        tolerance=margins.errors,
        compare=OfTimings(failure_gap),
        gating="by default",
        figure=_failure_figure,
    )
    return [
        *(_speed_measure(speed, margins) for speed in SPEEDS),
        failures,
        *(_goodput_measures(block.sustained.rates, margins) if block.sustained else ()),
        *(_speed_measure(speed, margins, cell) for speed in SPEEDS for cell in grid_cells(block)),
    ]
