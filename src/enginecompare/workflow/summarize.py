"""`ec summarize` in a run."""

import os
from pathlib import Path
from urllib.parse import quote

from enginecompare.base.files import write_atomic
from enginecompare.base.jsonio import MAX_JSON_BYTES
from enginecompare.base.text import read_bytes
from enginecompare.blocks.registry import records_of
from enginecompare.report.exports import page_files, table_csv, with_results_section
from enginecompare.report.summary import Summary
from enginecompare.runs import layout
from enginecompare.runs.afresh import end_redo
from enginecompare.runs.run import Run


def summarize(run: Run) -> tuple[Summary, dict[str, bytes]]:
    """The summary, and its pages as they were written."""
    with run.step("summarize"):
        summary = Summary.of(records_of(run))
        inputs = run.inputs(*summary.records.files)
        # Written whole every time, so that all of a summary is of one ec and one analysis.
        files = {name: run.publishable(document, inputs) for name, document in summary.documents().items()}
        files |= {layout.table_csv(table.id): table_csv(table) for table in summary.tables}
        files |= (pages := page_files(summary))
        for name, data in files.items():
            write_atomic(run.folder / name, data)

        for name in layout.summary_files(run.folder):
            if name not in files:
                (run.folder / name).unlink()  # of a table or a plot that is no more
    if not summary.records.gaps:
        end_redo(run)
    return summary, pages


def refresh_readme(path: Path, run: Run, summary: Summary) -> None:
    text = read_bytes(path, MAX_JSON_BYTES).decode(errors="surrogateescape")
    link = quote(Path(os.path.relpath(run.folder / layout.SUMMARY, path.parent)).as_posix())
    write_atomic(path.resolve(), with_results_section(text, summary, link, path).encode(errors="surrogateescape"))
