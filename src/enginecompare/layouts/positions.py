"""A panel's per-position CSV file, and the tails that follow from its seven-digit values."""

import csv
import io
import math
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path, PurePosixPath

import numpy as np

from enginecompare.base import figures
from enginecompare.base.errors import InputError
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import Json
from enginecompare.base.stored import Number
from enginecompare.base.text import decode_text
from enginecompare.base.windows import Array
from enginecompare.compare.bootstrap import FEWEST_BEYOND, quantile, supports_quantile
from enginecompare.display.table import Table, count, figure
from enginecompare.layouts.plans import own_label
from enginecompare.protocol.panels import PanelKind
from enginecompare.runs.artifacts import Artifact

MAX_CSV_BYTES = 1_000_000_000

CsvColumns = dict[str, list[str]]


WINDOW_COLUMNS = {
    "teacher": {"window": "window_id", "domain": "domain"},
    "reference": {"window": "window_id", "block": "block", "bucket": "bucket"},
    "pair": {"window": "window_id", "doc_type": "doc_type", "length": "length_bucket"},
}
"""For each kind of panel, the label of its windows that each column holds."""
PANEL_NAMES = {"teacher": "pa", "reference": "pb", "pair": "q2"}
_TEXT_COLUMNS = {*(name for labels in WINDOW_COLUMNS.values() for name in labels), "role"}


def kl_field(kind: PanelKind, top_k: int | None) -> str:
    """KL of another kind has another name, in JSON as in CSV, so that the two are never laid side by side."""
    return {"teacher": "kl_e{}", "reference": "kl_pb{}", "pair": "kl{}"}[kind].format(top_k) if top_k else "kl"


def kl_column(kind: PanelKind, top_k: int | None) -> str:
    return {"teacher": "kl{}", "reference": "klpb{}", "pair": "kl{}n"}[kind].format(top_k) if top_k else "kl"


def panel_name_of(cells: CsvColumns) -> str:
    return PANEL_NAMES["pair" if "doc_type" in cells else "reference" if "role" in cells else "teacher"]


def spelt(values: Array) -> list[str]:
    # One call for the whole column takes half the time of one for each cell.
    return (("%.7g " if values.dtype.kind == "f" else "%d ") * len(values) % tuple(values.tolist())).split()


def csv_bytes(cells: CsvColumns) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(cells)
    writer.writerows(zip(*cells.values(), strict=True))
    return text.getvalue().encode()


def parse_cells(data: bytes, path: Path) -> CsvColumns:
    """The columns of a per-position file, also as a spreadsheet saves one."""
    lines = decode_text(data, path).split("\n")
    start = next(
        (index for index, line in enumerate(lines[:20]) if line.lower().lstrip('" ').startswith("window")), None
    )
    if start is None:
        raise InputError(f"{path} is not a per-position file: no line starts with the column `window`.")
    separator = max(",;\t|", key=lines[start].count)
    try:
        rows = list(csv.reader(lines[start:], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}.") from error
    header = [_column_name(cell) for cell in rows[0] if cell.strip()]
    numbered = [(number, row) for number, row in enumerate(rows[1:], start + 2) if any(row) and "".join(row).strip()]
    for number, row in numbered:
        if len(row) != len(header) and (len(row) < len(header) or any(row[len(header) :])):
            raise InputError(f"{path}, line {number}: {len(row)} cells under {len(header)} columns.")
    if not numbered or len(set(header)) < len(header):
        raise InputError(f"{path} holds no rows, or a column twice.")
    cells = {name: [row[index].strip() for _, row in numbered] for index, name in enumerate(header)}
    for name in cells.keys() - _TEXT_COLUMNS:
        if separator != ",":
            cells[name] = [cell.replace(",", ".") for cell in cells[name]]
        _require_numbers(cells[name], name, [number for number, _ in numbered], path)
    return cells


def _column_name(cell: str) -> str:
    """In lower case, except for the names of arms."""
    head, underscore, rest = cell.strip().partition("_")
    return head.lower() + underscore + (rest if head.lower().startswith(("kl", "nll", "top1")) else rest.lower())


def _require_numbers(cells: list[str], name: str, lines: list[int], path: Path) -> None:
    for line, cell in zip(lines, cells, strict=True):
        try:
            if cell and not float(cell) > -1e-6:
                raise ValueError
        except ValueError:
            raise InputError(f"{path}, line {line}: {cell!r} in column {name} is not a number of 0 or more.") from None


_KL_COLUMN = re.compile(r"(kl(?:pb)?\d*n?)_(.+)")
_STUDY_BANDS = (0, 256, 1024, 2048, 8192, 32_768)
_SHORT_BANDS = (0, 16, 64, 128, 256, 512)
_QUANTILES = {"50": 0.5, "90": 0.9, "99": 0.99, "99.9": 0.999}


Tail = dict[str, Number | None]
"""`n`, `kl_mean`, percentiles such as `kl_p99`, and the shares of the worst rows."""


class Tails(Artifact):
    """The tails of KL and its course by position, from the per-position CSV."""

    format_name = "tails"

    panel: str
    kl_kind: str = ""
    input: str
    input_sha256: str
    quantiles: str
    metric: str
    selection: str
    scored: dict[str, int | Tail]
    arms: dict[str, Tail] = {}
    nll_mean: Tail = {}
    """This and the next two are of a pair panel."""
    between_engines: dict[str, Tail] = {}
    within_engine: dict[str, Tail] = {}
    by_position: list[dict[str, object]] = []

    @property
    def by_series(self) -> dict[str, Tail]:
        return self.arms or self.between_engines | self.within_engine


def _mean(values: Array) -> float | None:
    return math.fsum(values.tolist()) / len(values) if len(values) else None


def _tail(values: Array) -> Tail:
    if len(values) == 0:
        return {"n": 0}
    ordered = np.sort(values)
    total = math.fsum(ordered.tolist())
    figures: Tail = {"n": len(ordered), "kl_mean": total / len(ordered)}
    figures |= {f"kl_p{name}": quantile(ordered, q) for name, q in _QUANTILES.items()}
    figures["kl_max"] = float(ordered[-1])
    for percent in (1, 5, 10):
        largest = ordered[-max(1, math.floor(len(ordered) * (percent / 100))) :]
        figures[f"kl_share_top{percent}pct"] = math.fsum(largest.tolist()) / total if total else 0.0
    return figures


def _range(values: Array) -> Tail:
    ordered = np.sort(values)
    return {"min": int(ordered[0]), "median": quantile(ordered, 0.5), "max": int(ordered[-1])}


class _Positions:
    def __init__(self, cells: CsvColumns) -> None:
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

    def scored(self) -> dict[str, int | Tail]:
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

    def bands(self) -> list[tuple[dict[str, object], Array]]:
        if label := next((name for name in ("bucket", "length") if name in self.cells), None):
            labels = np.array(self.cells[label])
            masks = {str(value): self.chosen & (labels == value) for value in np.unique(labels)}
        else:
            rows = self.values("row", self.chosen)
            end = int(rows.max()) + 1
            edges = [edge for edge in (_STUDY_BANDS if end > 1024 else _SHORT_BANDS) if edge < end]
            masks = {f"rows {low}-{high - 1}": (rows >= low) & (rows < high) for low, high in pairwise([*edges, end])}
        bands: list[tuple[dict[str, object], Array]] = [
            ({"band": band, "positions": int(mask.sum()), "context": _range(self.values("context", mask))}, mask)
            for band, mask in masks.items()
            if mask.any()
        ]
        return sorted(bands, key=lambda band: self.values("context", band[1]).min())


def compute_tails(panel: str, file: str, data: bytes, cells: CsvColumns, exact_means: Mapping[str, float]) -> Tails:
    """`cells` are those of the file's `data`. `exact_means` holds each arm's mean KL before rounding, where known."""
    positions = _Positions(cells)
    tails = Tails(
        panel=panel,
        input=file,
        input_sha256=sha256_bytes(data),
        quantiles="type 7",
        metric=positions.kl_columns[0][1],
        selection="generated rows" if "role" in cells else "all rows",
        scored=positions.scored(),
    )
    if "doc_type" in cells:
        _add_pairs(tails, positions)
    else:
        _add_arms(tails, positions, exact_means)
    return tails


def _add_arms(tails: Tails, positions: _Positions, exact_means: Mapping[str, float]) -> None:
    chosen, values = positions.chosen, positions.values
    flag = "teacher_confident" if "teacher_confident" in positions.cells else "ref_confident"
    confident = chosen & (values(flag, np.ones_like(chosen)) == 1)

    def overall(column: str, arm: str) -> Tail:
        mean, exact = _mean(values(column, chosen)), exact_means.get(arm)
        return _tail(values(column, chosen)) | {
            "nll_mean": _mean(values(f"nll_{arm}", chosen)),
            "top1": _mean(values(f"top1_{arm}", chosen)),
            "confident_top1": _mean(values(f"top1_{arm}", confident)),
            "confident_positions": int(confident.sum()),
            "published_kl_mean": exact,
            "kl_mean_minus_published": None if mean is None or exact is None else mean - exact,
        }

    def in_band(column: str, arm: str, rows: Array) -> Tail:
        tail = _tail(values(column, rows))
        kl = {name: tail.get(name) for name in ("kl_mean", "kl_p99", "kl_p99.9")}
        return kl | {"top1": _mean(values(f"top1_{arm}", rows))}

    columns = {match[2]: match[0] for match in positions.kl_columns}
    tails.arms = {arm: overall(column, arm) for arm, column in columns.items()}
    tails.by_position = [
        band | {"arms": {arm: in_band(column, arm, rows) for arm, column in columns.items()}}
        for band, rows in positions.bands()
    ]


def _add_pairs(tails: Tails, positions: _Positions) -> None:
    arms = [name.removeprefix("nll_") for name in positions.cells if name.startswith("nll_")]
    between: dict[str, re.Match[str]] = {}
    within: dict[str, re.Match[str]] = {}
    for match in positions.kl_columns:
        # An arm's name may hold underscores too.
        splits = [(arm, match[2].removeprefix(f"{arm}_")) for arm in arms if match[2].startswith(f"{arm}_")]
        first, second = max(splits, key=lambda split: (split[1] in arms, len(split[0])))
        (between if second in arms else within)[f"KL{match[1][2:]}({first} || {second})"] = match

    def of_pairs(pairs: dict[str, re.Match[str]], rows: Array) -> dict[str, Tail]:
        return {
            key: _tail(positions.values(match[0], rows))
            | {"top1_agree": _mean(positions.values(f"top1_{match[2]}", rows))}
            for key, match in pairs.items()
        }

    def nll(rows: Array) -> Tail:
        return {arm: _mean(positions.values(f"nll_{arm}", rows)) for arm in arms}

    tails.nll_mean = nll(positions.chosen)
    tails.between_engines, tails.within_engine = of_pairs(between, positions.chosen), of_pairs(within, positions.chosen)
    tails.by_position = [{**band, "nll_mean": nll(rows), **of_pairs(between, rows)} for band, rows in positions.bands()]


def is_tails_file(content: Json) -> bool:
    return {"input_sha256", "quantiles"} <= content.keys()


def stated_tails(content: Json, path: Path) -> Tails:
    """A tails file, ours or the study's, whose `panel` and `metric` are descriptions and whose labels are its own."""
    tails = Tails.parse(content, path, needs_schema=False)
    if "provenance" not in content:
        tails.panel = PurePosixPath(tails.input).name.removesuffix("-rows.csv")
        tails.metric = "KL"
        for part in ("arms", "between_engines", "within_engine"):
            if series := getattr(tails, part):
                setattr(tails, part, {own_label(name): tail for name, tail in series.items()})
    return tails


def supported(tail: Tail) -> Tail:
    """Without the quantiles that have too few rows beyond them."""
    thin = {f"kl_p{name}" for name, q in _QUANTILES.items() if not supports_quantile(int(tail.get("n") or 0), q)}
    return {key: value for key, value in tail.items() if key not in thin}


def tails_table(tails: Tails, subject: str | None = None) -> Table:
    shown = {"Mean": "mean", "Median": "p50", "p90": "p90", "p99": "p99", "p99.9": "p99.9", "Max": "max"}
    columns = ["Of", "Rows", *shown, "Share of worst 1%"]
    subject = subject or f"Panel {tails.panel}: tails of {tails.metric}"
    table = Table(f"{tails.panel}-tails", f"{subject}, nats", columns, detail=True)
    for name, whole in tails.by_series.items():
        tail = supported(whole)
        if len(tail) < len(whole):
            table.note = f"A quantile with fewer than {FEWEST_BEYOND} rows beyond it is left out."
        cells = (figure(tail.get(f"kl_{key}"), figures.nats) for key in shown.values())
        table.add(name, count(int(tail["n"] or 0)), *cells, figure(tail.get("kl_share_top1pct"), figures.percent))
    return table
