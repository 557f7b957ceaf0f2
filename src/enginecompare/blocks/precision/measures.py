"""Block Q's measures: each is a column of per-row results, in each panel."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from enginecompare.base import figures
from enginecompare.blocks.precision.differences import PanelSide, pair_difference, panel_difference
from enginecompare.protocol.model import Margins
from enginecompare.protocol.panels import PanelKind
from enginecompare.stats.difference import Difference
from enginecompare.stats.measure import NATS, POINTS, Measure, Question, Side

if TYPE_CHECKING:
    from enginecompare.blocks.precision.results import PrecisionResults

# Each with its title, its scale, whether higher is better, and whether it is gated by default.
_COLUMNS = {
    "kl": ("mean KL", NATS, False, True),
    "top1": ("top-1 agreement", POINTS, True, True),
    "nll": ("mean NLL", NATS, False, False),
}


def panel_measures(panel: str, kind: PanelKind, margins: Margins, buckets: Sequence[str] = ()) -> dict[str, Measure]:
    """By metric. With no teacher, only NLL says which arm is better, and too little to gate by."""
    measures = {
        metric: Measure(
            part=panel,
            metric=metric,
            title=f"{title} on panel {panel}",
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
            title=f"mean KL on panel {panel} at {bucket} of context",
            compare=partial(_compare, panel, "kl", bucket=bucket),
            figure=partial(_figure, panel, "kl", bucket=bucket),
            gating="on request",
        )
    return {"nll": replace(measures["nll"], gating="never")} if kind == "pair" else measures


def _compare(
    name: str,
    metric: str,
    baseline: Side["PrecisionResults"],
    candidate: Side["PrecisionResults"],
    question: Question,
    bucket: str | None = None,
) -> Difference | None:
    panel, is_strict = candidate.results.panels[name], candidate.results.records.is_strict
    if panel.kind == "pair":
        return pair_difference(panel, baseline.arm, candidate.arm, question.level, is_strict=is_strict)
    first, second = (PanelSide.of(side.results.panels[name], side.arm) for side in (baseline, candidate))
    if first is None or second is None:
        return None
    return panel_difference(first, second, metric, question.cluster, question.level, bucket, is_strict=is_strict)


def _figure(name: str, metric: str, side: Side["PrecisionResults"], bucket: str | None = None) -> str | None:
    arm = PanelSide.of(side.results.panels[name], side.arm)
    if arm is None or (mean := arm.mean(metric, side.results.derived[name].unit(), bucket)) is None:
        return None
    return figures.percent(mean) if metric == "top1" else f"{figures.nats(mean)} nats"
