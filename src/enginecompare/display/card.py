"""A model card: one table, what follows from it and one plot, to be pasted beside the files that were measured."""

from collections.abc import Callable
from dataclasses import dataclass

from enginecompare.display.page import Facts, Plot
from enginecompare.display.table import Table

CARD_TABLE = "card"
"""The id of its table."""


@dataclass(frozen=True)
class Card:
    table: Table
    conclusions: list[str]
    facts: Facts
    """What was measured, on what, and with which build."""
    draw: Callable[[], Plot | None]
    """Called only for the pages, since matplotlib is slow to load."""
