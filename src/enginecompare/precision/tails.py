"""Tails and positions, from the seven-digit values of a per-position file so that anyone can recompute them."""

import math
import re
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.windows import Array
from enginecompare.precision.rows_csv import Cells
from enginecompare.stats.bootstrap import quantile

_KL_COLUMN = re.compile(r"(kl(?:pb)?\d*n?)_(.+)")
_STUDY_BANDS = (0, 256, 1024, 2048, 8192, 32_768)
_SHORT_BANDS = (0, 16, 64, 128)


def _mean(values: Array) -> float | None:
    return math.fsum(values.tolist()) / len(values) if len(values) else None


def tail(values: Array) -> Json:
    if len(values) == 0:
        return {"n": 0}
    ordered = np.sort(values)
    total = math.fsum(ordered.tolist())
    figures = {"n": len(ordered), "kl_mean": total / len(ordered)}
    figures |= {
        f"kl_p{name}": quantile(ordered, q) for name, q in (("50", 0.5), ("90", 0.9), ("99", 0.99), ("99.9", 0.999))
    }
    figures["kl_max"] = float(ordered[-1])
    for percent in (1, 5, 10):
        largest = ordered[-max(1, math.floor(len(ordered) * (percent / 100))) :]
        figures[f"kl_share_top{percent}pct"] = math.fsum(largest.tolist()) / total if total else 0.0
    return figures


def _range(values: Array) -> Json:
    ordered = np.sort(values)
    return {"min": int(ordered[0]), "median": quantile(ordered, 0.5), "max": int(ordered[-1])}


class _Positions:
    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self._numbers: dict[str, Array] = {}
        self.chosen = np.char.lower(cells["role"]) == "gen" if "role" in cells else np.ones(len(cells["row"]), bool)
        self.kl_columns = [match for name in cells if (match := _KL_COLUMN.fullmatch(name))]
        if not self.kl_columns or len({match[1] for match in self.kl_columns}) > 1 or not self.chosen.any():
            raise InputError("A per-position file needs KL columns of one kind, and at least one generated row.")

    def values(self, name: str, rows: Array) -> Array:
        """A column's numbers in some rows, without its empty cells."""
        if name not in self._numbers:
            self._numbers[name] = np.array([float(cell) if cell else math.nan for cell in self.cells[name]])
        return np.asarray(self._numbers[name][rows & ~np.isnan(self._numbers[name])])

    def scored(self) -> Json:
        _, window = np.unique(self.cells["window"], return_inverse=True)
        lengths = np.zeros(window.max() + 1)
        np.maximum.at(lengths, window, self.values("context", np.ones_like(self.chosen)) + 1)
        selected = np.bincount(window[self.chosen])
        return {
            "windows": len(lengths),
            "windows_with_selected_positions": int((selected > 0).sum()),
            "tokens_per_window": _range(lengths),
            "scored_positions_per_window": _range(np.bincount(window)),
            "selected_positions_per_window": _range(selected[selected > 0]),
            "selected_positions_total": int(self.chosen.sum()),
            "context": _range(self.values("context", self.chosen)),
        }

    def bands(self) -> list[tuple[Json, Array]]:
        if label := next((name for name in ("bucket", "length") if name in self.cells), None):
            labels = np.array(self.cells[label])
            masks = {str(value): self.chosen & (labels == value) for value in np.unique(labels)}
        else:
            rows = self.values("row", self.chosen)
            end = int(rows.max()) + 1
            edges = [edge for edge in (_STUDY_BANDS if end > 1024 else (*_SHORT_BANDS, 256, 512)) if edge < end]
            masks = {f"rows {low}-{high - 1}": (rows >= low) & (rows < high) for low, high in pairwise([*edges, end])}
        bands: list[tuple[Json, Array]] = [
            ({"band": band, "positions": int(mask.sum()), "context": _range(self.values("context", mask))}, mask)
            for band, mask in masks.items()
            if mask.any()
        ]
        return sorted(bands, key=lambda band: band[0]["context"]["min"])


def compute_tails(cells: Cells, exact_means: Mapping[str, float]) -> Json:
    """`exact_means` holds each arm's mean KL before rounding, where it is known."""
    positions = _Positions(cells)
    head = {
        "quantiles": "type 7",
        "metric": positions.kl_columns[0][1],
        "selection": "generated rows" if "role" in cells else "all rows",
        "scored": positions.scored(),
    }
    return head | (_pair_tails(positions) if "doc_type" in cells else _arm_tails(positions, exact_means))


def _arm_tails(positions: _Positions, exact_means: Mapping[str, float]) -> Json:
    chosen, values = positions.chosen, positions.values
    flag = "teacher_confident" if "teacher_confident" in positions.cells else "ref_confident"
    confident = chosen & (values(flag, np.ones_like(chosen)) == 1)
    arms = {}
    for match in positions.kl_columns:
        arm, figures = match[2], tail(values(match[0], chosen))
        arms[arm] = figures | {
            "nll_mean": _mean(values(f"nll_{arm}", chosen)),
            "top1": _mean(values(f"top1_{arm}", chosen)),
            "confident_top1": _mean(values(f"top1_{arm}", confident)),
            "confident_positions": int(confident.sum()),
            "published_kl_mean": exact_means.get(arm),
            "kl_mean_minus_published": figures["kl_mean"] - exact_means[arm] if arm in exact_means else None,
        }

    def in_band(match: re.Match[str], rows: Array) -> Json:
        figures = tail(values(match[0], rows))
        return {name: figures.get(name) for name in ("kl_mean", "kl_p99", "kl_p99.9")} | {
            "top1": _mean(values(f"top1_{match[2]}", rows))
        }

    bands = [
        band | {"arms": {m[2]: in_band(m, rows) for m in positions.kl_columns}} for band, rows in positions.bands()
    ]
    return {"arms": arms, "by_position": bands}


def _pair_tails(positions: _Positions) -> Json:
    arms = [name.removeprefix("nll_") for name in positions.cells if name.startswith("nll_")]
    between: dict[str, re.Match[str]] = {}
    within: dict[str, re.Match[str]] = {}
    for match in positions.kl_columns:
        # An arm's name may hold underscores too.
        splits = [(arm, match[2].removeprefix(f"{arm}_")) for arm in arms if match[2].startswith(f"{arm}_")]
        first, second = max(splits, key=lambda split: (split[1] in arms, len(split[0])))
        (between if second in arms else within)[f"KL{match[1][2:]}({first} || {second})"] = match

    def figures(pairs: dict[str, re.Match[str]], rows: Array) -> Json:
        return {
            key: tail(positions.values(match[0], rows))
            | {"top1_agree": _mean(positions.values(f"top1_{match[2]}", rows))}
            for key, match in pairs.items()
        }

    def nll(rows: Array) -> Json:
        return {"nll_mean": {arm: _mean(positions.values(f"nll_{arm}", rows)) for arm in arms}}

    return nll(positions.chosen) | {
        "between_engines": figures(between, positions.chosen),
        "within_engine": figures(within, positions.chosen),
        "by_position": [band | nll(rows) | figures(between, rows) for band, rows in positions.bands()],
    }
