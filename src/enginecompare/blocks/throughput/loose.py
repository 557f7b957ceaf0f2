"""Block T's receipts outside a run, ours or the study's."""

from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.blocks.loose import Beside, FileSummary, LooseFiles, json_files
from enginecompare.blocks.throughput.pair_checks import throughput_findings
from enginecompare.blocks.throughput.ratios import compare_speeds
from enginecompare.blocks.throughput.receipt import GridReceipt
from enginecompare.blocks.throughput.server_checks import server_findings
from enginecompare.blocks.throughput.speeds import SPEEDS
from enginecompare.blocks.throughput.summary import ThroughputSummary
from enginecompare.blocks.throughput.tables import ratio_cell, throughput_tables
from enginecompare.display.table import Table
from enginecompare.protocol.model import with_default_pairs
from enginecompare.stats.finding import Finding
from enginecompare.study.labels import drifting_arm, own_label


def summarize_grid_files(files: LooseFiles, summary: FileSummary) -> None:
    """A drift repeat has its arm's label, or in the study one such as `V1-drift`."""
    receipts = sorted(summary.receipts(files, "T", GridReceipt), key=lambda receipt: receipt.phase != "main")
    main: dict[str, GridReceipt] = {}
    repeats: dict[str, list[GridReceipt]] = {}
    labels = {own_label(receipt.label): receipt.label for receipt in receipts}
    for receipt in receipts:
        repeated = None if receipt.is_ours else drifting_arm(receipt.label)
        if repeated in labels or receipt.label in main:
            later = repeats.setdefault(labels.get(repeated or "", receipt.label), [])
            if any((one.label, one.phase) == (receipt.label, receipt.phase) for one in later):
                raise InputError(f"Three receipts are labelled {receipt.label}; an arm has one grid and its repeat.")
            later.append(receipt)
        else:
            main[receipt.label] = receipt
    if not main:
        return
    lone = [label for label, receipt in main.items() if not receipt.is_ours and drifting_arm(label)]
    summary.warnings += [f"{label} is a drift repeat, and the receipt that it repeats was not given." for label in lone]
    speeds = ThroughputSummary.of(main, repeats, with_default_pairs([label for label in main if label not in lone]))
    summary.content["throughput"] = speeds
    summary.tables += throughput_tables(speeds, list(main), [], lambda label, cell: "n/a")
    of_servers = (entry for label, receipt in main.items() for entry in server_findings(label, receipt))
    findings = [one for one in (*throughput_findings(main, repeats, speeds), *of_servers) if isinstance(one, Finding)]
    summary.findings += findings
    summary.warnings += [finding.text for finding in findings if finding.severity == "caveat"]


def _receipts(path: Path) -> dict[str, GridReceipt]:
    receipts = FileSummary().receipts(json_files(path, "t/*.json"), "T", GridReceipt)
    return {receipt.label if receipt.is_ours else own_label(receipt.label): receipt for receipt in receipts}


def lay_speeds_beside(run: Path, earlier: Path, beside: Beside) -> None:
    now, before = _receipts(run), _receipts(earlier)
    table = Table(
        "against-speed",
        "Speed, now over earlier",
        ["Arm", *(speed.column for speed in SPEEDS), "Not like for like"],
        "Over the cells that both measured. Speed belongs to the machine and the hour too, so there is no interval.",
    )
    entries = []
    for label in filter(before.__contains__, now):
        overall, reason = compare_speeds(before[label], now[label], []).overall, before[label].unlike(now[label])
        for ratio in filter(None, overall.values()):
            ratio.ci95 = None
        table.add(label, *map(ratio_cell, overall.values()), reason or "")
        entries.append({"arm": label, "differs": reason, **overall})
    beside.content["speed"] = entries
    beside.held += [f"Block T: {label}" for label in before]
    if entries:
        beside.tables.append(table)
