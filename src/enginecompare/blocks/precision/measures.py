"""Block Q's measures: the difference between two arms in a panel, over its windows or its documents."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from enginecompare.base import figures
from enginecompare.base.text import counted
from enginecompare.base.windows import Array
from enginecompare.blocks.precision.records import primary_rows
from enginecompare.blocks.precision.scored_panel import MEAN_OF, ScoredPanel, Series, at_the_same_look
from enginecompare.compare.bootstrap import Columns, Group, Metric, minus
from enginecompare.compare.intervals import (
    LEVEL,
    Interval,
    level_at,
    ratio_values,
    t_interval,
    t_quantile,
    unseen_rate,
    widened_for_skew,
)
from enginecompare.compare.measure import NATS, POINTS, Difference, Measure, Question, Side, Unit
from enginecompare.protocol.model import Margins, Protocol
from enginecompare.protocol.panels import PanelKind

if TYPE_CHECKING:
    from enginecompare.blocks.precision.results import PrecisionResults


BROKEN = "BROKEN: too far from the teacher to be rounding"
# Four-bit weights cost a 135M model a quarter of a nat; a wrong tensor layout costs it more than two.
_BROKEN_KL = 1.0
_BROKEN_TOP1 = 0.5


def is_broken(table: Columns) -> bool:
    rows = primary_rows(table)
    return bool(rows.any() and (table["kl"][rows].mean() > _BROKEN_KL or table["top1"][rows].mean() < _BROKEN_TOP1))


def cluster_means(group: Group, values: Array) -> list[float]:
    """Where clusters count by their rows, values with the mean and the spread of that estimate."""
    sums, counts = group.totals(Metric(values))
    by_rows = group.counts_rows and len(sums) and np.isfinite(sums).all()
    return list(map(float, ratio_values(sums, counts) if by_rows else sums / counts))


def cluster_interval(group: Group, values: Array, level: float = LEVEL) -> Interval | None:
    """Student's interval on the clusters' means, which keeps its level with few and unlike clusters."""
    return t_interval(cluster_means(group, values), level)


def without_each(sums: Array, counts: Array) -> Array:
    """The mean over rows with each cluster left out in turn."""
    return np.asarray((sums.sum() - sums) / (counts.sum() - counts))


def jackknife_interval(sums: Array, counts: Array, level: float = LEVEL) -> Interval:
    """For the mean over rows, as the study's bootstrap is, but wide enough where a few clusters hold most rows."""
    mean, clusters = float(sums.sum() / counts.sum()), len(sums)
    error = float(np.sqrt((clusters - 1) * np.mean(np.square(without_each(sums, counts) - mean))))
    half = t_quantile(level, clusters - 1) * error
    return Interval(mean, mean - half, mean + half)


# With fewer clusters than this the bootstrap's interval is too narrow; with three it has only ten resamples.
MIN_BOOTSTRAP_CLUSTERS = 10
MIN_CLUSTERS = 4

# How far a mean KL from a sketch may lie from the exact one.
SKETCH_ERROR = 0.01
Widening = Callable[[Interval, Group, float], Interval]
"""Makes a t-interval over some clusters, at some level, allow for what its values are like."""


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
            else np.full(len(table["window"]), float(metric == "top1"))
        )

    def floor(self, metric: str, rows: Array | None = None) -> float | None:
        rows = primary_rows(self.table) if rows is None else rows
        means = [float(self.panel.table(label)[metric][rows].mean()) for label in self.passes if rows.any()]
        return max(means) - min(means) if len(means) > 1 else None

    def mean(self, metric: str, unit: str | None = None, bucket: str | None = None) -> float | None:
        """Weighted as a difference over this unit is, or without one by rows."""
        rows, values = self.rows(bucket), self.values(metric)
        if not rows.any():
            return None
        group = clusters_of(self.panel, self.table, unit, rows) if unit else None
        if group is None or _is_resampled(self.panel, group, unit):
            return float(values[rows].mean())
        return float(np.mean(cluster_means(group, values)))

    def rows(self, bucket: str | None = None) -> Array:
        rows = primary_rows(self.table)
        return rows & (self.panel.label_of_rows(self.table, "bucket") == bucket) if bucket else rows


def largest(floors: Sequence[float | None]) -> float | None:
    return max((floor for floor in floors if floor is not None), default=None)


def clusters_of(panel: ScoredPanel, table: Columns, unit: str, rows: Array) -> Group:
    return panel.grouped(table, "window_id" if panel.independent(unit) == "window" else "doc_id", rows)


def _is_resampled(panel: ScoredPanel, group: Group, unit: str | None) -> bool:
    return panel.resamples and unit == "window" and len(group.ids) >= MIN_BOOTSTRAP_CLUSTERS


def for_skew(sizes: Array) -> Widening:
    """For KL. `sizes` is the sum of both sides' in each row."""
    return lambda interval, group, level: widened_for_skew(interval, cluster_means(group, sizes), level)


def for_disagreement(misses: Array) -> Widening:
    """For top-1. `misses` is the sum of both sides' disagreements with the teacher in each row.

    They are skewed as KL is. And they are counts, so a few give a spread that is too low, and none give none.
    """

    def widened(interval: Interval, group: Group, level: float) -> Interval:
        unseen = unseen_rate(group.sizes.tolist(), level)
        # With it in every cluster, a single disagreement does not look like boundless skew.
        return for_skew(misses + unseen)(interval, group, level).at_least(unseen).within(-1.0, 1.0)

    return widened


def row_difference(
    panel: ScoredPanel,
    table: Columns,
    gaps: Array,
    unit: str,
    rows: Array,
    level: float = LEVEL,
    widening: Widening | None = None,
) -> Difference | None:
    """The difference whose per-row values are `gaps`, over the chosen rows."""

    def widened(interval: Interval | None, group: Group) -> Interval | None:
        return widening(interval, group, level) if interval and widening else interval

    unit, level = panel.independent(unit), level_at(len(panel.windows), panel.looks, level)
    group, clusters = clusters_of(panel, table, unit, rows), Unit(unit, fewest=MIN_CLUSTERS)
    mean = group.mean(Metric(gaps))
    if mean is None:
        return None
    if panel.is_whole_text:
        return Difference(mean, len(group.ids), clusters, Interval(mean, mean, mean) if math.isfinite(mean) else None)
    interval = widened(cluster_interval(group, gaps, level), group)
    difference = Difference(interval.estimate if interval else mean, len(group.ids), clusters, interval)
    if interval and _is_resampled(panel, group, unit) and (resampled := group.estimate(Metric(gaps))):
        ends = (resampled.quantile(q) or 0.0 for q in ((1 - level) / 2, (1 + level) / 2))
        jackknife = widened(jackknife_interval(*group.totals(Metric(gaps)), level), group)
        # Resampling values that are all the same says nothing of their spread.
        declared = jackknife if widening and not gaps[rows].any() else Interval(mean, *ends)
        difference = Difference(mean, len(group.ids), clusters, declared, jackknife)
    if panel.draw:
        return difference
    if unit == "window" and len((documents := clusters_of(panel, table, "document", rows)).ids) < len(group.ids):
        by_document = widened(cluster_interval(documents, gaps, level), documents)
        return replace(difference, by_document=by_document, documents=len(documents.ids))
    return difference


def what_a_sample_misses(count: int, unit: str = "document") -> str:
    """The rule of three: a kind of text that is rarer than this is absent from one sample in twenty, or more."""
    if count <= 3:
        return f"with {counted(count, unit)}, this says nothing of other text"
    return f"{count} {unit}s can miss a kind of text that makes up {figures.whole_percent(3 / count)} of all"


def _with_its_reach(panel: ScoredPanel, difference: Difference) -> Difference:
    reach = what_a_sample_misses(difference.documents or difference.count, "window" if panel.draw else "document")
    return replace(difference, remarks_on_pass=("that is all of this text" if panel.is_whole_text else reach,))


def _score_alike(baseline: PanelSide, candidate: PanelSide, rows: Array) -> bool:
    """To the last bit, which no two different computations do by chance."""
    metrics = [metric for metric in ("kl", "nll", "top1") if metric in candidate.table and metric in baseline.table]
    return all(np.array_equal(baseline.values(metric)[rows], candidate.values(metric)[rows]) for metric in metrics)


def _has_only_a_sketchs_error(panel: ScoredPanel) -> bool:
    """In a sample, that error is a part of the spread between windows."""
    return panel.is_sketched and panel.is_whole_text


def panel_difference(
    baseline: PanelSide, candidate: PanelSide, metric: str, unit: str, level: float = LEVEL, bucket: str | None = None
) -> Difference | None:
    before, after, rows = baseline.values(metric), candidate.values(metric), candidate.rows(bucket)
    gaps, is_same = minus(after, before), _score_alike(baseline, candidate, rows)
    widening = None
    if not is_same and metric == "kl":
        widening = for_skew(before + after)
    elif not is_same and metric == "top1":
        widening = for_disagreement(2.0 - before - after)
    difference = row_difference(candidate.panel, candidate.table, gaps, unit, rows, level, widening)
    if difference is None:
        return None
    if metric == "kl" and _has_only_a_sketchs_error(candidate.panel) and difference.declared and not is_same:
        error = SKETCH_ERROR * float(max(before[rows].mean(), after[rows].mean()))
        difference = replace(difference, declared=difference.declared.at_least(error))
    difference = replace(difference, floor=largest([baseline.floor(metric, rows), candidate.floor(metric, rows)]))
    remarks = ("every row scores the same to the last bit",) if is_same else ()
    is_never_zero = metric == "kl" and not baseline.labels
    return _with_its_reach(
        candidate.panel, replace(difference, remarks=remarks, is_never_zero=is_never_zero, is_identical=is_same)
    )


def kl_ratio(first: PanelSide, second: PanelSide, unit: str) -> Difference | None:
    """The log of the second's mean KL over the first's, on the same rows."""
    means = [side.mean("kl", unit) or 0.0 for side in (first, second)]
    if not all(0 < mean < math.inf for mean in means):
        return None
    log = math.log(means[1] / means[0])
    gaps = log + second.values("kl") / means[1] - first.values("kl") / means[0]
    ratio = row_difference(second.panel, second.table, gaps, unit, second.rows())
    if ratio and ratio.declared and _has_only_a_sketchs_error(second.panel) and log:
        return replace(ratio, declared=ratio.declared.at_least(SKETCH_ERROR))
    return ratio


def disagreement(
    panel: ScoredPanel, baseline: str, candidate: str, metric: str, unit: str, level: float = LEVEL
) -> Difference | None:
    """KL from one arm of a pair panel to another, or their top-1 agreement less one."""
    seen = panel.seen_from(baseline)
    if candidate not in seen.arms:
        return None
    sides = PanelSide(seen, []), PanelSide(seen, [candidate])
    difference = panel_difference(*sides, metric, panel.independent(unit), level)
    repeats = (panel.tables[Series(arm, one)] for arm in (baseline, candidate) for one in panel.repeats.get(arm, []))
    floors = [abs(float(table[metric].mean()) - (metric == "top1")) for table in repeats]
    return difference and replace(difference, floor=largest(floors))


def pair_difference(
    panel: ScoredPanel, baseline: str, candidate: str, unit: str, level: float = LEVEL
) -> Difference | None:
    """NLL in a pair panel."""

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
    difference = row_difference(panel, table, of_means, panel.independent(unit), primary_rows(table), level)
    floors = [abs(float(gaps(Series(arm, label)).mean())) for arm in series for label in panel.repeats.get(arm, [])]
    return difference and replace(_with_its_reach(panel, difference), floor=largest(floors))


# Each with its title, its scale, whether higher is better, and whether it is gated by default.
_COLUMNS = {
    "kl": ("mean KL", NATS, False, True),
    "top1": ("top-1 agreement", POINTS, True, False),
    "nll": ("mean NLL", NATS, False, False),
}


def protocol_measures(protocol: Protocol) -> list[Measure]:
    return [
        measure
        for name, panel in protocol.panels.items()
        for measure in panel_measures(
            name, panel.kind, protocol.margins, panel.buckets, is_named=protocol.names_panels
        ).values()
    ]


def panel_measures(
    panel: str, kind: PanelKind, margins: Margins, buckets: Sequence[str] = (), *, is_named: bool = True
) -> dict[str, Measure]:
    """By metric."""
    where = f" on panel {panel}" if is_named else ""
    measures = {
        metric: Measure(
            part=panel,
            metric=metric,
            title=title + where,
            scale=scale,
            higher_is_better=higher_is_better,
            tolerance=getattr(margins, metric),
            compare=partial(_compare, panel, metric),
            figure=None if kind == "pair" else partial(_figure, panel, metric),
            gating="by default" if is_default else "on request",
        )
        for metric, (title, scale, higher_is_better, is_default) in _COLUMNS.items()
    }
    for bucket in buckets:
        metric = f"kl-in-{bucket}"
        measures[metric] = replace(
            measures["kl"],
            metric=metric,
            title=f"mean KL{where} at {bucket} of context",
            compare=partial(_compare, panel, "kl", bucket=bucket),
            figure=partial(_figure, panel, "kl", bucket=bucket),
            gating="on request",
        )
    return _between_arms(where, measures) if kind == "pair" else measures


def _between_arms(where: str, measures: dict[str, Measure]) -> dict[str, Measure]:
    """With no teacher, KL and top-1 say how far two arms lie apart. NLL says which is better, too weakly to gate by."""
    titles = {"kl": "mean KL between them", "top1": "top-1 agreement between them"}
    return {
        metric: replace(
            measures[metric],
            title=title + where,
            gating="by name",
            says_which_is_right=False,
            why_no_difference="the panel does not hold these two against each other: declare the comparison",
            belongs_to_its_run=True,
            why_its_run="with no teacher, only arms of one run are held against each other",
        )
        for metric, title in titles.items()
    } | {"nll": replace(measures["nll"], gating="never")}


def _compare(
    name: str,
    metric: str,
    baseline: Side["PrecisionResults"],
    candidate: Side["PrecisionResults"],
    question: Question,
    bucket: str | None = None,
) -> Difference | None:
    panel = candidate.results.panels[name]
    if panel.kind == "pair":
        arms, unit, level = (baseline.arm, candidate.arm), question.cluster, question.level
        if metric == "nll":
            return pair_difference(panel, *arms, unit, level)
        return disagreement(panel, *arms, metric, unit, level)
    earlier, panel = at_the_same_look(baseline.results.panels[name], panel)
    first, second = PanelSide.of(earlier, baseline.arm), PanelSide.of(panel, candidate.arm)
    if first is None or second is None:
        return None
    return panel_difference(first, second, metric, question.cluster, question.level, bucket)


def _figure(name: str, metric: str, side: Side["PrecisionResults"], bucket: str | None = None) -> str | None:
    arm = PanelSide.of(side.results.shown[name].panel, side.arm)
    if (
        arm is None
        or not arm.panel.tables
        or (mean := arm.mean(metric, side.results.derived[name].unit(), bucket)) is None
    ):
        return None
    return figures.percent(mean) if metric == "top1" else f"{figures.nats(mean)} nats"
