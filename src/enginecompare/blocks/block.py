"""A block: one kind of measurement, with all that follows from it. Code outside the blocks knows only this."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from enginecompare.base.known_answer import KnownAnswer
from enginecompare.display.page import Facts
from enginecompare.drafts.drafter import Drafter
from enginecompare.engines.adapter import Engine, HostNeed
from enginecompare.inspection.inspection import Inspection
from enginecompare.prompts.building import PromptBuild
from enginecompare.protocol.model import Protocol
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Artifact, Place
from enginecompare.runs.command import Command
from enginecompare.runs.run import Run
from enginecompare.schedule.step import RunOptions, Step
from enginecompare.stats.measure import Measure

if TYPE_CHECKING:
    from enginecompare.blocks.records import Records
    from enginecompare.blocks.results import Results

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
    records: ClassVar[Sequence[Place[Artifact]]] = ()
    """The files that it reads its results from."""
    derived: ClassVar[Sequence[Place[Artifact]]] = ()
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
