"""A gate's result as tables, as Markdown and as JUnit XML."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from enginecompare.base.text import printable
from enginecompare.display.markdown import markdown_table
from enginecompare.display.table import Table
from enginecompare.report.answer.screen import EXPLORATORY
from enginecompare.report.gated import Gated
from enginecompare.stats.gate import GateCheck

_LEVEL = "Brackets hold 95% intervals; that of a planned look is wider, so as to hold at 95% over all looks."
_SKIPPED = "An inconclusive check is skipped: it does not fail the gate, and it has not passed."
_COUNTS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def _checks_table(gated: Gated, skips_inconclusive: bool) -> Table:
    remarks = []
    if gated.exploratory:
        remarks.append(EXPLORATORY)
    elif gated.gaps:
        remarks.append(f"Not as planned: {'; '.join(gated.gaps)}.")
    if any("low" in check.figures for check in gated.checks):
        remarks.append(_LEVEL)
    if skips_inconclusive and gated.status == "inconclusive":
        remarks.append(_SKIPPED)
    columns = ["Candidate", "Baseline", "Measure", "Difference", "Limit", "Result"]
    table = Table("gate", f"Gate: {gated.status}", columns, " ".join(remarks))
    for check in gated.checks:
        result = f"{check.status}: {check.reason}" if check.reason else check.status
        table.add(check.candidate, check.baseline, check.measure, check.difference, check.limit, result)
    return table


def _figures_table(gated: Gated) -> Table:
    columns = ["Measure", "Baseline", "Its figure", "Candidate", "Its figure"]
    table = Table("gate-figures", "Each arm's own figures", columns)
    for check in (*gated.checks, *gated.beside):
        if check.baseline_value or check.candidate_value:
            table.add(check.measure, check.baseline, check.baseline_value, check.candidate, check.candidate_value)
    if gated.beside:
        measures = ", ".join(dict.fromkeys(check.measure for check in gated.beside))
        table.note = f"Not gated ({measures}): {'; '.join(dict.fromkeys(one.reason for one in gated.beside))}."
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
        case = SubElement(
            suite, "testcase", classname=printable(f"{check.candidate} against {check.baseline}"), name=check.measure
        )
        message = printable("; ".join(filter(None, [check.difference, f"limit {check.limit}", check.reason])))
        if tag == "skipped":
            SubElement(case, tag, message=message)
        elif tag:
            SubElement(case, tag, type=check.status, message=message)
        SubElement(case, "system-out").text = message
    indent(suites)
    return bytes(tostring(suites, "utf-8", xml_declaration=True)) + b"\n"
