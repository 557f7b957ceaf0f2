"""A run's summary, worked out again from its records."""

from itertools import product

from enginecompare.base.jsonio import Json
from enginecompare.base.text import listing
from enginecompare.inspection.compare import Comparer
from enginecompare.inspection.inspection import Inspection
from enginecompare.inspection.outcome import Check
from enginecompare.report.summary import FINDINGS, Summary

_LISTS_BY_ID = ("verdicts", "findings", "not_run", "tables")


def answer_lines(summary: Summary) -> list[str]:
    """The verdicts and the answer, or the headline where the analysis had no answer, as plain text."""
    if summary.screen:
        return [*(f"- {verdict.text}" for verdict in summary.audit.verdicts), "", *summary.screen.plain_lines()]
    table = summary.headline
    rows = [table.columns, *([cell.text for cell in row] for row in table.rows)] if table.rows else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    sentences = [verdict.text for verdict in summary.audit.verdicts] + [
        f"Caveat: {text}" for text in summary.audit.texts("caveat")
    ]
    return [*lines, *filter(None, [table.note]), *(f"- {text}" for text in sentences)]


def check_summary(check: Check, inspection: Inspection, summary: Summary) -> None:
    records = summary.records
    then = inspection.record(FINDINGS).provenance.hashes
    now = {name: inspection.folder.hashes[name] for name in records.files}
    if newer := [name for name in then | now if then.get(name) != now.get(name)]:
        check.fail(f"The summary is older than its records ({listing(newer)})")
        inspection.result.needs_summary = True
        return
    for name, document in summary.documents().items():
        inspection.compare(check, name, document, _align)
    check.count(len(summary.audit.verdicts), "verdict")
    check.count(len(summary.audit.findings), "finding")
    check.count(len(summary.tables), "table")


def _align(stored: Json, computed: Json, comparer: Comparer) -> None:
    """Entries are matched by id, and columns that an earlier ec did not write are left out."""
    for document, key in product((stored, computed), _LISTS_BY_ID):
        if key in document:
            entries = document[key]
            document[key] = {entry["id"]: entry for entry in entries}
            if len(document[key]) != len(entries):
                raise ValueError("an id is there twice")
    if "tables" in computed and not comparer.complete:
        _drop_new_columns(stored["tables"], computed["tables"], comparer)


def _drop_new_columns(stored: Json, computed: Json, comparer: Comparer) -> None:
    for table_id in stored.keys() & computed.keys():
        old, table = stored[table_id]["columns"], computed[table_id]
        if set(old) < set(table["columns"]):
            comparer.excused.append(f"columns of table {table_id}")
            places = [table["columns"].index(column) for column in old]
            table |= {"columns": old, "rows": [[row[place] for place in places] for row in table["rows"]]}
