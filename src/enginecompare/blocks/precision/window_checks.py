"""Checks of a precision comparison that need only each window's means."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from enginecompare.base import figures
from enginecompare.base.text import counted
from enginecompare.base.windows import Array
from enginecompare.blocks.precision.measures import (
    MIN_BOOTSTRAP_CLUSTERS,
    MIN_CLUSTERS,
    PanelSide,
    cluster_means,
    panel_difference,
    panel_measures,
    without_each,
)
from enginecompare.blocks.precision.records import primary_rows
from enginecompare.blocks.precision.scored_panel import ScoredPanel
from enginecompare.compare.bootstrap import Columns, Group, Metric, minus
from enginecompare.compare.decision import LOSSES, decide
from enginecompare.compare.finding import Finding, Findings, NotRun, Subject
from enginecompare.compare.intervals import t_quantile
from enginecompare.compare.measure import Difference, Measure
from enginecompare.protocol.model import Comparison, Margins


@dataclass(frozen=True)
class Contrast:
    """Two arms in a teacher or reference panel."""

    baseline: PanelSide
    candidate: PanelSide
    names: tuple[str, str]
    metrics: tuple[str, ...]
    """Those that are declared."""
    unit: str
    margins: Margins

    @classmethod
    def all_in(cls, panel: ScoredPanel, comparisons: Iterable[Comparison], margins: Margins) -> Iterator["Contrast"]:
        of_all_rows = panel_measures(panel.name, panel.kind, margins)
        for comparison in comparisons:
            metrics = tuple(metric for metric in comparison.metrics_of(panel.name) if metric in of_all_rows)
            baseline, candidate = (PanelSide.of(panel, arm) for arm in comparison.pair)
            if panel.kind != "pair" and metrics and baseline and candidate and primary_rows(candidate.table).any():
                yield cls(baseline, candidate, comparison.pair, metrics, panel.independent(comparison.unit), margins)

    @property
    def panel(self) -> ScoredPanel:
        return self.candidate.panel

    @property
    def table(self) -> Columns:
        return self.candidate.table

    @property
    def rows(self) -> Array:
        return primary_rows(self.table)

    @property
    def about(self) -> Subject:
        return self.panel.pair_subject(*self.names)

    @property
    def subject(self) -> str:
        return f"{self.panel.heading}, {self.names[1]} against {self.names[0]}"

    def gaps(self, metric: str = "kl") -> Array:
        return minus(self.candidate.values(metric), self.baseline.values(metric))

    def group(self, label: str, rows: Array | None = None) -> Group:
        return self.panel.grouped(self.table, label, self.rows if rows is None else rows)

    def measure(self, metric: str) -> Measure:
        return panel_measures(self.panel.name, self.panel.kind, self.margins, is_named=self.panel.is_named)[metric]

    def difference(self, metric: str, unit: str | None = None) -> Difference | None:
        return panel_difference(self.baseline, self.candidate, metric, unit or self.unit)


def few_clusters(panel: ScoredPanel) -> Findings:
    table = panel.fullest_table
    label, unit = ("doc_id", "document") if panel.kind == "pair" else ("window_id", "window")
    count = len(np.unique(panel.label_of_rows(table, label)[primary_rows(table)]))
    if count < MIN_BOOTSTRAP_CLUSTERS:
        advice = "Draw no conclusion from it" if count < MIN_CLUSTERS else "Go by the t-intervals, as the verdicts do"
        text = (
            f"{panel.heading} has only {counted(count, unit)}, so the bootstrap intervals in its result files are too"
            f" narrow. {advice}, or add {unit}s."
        )
        yield Finding(
            "few-clusters", panel.subject(), "notice" if count < MIN_CLUSTERS else "note", text, {"clusters": count}
        )


def shared_sources(contrast: Contrast) -> Findings:
    if contrast.panel.draw:
        return
    windows, documents = contrast.group("window_id").ids, contrast.group("doc_id").ids
    if contrast.panel.kind == "reference" and windows.tolist() == documents.tolist():
        yield NotRun(
            "shared-sources", contrast.about, "the reference does not say which documents its windows come from"
        )
    if len(documents) == len(windows):
        return
    origin = f"the {len(windows)} windows come from {counted(len(documents), 'document')}"
    numbers: dict[str, float] = {"windows": len(windows), "documents": len(documents)}
    if len(documents) == 1:  # the same for every pair, and so said once
        text = f"{contrast.panel.heading}: {origin}, so no interval says what other text would give. Add documents."
        yield Finding("shared-sources", contrast.panel.subject(), "note", text, numbers)
    elif contrast.unit == "document":
        text = f"{contrast.subject}: {origin}, and intervals are by document."
        yield Finding("shared-sources", contrast.about, "note", text, numbers)
    elif (gap := contrast.difference("kl")) and (fine := gap.declared) and (coarse := gap.by_document):
        spell = contrast.measure("kl").spell_interval
        text = (
            f"{contrast.subject}: {origin}. The KL gap by document is {spell(coarse)}, which"
            f" {'excludes' if coarse.excludes_zero else 'includes'} zero; by window it is {spell(fine)}."
        )
        if fine.excludes_zero and not coarse.excludes_zero:
            text += " So the decision is about these texts only, as it says."
        numbers |= {"estimate": coarse.estimate, "low": coarse.low, "high": coarse.high}
        yield Finding("shared-sources", contrast.about, "note", text, numbers)


def influence(contrast: Contrast) -> Findings:
    group = contrast.group("window_id" if contrast.unit == "window" else "doc_id")
    sums, counts = group.totals(Metric(contrast.gaps()))
    if len(sums) < 3 or not np.isfinite(sums).all():
        yield NotRun("influence", contrast.about, f"it needs three {contrast.unit}s with finite KL")
        return
    without = without_each(sums, counts)
    low, high, positive = float(without.min()), float(without.max()), int((sums > 0).sum())
    flips = low < 0 < high
    text = (
        f"{contrast.subject}: leaving one {contrast.unit} out moves the KL gap between {figures.signed_nats(low)}"
        f" (without {group.ids[without.argmin()]}) and {figures.signed_nats(high)} (without"
        f" {group.ids[without.argmax()]}); it is positive in {positive} of {len(sums)}."
    )
    if flips:
        text += f" Its sign hangs on a single {contrast.unit}."
    yield Finding(
        "influence",
        contrast.about,
        "note",
        text,
        {"low": low, "high": high, "positive": positive},
    )


def baseline_choice(contrast: Contrast) -> Findings:
    """Whether the verdict depends on which pass of an arm is taken."""
    choices = [[[label] for label in side.labels] or [[]] for side in (contrast.baseline, contrast.candidate)]
    if len(choices[0]) * len(choices[1]) == 1:
        yield NotRun("baseline-choice", contrast.about, "neither arm was repeated")
        return
    for measure in map(contrast.measure, contrast.metrics):
        by_passes = {}
        for a, b in product(*choices):
            passes = replace(contrast, baseline=PanelSide(contrast.panel, a), candidate=PanelSide(contrast.panel, b))
            difference = passes.difference(measure.metric)
            if difference and difference.declared and not difference.is_never_zero:
                by_passes[f"{''.join(b) or contrast.names[1]} against {''.join(a) or contrast.names[0]}"] = (
                    difference.declared
                )
        if len({interval.excludes_zero for interval in by_passes.values()}) > 1:
            each = "; ".join(f"{name} {measure.spell_interval(interval)}" for name, interval in by_passes.items())
            text = (
                f"Whether {measure.title} differs depends on the pass that is taken: {each}. Go by the verdict, which"
                " uses the mean of all."
            )
            estimates = [interval.estimate for interval in by_passes.values()]
            yield Finding(
                f"baseline-choice-{measure.metric}",
                contrast.about,
                "note",
                text,
                {"low": min(estimates), "high": max(estimates)},
            )


def overstated_null(contrast: Contrast) -> Findings:
    """A pass in one metric says nothing of the others."""
    decisions = [
        decide(contrast.names, contrast.measure(metric), contrast.difference(metric))
        for metric in ("kl", "top1", "nll")
        if metric in contrast.table
    ]
    passed = [one for one in decisions if one.measure.metric in contrast.metrics and one.outcome == "within margin"]
    for one in decisions:
        if passed and one.difference and one.outcome in LOSSES:
            text = (
                f"{contrast.subject}: it is within the margin in {passed[0].measure.title}, but {one.outcome} in"
                f" {one.measure.title}, at {one.change}. Name the metric and the margin in any claim."
            )
            numbers = {"estimate": one.difference.estimate}
            yield Finding(f"null-scope-{one.measure.metric}", contrast.about, "note", text, numbers)


def confounded_buckets(contrast: Contrast) -> Findings:
    if contrast.panel.kind != "reference":
        return
    blocks, buckets = (contrast.panel.label_of_rows(contrast.table, label) for label in ("block", "bucket"))
    rows = contrast.rows
    if len(np.unique(buckets[rows])) < 2:
        reason = "all windows lie in one bucket" if buckets[0] else "the files do not give each window's bucket"
        yield NotRun("confounded-bucket", contrast.about, f"{reason} of context length")
        return
    for block in np.unique(blocks[rows]):
        its_rows = rows & (blocks == block)
        [bucket, *others] = np.unique(buckets[its_rows])
        total = int((rows & (buckets == bucket)).sum())
        if not others and its_rows.sum() > total / 2:
            text = (
                f"{contrast.subject}: block {block} lies wholly in bucket {bucket} and supplies {its_rows.sum():,} of"
                f" its {total:,} rows, so a gap there may be due to the kind of text and not to its length."
                f" {_trend_within_a_block(contrast, blocks, buckets)}"
            )
            yield Finding(
                f"confounded-bucket-{block}",
                contrast.about,
                "note",
                text,
                {"rows": int(its_rows.sum()), "bucket_rows": total},
            )


def _trend_within_a_block(contrast: Contrast, blocks: Array, buckets: Array) -> str:
    """Longest bucket minus shortest, as a difference of differences, in the first block that has both."""
    starts = np.array([window.score_from for window in contrast.panel.windows])
    rows, positions = contrast.rows, starts[contrast.table["window"]]
    order = sorted(np.unique(buckets[rows]), key=lambda bucket: positions[rows & (buckets == bucket)].min())
    for block in np.unique(blocks[rows]):
        ends = [
            cluster_means(
                contrast.group("window_id", rows & (blocks == block) & (buckets == order[end])), contrast.gaps()
            )
            for end in (0, -1)
        ]
        if min(map(len, ends)) >= 2:
            change = float(np.mean(ends[1]) - np.mean(ends[0]))
            half = t_quantile(0.95, min(map(len, ends)) - 1) * float(
                np.sqrt(sum(np.var(end, ddof=1) / len(end) for end in ends))
            )
            trend = figures.with_interval(change, [change - half, change + half], figures.signed_nats)
            return (
                f"Within block {block}, the KL gap changes by {trend} from {order[0]} to {order[-1]}: read a length"
                " trend from that."
            )
    return "No block spans the buckets, so claim no length trend."


WINDOW_CHECKS = (shared_sources, influence, baseline_choice, overstated_null, confounded_buckets)
