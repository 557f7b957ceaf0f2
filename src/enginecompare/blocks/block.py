"""A block: one kind of measurement, and what it makes of a run's records. Code outside the blocks knows only this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from typing_extensions import Self

from enginecompare.base.jsonio import Json
from enginecompare.base.known_answer import KnownAnswer
from enginecompare.changes.change import Change, EnginePath
from enginecompare.compare.finding import Findings
from enginecompare.compare.ladder import Ladder
from enginecompare.compare.measure import Measure, Side
from enginecompare.compare.spread import Spread
from enginecompare.display.exhibits import Choice, Exhibits
from enginecompare.display.page import Card, Facts, Page, Section
from enginecompare.display.table import Cell, Table
from enginecompare.drafts.drafter import Drafter
from enginecompare.engines.adapter import Engine, HostNeed
from enginecompare.inspection.inspection import Inspection
from enginecompare.prompts.prompt_set import PromptBuild
from enginecompare.protocol.model import Pair, Protocol
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Artifact, RecordPath
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.coverage import Coverage
from enginecompare.schedule.step import RunOptions, Step

if TYPE_CHECKING:
    from enginecompare.blocks.records import Records


Unable = Mapping[str, Mapping[str, str]]
"""By panel or block, and then by arm: why the arm cannot do it."""


@dataclass(frozen=True)
class Outline:
    """A block's share of `ec run --dry-run`."""

    commands: Sequence[Command] = ()
    details: Mapping[str, Sequence[object]] = field(default_factory=dict)
    """For `--json`. Lists of one name are joined over the blocks."""


class Block(ABC):
    """It holds no state. In a protocol that does not declare it, it has no parts, steps or measures."""

    name: ClassVar[str]
    """Also its folder in a run."""
    title: ClassVar[str]
    records: ClassVar[Sequence[RecordPath[Artifact]]] = ()
    """The files that it reads its results from."""
    derived: ClassVar[Sequence[RecordPath[Artifact]]] = ()
    """Its other JSON files, which follow from those or from the protocol."""
    bulk_data: ClassVar[Mapping[str, str]] = {}
    """Its folders in the data folder, each with what can no longer be done without it."""
    drafter: ClassVar[Drafter | None] = None
    """How `ec init` writes it into a protocol."""

    @property
    def letter(self) -> str:
        """The block that a user knows it by."""
        return self.name

    def parts(self, protocol: Protocol) -> list[str]:
        return [self.name] if self.name in protocol.parts else []

    @abstractmethod
    def measures(self, protocol: Protocol) -> list[Measure]: ...

    @abstractmethod
    def steps(self, run: Run, options: RunOptions) -> list[Step]:
        """In the order in which they run. It is asked only once the prompts are built, and if it has parts."""

    @abstractmethod
    def read(self, records: "Records") -> "Results": ...

    def cannot(self, run: Run, part: str, engine: Engine) -> str | None:
        """Why an arm of a part cannot be measured in it, if it cannot."""
        return None

    def host_needs(self, run: Run, has_prompts: bool) -> Iterable[HostNeed]:
        """For `ec doctor`. Without `has_prompts`, some sources or the prompts are not there yet."""
        return ()

    def prompt_settings(self, protocol: Protocol) -> object:
        """What its prompts depend on in its own part of the protocol, as JSON."""
        return None

    def build_prompts(self, build: PromptBuild) -> None:  # noqa: B027
        """Add its prompts to the set."""

    def outline(self, run: Run, unable: Unable) -> Outline:
        """Its steps, as far as they are known before anything is fetched."""
        parts = self.parts(run.protocol)
        arms = [arm for part in parts for arm in run.protocol.parts[part].arms if arm not in unable[part]]
        return Outline([Command("run", remark=f"{self.title}: {arm}") for arm in arms])

    def files(self, run: Run) -> list[str]:
        """What `ec run --redo all` takes out of a run: all that it holds of the protocol's arms."""
        names = {place.path(arm) for place in (*self.records, *self.derived) for arm in run.protocol.arms}
        return sorted(filter(run.has, names))

    def caches(self, run: Run) -> dict[str, tuple[list[Path], str]]:
        """For `ec prune`, by kind: its folders that runs share, and what is lost with them."""
        return {}

    def load_ahead(self, protocol: Protocol) -> None:  # noqa: B027
        """Load what its steps and pages will need. A new run calls this in a thread, while it waits for its sources."""

    def prepare(self, run: Run, options: RunOptions) -> None:  # noqa: B027
        """Called by `ec run` before it asks for the steps."""

    def method(self, protocol: Protocol) -> dict[str, Facts]:
        """What the site's method page says of it, by heading."""
        return {}

    def require_small(self, inspection: Inspection) -> None:  # noqa: B027
        """Refuse a stranger's records if reading them would take too much."""

    def is_derived(self, name: str) -> bool:
        """Whether a file of this name may stand in a run only if it follows from the records."""
        return name == layout.block_summary(self.name)

    def is_binary(self, name: str) -> bool:
        """Whether a file of this name is exempt from the rule that a run holds only text. Asked of built-in blocks."""
        return False

    def known_answers(self) -> dict[str, Iterable[KnownAnswer]]:
        """For `ec selfcheck`, by group."""
        return {}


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


class SampleSize(NamedTuple):
    """The windows of a panel."""

    scored: int
    planned: int
    is_whole: bool
    """Whether the planned ones are all that the text has."""


class Exercise(NamedTuple):
    """What a panel has put an arm through."""

    part: str
    paths: Sequence[EnginePath]
    tokens: int
    """Its longest sequence."""


class WindowValue(NamedTuple):
    """An arm's means over one window of a panel, or over its greedy reply to one prompt. A loss is in nats."""

    panel: str
    arm: str
    window: str
    document: str
    kind: str
    """Of text."""
    tokens: int
    """Those that were scored."""
    kl: float | None = None
    nll: float | None = None
    top1: float | None = None
    regret: float | None = None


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
    def coverages(self) -> Iterator[Coverage]:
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

    def exercised(self, arm: str) -> list[Exercise]:
        return []

    def drafted(self, arm: str) -> bool | None:
        """Whether the arm proposed drafts. None if nothing here could have shown that."""
        return None

    def changes(self, pair: Pair) -> list[Change]:
        """Those that only its measuring has shown."""
        return []

    def ranked(self) -> list[Pair]:
        """The teacher with each arm, if they make a ladder."""
        return []

    def headline(self) -> Headline:
        return Headline()

    def texts(self) -> dict[str, str]:
        """For each panel whose sources do not say what its text is, what does."""
        return {}

    def samples(self) -> dict[str, SampleSize]:
        """Of each panel that could score more of its text."""
        return {}

    def window_values(self, part: str) -> list[WindowValue]:
        return []

    def amount(self) -> str:
        """How much it has measured of an arm, in a few words."""
        return ""

    def ladder(self) -> Ladder | None:
        """Its arms, if they are files of different sizes that the protocol does not hold against each other."""
        return None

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
