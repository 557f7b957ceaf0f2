"""Decisions as a gate shows them: a status for CI, tables, Markdown and JUnit XML."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from enginecompare.base.text import printable
from enginecompare.blocks.records import Records
from enginecompare.compare.decision import LOSSES, PASSES, Decision, Outcome
from enginecompare.display.table import Table, markdown_table
from enginecompare.engines.identity import Identity
from enginecompare.report.answer import EXPLORATORY

Status = Literal["pass", "regression", "inconclusive"]
"""What CI makes of a decision."""
_LEVEL = "Brackets hold 95% intervals; that of a planned look is wider, so as to hold at 95% over all looks."
_SKIPPED = "What is undecided or not checked is skipped: it does not fail the gate, and it has not passed."
_COUNTS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def gate_status(outcome: Outcome) -> Status:
    return "pass" if outcome in PASSES else "regression" if outcome in LOSSES else "inconclusive"


@dataclass(frozen=True)
class GateCheck:
    decision: Decision
    baseline_value: str = ""
    candidate_value: str = ""
    """Each arm's own figure, with its unit."""

    @property
    def status(self) -> Status:
        return gate_status(self.decision.outcome)

    @property
    def limit(self) -> str:
        measure = self.decision.measure
        return measure.spell(measure.harm * measure.margin) if measure.tolerance else ""

    @property
    def result(self) -> str:
        return f"{self.decision.outcome}: {self.decision.reason}"

    def as_json(self) -> dict[str, object]:
        decision, measure = self.decision, self.decision.measure
        limit = {"limit": measure.shown(measure.harm * measure.margin)} if decision.difference else {}
        return decision.as_json() | {
            "status": self.status,
            "difference": decision.change,
            "limit": self.limit,
            "figures": decision.figures | limit,
            "baseline_value": self.baseline_value,
            "candidate_value": self.candidate_value,
        }


@dataclass(frozen=True)
class GatedArm:
    """What an arm turned out to be. What is not known is empty."""

    name: str
    version: str
    build: str
    model: str

    @classmethod
    def of(cls, name: str, records: Records, arm: str) -> "GatedArm":
        known = [coverage.identity for coverage in records.coverages if coverage.arm == arm and coverage.identity]
        known += [launch.identity for launch in records.launches_of(arm).values()]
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
    amended: list[str]
    """What was changed in the protocol after measuring had begun, if anything."""

    @property
    def status(self) -> Status:
        statuses = {check.status for check in self.checks}
        return "regression" if "regression" in statuses else "pass" if statuses == {"pass"} else "inconclusive"


def _checks_table(gated: Gated, skips_inconclusive: bool) -> Table:
    remarks = []
    if gated.exploratory:
        remarks.append(EXPLORATORY)
    elif gated.gaps:
        remarks.append(f"Not as planned: {'; '.join(gated.gaps)}.")
    remarks += gated.amended
    if any("low" in check.decision.figures for check in gated.checks):
        remarks.append(_LEVEL)
    if skips_inconclusive and gated.status == "inconclusive":
        remarks.append(_SKIPPED)
    columns = ["Candidate", "Baseline", "Measure", "Difference", "Limit", "Result"]
    table = Table("gate", f"Gate: {gated.status}", columns, " ".join(remarks))
    for check in gated.checks:
        one = check.decision
        table.add(one.candidate, one.baseline, one.measure.name, one.change, check.limit, check.result)
    return table


def _figures_table(gated: Gated) -> Table:
    columns = ["Measure", "Baseline", "Its figure", "Candidate", "Its figure"]
    table = Table("gate-figures", "Each arm's own figures", columns)
    for check in (*gated.checks, *gated.beside):
        if check.baseline_value or check.candidate_value:
            one = check.decision
            table.add(one.measure.name, one.baseline, check.baseline_value, one.candidate, check.candidate_value)
    if gated.beside:
        measures = ", ".join(dict.fromkeys(check.decision.measure.name for check in gated.beside))
        table.note = f"Not gated ({measures}): {'; '.join(dict.fromkeys(one.decision.reason for one in gated.beside))}."
    return table


def _arms_table(gated: Gated) -> Table:
    table = Table("gate-arms", "What was measured", ["Arm", "Version", "Build", "Model"])
    for arm in gated.arms:
        table.add(arm.name, *(fact or "unknown" for fact in (arm.version, arm.build, arm.model)))
    return table


def gate_tables(gated: Gated, *, skips_inconclusive: bool) -> list[Table]:
    tables = _checks_table(gated, skips_inconclusive), _figures_table(gated), _arms_table(gated)
    return [table for table in tables if table.rows or table.note]


def gate_markdown(tables: Sequence[Table]) -> bytes:
    marks = ["##", *["###"] * (len(tables) - 1)]
    sections = (f"{mark} {one.title}\n\n{markdown_table(one)}\n" for mark, one in zip(marks, tables, strict=True))
    return "\n".join(sections).encode(errors="replace")


def junit_xml(gated: Gated, *, skips_inconclusive: bool) -> bytes:
    # Unless asked, an inconclusive check is an error: CI systems show a skipped test as harmless.
    tags = {"regression": "failure", "inconclusive": "skipped" if skips_inconclusive else "error"}
    cases: list[tuple[GateCheck, str | None]] = [(check, tags.get(check.status)) for check in gated.checks]
    cases += [(check, "skipped") for check in gated.beside]
    counts = {name: str(sum(tag == own for _, own in cases)) for tag, name in _COUNTS.items()}
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", {"name": "ec gate", "tests": str(len(cases)), **counts})
    for check, tag in cases:
        one = check.decision
        case = SubElement(
            suite, "testcase", classname=printable(f"{one.candidate} against {one.baseline}"), name=one.measure.name
        )
        message = printable("; ".join(filter(None, [one.change, check.limit and f"limit {check.limit}", check.result])))
        if tag == "skipped":
            SubElement(case, tag, message=message)
        elif tag:
            SubElement(case, tag, type=check.status, message=message)
        SubElement(case, "system-out").text = message
    indent(suites)
    return bytes(tostring(suites, "utf-8", xml_declaration=True)) + b"\n"
