"""Faults that show in the per-row results: shifted, constant or doubled rows, and infinite divergence."""

from dataclasses import dataclass, field

import numpy as np

from enginecompare.base.text import counted, listing
from enginecompare.base.windows import Array
from enginecompare.blocks.precision.scored_panel import ScoredPanel, Series
from enginecompare.layouts.score_files import Alignment
from enginecompare.protocol.panels import TEACHER
from enginecompare.stats.groups import Columns

ALIGNMENT_MARGIN = 0.5
# One token that a side rules out would otherwise decide the alignment of a whole window.
_RULED_OUT_NLL = 30.0
# Rows that are all but certain can share an entropy by chance.
_TELLING_ENTROPY = 1e-3
_ENTROPY_ROUNDING = 1e-13
_OTHER_SIDE = {"": "ref_", "ref_": "", "a_": "b_", "b_": "a_"}


def _alignment(table: Columns, prefix: str, span: slice) -> Alignment:
    def mean_nll(offset: str) -> float | None:
        values, exact = table[f"{prefix}align_{offset}"][span], table[f"{prefix}nll"][span]
        if offset == "here" and np.array_equal(values, exact.astype(np.float32)):
            values = exact
        known = np.where(np.isinf(values), _RULED_OUT_NLL, values)[~np.isnan(values)].astype(np.float64)
        return float(known.mean()) if len(known) else None

    before, here, after = map(mean_nll, ("before", "here", "after"))
    aligned = all(
        here is not None and here + ALIGNMENT_MARGIN < other for other in (before, after) if other is not None
    )
    return Alignment(nll_offset_minus1=before, nll_offset_0=here, nll_offset_plus1=after, aligned=aligned)


@dataclass
class Faults:
    alignment: dict[str, dict[str, Alignment]] = field(default_factory=dict)
    """By window, then by the side's key."""
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def check_side(self, panel: ScoredPanel, table: Columns, label: str, prefix: str, key: str) -> None:
        doubled = _same_as_before(table, prefix) & ~_same_as_before(table, _OTHER_SIDE[prefix]) & (not panel.top_k)
        for window, span in panel.window_spans(table):
            who = f"{label}, window {window.window_id}"
            alignment = self.alignment.setdefault(window.window_id, {})[key] = _alignment(table, prefix, span)
            if not alignment.aligned:
                means = alignment.nll_offset_minus1, alignment.nll_offset_0, alignment.nll_offset_plus1
                spelt = ", ".join("none" if mean is None else f"{mean:.2f}" for mean in means)
                self.errors.append(f"{who}: the rows look shifted (mean NLL at offsets -1, 0, +1: {spelt}).")
            if rows := _rows_where(table, table[f"{prefix}constant"], span):
                self.errors.append(f"{who}: constant values in row {rows}.")
            elif rows := _rows_where(table, doubled & (table["row"] >= window.same_opening), span):
                self.errors.append(f"{who}: the values of the row before are there again in row {rows}.")
        if dropped := max(source.dropped_columns for source in panel.sources[label].values()):
            self.notes.append(f"{label}: {counted(dropped, 'column')} of padding dropped from each row.")
        if any(
            (source.dtype, source.values_tensor) == ("BF16", "logprobs") for source in panel.sources[label].values()
        ):
            self.notes.append(f"{label}: log-probs stored as BF16 are off by up to 0.03 nat, which inflates KL.")

    def check_infinite(self, panel: ScoredPanel, table: Columns, name: str) -> None:
        infinite = np.isinf(table["kl"]) | np.isinf(table.get("kl_ba", table["kl"]))
        for window, span in panel.window_spans(table):
            if rows := _rows_where(table, infinite, span):
                self.notes.append(
                    f"{name}, window {window.window_id}: KL is infinite in row {rows}, where one side rules out a"
                    " token."
                )


def arm_faults(panel: ScoredPanel, arm: str) -> Faults:
    faults, table = Faults(errors=list(panel.errors)), panel.table(arm)
    faults.check_side(panel, table, arm, "", "engine")
    if panel.kind == "teacher":
        faults.check_side(panel, table, TEACHER, "ref_", "teacher")
    faults.check_infinite(panel, table, arm)
    return faults


def noise_floors(panel: ScoredPanel, series: Series) -> dict[str, Series]:
    """For the sides A and B of a pair: the arm with its first repeat, where it has one."""
    arms = zip("AB", series, strict=True)
    return {side: Series(arm, panel.repeats[arm][0]) for side, arm in arms if panel.repeats.get(arm)}


def pair_faults(panel: ScoredPanel, series: Series) -> Faults:
    faults, table = Faults(errors=list(panel.errors)), panel.tables[series]
    faults.check_infinite(panel, table, series.name)
    faults.check_side(panel, table, series.first, "a_", "A")
    faults.check_side(panel, table, series.second, "b_", "B")
    for side, floor in noise_floors(panel, series).items():
        faults.check_side(panel, panel.tables[floor], floor.second, "b_", f"{side}2")
        faults.check_infinite(panel, panel.tables[floor], floor.name)
    return faults


def _same_as_before(table: Columns, prefix: str) -> Array:
    """Rows with the very entropy and first choice of the row before: the mark of a buffer that was not refilled."""
    entropy = table[f"{prefix}entropy"]
    same = [
        np.abs(np.diff(values)) < _ENTROPY_ROUNDING for values in (entropy, table[f"{prefix}argmax"], table["window"])
    ]
    return np.asarray(np.append(False, np.all(same, axis=0)) & (entropy > _TELLING_ENTROPY))


def _rows_where(table: Columns, flags: Array, span: slice) -> str:
    return listing(table["row"][span][flags[span]])
