"""`ec summarize` in a run."""

import os
from pathlib import Path
from urllib.parse import quote

from enginecompare.audit.records import Records
from enginecompare.base.files import write_atomic
from enginecompare.base.jsonio import MAX_JSON_BYTES
from enginecompare.base.text import read_bytes
from enginecompare.report.exports import summary_markdown, table_csv, with_results_section
from enginecompare.report.site.pages import site_files
from enginecompare.report.summary import Summary, build_summary, derived_documents
from enginecompare.runs import layout
from enginecompare.runs.run import Run


def summarize(run: Run) -> Summary:
    with run.step("summarize"):
        records = Records(run.folder, run.protocol)
        summary, inputs = build_summary(records), run.inputs(*records.files)
        rendered = {layout.SUMMARY: summary_markdown(summary).encode(errors="replace")}
        rendered |= {layout.table_csv(table.id): table_csv(table) for table in summary.tables}
        rendered |= {f"{layout.SITE}/{name}": data for name, data in site_files(summary, records, run.record).items()}
        documents = derived_documents(summary, records)
        for name, (schema, content) in documents.items():
            run.write(name, schema, content, inputs)
        for name, data in rendered.items():
            write_atomic(run.folder / name, data)
        earlier = [run.folder / name for name in (layout.THROUGHPUT_SUMMARY, layout.LONG_OUTPUT_SUMMARY)]
        for path in [
            *earlier,
            *(path for folder in (layout.TABLES, layout.SITE) for path in (run.folder / folder).rglob("*")),
        ]:
            if path.is_file() and path.relative_to(run.folder).as_posix() not in rendered | documents:
                path.unlink()  # of a table or a plot that is no more
    return summary


def refresh_readme(path: Path, run: Run, summary: Summary) -> None:
    text = read_bytes(path, MAX_JSON_BYTES).decode(errors="surrogateescape")
    link = quote(Path(os.path.relpath(run.folder / layout.SUMMARY, path.parent)).as_posix())
    write_atomic(path.resolve(), with_results_section(text, summary, link, path).encode(errors="surrogateescape"))
