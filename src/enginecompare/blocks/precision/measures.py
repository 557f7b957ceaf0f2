"""Block Q's measures: each is a column of per-row results, in each panel."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from enginecompare.base import figures
from enginecompare.blocks.precision.differences import PanelSide, disagreement, pair_difference, panel_difference
from enginecompare.protocol.model import Margins, Protocol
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
    first, second = (PanelSide.of(side.results.panels[name], side.arm) for side in (baseline, candidate))
    if first is None or second is None:
        return None
    return panel_difference(first, second, metric, question.cluster, question.level, bucket)


def _figure(name: str, metric: str, side: Side["PrecisionResults"], bucket: str | None = None) -> str | None:
    arm = PanelSide.of(side.results.panels[name], side.arm)
    if arm is None or (mean := arm.mean(metric, side.results.derived[name].unit(), bucket)) is None:
        return None
    return figures.percent(mean) if metric == "top1" else f"{figures.nats(mean)} nats"
