"""Block T's measures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from enginecompare.base import figures
from enginecompare.base.text import counted
from enginecompare.blocks.throughput.differences import Timed, failure_gap, goodput_gap, share_served, speed_ratio
from enginecompare.blocks.throughput.grid import declared_grid, grid_cells
from enginecompare.blocks.throughput.ratios import geometric_mean
from enginecompare.blocks.throughput.receipt import GridCell
from enginecompare.blocks.throughput.speeds import SPEEDS, Speed
from enginecompare.protocol.model import Margins, Protocol
from enginecompare.stats.difference import Difference
from enginecompare.stats.measure import POINTS, RATIO, Measure, Question, Side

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
    return f"{sum(request.failed for request in requests):,} of {counted(len(requests), 'request')}"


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
        compare=OfTimings(partial(speed_ratio, speed, cell)),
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
