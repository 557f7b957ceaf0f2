"""`ec summarize` on loose files: receipts, ours or the study's, score files, or a per-position CSV."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from enginecompare.audit.finding import Finding
from enginecompare.audit.published import audit_window_means, is_score_file, read_window_means
from enginecompare.audit.throughput_checks import throughput_findings
from enginecompare.base.errors import InputError
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import Json, expecting_layout, read_object, require_schema, schema_label
from enginecompare.base.text import ec_command, read_bytes
from enginecompare.precision.rows_csv import MAX_CSV_BYTES, parse_cells
from enginecompare.precision.tails import compute_tails
from enginecompare.report.long_output_tables import long_output_tables
from enginecompare.report.precision_tables import tails_table
from enginecompare.report.table import Table
from enginecompare.report.throughput_tables import throughput_tables
from enginecompare.runs import layout
from enginecompare.serving.long_output import long_output_summary
from enginecompare.serving.receipts import Receipt, recompute
from enginecompare.serving.throughput import throughput_summary


@dataclass
class FileSummary:
    content: Json = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    disagreements: list[str] = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)


def summarize_files(paths: Sequence[Path]) -> FileSummary:
    summary, receipts, scores = FileSummary(), [], []
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path} is a folder. For a run, use: {ec_command('summarize', '--run', path)}")
        if path.suffix.lower() in (".csv", ".tsv", ".txt"):
            _add_tails(summary, path)
        elif is_score_file(content := read_object(path)):
            scores.append(content)
        else:
            receipts += _receipts_in(content, path)
    if scores:
        _add_audit(summary, scores)
    summary.disagreements = [f"{receipt.label}, {text}" for receipt in receipts for text in receipt.disagreements]
    if throughput := [receipt for receipt in receipts if receipt.content["block"] == "T"]:
        _add_throughput(summary, throughput)
    if long_output := [receipt for receipt in receipts if receipt.content["block"] == "L"]:
        _add_long_output(summary, long_output, paths)
    return summary


def _add_tails(summary: FileSummary, path: Path) -> None:
    data = read_bytes(path, MAX_CSV_BYTES)
    cells = parse_cells(data, path)
    panel = "q2" if "doc_type" in cells else "pb" if "role" in cells else "pa"
    with expecting_layout(path, "a per-position file"):
        tails = {"panel": panel, "input": path.name, "input_sha256": sha256_bytes(data)} | compute_tails(cells, {})
    summary.content.setdefault("tails", []).append(tails)
    summary.tables.append(tails_table(tails))


def _add_audit(summary: FileSummary, scores: Sequence[Json]) -> None:
    with expecting_layout("One of the files", "a file of scores"):
        panels = read_window_means(scores)
        if not any(len(means.arms) > 1 for means in panels.values()):
            raise InputError("An audit of score files needs the per-window results of two arms of one panel.")
        audit = audit_window_means(panels)
    summary.content |= audit.as_json()
    summary.sentences += [verdict.text for verdict in audit.verdicts] + [finding.text for finding in audit.findings]
    summary.sentences += [f"Not checked: {entry.id}, since {entry.reason}." for entry in audit.not_run]


def _receipts_in(content: Json, path: Path) -> list[Receipt]:
    """A file holds one receipt, or several under `runs`."""
    with expecting_layout(path, "a Block T or Block L receipt"):
        stored = list(content["runs"].values()) if "block" not in content and "runs" in content else [content]
        for one in stored:
            if "schema" in one:
                require_schema(one, f"block-{one['block'].lower()}", path)
    return [recompute(one, path) for one in stored]


def _add_throughput(summary: FileSummary, receipts: Sequence[Receipt]) -> None:
    """A second receipt with one label is that arm's drift repeat."""
    main: dict[str, Receipt] = {}
    repeats: dict[str, Receipt] = {}
    for receipt in sorted(receipts, key=lambda receipt: receipt.content.get("phase") == "drift"):
        if receipt.label in repeats:
            raise InputError(f"Three receipts are labelled {receipt.label}; an arm has one grid and one drift repeat.")
        (repeats if receipt.label in main else main)[receipt.label] = receipt
    labels = list(main)
    pairs = [(labels[0], label) for label in labels[1:]]
    found = throughput_summary(main, repeats, pairs)
    summary.content["throughput"] = found
    summary.tables += throughput_tables(found, labels, [], lambda label, cell: "n/a")
    findings = [entry for entry in throughput_findings(main, repeats, pairs) if isinstance(entry, Finding)]
    summary.content.setdefault("findings", []).extend(map(asdict, findings))
    summary.warnings += [finding.text for finding in findings if finding.severity == "caveat"]


def _add_long_output(summary: FileSummary, receipts: Sequence[Receipt], paths: Sequence[Path]) -> None:
    """Receipts with one label are the stages of one arm. An analysis is found beside its receipt."""
    merged: dict[str, Receipt] = {}
    for receipt in receipts:
        stages = [
            *(merged[receipt.label].content["stages"] if receipt.label in merged else []),
            *receipt.content["stages"],
        ]
        if len({stage["stage"] for stage in stages}) < len(stages):
            raise InputError(f"Two receipts of {receipt.label} hold the same stage.")
        merged[receipt.label] = Receipt(receipt.content | {"stages": stages}, [])
    analyses: dict[str, Json] = {}
    for path in (path.with_name(layout.analysis_beside(path.name)) for path in paths):
        if path.is_file() and (analysis := read_object(path)).get("schema") == schema_label("reply-analysis"):
            analyses.setdefault(analysis["label"], {"results": []})["results"] += analysis["results"]
    labels = list(merged)
    found = long_output_summary(merged, analyses, [(labels[0], label) for label in labels[1:]])
    summary.content |= {"outcomes": found["outcomes"], "long_output": found}
    summary.tables += long_output_tables(found, {})
    summary.warnings += [
        f"No analysis lies beside the receipt of {label}, so its loops and answers are unchecked."
        for label in labels
        if label not in analyses
    ]
