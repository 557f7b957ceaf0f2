"""One measure's difference between two arms, with all that a verdict or a gate needs to know about it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from enginecompare.audit.clusters import cluster_interval, jackknife_interval, primary_rows
from enginecompare.base import figures
from enginecompare.base.jsonio import Json
from enginecompare.base.windows import Array
from enginecompare.precision.columns import Columns
from enginecompare.precision.groups import Group, Metric, minus
from enginecompare.precision.scored_panel import MEAN_OF, ScoredPanel, Series
from enginecompare.protocol.model import Margins
from enginecompare.serving.long_output import paired_replies, rate_difference
from enginecompare.serving.receipts import Receipt
from enginecompare.serving.request_metrics import is_ok
from enginecompare.serving.throughput import paired_requests, replicate_log_ratios
from enginecompare.stats.intervals import LEVEL, Interval, paired_rate_interval, t_interval

# With fewer clusters than this the bootstrap's interval is too narrow; with three it has only ten resamples.
MIN_BOOTSTRAP_CLUSTERS = 10
MIN_CLUSTERS = 4

_TITLES = {
    "kl": "mean KL",
    "top1": "top-1 agreement",
    "nll": "mean NLL",
    "decode": "decode rate",
    "aggregate": "aggregate rate",
    "ttft": "time to first token",
    "prefill": "prefill rate",
    "errors": "share of failed requests",
    "loops": "share of looping replies",
    "passed": "share of passed tasks",
}
_HIGHER_IS_BETTER = ("top1", "decode", "aggregate", "prefill", "passed")
_RATIOS = ("decode", "aggregate", "ttft", "prefill")


@dataclass(frozen=True)
class Measure:
    part: str
    """A panel, or the block `t` or `l`."""
    metric: str

    @classmethod
    def named(cls, name: str) -> "Measure":
        part, _, metric = name.rpartition(".")
        return cls(part, metric)

    def __str__(self) -> str:
        return f"{self.part}.{self.metric}"

    @property
    def title(self) -> str:
        where = {"t": " in Block T" * (self.metric == "errors"), "l": " in Block L"}.get(
            self.part, f" on panel {self.part}"
        )
        return _TITLES[self.metric] + where

    @property
    def is_ratio(self) -> bool:
        """Then differences are logs of candidate over baseline."""
        return self.metric in _RATIOS

    @property
    def harm(self) -> int:
        """The sign of a change for the worse."""
        return -1 if self.metric in _HIGHER_IS_BETTER else 1

    def margin(self, margins: Margins) -> float:
        if self.is_ratio:
            return abs(math.log1p(self.harm * margins.speed))
        return float(getattr(margins, self.metric))

    def shown(self, value: float) -> float:
        return math.exp(value) if self.is_ratio else value

    def spell(self, value: float) -> str:
        if self.is_ratio:
            return f"{figures.ratio(self.shown(value))}x"
        return figures.signed_nats(value) if self.metric in ("kl", "nll") else figures.points(value)

    def spell_interval(self, interval: Interval) -> str:
        unit = "" if self.is_ratio else " nats" if self.metric in ("kl", "nll") else " points"
        return f"{self.spell(interval.estimate)}{unit} [{self.spell(interval.low)}, {self.spell(interval.high)}]"

    def spell_size(self, size: float) -> str:
        if self.is_ratio:
            return f"a factor of {figures.ratio(math.exp(size))}"
        return f"{figures.nats(size)} nats" if self.metric in ("kl", "nll") else f"{100 * size:.2f} points"


@dataclass(frozen=True)
class Difference:
    """Candidate minus baseline."""

    estimate: float
    count: int
    unit: str
    """What `count` counts: what the intervals treat as independent."""
    declared: Interval | None
    careful: Interval | None
    """A t-interval of the same quantity. It is the declared one unless that is the study's bootstrap."""
    floor: float | None = None
    """The largest gap between repeats of one arm; None if nothing was repeated."""
    by_document: Interval | None = None
    documents: int | None = None
    """Both are given where the unit is the window."""

    @property
    def is_claimable(self) -> bool:
        return self.declared is not None and (self.unit not in ("window", "document") or self.count >= MIN_CLUSTERS)

    @property
    def bound(self) -> float:
        """No larger a gap is compatible with the interval, or could hide in the noise."""
        return max(-self.widest.low, self.widest.high, self.floor or 0)

    @property
    def widest(self) -> Interval:
        assert self.declared and self.careful
        return Interval(
            self.declared.estimate, min(self.declared.low, self.careful.low), max(self.declared.high, self.careful.high)
        )


@dataclass(frozen=True)
class PanelSide:
    """An arm in a panel, with all its passes and launches. No labels stand for the teacher."""

    panel: ScoredPanel
    labels: Sequence[str]

    @classmethod
    def of(cls, panel: ScoredPanel, arm: str) -> "PanelSide | None":
        if arm in panel.arms:
            return cls(panel, [arm, *panel.repeats.get(arm, [])])
        return cls(panel, []) if arm == panel.reference.get("teacher") else None

    @property
    def table(self) -> Columns:
        return self.panel.table(MEAN_OF.join(self.labels) or self.panel.arms[0])

    def values(self, metric: str) -> Array:
        table = self.table
        if self.labels:
            return table[metric]
        return (
            table[f"ref_{metric}"]
            if metric in ("nll", "entropy")
            else np.full(len(table["row"]), float(metric == "top1"))
        )

    def floor(self, metric: str) -> float | None:
        tables = [self.panel.table(label) for label in self.labels]
        means = [float(table[metric][primary_rows(table)].mean()) for table in tables]
        return max(means) - min(means) if len(means) > 1 else None


def largest(floors: Sequence[float | None]) -> float | None:
    return max((floor for floor in floors if floor is not None), default=None)


def row_difference(
    panel: ScoredPanel, table: Columns, gaps: Array, unit: str, rows: Array, level: float = LEVEL
) -> Difference | None:
    """The difference whose per-row values are `gaps`, over the chosen rows."""
    windows, documents = (
        Group(panel.label_of_rows(table, label), panel.bootstrap, rows) for label in ("window_id", "doc_id")
    )
    group = windows if unit == "window" else documents
    mean = group.mean(Metric(gaps))
    if mean is None:
        return None
    declared = careful = cluster_interval(group, gaps, level)
    if (
        unit == "window"
        and len(group.ids) >= MIN_BOOTSTRAP_CLUSTERS
        and careful
        and (found := group.estimate(Metric(gaps)))
    ):
        careful = jackknife_interval(*group.totals(Metric(gaps)), level)
        declared = Interval(mean, *(found.quantile(q) or 0.0 for q in ((1 - level) / 2, (1 + level) / 2)))
    difference = Difference(declared.estimate if declared else mean, len(group.ids), unit, declared, careful)
    if unit == "window" and len(documents.ids) < len(windows.ids):
        return replace(difference, by_document=cluster_interval(documents, gaps, level), documents=len(documents.ids))
    return difference


def panel_difference(
    baseline: PanelSide, candidate: PanelSide, metric: str, unit: str, level: float = LEVEL
) -> Difference | None:
    table, gaps = candidate.table, minus(candidate.values(metric), baseline.values(metric))
    rows = primary_rows(table)
    found = row_difference(candidate.panel, table, gaps, unit, rows, level)
    if found and found.careful and metric == "top1" and not gaps[rows].any():
        # Seeing no disagreement in n rows rules out a rate of 3 / n, and no smaller one.
        bound = Interval(0.0, -3 / rows.sum(), 3 / rows.sum())
        found = replace(found, declared=bound, careful=bound)
    return found and replace(found, floor=largest([baseline.floor(metric), candidate.floor(metric)]))


def pair_difference(panel: ScoredPanel, baseline: str, candidate: str, level: float = LEVEL) -> Difference | None:
    """NLL in a pair panel. Its windows are prefixes of one another, so the unit is always the document."""

    def gaps(series: Series) -> Array:
        return minus(panel.tables[series]["b_nll"], panel.tables[series]["a_nll"])

    series = Series(baseline, candidate)
    if series not in panel.tables:
        return None
    found = row_difference(
        panel, panel.tables[series], gaps(series), "document", primary_rows(panel.tables[series]), level
    )
    floors = [abs(float(gaps(Series(arm, label)).mean())) for arm in series for label in panel.repeats.get(arm, [])]
    return found and replace(found, floor=largest(floors))


def speed_difference(
    baseline: Receipt, candidate: Receipt, metric: str, band: float | None, level: float = LEVEL
) -> Difference | None:
    if metric == "errors":
        failed = [(not is_ok(a), not is_ok(b)) for _, a, b in paired_requests(baseline, candidate)]
        if not failed:
            return None
        rate = paired_rate_interval(failed.count((True, False)), failed.count((False, True)), len(failed), level)
        return Difference(rate.estimate, len(failed), "request", rate, rate)
    ratios = replicate_log_ratios(baseline, candidate, metric)
    if not ratios:
        return None
    interval = t_interval(ratios, level)
    return Difference(float(np.mean(ratios)), len(ratios), "replicate", interval, interval, band and math.log(band))


def reply_difference(
    baseline: Sequence[Json], candidate: Sequence[Json], metric: str, level: float = LEVEL
) -> Difference | None:
    found = rate_difference(paired_replies(baseline, candidate), metric, level)
    return Difference(found[0].estimate, found[1], "paired reply", found[0], found[0]) if found else None
