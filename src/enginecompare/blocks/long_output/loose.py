"""Block L's receipts outside a run, ours or the study's."""

from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, expecting_layout, read_object
from enginecompare.blocks.long_output.analysis_record import Analyses, ReplyAnalysis, analyses_beside
from enginecompare.blocks.long_output.receipt import StagesReceipt
from enginecompare.blocks.long_output.replies import replies_of
from enginecompare.blocks.long_output.summary import LongOutputSummary
from enginecompare.blocks.long_output.tables import long_output_tables
from enginecompare.blocks.loose import FileSummary, LooseFiles
from enginecompare.display.table import Table, count
from enginecompare.protocol.model import with_default_pairs


def summarize_stage_files(files: LooseFiles, summary: FileSummary) -> None:
    """Receipts with one label are the stages of one arm. An analysis is found beside its receipt."""
    for path, content in files.items():
        if content and {"receipts", "labels", "summary"} <= content.keys():
            with expecting_layout(path, "an analysis of Block L"):
                summary.tables.append(_stated_outcomes(path, content["summary"]))
            summary.read.add(path)
    merged: dict[str, StagesReceipt] = {}
    for receipt in summary.receipts(files, "L", StagesReceipt):
        if (first := merged.setdefault(receipt.label, receipt)) is not receipt:
            if any(first.stage(stage.stage) for stage in receipt.stages):
                raise InputError(f"Two receipts of {receipt.label} hold the same stage.")
            first.stages += receipt.stages
    if not merged:
        return
    analyses: dict[str, list[ReplyAnalysis]] = {}
    min_loops: dict[str, int] = {}
    for path in filter(Path.is_file, dict.fromkeys(map(analyses_beside, files))):
        if (content := read_object(path)).get("schema") == Analyses.schema_label():
            record = Analyses.parse(content, path)
            summary.read.add(path)
            analyses.setdefault(record.label, []).extend(record.results)
            min_loops[record.label] = record.sizes.get("min_loop", 0)
    replies = {
        label: replies_of(receipt, analyses.get(label, []), min_loops.get(label, 0))
        for label, receipt in merged.items()
    }
    outcomes = LongOutputSummary.of(merged, replies, with_default_pairs(list(merged)))
    summary.content |= {"outcomes": outcomes.outcomes, "long_output": outcomes}
    summary.tables += long_output_tables(outcomes, {})
    summary.warnings += [
        f"No analysis lies beside the receipt of {label}, so its loops and answers are unchecked."
        for label in merged
        if label not in analyses
    ]


def _stated_outcomes(path: Path, entries: list[Json]) -> Table:
    """Of the study's analysis."""
    names = {"Arm": "label", "Stage": "stage", "Content": "content"}
    counts = {"Replies": "n", "Ended": "stop", "At the cap": "cap", "Failed": "errors"}
    table = Table("l-stated", f"Block L in {path.name}", [*names, *counts], "As the file states them.")
    for entry in entries:
        table.add(*(str(entry[key]) for key in names.values()), *(count(entry[key]) for key in counts.values()))
    return table
