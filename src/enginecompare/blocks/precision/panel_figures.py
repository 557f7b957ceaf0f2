"""What follows from a scored panel and is needed both by its result files and by the summary."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

import numpy as np

from enginecompare.base.text import spreadsheet_text
from enginecompare.blocks.precision.clusters import primary_rows
from enginecompare.blocks.precision.fidelity import FidelityVerdicts
from enginecompare.blocks.precision.records import positions_file
from enginecompare.blocks.precision.row_faults import Faults, arm_faults, pair_faults
from enginecompare.blocks.precision.scored_panel import ScoredPanel, Series
from enginecompare.layouts.positions_csv import WINDOW_COLUMNS, CsvColumns, csv_bytes, kl_column, spelt
from enginecompare.layouts.tails import Tails, compute_tails
from enginecompare.protocol.model import Pair, Protocol


@dataclass
class PanelFigures:
    panel: ScoredPanel
    protocol: Protocol | None = None
    """With one, tables show the estimates and intervals that its verdicts rest on; without, the result files'."""

    def unit(self, pair: Pair = ("", "")) -> str | None:
        """What is independent for this pair of arms, or else in the panel. None for the result files' figures."""
        return self.panel.independent(self.protocol.unit_of(self.panel.name, pair)) if self.protocol else None

    @cached_property
    def against_one(self) -> ScoredPanel:
        """The panel, or in a pair panel what its first baseline sees of the others."""
        return self.panel.seen_from(self.panel.pairs[0][0]) if self.panel.kind == "pair" else self.panel

    @cached_property
    def faults(self) -> dict[Series, Faults]:
        panel = self.panel
        if panel.kind == "pair":
            return {Series(*pair): pair_faults(panel, Series(*pair)) for pair in panel.pairs}
        return {series: arm_faults(panel, series.second) for series in panel.tables}

    @property
    def errors(self) -> list[str]:
        """Faults that make the results doubtful."""
        return list(dict.fromkeys(error for faults in self.faults.values() for error in faults.errors))

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for faults in self.faults.values() for note in faults.notes))

    @cached_property
    def fidelity(self) -> FidelityVerdicts:
        return FidelityVerdicts.of(self.panel)

    @cached_property
    def positions(self) -> tuple[bytes, Tails | None]:
        """The per-position CSV, and the tails of its seven-digit values unless it has only context rows or floors."""
        panel, cells = self.panel, _csv_columns(self.panel)
        data = csv_bytes(cells)
        if not primary_rows(panel.fullest_table).any() or (panel.kind == "pair" and not panel.pairs):
            return data, None
        tables = {} if panel.kind == "pair" else {arm: panel.table(arm) for arm in panel.arms}
        means = {arm: float(np.mean(table["kl"][primary_rows(table)])) for arm, table in tables.items()}
        tails = compute_tails(panel.name, PurePosixPath(positions_file(panel.name)).name, data, cells, means)
        tails.kl_kind = panel.kl_kind
        return data, tails


def _csv_columns(panel: ScoredPanel) -> CsvColumns:
    first, kl = panel.fullest_table, kl_column(panel.kind, panel.top_k)
    cells: CsvColumns = {}
    for name, label in WINDOW_COLUMNS[panel.kind].items():
        texts = [spreadsheet_text(str(getattr(window, label))) for window in panel.windows]
        cells[name] = [texts[index] for index in first["window"].tolist()]
    if panel.kind == "reference":
        cells["role"] = np.where(first["generated"], "gen", "ctx").tolist()
    cells |= {"row": spelt(first["row"]), "context": spelt(first["row"] + 1)}
    if panel.kind != "pair":
        side = "teacher" if panel.kind == "teacher" else "ref"
        cells |= {f"{side}_nll": spelt(first["ref_nll"]), f"{side}_confident": spelt(first["confident"])}
        for arm in panel.arms:
            names = {"kl": kl, "nll": "nll", "top1": "top1"}
            cells |= {f"{name}_{arm}": spelt(panel.table(arm)[column]) for column, name in names.items()}
        return cells

    for pair in panel.pairs:
        table = panel.tables[Series(*pair)]
        cells |= {f"nll_{arm}": spelt(table[f"{side}_nll"]) for side, arm in zip("ab", pair, strict=True)}
    for series, table in panel.tables.items():
        for column, name in (("kl", kl), ("top1", "top1")):
            spread = np.full(len(first["row"]), "", object)  # a repeat may cover only some windows
            spread[np.isin(first["window"], table["window"])] = spelt(table[column])
            cells[f"{name}_{series.first}_{series.second}"] = spread.tolist()
    return cells
