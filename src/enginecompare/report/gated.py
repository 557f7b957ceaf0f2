"""What a gate found, and of which arms."""

from dataclasses import dataclass

from enginecompare.blocks.records import Records
from enginecompare.engines.identity import Identity
from enginecompare.stats.gate import GateCheck, Status, worst_status


@dataclass(frozen=True)
class GatedArm:
    """What an arm turned out to be. What is not known is empty."""

    name: str
    version: str
    build: str
    model: str

    @classmethod
    def of(cls, name: str, records: Records, arm: str) -> "GatedArm":
        known = [tally.identity for tally in records.tallies if tally.arm == arm and tally.identity]
        known += [launch.who for launch in records.launches_of(arm).values()]
        known += map(Identity.stated_in, records.engine_facts(arm))

        def each(*fields: str) -> str:
            """Every value of the first of these fields that has any."""
            found = (dict.fromkeys(filter(None, (getattr(one, field) for one in known))) for field in fields)
            return ", ".join(next(filter(None, found), ()))

        declared = records.protocol.arms[arm].model if arm in records.protocol.arms else None
        build = each("build") or (each("program") and f"program hash {each('program')}")
        return cls(name, each("version", "system_fingerprint"), build, each("answers_as", "model") or declared or "")


@dataclass(frozen=True)
class Gated:
    checks: list[GateCheck]
    beside: list[GateCheck]
    """Figures of two runs that are only shown, and have no part in the status."""
    arms: list[GatedArm]
    exploratory: bool
    """Whether either run is."""
    gaps: list[str]
    """How the records of the gated arms differ from the plan, also where no check rests on them."""

    @property
    def status(self) -> Status:
        return worst_status([check.status for check in self.checks])
