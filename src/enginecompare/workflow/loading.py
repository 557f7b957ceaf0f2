"""A run's results as flat records, for notebooks."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from enginecompare.blocks.block import WindowValue
from enginecompare.blocks.registry import records_of
from enginecompare.compare.decision import Decision, Outcome
from enginecompare.display.table import Table
from enginecompare.report.summary import Summary
from enginecompare.workflow.opening import RunChoice, unchanged_run


class DecisionRow(NamedTuple):
    """Its figures are candidate minus baseline, or for speed candidate over baseline. What is not known is None."""

    baseline: str
    candidate: str
    measure: str
    outcome: Outcome
    estimate: float | None
    low: float | None
    high: float | None
    reason: str


class Figure(NamedTuple):
    """One cell of a table. `low` and `high` are its 95% interval, if it has one."""

    table: str
    row: str
    column: str
    value: float
    low: float | None
    high: float | None
    text: str


@dataclass(frozen=True)
class RunResults:
    title: str
    answer: str
    decisions: list[DecisionRow]
    figures: list[Figure]
    windows: list[WindowValue]


def _row(one: Decision) -> DecisionRow:
    estimate, low, high = map(one.figures.get, ("estimate", "low", "high"))
    return DecisionRow(one.baseline, one.candidate, one.measure.name, one.outcome, estimate, low, high, one.reason)


def _figures(table: Table) -> Iterator[Figure]:
    """A row is named by its cells before the first column of figures."""
    naming = max(1, next(filter(table.is_numeric, range(len(table.columns))), 1))
    for row in table.rows:
        name = ", ".join(cell.text.partition("\n")[0] for cell in row[:naming])
        for column, cell in zip(table.columns, row, strict=True):
            if (value := cell.figures.get("value")) is not None:
                yield Figure(
                    table.id, name, column, value, cell.figures.get("low"), cell.figures.get("high"), cell.text
                )


def load_run(path: str | Path) -> RunResults:
    """What today's ec makes of a run's records. It needs only the run's folder, and writes nothing."""
    summary = Summary.of(records := records_of(unchanged_run(RunChoice(Path(path)))))
    figures = [one for table in summary.tables for one in _figures(table)]
    windows = [one for results in records.results for part in results.parts for one in results.window_values(part)]
    windows = [one for one in windows if not records.has_void_figures(one.panel, one.arm)]
    return RunResults(summary.title, summary.screen.answer.found, list(map(_row, records.decisions)), figures, windows)
