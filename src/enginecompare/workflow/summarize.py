"""`ec summarize` in a run."""

import os
from pathlib import Path
from urllib.parse import quote

from enginecompare.base.files import write_atomic
from enginecompare.base.jsonio import MAX_JSON_BYTES
from enginecompare.base.text import read_bytes
from enginecompare.blocks.registry import blocks_of, records_of
from enginecompare.report.exports import summary_markdown, table_csv, with_results_section
from enginecompare.report.site.pages import site_files
from enginecompare.report.summary import Summary
from enginecompare.runs import layout
from enginecompare.runs.run import Run


def summarize(run: Run) -> Summary:
    with run.step("summarize"):
        summary = Summary.of(records_of(run.folder, run.protocol))
        inputs = run.inputs(*summary.records.files)
        # Written whole every time, so that all of a summary is of one ec and one analysis.
        files = {name: run.publishable(document, inputs) for name, document in summary.documents().items()}
        files[layout.SUMMARY] = summary_markdown(summary).encode(errors="replace")
        files |= {layout.table_csv(table.id): table_csv(table) for table in summary.tables}
        files |= {f"{layout.SITE}/{name}": data for name, data in site_files(summary, run.record).items()}
        for name, data in files.items():
            write_atomic(run.folder / name, data)

        earlier = [run.folder / layout.block_summary(block.name) for block in blocks_of(run.protocol)]
        earlier += [path for folder in (layout.TABLES, layout.SITE) for path in (run.folder / folder).rglob("*")]
        for path in earlier:
            if path.is_file() and path.relative_to(run.folder).as_posix() not in files:
                path.unlink()  # of a table or a plot that is no more
    return summary


def refresh_readme(path: Path, run: Run, summary: Summary) -> None:
    text = read_bytes(path, MAX_JSON_BYTES).decode(errors="surrogateescape")
    link = quote(Path(os.path.relpath(run.folder / layout.SUMMARY, path.parent)).as_posix())
    write_atomic(path.resolve(), with_results_section(text, summary, link, path).encode(errors="surrogateescape"))
