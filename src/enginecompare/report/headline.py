"""The answer in one table: each arm's precision, speed and long output."""

from collections.abc import Callable

from enginecompare.audit.clusters import is_broken, primary_rows
from enginecompare.audit.differences import PanelSide
from enginecompare.audit.records import Records
from enginecompare.base import figures
from enginecompare.base.jsonio import Json
from enginecompare.precision.scored_panel import ScoredPanel
from enginecompare.report.precision_tables import describe_kl
from enginecompare.report.table import NOT_AVAILABLE, Cell, Table, figure
from enginecompare.report.throughput_tables import SPELLINGS
from enginecompare.serving.throughput import Cell as GridCell
from enginecompare.serving.throughput import cell_of

_NOT_IN_IT = Cell("-")

Column = Callable[[str], Cell]


def primary_panel(records: Records) -> ScoredPanel | None:
    """The first with a teacher or a reference."""
    return next((panel for panel in records.panels.values() if panel.kind != "pair"), None)


def primary_cell(records: Records) -> GridCell | None:
    """The first cell in the protocol's order that the most arms were measured in."""
    block, runs = records.protocol.block_t, records.throughput_summary["runs"].values()
    measured = [cell_of(cell) for run in runs for cell in run["cells"]]
    contents = list(block.contents) if block else []
    order = sorted(
        set(measured), key=lambda cell: (cell[0], contents.index(cell[1]) if cell[1] in contents else 0, cell[2])
    )
    return max(order, key=measured.count, default=None)


def _absent(records: Records, part: str, arm: str, declared: bool) -> Cell:
    return Cell("cannot" if arm in records.unable.get(part, {}) else "missing") if declared else _NOT_IN_IT


def _precision(records: Records, panel: ScoredPanel) -> dict[str, Column]:
    def column(metric: str, spell: figures.Spelling) -> Column:
        def cell(arm: str) -> Cell:
            side = PanelSide.of(panel, arm)
            if side is None:
                return _absent(records, panel.name, arm, arm in records.protocol.panels[panel.name].arms)
            if not side.labels:
                return Cell("teacher")
            rows = primary_rows(side.table)
            shown = figure(float(side.values(metric)[rows].mean()) if rows.any() else None, spell)
            return Cell(f"{shown.text} BROKEN", shown.figures) if metric == "kl" and is_broken(side.table) else shown

        return cell

    return {"KL, nats": column("kl", figures.nats), "Top-1": column("top1", figures.percent)}


def _speed(records: Records, chosen: GridCell | None) -> dict[str, Column]:
    def column(metric: str) -> Column:
        def cell(arm: str) -> Cell:
            run = records.throughput_summary["runs"].get(arm, {"cells": []})
            own = next((cell for cell in run["cells"] if cell_of(cell) == chosen), None)
            if own is None:
                return _absent(
                    records, "t", arm, bool(records.protocol.block_t and arm in records.protocol.block_t.arms)
                )
            shown = figure(own[metric] and own[metric]["median"], SPELLINGS[metric])
            return (
                Cell(f"{shown.text}, {run['errors']} failed", shown.figures)
                if run["errors"] and metric == "decode"
                else shown
            )

        return cell

    return {"Decode, tok/s": column("decode"), "First token, s": column("ttft")}


def _long_output(records: Records) -> dict[str, Column]:
    def column(name: str) -> Column:
        def cell(arm: str) -> Cell:
            run: Json | None = records.long_output_summary["runs"].get(arm)
            if run is None:
                return _absent(
                    records, "l", arm, bool(records.protocol.block_l and arm in records.protocol.block_l.arms)
                )
            rate = run["rates"][name]
            return Cell(f"{rate['count']} of {rate['n']}", {"value": rate["value"]}) if rate else NOT_AVAILABLE

        return cell

    return {"Looped": column("loops"), "Passed": column("passed")}


def headline_table(records: Records) -> Table:
    protocol, panel, cell = records.protocol, primary_panel(records), primary_cell(records)
    columns: dict[str, Column] = {}
    notes = []
    if panel:
        columns |= _precision(records, panel)
        notes.append(f"Precision: panel {panel.name}, {describe_kl(panel)}.")
    if protocol.block_t:
        columns |= _speed(records, cell)
        notes += [f"Speed: {cell[1]} at {cell[0]:,} tokens, {cell[2]} at a time."] if cell else []
    if protocol.block_l:
        columns |= _long_output(records)
        notes.append("Long output: all stages.")
    table = Table("headline", "The answer", ["Arm", *columns], " ".join(notes))
    for arm in dict.fromkeys([*protocol.used_arms, *records.throughput, *records.long_output]):
        cells = [column(arm) for column in columns.values()]
        is_repeat = arm in protocol.arms and protocol.arms[arm].relaunch_of
        if any(cell is not _NOT_IN_IT for cell in cells) and not is_repeat:
            table.add(arm, *cells)
    return table
