"""Block T's measures."""

import math
from functools import partial

from enginecompare.blocks.throughput.ratios import noise_band, replicate_log_ratios
from enginecompare.blocks.throughput.results import ThroughputResults
from enginecompare.blocks.throughput.speeds import SPEEDS, Speed
from enginecompare.protocol.model import Margins
from enginecompare.stats.difference import Difference, Unit
from enginecompare.stats.intervals import paired_rate_interval
from enginecompare.stats.measure import POINTS, RATIO, Measure, Question, Side

_REPLICATE = Unit("replicate")
_REQUEST = Unit("request", has_floor=False)
_Arm = Side[ThroughputResults]


def _speed_ratio(speed: Speed, baseline: _Arm, candidate: _Arm, question: Question) -> Difference | None:
    first, second = (side.results.receipts[side.arm] for side in (baseline, candidate))
    drifts = filter(None, (side.results.summary.drift.get(side.arm) for side in (baseline, candidate)))
    band = noise_band(drifts, speed, candidate.results.least_band)
    return Difference.of_gaps(
        replicate_log_ratios(first, second, speed), _REPLICATE, question.level, band and math.log(band)
    )


def _failure_gap(baseline: _Arm, candidate: _Arm, question: Question) -> Difference | None:
    first, second = (side.results.receipts[side.arm] for side in (baseline, candidate))
    failed = [(one.failed, other.failed) for _, one, other in first.paired_with(second)]
    if not failed:
        return None
    rate = paired_rate_interval(failed.count((True, False)), failed.count((False, True)), len(failed), question.level)
    return Difference(rate.estimate, len(failed), _REQUEST, rate)


def throughput_measures(margins: Margins) -> list[Measure]:
    speeds = [
        Measure(
            part="t",
            metric=speed.metric,
            title=speed.title,
            scale=RATIO,
            higher_is_better=speed.higher_is_better,
            tolerance=margins.speed,
            compare=partial(_speed_ratio, speed),
            gating="by default" if speed.is_main else "on request",
        )
        for speed in SPEEDS
    ]
    failures = Measure(
        part="t",
        metric="errors",
        title="share of failed requests in Block T",
        scale=POINTS,
        higher_is_better=False,
        tolerance=margins.errors,
        compare=_failure_gap,
        gating="by default",
    )
    return [*speeds, failures]
