"""The per-position CSV file of a panel."""

import csv
import io
from pathlib import Path

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.text import decode_text, spreadsheet_text
from enginecompare.base.windows import Array
from enginecompare.precision.scored_panel import ScoredPanel

MAX_CSV_BYTES = 1_000_000_000

Cells = dict[str, list[str]]

_LABELS = {
    "teacher": {"window": "window_id", "domain": "domain"},
    "reference": {"window": "window_id", "block": "block", "bucket": "bucket"},
    "pair": {"window": "window_id", "doc_type": "doc_type", "length": "length_bucket"},
}
_TEXT_COLUMNS = {*(name for labels in _LABELS.values() for name in labels), "role"}


def _spelt(values: Array) -> list[str]:
    # One call for the whole column takes half the time of one for each cell.
    return (("%.7g " if values.dtype.kind == "f" else "%d ") * len(values) % tuple(values.tolist())).split()


def csv_cells(panel: ScoredPanel) -> Cells:
    first = max(panel.tables.values(), key=lambda table: len(table["row"]))
    cells: Cells = {}
    for name, label in _LABELS[panel.kind].items():
        texts = [spreadsheet_text(str(window[label])) for window in panel.windows]
        cells[name] = [texts[index] for index in first["window"].tolist()]
    if panel.kind == "reference":
        cells["role"] = np.where(first["generated"], "gen", "ctx").tolist()
    cells |= {"row": _spelt(first["row"]), "context": _spelt(first["row"] + 1)}
    if panel.kind != "pair":
        side = "teacher" if panel.kind == "teacher" else "ref"
        cells |= {f"{side}_nll": _spelt(first["ref_nll"]), f"{side}_confident": _spelt(first["confident"])}
        for arm in panel.arms:
            names = {"kl": panel.kl_column, "nll": "nll", "top1": "top1"}
            cells |= {f"{name}_{arm}": _spelt(panel.table(arm)[column]) for column, name in names.items()}
        return cells

    for pair in panel.pairs:
        table = next(table for series, table in panel.tables.items() if series == pair)
        cells |= {f"nll_{arm}": _spelt(table[f"{side}_nll"]) for side, arm in zip("ab", pair, strict=True)}
    for series, table in panel.tables.items():
        for column, name in (("kl", panel.kl_column), ("top1", "top1")):
            spread = np.full(len(first["row"]), "", object)  # a repeat may cover only some windows
            spread[np.isin(first["window"], table["window"])] = _spelt(table[column])
            cells[f"{name}_{series.first}_{series.second}"] = spread.tolist()
    return cells


def csv_bytes(cells: Cells) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(cells)
    writer.writerows(zip(*cells.values(), strict=True))
    return text.getvalue().encode()


def parse_cells(data: bytes, path: Path) -> Cells:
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
