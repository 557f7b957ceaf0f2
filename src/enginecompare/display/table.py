"""A table whose cells keep their figures beside their text, so that every output shows the same."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from enginecompare.base.figures import Spelling, with_interval
from enginecompare.base.stored import Number, Stored
from enginecompare.base.text import printable
from enginecompare.compare.decision import Outcome
from enginecompare.compare.spread import Spread
from enginecompare.runs.artifacts import Artifact


@dataclass(frozen=True)
class Cell:
    text: str
    figures: dict[str, float] = field(default_factory=dict)
    mark: Outcome | None = None


NOT_AVAILABLE = Cell("n/a")
NOT_DECLARED = Cell("-")


def figure(value: float | None, spell: Spelling, bounds: Sequence[float] | None = None) -> Cell:
    if value is None or math.isnan(value):
        return NOT_AVAILABLE
    interval = dict(zip(("low", "high"), map(float, bounds), strict=True)) if bounds else {}
    return Cell(with_interval(value, bounds, spell), {"value": float(value), **interval})


def count(value: int) -> Cell:
    return figure(value, "{:,.0f}".format)


def median_and_range(spread: Spread | None, spell: Spelling) -> Cell:
    if spread is None:
        return NOT_AVAILABLE
    text = f"{spell(spread.median)} ({spell(spread.min)}-{spell(spread.max)})"
    return Cell(text, {"value": spread.median, "min": spread.min, "max": spread.max})


@dataclass
class Table:
    id: str
    title: str
    columns: list[str]
    note: str = ""
    detail: bool = False
    """Left out of the terminal's short form."""
    rows: list[list[Cell]] = field(default_factory=list)

    def add(self, *cells: Cell | str) -> None:
        """A row. One that ends early, on a reason why it has no figures, is filled with empty cells."""
        row = [Cell(cell) if isinstance(cell, str) else cell for cell in cells]
        self.rows.append(row + [Cell("")] * (len(self.columns) - len(row)))

    def is_numeric(self, column: int) -> bool:
        return any(row[column].figures for row in self.rows)

    @property
    def says_nothing(self) -> bool:
        """Whether it lacks rows, or has only a placeholder wherever a figure was due."""
        cells = [cell for row in self.rows for cell in row]
        is_due = any(cell in (NOT_AVAILABLE, NOT_DECLARED) for cell in cells)
        return not cells or (is_due and not any(cell.figures for cell in cells))

    def stored(self) -> "StoredTable":
        rows = [[StoredCell(text=cell.text, **cell.figures) for cell in row] for row in self.rows]
        return StoredTable(id=self.id, title=self.title, columns=self.columns, rows=rows, note=self.note)

    def as_json(self) -> dict[str, object]:
        return self.stored().as_json()


class StoredCell(Stored):
    """A cell as it is shown, and the figures in it at full precision."""

    text: str
    value: Number | None = None
    low: Number | None = None
    high: Number | None = None
    min: Number | None = None
    max: Number | None = None

    def cell(self) -> Cell:
        stated = self.model_dump(exclude_unset=True, exclude={"text"})
        return Cell(self.text, {key: math.nan if value is None else value for key, value in stated.items()})


class StoredTable(Stored):
    """One table."""

    id: str
    title: str
    columns: list[str]
    rows: list[list[StoredCell]]
    note: str

    def table(self) -> Table:
        return Table(
            self.id, self.title, self.columns, self.note, rows=[[one.cell() for one in row] for row in self.rows]
        )


class TableFigures(Artifact):
    """Every table of the summary. Each is also a CSV file beside this one."""

    format_name = "tables"

    tables: list[StoredTable]


CODE_SPAN = re.compile(r"`([\w-][\w ./=-]*)`", re.ASCII)
"""A command or key that a sentence names. No character in it means anything to Markdown or HTML."""

LINE_BREAK = "·"
"""Stands between the lines of a cell, which Markdown cannot break without HTML."""

# A bracket makes a link only before another bracket or a parenthesis, so an interval needs no escape.
_MARKUP = re.compile(rf"{CODE_SPAN.pattern}|[\\`*|<>&~#]|(?<!\w)_|_(?!\w)|(?<=\])[(\[:]|!(?=\[)")


def escaped(text: str) -> str:
    return _MARKUP.sub(lambda match: match[0] if match[1] else f"\\{match[0]}", printable(" ".join(text.split())))


def markdown_row(texts: list[str]) -> str:
    return f"| {' | '.join(map(escaped, texts))} |"


def markdown_table(table: Table) -> str:
    rule = "".join("|--:" if table.is_numeric(index) else "|---" for index in range(len(table.columns))) + "|"
    lines = [markdown_row(table.columns), rule, *(markdown_row([cell.text for cell in row]) for row in table.rows)]
    return "\n".join([*lines, *(["", escaped(table.note)] if table.note else [])])
