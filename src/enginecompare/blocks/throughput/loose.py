"""Block T's receipts outside a run, ours or the study's."""

from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.blocks.loose import Beside, FileSummary, LooseFiles, json_files
from enginecompare.blocks.throughput.pair_checks import throughput_findings
from enginecompare.blocks.throughput.ratios import compare_speeds
from enginecompare.blocks.throughput.receipt import GRID_RECEIPT, GridReceipt
from enginecompare.blocks.throughput.speeds import SPEEDS
from enginecompare.blocks.throughput.summary import ThroughputSummary
from enginecompare.blocks.throughput.tables import ratio_cell, throughput_tables
from enginecompare.display.table import Table
from enginecompare.protocol.model import with_default_pairs
from enginecompare.stats.finding import Finding


def summarize_grid_files(files: LooseFiles, summary: FileSummary) -> None:
    """A second receipt with one label is that arm's drift repeat."""
    main: dict[str, GridReceipt] = {}
    repeats: dict[str, GridReceipt] = {}
    for receipt in sorted(summary.receipts(files, "T", GridReceipt), key=lambda receipt: receipt.phase == "drift"):
        if receipt.label in repeats:
            raise InputError(f"Three receipts are labelled {receipt.label}; an arm has one grid and one drift repeat.")
        (repeats if receipt.label in main else main)[receipt.label] = receipt
    if not main:
        return
    speeds = ThroughputSummary.of(main, repeats, with_default_pairs(list(main)))
    summary.content["throughput"] = speeds
    summary.tables += throughput_tables(speeds, list(main), [], lambda label, cell: "n/a")
    findings = [entry for entry in throughput_findings(main, repeats, speeds) if isinstance(entry, Finding)]
    summary.findings += findings
    summary.warnings += [finding.text for finding in findings if finding.severity == "caveat"]


def _receipts(path: Path) -> dict[str, GridReceipt]:
    receipts = FileSummary().receipts(json_files(path, GRID_RECEIPT.path("*")), "T", GridReceipt)
    # The study numbered the runs of an arm: V1-r1.
    return {receipt.label.removesuffix("-r1"): receipt for receipt in receipts}


def lay_speeds_beside(run: Path, earlier: Path, beside: Beside) -> None:
    now, before = _receipts(run), _receipts(earlier)
    table = Table(
        "against-speed",
        "Speed, now over earlier",
        ["Arm", *(speed.column for speed in SPEEDS), "Not like for like"],
        "Over the cells that both measured. Speed belongs to the machine too.",
    )
    entries = []
    for label in filter(before.__contains__, now):
        overall, reason = compare_speeds(before[label], now[label], []).overall, before[label].unlike(now[label])
        table.add(label, *map(ratio_cell, overall.values()), reason or "")
        entries.append({"arm": label, "differs": reason, **overall})
    beside.content["speed"] = entries
    beside.held += [f"Block T: {label}" for label in before]
    if entries:
        beside.tables.append(table)
