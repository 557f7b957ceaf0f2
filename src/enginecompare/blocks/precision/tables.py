"""Block Q's tables. Each holds one panel, so that kinds of KL never share a column."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from enginecompare.base import figures
from enginecompare.base.figures import Spelling
from enginecompare.base.text import counted
from enginecompare.blocks.precision.measures import (
    BROKEN,
    PanelSide,
    cluster_interval,
    for_skew,
    is_broken,
    panel_difference,
    row_difference,
)
from enginecompare.blocks.precision.panel_figures import PanelFigures
from enginecompare.blocks.precision.records import KlSpread, primary_rows
from enginecompare.blocks.precision.scored_panel import MEAN_OF, ScoredPanel, Series
from enginecompare.compare.bootstrap import Estimate, Metric, minus
from enginecompare.compare.decision import outcome_of
from enginecompare.compare.measure import Difference, Measure
from enginecompare.display.table import NOT_AVAILABLE, Cell, Table, count, figure
from enginecompare.layouts.positions import tails_table

_WORST_ROWS = 3
_ANY, POSITIVE, SHARE = (-math.inf, math.inf), (0.0, math.inf), (0.0, 1.0)


def _cell(mean: Estimate | None, spell: Spelling) -> Cell:
    return figure(mean.value, spell, mean.ci95) if mean else NOT_AVAILABLE


def gap_cell(gap: Difference | None, spell: Spelling, span: tuple[float, float] = _ANY, start: float = 0) -> Cell:
    """A difference, added to `start`. Its interval ends where the `span` of possible values does."""
    if gap is None:
        return NOT_AVAILABLE
    value = start + gap.estimate
    low, high = min(span[0], value), max(span[1], value)
    ends = gap.declared.bounds if gap.declared and gap.declared.low < gap.declared.high else []
    return figure(value, spell, [min(high, max(low, start + end)) for end in ends])


def describe_kl(panel: ScoredPanel) -> str:
    cut = f", cut to the engine's top {panel.top_k}" if panel.top_k else ""
    if panel.kind == "reference":
        return f"KL from the reference's top {panel.reference.top_k} plus tail{cut}"
    if panel.kind == "teacher":
        return f"KL from the teacher{cut or ', over the full vocabulary'}"
    return f"KL between arms{cut or ', with no teacher'}"


def panel_tables(derived: PanelFigures, absent: Mapping[str, str]) -> list[Table]:
    """`absent` holds the reason for each label that should be there and is not."""
    _, tails = derived.positions
    tables = main_tables(derived, absent)
    if tails:
        tables.append(tails_table(tails, f"{derived.panel.heading}: tails of KL"))
    return [table for table in (*tables, _worst_rows(derived.panel)) if table.rows]


def main_tables(derived: PanelFigures, absent: Mapping[str, str]) -> list[Table]:
    panel = derived.panel
    tables = [arms_table(derived, absent)]
    if panel.kind != "pair":
        tables += [
            _declared_differences(derived) if derived.protocol else _differences(panel),
            derived.fidelity.table(panel),
        ]
    return [table for table in tables if table.rows]


def arms_table(derived: PanelFigures, absent: Mapping[str, str]) -> Table:
    panel, unit = derived.panel, derived.unit()
    table = _between_arms(panel, unit) if panel.kind == "pair" else _against_teacher(panel, unit)
    for arm, reason in absent.items():
        table.add(arm, "", "", "", reason)
    return table


def describe_size(panel: ScoredPanel, row: str = "row") -> str:
    table = panel.fullest_table
    rows = primary_rows(table)
    windows, documents = (len(np.unique(panel.label_of_rows(table, label)[rows])) for label in ("window_id", "doc_id"))
    origin = f"of {counted(documents, 'document')}"
    if panel.draw:
        origin = "that are the whole text" if panel.is_whole_text else "drawn at random from the whole text"
    return f"{counted(int(rows.sum()), row)} in {counted(windows, 'window')} {origin}"


def _against_teacher(panel: ScoredPanel, unit: str | None) -> Table:
    columns = ["Arm", "Mean KL, nats", "Top-1 agreement", "NLL over teacher's", "Remark"]
    how = f"means and 95% intervals are by {unit}, as in the verdicts" if unit else "95% intervals resample windows"
    table = Table(
        f"{panel.name}-arms", f"{panel.heading}: {describe_kl(panel)}", columns, f"{describe_size(panel)}; {how}."
    )
    for arm in panel.arms:
        remark = next((f"repeat of {first}" for first, labels in panel.repeats.items() if arm in labels), "")
        cells = _declared_cells(panel, arm, unit) if unit else _resampled_cells(panel, arm, "window_id")
        table.add(arm, *cells, BROKEN if is_broken(panel.table(arm)) else remark)
    return table


def _resampled_cells(panel: ScoredPanel, arm: str, cluster: str) -> list[Cell]:
    rows = panel.table(arm)
    group = panel.grouped(rows, cluster, primary_rows(rows))
    return [
        _cell(group.estimate(Metric(rows["kl"])), figures.nats),
        _cell(group.estimate(Metric(rows["top1"])), figures.percent),
        _cell(group.estimate(Metric(minus(rows["nll"], rows["ref_nll"]))), figures.signed_nats),
    ]


def _declared_cells(panel: ScoredPanel, arm: str, unit: str) -> list[Cell]:
    sides = PanelSide(panel, []), PanelSide(panel, [arm])
    kl, top1, nll = (panel_difference(*sides, metric, unit) for metric in ("kl", "top1", "nll"))
    return [
        gap_cell(kl, figures.nats, POSITIVE),
        gap_cell(top1, figures.percent, SHARE, start=1),
        gap_cell(nll, figures.signed_nats),
    ]


def _declared_differences(derived: PanelFigures) -> Table:
    panel, columns = derived.panel, ["B - A", "KL, nats", "Top-1, points", "By"]
    note = "With 95% intervals, as in the verdicts. A+B is the per-row mean of passes."
    table = Table(f"{panel.name}-pairs", f"{panel.heading}: paired differences", columns, note, detail=True)
    for a, b in panel.pairs:
        first, second = (PanelSide(panel, side.split(MEAN_OF)) for side in (a, b))
        unit = derived.unit((first.labels[0], second.labels[0])) or "document"
        kl, top1 = (panel_difference(first, second, metric, unit) for metric in ("kl", "top1"))
        table.add(f"{b} - {a}", gap_cell(kl, figures.signed_nats), gap_cell(top1, figures.points), unit)
    return table


def _differences(panel: ScoredPanel) -> Table:
    columns = ["B - A", "KL, by window", "KL, by document", "Top-1 points, by window"]
    note = (
        "By window: the study's bootstrap. By document: a t-interval on the documents' means. A+B is the per-row mean"
        " of passes."
    )
    table = Table(f"{panel.name}-pairs", f"{panel.heading}: paired differences", columns, note, detail=True)
    for a, b in panel.pairs:
        first, second = panel.table(a), panel.table(b)
        windows, documents = (panel.grouped(first, label, primary_rows(first)) for label in ("window_id", "doc_id"))
        kl, top1 = (windows.difference(Metric(first[name]), Metric(second[name])) for name in ("kl", "top1"))
        coarse = cluster_interval(documents, minus(second["kl"], first["kl"]))
        by_document = figure(coarse.estimate, figures.signed_nats, coarse.bounds) if coarse else NOT_AVAILABLE
        table.add(f"{b} - {a}", _cell(kl, figures.signed_nats), by_document, _cell(top1, figures.points))
    return table


def _between_arms(panel: ScoredPanel, unit: str | None) -> Table:
    columns = ["A, B", "KL(A || B), nats", "Same top-1", "NLL, B - A", "Remark"]
    how = f"means and 95% intervals are by {unit}, as in the verdicts" if unit else "95% intervals resample documents"
    note = f"{describe_size(panel)}; {how}. This is disagreement: it does not say which arm is right."
    table = Table(f"{panel.name}-arms", f"{panel.heading}: {describe_kl(panel)}", columns, note)
    for series, rows in panel.tables.items():
        group, is_floor = panel.grouped(rows, "doc_id"), series.second in panel.repeats.get(series.first, [])
        alone, arm = replace(panel, tables={series: rows}, repeats={}).seen_from(series.first), series.second
        cells = _declared_cells(alone, arm, unit) if unit else _resampled_cells(alone, arm, "doc_id")
        remark = f"noise floor, on {counted(len(group.ids), 'document')}" if is_floor else ""
        table.add(", ".join(series), *cells, remark)
    return table


def _worst_rows(panel: ScoredPanel) -> Table:
    table = Table(
        f"{panel.name}-worst",
        f"{panel.heading}: worst rows",
        ["Of", "Window", "Document", "Position", "KL, nats"],
        detail=True,
    )
    table.note = "A position is the index of the predicted token in its window."
    for series, rows in panel.tables.items() if panel.has_rows else ():
        candidates = np.flatnonzero(primary_rows(rows))
        for index in candidates[np.argsort(-rows["kl"][candidates], kind="stable")[:_WORST_ROWS]]:
            window = panel.windows[rows["window"][index]]
            table.add(
                series.name,
                window.window_id,
                window.doc_id,
                count(rows["row"][index] + 1),
                figure(rows["kl"][index], figures.nats),
            )
    return table


def kinds_table(panel: ScoredPanel, unit: str, arms: Sequence[str]) -> Table:
    """`panel` has a teacher, or is a pair panel as one arm sees it. It has no rows if there is only one kind."""
    note = "In nats, with 95% intervals where a kind has four windows. No decision rests on them."
    table = Table(f"{panel.name}-kinds", "", ["Kind", "Windows", *arms], note)
    kinds = np.array([window.domain for window in panel.windows])
    for kind in np.unique(kinds) if len(set(kinds)) > 1 else ():
        cells = []
        for rows in (panel.table(MEAN_OF.join(panel.in_mean_of(arm))) for arm in arms):
            chosen = (kinds == kind)[rows["window"]] & primary_rows(rows)
            mean = row_difference(panel, rows, rows["kl"], unit, chosen, widening=for_skew(rows["kl"]))
            cells.append(gap_cell(mean and mean.for_quoting, figures.nats, POSITIVE))
        table.add(str(kind), count(int((kinds == kind).sum())), *cells)
    return table


def growth(panel: ScoredPanel, series: Series, spread: KlSpread, unit: str) -> Difference | None:
    """Mean KL at the long contexts less that at the short, in each window that has both."""
    table = panel.tables[series]
    gaps = np.array(spread.growth)[table["window"]]
    if np.isinf(table["kl"]).any():
        return None
    rows = primary_rows(table) & np.isfinite(gaps)
    return row_difference(panel, table, gaps, unit, rows, widening=for_skew(table["kl"]))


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
    firsts = (series for series in panel.tables if series.second not in panel.repeat_labels)
    spreads = {series: spread for series in firsts if (spread := panel.spreads[series])}
    if not spreads or len(bands := list(next(iter(spreads.values())).by_context)) < 2:
        return None
    columns = ["A, B" if panel.kind == "pair" else "Arm", *bands, "Last less first", "Verdict"]
    note = (
        "Mean KL in nats, by the tokens of context before a row. The change is taken within each window, with a 95%"
        f" interval by {unit}. The margin is {measure.spell_size(measure.margin)}."
    )
    table = Table(f"{panel.name}-contexts", f"{panel.heading}: KL by length of context", columns, note)
    for series, spread in spreads.items():
        gap, means = (
            growth(panel, series, spread, unit),
            (figure(kl, figures.nats) for kl in spread.by_context.values()),
        )
        change = gap_cell(gap and gap.for_quoting, figures.signed_nats)
        table.add(series.in_words, *means, change, _verdict(measure, gap, unit))
    return table
