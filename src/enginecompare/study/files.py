"""`ec summarize FILE...`: receipts, scores and per-position files, ours or the study's, in place of a run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from enginecompare.base import figures
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, expecting_layout, read_json, read_object
from enginecompare.base.text import ec_command, listing, read_bytes
from enginecompare.blocks.long_output.records import Analyses, ReplyAnalysis, StagesReceipt, analyses_beside
from enginecompare.blocks.long_output.replies import replies_of
from enginecompare.blocks.long_output.summary import LongOutputSummary
from enginecompare.blocks.long_output.tables import long_output_tables
from enginecompare.blocks.precision.records import SCORES_INDEX
from enginecompare.blocks.precision.scored_panel import ScoredPanel
from enginecompare.blocks.precision.window_checks import WINDOW_CHECKS, Contrast, few_clusters
from enginecompare.blocks.throughput.findings import throughput_findings
from enginecompare.blocks.throughput.records import GridReceipt
from enginecompare.blocks.throughput.request_checks import server_findings
from enginecompare.blocks.throughput.summary import ThroughputSummary
from enginecompare.blocks.throughput.tables import throughput_tables
from enginecompare.client.receipt import ReceiptT, receipts_in
from enginecompare.compare.decision import Audit, decide
from enginecompare.compare.finding import Finding, NotRun
from enginecompare.display.table import Table, count, figure
from enginecompare.layouts.plans import drifting_arm, own_label
from enginecompare.layouts.positions import (
    MAX_CSV_BYTES,
    Tails,
    compute_tails,
    is_tails_file,
    panel_name_of,
    parse_cells,
    stated_tails,
    tails_table,
)
from enginecompare.protocol.model import Comparison, Margins, with_default_pairs
from enginecompare.runs import layout
from enginecompare.study.window_means import ALL_WINDOWS, SHOWN_MEANS, WindowMeans, is_score_file, read_window_means

LooseFiles = Mapping[Path, Json | None]
"""Each with its content, if it is JSON."""


@dataclass
class FileSummary:
    read: set[Path] = field(default_factory=set)
    """The files that some block has understood."""
    content: dict[str, object] = field(default_factory=dict)
    """For `--json`."""
    tables: list[Table] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    disagreements: list[str] = field(default_factory=list)

    def receipts(self, files: LooseFiles, block: str, kind: type[ReceiptT]) -> list[ReceiptT]:
        """A block's receipts among the files, with recomputed values in place of the stored ones."""
        receipts = []
        for path, content in files.items():
            for receipt in receipts_in(content or {}, path, block, kind):
                with expecting_layout(path, "a receipt"):
                    self.disagreements += [f"{receipt.label}, {text}" for text in receipt.recompute()]
                self.read.add(path)
                receipts.append(receipt)
        return receipts


_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_NOT_RESULTS = (".md", ".npz", ".log", ".html", ".py", ".sh")


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / layout.RUN).is_file() and (path / layout.PROTOCOL).is_dir():
        raise InputError(f"{path} is a folder. For a run, use: {ec_command('summarize', '--run', path)}")
    return sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))


def summarize_files(paths: Sequence[Path]) -> FileSummary:
    """A folder stands for the files at its top."""
    chosen = list(dict.fromkeys(file for path in paths for file in _files_in(path)))
    files: dict[Path, Json | None] = {}
    for path in chosen:
        if path.suffix.lower() in _TABLE_SUFFIXES:
            files[path] = None
        elif path.suffix.lower() not in _NOT_RESULTS and isinstance(content := read_json(path), dict):
            files[path] = content
    summary = FileSummary()
    for summarize in (_summarize_score_files, _summarize_grid_files, _summarize_stage_files):
        summarize(files, summary)
    skipped = [path for path in chosen if path not in summary.read]
    known = "a Block T or Block L receipt, a file of scores or a per-position file"
    if len(skipped) == len(chosen):
        raise InputError(
            f"{listing(skipped or paths)} is not {known}. A pair's file needs those of its arms, and an analysis its"
            " receipt."
        )
    summary.content["skipped"] = skipped
    summary.warnings += [f"Skipped {path}: it is not {known}." for path in skipped]
    return summary


_STATED_GAP = re.compile(r"[^|]+\|(?:kl|top1)\|[^|]+")
_STUDY_MARGINS = Margins(top1=0.005)
_ROW_CHECKS = ("repeat-noise", "determinism", "outlier", "entropy", "duplicated-text", "fragile-windows", "paired-bar")


def _summarize_score_files(files: LooseFiles, summary: FileSummary) -> None:
    tails = {path: _tails_of(path) for path, content in files.items() if content is None}
    tails |= {path: stated_tails(one, path) for path, one in files.items() if one and is_tails_file(one)}
    if tails:
        summary.content["tails"] = list(tails.values())
        summary.tables += map(tails_table, tails.values())
    summary.read |= tails.keys()
    for path, content in files.items():
        if content and all(_STATED_GAP.fullmatch(key) for key in content):
            with expecting_layout(path, "a file of differences"):
                summary.tables.append(_stated_gaps(path, content))
            summary.read.add(path)
    for scores in _by_study({path: one for path, one in files.items() if one and is_score_file(one)}):
        _summarize_scores(scores, summary)


def _by_study(scores: Mapping[Path, Json]) -> list[dict[Path, Json]]:
    """K4's panels have the names of the others, and another kind of KL."""
    k4 = {path: content for path, content in scores.items() if str(content.get("schema")).startswith("k4.")}
    return [group for group in ({path: scores[path] for path in scores if path not in k4}, k4) if group]


def _summarize_scores(scores: Mapping[Path, Json], summary: FileSummary) -> None:
    with expecting_layout("One of the files", "a file of scores"):
        panels = read_window_means([*scores.values(), *_indexes_beside(scores)])
        audit = _audit({name: means for name, means in panels.items() if _can_be_audited(means)})
        summary.tables += [table for name, means in panels.items() for table in _mean_tables(name, means)]
    if not panels:
        return
    summary.read |= scores.keys()
    for name, entries in (("verdicts", audit.decisions), ("not_run", audit.not_run)):
        summary.content[name] = [*cast(list[object], summary.content.get(name, [])), *entries]
    summary.findings += audit.findings
    summary.sentences += [verdict.text for verdict in audit.decisions] + [finding.text for finding in audit.findings]
    summary.sentences += [f"Not checked: {entry.id}, since {entry.reason}." for entry in audit.not_run]


def _can_be_audited(means: WindowMeans) -> bool:
    return len(means.arms) > 1 and not means.is_of_pairs and not any(ALL_WINDOWS in arm for arm in means.arms.values())


def _mean_tables(name: str, means: WindowMeans) -> Iterator[Table]:
    overall = {arm: means.overall(arm) for arm in means.arms}
    shown = {title: one for title, one in SHOWN_MEANS.items() if any(one[0] in of_arm for of_arm in overall.values())}
    table = Table(f"{name}-means", f"Panel {name}: means over its rows", ["Arm", *shown], f"KL is {means.kl_kind}.")
    for arm, of_arm in overall.items():
        table.add(arm, *(figure(of_arm.get(metric), spell) for metric, spell in shown.values()))
    yield table
    if means.between:
        table = Table(f"{name}-between", f"Panel {name}: disagreement", ["A, B", "KL(A || B), nats"])
        for pair, kl in means.between.items():
            table.add(", ".join(pair), figure(kl, figures.nats))
        yield table


def _stated_gaps(path: Path, content: Json) -> Table:
    note = "As the file states them: it holds nothing to recompute them from."
    table = Table("stated-gaps", f"Differences in {path.name}", ["Arm", "Rows", "Measure", "Difference"], note)
    for key, (estimate, *bounds) in content.items():
        rows, metric, arm = key.split("|")
        table.add(
            arm, rows, metric, figure(estimate, figures.points if metric == "top1" else figures.signed_nats, bounds)
        )
    return table


def _tails_of(path: Path) -> Tails:
    data = read_bytes(path, MAX_CSV_BYTES)
    cells = parse_cells(data, path)
    with expecting_layout(path, "a per-position file"):
        return compute_tails(panel_name_of(cells), path.name, data, cells, {})


def _indexes_beside(scores: Mapping[Path, Json]) -> list[Json]:
    """Those that were written with the files, and not named."""
    names = {
        path.with_name(Path(SCORES_INDEX.path(one.get("panel"))).name)
        for path, one in scores.items()
        if "provenance" in one
    }
    return [read_object(path) for path in sorted(names - scores.keys()) if path.is_file()]


def _comparisons(panel: ScoredPanel, means: WindowMeans) -> Iterator[Comparison]:
    arms = [arm for arm in panel.arms if arm not in panel.repeat_labels]
    for a, b in dict.fromkeys([pair for pair in means.pairs if set(pair) <= set(arms)] or with_default_pairs(arms)):
        yield Comparison(baseline=a, candidate=b, measures=(f"{panel.name}.kl", f"{panel.name}.top1"), unit="window")


def _audit(panels: dict[str, WindowMeans]) -> Audit:
    """The decisions of any run, and those of its checks that need no per-row results."""
    verdicts, results = [], list[Finding | NotRun]()
    for name, means in panels.items():
        if len({tuple((id_, one["rows"]) for id_, one in arm.items()) for arm in means.arms.values()}) > 1:
            raise InputError(f"The arms of panel {name} were not scored on the same windows.")
        panel = means.as_panel(name)
        results += few_clusters(panel)
        results += [NotRun(check, panel.subject(), "it needs per-row results") for check in _ROW_CHECKS]
        for contrast in Contrast.all_in(panel, _comparisons(panel, means), _STUDY_MARGINS):
            for metric in contrast.metrics:
                verdicts.append(decide(contrast.names, contrast.measure(metric), contrast.difference(metric)))
            results += [result for check in WINDOW_CHECKS for result in check(contrast)]
            if not any(facts.doc_id for facts in means.facts.values()):
                reason = "no file says which documents the windows come from"
                results.append(NotRun("shared-sources", contrast.about, reason))
    return Audit.of(verdicts, results)


def _summarize_grid_files(files: LooseFiles, summary: FileSummary) -> None:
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
    summary.warnings += [finding.text for finding in findings if finding.severity != "note"]


def _summarize_stage_files(files: LooseFiles, summary: FileSummary) -> None:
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
