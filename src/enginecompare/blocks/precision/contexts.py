"""KL by length of context: whether an arm's error grows as its cache fills."""

from itertools import pairwise

import numpy as np

from enginecompare.base import figures
from enginecompare.base.windows import Array
from enginecompare.blocks.precision.clusters import primary_rows
from enginecompare.blocks.precision.differences import MIN_CLUSTERS, clusters_of
from enginecompare.blocks.precision.scored_panel import MEAN_OF, ScoredPanel, Series
from enginecompare.blocks.precision.tables import gap_cell
from enginecompare.display.table import Table, figure
from enginecompare.stats.decision import outcome_of
from enginecompare.stats.difference import Difference, Unit
from enginecompare.stats.groups import Columns, Metric
from enginecompare.stats.intervals import t_interval, widened_for_skew
from enginecompare.stats.measure import Measure


def _bands(table: Columns) -> dict[str, Array]:
    """The rows in each range of context. Each range ends at twice the last one's end, unless that leaves only one."""
    contexts, rows = table["row"] + 1, primary_rows(table)
    shortest, longest = int(contexts[rows].min()), int(contexts[rows].max())
    edges = [edge for share in (8, 4, 2) if (edge := (longest + 1) // share) >= shortest]
    edges = [0, *(edges or [(shortest + longest) // 2]), longest]
    bands = [rows & (low < contexts) & (contexts <= high) for low, high in pairwise(edges)]
    return {f"{contexts[band].min():,}-{contexts[band].max():,}": band for band in bands if band.any()}


def growth(panel: ScoredPanel, table: Columns, unit: str, short: Array, long: Array) -> Difference | None:
    """Mean KL at the long contexts less that at the short, in each window or document that has both."""
    first, last = (clusters_of(panel, table, unit, rows).cluster_means(Metric(table["kl"])) for rows in (short, long))
    pairs = [(first[name] or 0.0, last[name] or 0.0) for name in first if name in last]
    if not pairs or not np.isfinite(pairs).all():
        return None
    gaps = [after - before for before, after in pairs]
    interval = t_interval(gaps)
    widened = interval and widened_for_skew(interval, list(map(sum, pairs)))
    return Difference(float(np.mean(gaps)), len(gaps), Unit(unit, fewest=MIN_CLUSTERS), widened)


def _verdict(measure: Measure, gap: Difference | None, unit: str) -> str:
    """Of the long contexts against the short."""
    if gap is None:
        return f"not checked: no {unit} has a finite KL at both ends"
    outcome = outcome_of(measure, gap)
    if not gap.is_claimable:
        return f"{outcome}: only {gap.unit.counted(gap.count)}"
    return f"{outcome}: it {'grows' if gap.estimate > 0 else 'falls'}" if gap.is_told_from_zero else outcome


def context_table(panel: ScoredPanel, unit: str, measure: Measure) -> Table | None:
    """`measure` is the panel's mean KL, whose margin the growth is held against."""
    if panel.kind == "pair":
        tables = {", ".join(pair): panel.tables[Series(*pair)] for pair in panel.pairs}
    else:
        arms = (arm for arm in panel.arms if arm not in panel.repeat_labels)
        tables = {arm: panel.table(MEAN_OF.join(panel.in_mean_of(arm))) for arm in arms}
    first = next(iter(tables.values()), None)
    if first is None or not primary_rows(first).any() or len(bands := _bands(first)) < 2:
        return None
    short, *_, long = bands.values()
    columns = ["A, B" if panel.kind == "pair" else "Arm", *bands, "Last less first", "Verdict"]
    note = (
        f"Mean KL in nats, by the tokens of context before a row. The change is taken within each {unit}, with a 95%"
        f" interval. The margin is {measure.spell_size(measure.margin)}."
    )
    table = Table(f"{panel.name}-contexts", f"{panel.heading}: KL by length of context", columns, note)
    for name, rows in tables.items():
        gap = growth(panel, rows, unit, short, long)
        means = (figure(float(rows["kl"][band].mean()), figures.nats) for band in bands.values())
        table.add(name, *means, gap_cell(gap and gap.for_quoting, figures.signed_nats), _verdict(measure, gap, unit))
    return table
