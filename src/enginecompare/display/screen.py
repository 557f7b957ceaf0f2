"""Text and tables as styled lines of a fixed width."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from enginecompare.base.text import printable
from enginecompare.compare.decision import Outcome
from enginecompare.display.table import Table

WIDTH = 100
_GAP, _NARROWEST_COLUMN = "  ", 8
_STYLES: dict[Outcome | None, str] = {
    "worse": "bold red",
    "differs": "bold magenta",
    "better": "bold green",
    "not checked": "yellow",
    "undecided": "yellow",
    "within margin": "cyan",
}

Line = list[tuple[str, str]]
"""Pieces of text, each with its style."""


def wrapped(text: str, width: int = WIDTH, opening: str = "") -> list[str]:
    indent = " " * len(opening)
    return textwrap.wrap(
        printable(text), width, initial_indent=opening, subsequent_indent=indent, break_on_hyphens=False
    )


def table_lines(table: Table, width: int) -> Iterator[Line]:
    headings = [column.replace(": ", "\n", 1) for column in table.columns]
    rows = [headings, *([cell.text for cell in row] for row in table.rows)]
    widths = _widths(rows, width - len(_GAP) * (len(headings) - 1))
    yield from _row_lines(headings, ["bold"] * len(headings), widths)
    yield [(_GAP.join("─" * one for one in widths), "dim")]
    for row, texts in zip(table.rows, rows[1:], strict=True):
        yield from _row_lines(texts, ["bold", *(_STYLES.get(cell.mark, "") for cell in row[1:])], widths)


def _in_lines(text: str, width: int) -> list[str]:
    """An interval moves to the next line whole, if it has to move."""
    lines = []
    for line in text.split("\n"):
        parts = line.replace(" [", "\n[").split("\n") if len(line) > width else [line]
        lines += [piece for part in parts for piece in wrapped(part, width)]
    return lines


def _widths(rows: Sequence[Sequence[str]], room: int) -> list[int]:
    """Columns are narrowed a character at a time, wherever that adds the fewest lines."""

    def height(widths: Sequence[int]) -> int:
        return sum(max(map(len, map(_in_lines, row, widths))) for row in rows)

    columns = zip(*rows, strict=True)
    widths = [min(room, max(1, *(len(line) for text in column for line in text.split("\n")))) for column in columns]
    while sum(widths) > room and max(widths) > _NARROWEST_COLUMN:
        places = sorted((at for at, one in enumerate(widths) if one > _NARROWEST_COLUMN), key=lambda at: -widths[at])
        widths = min(([*widths[:at], widths[at] - 1, *widths[at + 1 :]] for at in places), key=height)
    return widths


def _row_lines(texts: Sequence[str], styles: Sequence[str], widths: Sequence[int]) -> Iterator[Line]:
    """Only a cell's first line has its style."""
    for number, pieces in enumerate(zip_longest(*map(_in_lines, texts, widths), fillvalue="")):
        yield [
            (piece.ljust(width) + _GAP, "" if number else style)
            for piece, width, style in zip(pieces, widths, styles, strict=True)
        ]
