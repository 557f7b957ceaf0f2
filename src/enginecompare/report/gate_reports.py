"""A gate's result as a table, as Markdown and as JUnit XML."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from enginecompare.base.text import printable
from enginecompare.display.markdown import markdown_table
from enginecompare.display.table import Table
from enginecompare.stats.gate import GateCheck, Status

# An inconclusive check is an error, not a skip: CI systems show a skipped test as harmless.
_JUNIT_TAGS = {"regression": "failure", "inconclusive": "error"}


def gate_table(checks: Sequence[GateCheck], status: Status, note: str) -> Table:
    table = Table(
        "gate", f"Gate: {status}", ["Candidate", "Baseline", "Measure", "Difference, 95%", "Limit", "Result"], note
    )
    for check in checks:
        result = f"{check.status}: {check.reason}" if check.reason else check.status
        table.add(check.candidate, check.baseline, check.measure, check.difference, check.limit, result)
    return table


def gate_markdown(table: Table) -> bytes:
    return f"## {table.title}\n\n{markdown_table(table)}\n".encode()


def junit_xml(checks: Sequence[GateCheck]) -> bytes:
    counts = {f"{tag}s": str(sum(check.status == status for check in checks)) for status, tag in _JUNIT_TAGS.items()}
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", {"name": "ec gate", "tests": str(len(checks)), **counts})
    for check in checks:
        case = SubElement(
            suite, "testcase", classname=printable(f"{check.candidate} against {check.baseline}"), name=check.measure
        )
        message = printable("; ".join(filter(None, [check.difference, f"limit {check.limit}", check.reason])))
        if check.status in _JUNIT_TAGS:
            SubElement(case, _JUNIT_TAGS[check.status], type=check.status, message=message)
        SubElement(case, "system-out").text = message
    indent(suites)
    return bytes(tostring(suites, "utf-8", xml_declaration=True)) + b"\n"
