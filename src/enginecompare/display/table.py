"""A table whose cells keep their figures beside their text, so that every output shows the same."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from enginecompare.base.figures import Spelling, with_interval
from enginecompare.base.stored import Number, Stored
from enginecompare.runs.artifacts import Artifact
from enginecompare.stats.decision import Outcome
from enginecompare.stats.spread import Spread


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
