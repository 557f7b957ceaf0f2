"""A record held against the plan. `ec status`, the summary, the gate and `ec verify` all go by this."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from enginecompare.base.text import listing
from enginecompare.engines.identity import Identity, Origin, Origins
from enginecompare.runs.run import Command


@dataclass(kw_only=True)
class Coverage:
    """The items of one record: batches, replies or windows, each by its key."""

    part: str
    arm: str
    subject: str
    """What a sentence calls the record."""
    command: Command
    """What measures it."""
    observes: bool = True
    """Whether it is measured, so that what is stale is replaced only with `--redo`."""
    items: str = "items"
    planned: Sequence[str] = ()
    missing: list[str] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    """Made with other settings or inputs than the plan has, or by another engine than the rest."""
    surplus: list[str] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)
    """What no ec can have written, such as an item that is there twice."""
    failed: int = 0
    """Requests."""
    obstacle: str = ""
    """Why the missing ones may not be measured."""
    identity: Identity | None = None
    deviates: bool = False
    """A flag chose something else than the plan, and the run says so."""
    bears_on_measures: bool = True

    def count(self, held: Sequence[str], is_fresh: Mapping[str, bool]) -> None:
        """Sort the keys that a record holds. `is_fresh` has those that the plan knows."""
        times = Counter(held)
        self.missing = [key for key in self.planned if key not in times]
        self.stale = [key for key in times if not is_fresh.get(key, True)]
        self.surplus = [key for key in times if key not in is_fresh]
        self.faults |= {key: "is there twice" for key in times if times[key] > 1}

    def hold_to_one_engine(self, engine: Origins, origins: Mapping[str, Sequence[Origin]]) -> None:
        self.identity, stale = engine.identity, set(self.stale)
        for key, observed in origins.items():
            if key not in stale and any(map(engine.objections, observed)):
                self.stale.append(key)
            if fault := next(filter(None, (engine.fault(origin, self.arm) for origin in observed)), None):
                self.faults.setdefault(key, fault)

    @property
    def unusable(self) -> set[str]:
        """Held, and to be measured again."""
        return {*self.stale, *self.faults}

    @property
    def outdated(self) -> set[str]:
        """Held, and of no use."""
        return self.unusable | set(() if self.deviates else self.surplus)

    @property
    def is_whole(self) -> bool:
        return not (self.missing or self.stale or self.surplus or self.faults)

    @property
    def can_stand(self) -> bool:
        """Whether its figures may go into a verdict."""
        return self.is_whole or not self.bears_on_measures or (self.deviates and not self.faults)

    def in_words(self) -> str:
        """How it differs from the plan."""
        if len(self.missing) == len(self.planned) and not (self.surplus or self.faults):
            return f"{self.subject} is not measured" + (f", since {self.obstacle}" if self.obstacle else "")
        lacks = f"lacks {len(self.missing)} of {len(self.planned)} {self.items} ({listing(self.missing, 2)})"
        others = {"stale": self.stale, "beyond the plan": self.surplus, "mislabelled or doubled": list(self.faults)}
        clauses = [f"{lacks}, since {self.obstacle}" if self.obstacle else lacks] if self.missing else []
        clauses += [f"has {len(keys)} {state} ({listing(keys, 2)})" for state, keys in others.items() if keys]
        return f"{self.subject} {' and '.join(clauses)}"


@dataclass(frozen=True)
class Shortfall:
    """One way in which a run is not what its protocol asks for."""

    arm: str
    text: str
    coverage: Coverage | None = None
    """None where the records are whole, and of different builds."""

    @property
    def remedy(self) -> Command:
        if (coverage := self.coverage) is None:
            return Command("run", flags=("--redo", "all"))
        if coverage.outdated:
            return coverage.command.with_flags("--redo", "stale") if coverage.observes else coverage.command
        is_gated = coverage.obstacle and coverage.command.name != "run"
        return coverage.command.with_flags("--redo", "failed") if is_gated else coverage.command


def unmeasured(part: str, arm: str, subject: str, obstacle: str = "") -> Coverage:
    """For a record whose items cannot be named."""
    return Coverage(
        part=part, arm=arm, subject=subject, command=Command("run"), planned=[""], missing=[""], obstacle=obstacle
    )


def mixed_builds(coverages: Iterable[Coverage]) -> Iterator[tuple[str, str]]:
    """Each arm whose records were made by more than one build, with the first difference in words."""
    by_arm: dict[str, list[tuple[str, Identity]]] = {}
    for coverage in coverages:
        if coverage.identity:
            by_arm.setdefault(coverage.arm, []).append((coverage.subject, coverage.identity))
    for arm, records in by_arm.items():
        for (first, earlier), (second, later) in combinations(records, 2):
            if changes := earlier.other_build(later):
                yield arm, f"{first} and {second} come from different builds: {changes[0]}"
                break
