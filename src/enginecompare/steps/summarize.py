"""`ec summarize` in a run."""

from enginecompare.audit.records import Records
from enginecompare.base.files import write_atomic
from enginecompare.report.summary import Summary, build_summary, summary_markdown
from enginecompare.runs import layout
from enginecompare.runs.run import Run


def summarize(run: Run) -> Summary:
    with run.step("summarize"):
        records = Records(run.folder, run.protocol)
        summary, inputs = build_summary(records), run.inputs(*records.files)
        if records.throughput:
            run.write(layout.THROUGHPUT_SUMMARY, "throughput-summary", records.throughput_summary, inputs)
        if records.long_output:
            run.write(layout.LONG_OUTPUT_SUMMARY, "long-output-summary", records.long_output_summary, inputs)
        run.write(layout.TABLE_FIGURES, "tables", {"tables": [table.as_json() for table in summary.tables]}, inputs)
        write_atomic(run.folder / layout.SUMMARY, summary_markdown(summary).encode())
    return summary
