"""The difference between two arms in a panel, over its windows or its documents."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from enginecompare.base.windows import Array
from enginecompare.blocks.precision.clusters import cluster_interval, jackknife_interval, primary_rows
from enginecompare.blocks.precision.scored_panel import MEAN_OF, ScoredPanel, Series
from enginecompare.stats.difference import Difference, Unit
from enginecompare.stats.groups import Columns, Metric, minus
from enginecompare.stats.intervals import LEVEL, Interval

# With fewer clusters than this the bootstrap's interval is too narrow; with three it has only ten resamples.
MIN_BOOTSTRAP_CLUSTERS = 10
MIN_CLUSTERS = 4


@dataclass(frozen=True)
class PanelSide:
    """An arm in a panel: the mean of some passes and launches. No labels stand for the teacher."""

    panel: ScoredPanel
    labels: Sequence[str]
    floors: Sequence[str] = ()
    """Repeats that only show its noise."""

    @classmethod
    def of(cls, panel: ScoredPanel, arm: str) -> "PanelSide | None":
        if arm in panel.arms:
            labels = panel.in_mean_of(arm)
            return cls(panel, labels, [label for label in panel.repeats.get(arm, []) if label not in labels])
        return cls(panel, []) if arm == panel.reference.teacher else None

    @property
    def passes(self) -> list[str]:
        return [*self.labels, *self.floors]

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

    def floor(self, metric: str, rows: Array | None = None) -> float | None:
        rows = primary_rows(self.table) if rows is None else rows
        means = [float(self.panel.table(label)[metric][rows].mean()) for label in self.passes if rows.any()]
        return max(means) - min(means) if len(means) > 1 else None

    def mean(self, metric: str) -> float | None:
        rows = primary_rows(self.table)
        return float(self.values(metric)[rows].mean()) if rows.any() else None


def largest(floors: Sequence[float | None]) -> float | None:
    return max((floor for floor in floors if floor is not None), default=None)


def row_difference(
    panel: ScoredPanel, table: Columns, gaps: Array, unit: str, rows: Array, level: float = LEVEL
) -> Difference | None:
    """The difference whose per-row values are `gaps`, over the chosen rows."""
    windows, documents = (panel.grouped(table, label, rows) for label in ("window_id", "doc_id"))
    group, clusters = windows if unit == "window" else documents, Unit(unit, fewest=MIN_CLUSTERS)
    mean = group.mean(Metric(gaps))
    if mean is None:
        return None
    interval = cluster_interval(group, gaps, level)
    difference = Difference(interval.estimate if interval else mean, len(group.ids), clusters, interval)
    is_resampled = unit == "window" and len(group.ids) >= MIN_BOOTSTRAP_CLUSTERS and interval
    if is_resampled and (resampled := group.estimate(Metric(gaps))):
        ends = (resampled.quantile(q) or 0.0 for q in ((1 - level) / 2, (1 + level) / 2))
        jackknife = jackknife_interval(*group.totals(Metric(gaps)), level)
        difference = Difference(mean, len(group.ids), clusters, Interval(mean, *ends), jackknife)
    if unit == "window" and len(documents.ids) < len(windows.ids):
        return replace(difference, by_document=cluster_interval(documents, gaps, level), documents=len(documents.ids))
    return difference


def panel_difference(
    baseline: PanelSide, candidate: PanelSide, metric: str, unit: str, level: float = LEVEL, bucket: str | None = None
) -> Difference | None:
    table, gaps = candidate.table, minus(candidate.values(metric), baseline.values(metric))
    rows = primary_rows(table)
    if bucket:
        rows = rows & (candidate.panel.label_of_rows(table, "bucket") == bucket)
    difference = row_difference(candidate.panel, table, gaps, unit, rows, level)
    if difference and difference.declared and metric == "top1" and not gaps[rows].any():
        # Seeing no disagreement in n rows rules out a rate of 3 / n, and no smaller one.
        bound = Interval(0.0, -3 / rows.sum(), 3 / rows.sum())
        difference = replace(difference, declared=bound, second_opinion=None)
    return difference and replace(
        difference, floor=largest([baseline.floor(metric, rows), candidate.floor(metric, rows)])
    )


def pair_difference(panel: ScoredPanel, baseline: str, candidate: str, level: float = LEVEL) -> Difference | None:
    """NLL in a pair panel. Its windows are prefixes of one another, so the unit is always the document."""

    def gaps(series: Series) -> Array:
        return minus(panel.tables[series]["b_nll"], panel.tables[series]["a_nll"])

    def shift(arm: str) -> Array | float:
        """From an arm's first pass to the mean of its launches."""
        later = panel.in_mean_of(arm)[1:]
        return sum(gaps(Series(arm, label)) for label in later) / (len(later) + 1)

    series = Series(baseline, candidate)
    if series not in panel.tables:
        return None
    table, of_means = panel.tables[series], gaps(series) + shift(candidate) - shift(baseline)
    difference = row_difference(panel, table, of_means, "document", primary_rows(table), level)
    floors = [abs(float(gaps(Series(arm, label)).mean())) for arm in series for label in panel.repeats.get(arm, [])]
    return difference and replace(difference, floor=largest(floors))
