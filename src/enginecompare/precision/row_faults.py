"""Faults that show in the per-row results: shifted, constant or doubled rows, and infinite divergence."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from enginecompare.base.jsonio import Json
from enginecompare.base.text import counted, listing
from enginecompare.base.windows import Array
from enginecompare.precision.columns import Columns
from enginecompare.precision.scored_panel import ScoredPanel

ALIGNMENT_MARGIN = 0.5
# One token that a side rules out would otherwise decide the alignment of a whole window.
_RULED_OUT_NLL = 30.0
# Rows that are all but certain can share an entropy by chance.
_TELLING_ENTROPY = 1e-3
_ENTROPY_ROUNDING = 1e-13
_OTHER_SIDE = {"": "ref_", "ref_": "", "a_": "b_", "b_": "a_"}
_OFFSETS = {"before": "nll_offset_minus1", "here": "nll_offset_0", "after": "nll_offset_plus1"}


def window_spans(panel: ScoredPanel, table: Columns) -> Iterator[tuple[Json, slice]]:
    indexes, starts = np.unique(table["window"], return_index=True)
    for index, start, stop in zip(indexes, starts, [*starts[1:], len(table["window"])], strict=True):
        yield panel.windows[index], slice(start, stop)


def alignment(table: Columns, prefix: str, span: slice) -> Json:
    """Rows that are in their place predict the next token far better than its neighbours."""
    means: Json = {}
    for column, name in _OFFSETS.items():
        values = table[f"{prefix}align_{column}"][span]
        if column == "here" and np.array_equal(values, table[f"{prefix}nll"][span].astype(np.float32)):
            values = table[f"{prefix}nll"][span]
        known = np.where(np.isinf(values), _RULED_OUT_NLL, values)[~np.isnan(values)].astype(np.float64)
        means[name] = float(known.mean()) if len(known) else None
    others = [mean for name, mean in means.items() if name != _OFFSETS["here"] and mean is not None]
    return means | {"aligned": all(means[_OFFSETS["here"]] + ALIGNMENT_MARGIN < mean for mean in others)}


@dataclass
class Faults:
    alignment: dict[str, Json] = field(default_factory=dict)
    """By window, then by the side's key."""
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def check_side(self, panel: ScoredPanel, table: Columns, label: str, prefix: str, key: str) -> None:
        doubled = _same_as_before(table, prefix) & ~_same_as_before(table, _OTHER_SIDE[prefix]) & (not panel.top_k)
        for window, span in window_spans(panel, table):
            who = f"{label}, window {window['window_id']}"
            found = self.alignment.setdefault(window["window_id"], {})[key] = alignment(table, prefix, span)
            if not found["aligned"]:
                figures = ", ".join(
                    "none" if found[name] is None else f"{found[name]:.2f}" for name in _OFFSETS.values()
                )
                self.errors.append(f"{who}: the rows look shifted (mean NLL at offsets -1, 0, +1: {figures}).")
            if rows := _rows_where(table, table[f"{prefix}constant"], span):
                self.errors.append(f"{who}: constant values in row {rows}.")
            elif rows := _rows_where(table, doubled, span):
                self.errors.append(f"{who}: the values of the row before are there again in row {rows}.")
        if dropped := max(source.get("dropped_columns", 0) for source in panel.sources[label].values()):
            self.notes.append(f"{label}: {counted(dropped, 'column')} of padding dropped from each row.")
        if any(
            (source.get("dtype"), source.get("values_tensor")) == ("BF16", "logprobs")
            for source in panel.sources[label].values()
        ):
            self.notes.append(f"{label}: log-probs stored as BF16 are off by up to 0.03 nat, which inflates KL.")

    def check_infinite(self, panel: ScoredPanel, table: Columns, name: str) -> None:
        infinite = np.isinf(table["kl"]) | np.isinf(table.get("kl_ba", table["kl"]))
        for window, span in window_spans(panel, table) if infinite.any() else ():
            if rows := _rows_where(table, infinite, span):
                self.notes.append(
                    f"{name}, window {window['window_id']}: KL is infinite in row {rows}, where one side rules out a"
                    " token."
                )

    def fields(self, panel: ScoredPanel) -> Json:
        return {"errors": [*panel.errors, *self.errors], "notes": self.notes}


def _same_as_before(table: Columns, prefix: str) -> Array:
    """Rows with the very entropy and first choice of the row before: the mark of a buffer that was not refilled."""
    entropy = table[f"{prefix}entropy"]
    same = [
        np.abs(np.diff(values)) < _ENTROPY_ROUNDING for values in (entropy, table[f"{prefix}argmax"], table["window"])
    ]
    return np.asarray(np.append(False, np.all(same, axis=0)) & (entropy > _TELLING_ENTROPY))


def _rows_where(table: Columns, flags: Array, span: slice) -> str:
    return listing(table["row"][span][flags[span]])
