"""The per-position CSV file of a panel."""

import csv
import io
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.text import decode_text
from enginecompare.base.windows import Array
from enginecompare.protocol.panels import PanelKind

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
