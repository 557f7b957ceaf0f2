"""A summary as files: SUMMARY.md, a CSV for each table, and a section for a README."""

import csv
import io

from enginecompare.base.errors import InputError
from enginecompare.base.text import spreadsheet_text
from enginecompare.report.markdown import escaped, markdown_table
from enginecompare.report.summary import EXPLORATORY, Summary
from enginecompare.report.table import Table

SECTION_START, SECTION_END = "<!-- results:start -->", "<!-- results:end -->"


def table_csv(table: Table) -> bytes:
    """Each figure in a column of its own, at full precision, and then the cell as it is shown."""
    keys = [
        list(dict.fromkeys(key for row in table.rows for key in row[index].figures))
        for index in range(len(table.columns))
    ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    header = []
    for column, own in zip(table.columns, keys, strict=True):
        header += [column if key == "value" else f"{column}: {key}" for key in own] + [
            f"{column}: as shown" if own else column
        ]
    writer.writerow(map(spreadsheet_text, header))
    for row in table.rows:
        writer.writerow(
            value
            for cell, own in zip(row, keys, strict=True)
            for value in (*map(cell.figures.get, own), spreadsheet_text(cell.text))
        )
    return text.getvalue().encode(errors="replace")


def _bullets(texts: list[str]) -> str:
    return "\n".join(f"- {escaped(text)}" for text in texts)


def _answer(summary: Summary) -> list[str]:
    return [f"**{EXPLORATORY}**"] * summary.exploratory + [markdown_table(summary.headline)] * bool(
        summary.headline.rows
    )


def summary_markdown(summary: Summary) -> str:
    audit = summary.audit
    parts = [f"# {escaped(summary.title)}", *_answer(summary)]
    lists = {"Verdicts": [verdict.text for verdict in audit.verdicts], "Caveats": summary.caveats}
    parts += [f"## {title}\n\n{_bullets(texts)}" for title, texts in lists.items() if texts]
    for name, tables in summary.sections.items():
        parts += [f"## {name}", *(f"### {escaped(table.title)}\n\n{markdown_table(table)}" for table in tables)]
    lists = {
        "Further findings": [finding.text for finding in audit.findings if finding.severity == "note"],
        "Checks that could not be run": [f"{check.id}: {check.reason}." for check in audit.not_run],
    }
    parts += [f"## {title}\n\n{_bullets(texts)}" for title, texts in lists.items() if texts]
    return "\n\n".join(parts) + "\n"


def with_results_section(readme: str, summary: Summary, link: str, where: object) -> str:
    """The README with the answer between its markers, and all else as it was, line ends included."""
    before, start, rest = readme.partition(SECTION_START)
    _, end, after = rest.partition(SECTION_END)
    if not (start and end) or SECTION_START in rest:
        raise InputError(f"{where} needs one line {SECTION_START}, and after it one line {SECTION_END}.")
    section = "\n\n".join(["", *_answer(summary), f"Intervals, verdicts and caveats: [SUMMARY.md]({link}).", ""])[1:-1]
    return before + start + section.replace("\n", "\r\n" if "\r\n" in readme else "\n") + end + after
