"""What a block has read of one run. Everything here is a pure function of the run's records."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from typing_extensions import Self

from enginecompare.base.jsonio import Json
from enginecompare.blocks.block import Block
from enginecompare.display.card import Card
from enginecompare.display.exhibits import Choice, Exhibits
from enginecompare.display.page import Facts, Page, Section
from enginecompare.display.table import Cell, Table
from enginecompare.inspection.inspection import Inspection
from enginecompare.runs.artifacts import Artifact
from enginecompare.runs.run import Run
from enginecompare.schedule.tally import Tally
from enginecompare.stats.finding import Findings
from enginecompare.stats.measure import Side
from enginecompare.stats.spread import Spread

if TYPE_CHECKING:
    from enginecompare.blocks.records import Records


@dataclass(frozen=True)
class Headline:
    """A block's share of the answer."""

    columns: Mapping[str, Callable[[str], Cell]] = field(default_factory=dict)
    """Each gives an arm's cell."""
    note: str = ""
    part: str = ""
    """The panel or block that the figures are of."""


@dataclass(frozen=True)
class Divergences:
    """Mean KL by arm, for the plot of precision against speed."""

    means: Mapping[str, float]
    teacher: str | None
    scope: str


@dataclass(frozen=True)
class DecodeRates:
    """Decode rates by arm, for the same plot."""

    rates: Mapping[str, Spread]
    scope: str


class Results(ABC):
    def __init__(self, block: Block, records: "Records") -> None:
        self.block, self.records, self.protocol = block, records, records.protocol
        self.parts = block.parts(records.protocol)

    @property
    def topic(self) -> str:
        """What the answer says that an arm is better or worse in."""
        return self.block.title.lower()

    @abstractmethod
    def has(self, part: str, arm: str) -> bool:
        """Whether anything of this arm has been measured there."""

    def labels(self) -> list[str]:
        """What it has measured, where that can be other than the protocol's arms."""
        return []

    @abstractmethod
    def tallies(self) -> Iterator[Tally]:
        """Its records, held against the plan."""

    def unlike(self, part: str, arm: str, other: Side[Self]) -> str | None:
        """Why this arm's results and another's may not be compared, if they may not."""
        return None

    def findings(self) -> Findings:
        """How far the records support their figures, and what those do not speak for."""
        return iter(())

    def engine_facts(self, arm: str) -> list[Json]:
        """What the arm's adapter said of itself, beside what the launch records hold."""
        return []

    def headline(self) -> Headline:
        return Headline()

    def amount(self) -> str:
        """How much it has measured of an arm, in a few words."""
        return ""

    def card(self) -> Card | None:
        """Its results as a model card, if they make one."""
        return None

    def divergences(self) -> Divergences | None:
        return None

    def decode_rates(self) -> DecodeRates | None:
        return None

    def tables(self) -> list[Table]:
        return []

    def totals(self) -> Mapping[str, object]:
        """What the JSON output of a summary holds beside its tables."""
        return {}

    def documents(self) -> Mapping[str, Artifact]:
        """What the summary writes for it beside the tables, at `layout.block_summary`."""
        return {}

    def page(self, tables: list[Table]) -> Page:
        """Its page of the site, which shows each of its tables."""
        plots = [plot for part in self.parts for plot in self.records.difference_plots(part)]
        return Page(self.block.name, self.block.title, sections=[Section("Results", plots=plots, tables=tables)])

    def method(self) -> dict[str, Facts]:
        return self.block.method(self.protocol)

    def exhibits(self, run: Run, choice: Choice) -> Exhibits:
        """For `ec show`: examples from the bulk data, which `run` places on this machine."""
        return Exhibits()

    def check(self, inspection: Inspection) -> None:  # noqa: B027
        """Recompute what it derives outside the summary, and follow its links to the prompts and the protocol."""

    def left_to_deep(self) -> str | None:
        """What only `check_deeply` checks."""
        return None

    def check_deeply(self, inspection: Inspection, run: Run) -> None:  # noqa: B027
        """Derive its records again from the bulk data, where this machine has it."""
