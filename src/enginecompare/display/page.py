"""A page of the site and a model card, before they are rendered."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from enginecompare.display.table import Cell, Table

Facts = list[tuple[str, str]]
"""Terms, each with what there is to say about it."""


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def listed_settings(settings: Mapping[str, object]) -> str:
    return listed(f"{name} = {value}" for name, value in settings.items())


def sentences(*texts: str) -> str:
    return " ".join(f"{text.rstrip('.')}." for text in texts if text)


@dataclass(frozen=True)
class Plot:
    name: str
    alt: str
    caption: str
    svg: bytes
    height: int
    width: int

    @property
    def path(self) -> str:
        # Part of a name may come from a receipt.
        return f"plots/{re.sub(r'[^A-Za-z0-9._-]', '_', self.name)}.svg"


@dataclass
class Section:
    heading: str
    about: str = ""
    lead: list[Table] = field(default_factory=list)
    """Tables that come before the plots."""
    plots: list[Plot] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    facts: Facts = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)
    """What follows from the leading tables."""

    @property
    def is_empty(self) -> bool:
        return not (self.lead or self.plots or self.tables or self.facts or self.sentences)

    @property
    def id(self) -> str:
        # No table's id holds a colon.
        return "on:" + re.sub(r"[^\w.-]+", "-", self.heading)


@dataclass
class Page:
    name: str
    title: str
    about: str = ""
    sections: list[Section] = field(default_factory=list)
    template: str = "sections"

    def __post_init__(self) -> None:
        self.sections = [one for one in self.sections if not one.is_empty]

    @property
    def plots(self) -> list[Plot]:
        return [plot for section in self.sections for plot in section.plots]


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
    further: list[Table]
    by_arm: dict[str, dict[str, Cell]]
    """For the answer: columns of a ladder, the most telling first, with each arm's cell."""
    part: str


_FOR_STRANGERS = {"Block Q": "precision", "Block T": "speed", "Block L": "long output", "arm": "file", "Arm": "File"}


def for_strangers(text: str) -> str:
    """A sentence of a run, for a card. Its readers know files, and not ec's words."""
    words = rf"(?<![^\s(])({'|'.join(_FOR_STRANGERS)})(?=s?(?:[\s,:;')]|\.(?!\w)|$))"
    return re.sub(words, lambda found: _FOR_STRANGERS[found[0]], text).replace("an file", "a file")
