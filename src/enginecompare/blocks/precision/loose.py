"""Block Q's results outside a run: score files that give only each window's means, and per-position files."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

import numpy as np

from enginecompare.base import figures
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, expecting_layout, read_object
from enginecompare.base.text import read_bytes
from enginecompare.blocks.loose import FileSummary, LooseFiles
from enginecompare.blocks.precision.against import SHOWN_MEANS
from enginecompare.blocks.precision.records import SCORES_INDEX, WindowRecord
from enginecompare.blocks.precision.scored_panel import ScoredPanel, Series, default_bootstrap
from enginecompare.blocks.precision.window_checks import WINDOW_CHECKS, Contrast, few_clusters
from enginecompare.display.table import Table, figure
from enginecompare.protocol.model import Comparison, Margins, with_default_pairs
from enginecompare.protocol.panels import TEACHER, PanelKind, pass_label
from enginecompare.stats.finding import Audit, Finding, NotRun
from enginecompare.stats.verdicts import judge
from enginecompare.study.positions_csv import MAX_CSV_BYTES, panel_name_of, parse_cells
from enginecompare.study.reference_facts import ReferenceFacts
from enginecompare.study.tails import Tails, compute_tails, is_tails_file, stated_tails, tails_table
from enginecompare.study.window_means import ALL_WINDOWS, WindowMeans, is_score_file, read_window_means

_STATED_GAP = re.compile(r"[^|]+\|(?:kl|top1)\|[^|]+")
_ROW_CHECKS = ("repeat-noise", "determinism", "outlier", "entropy", "duplicated-text", "fragile-windows", "paired-bar")


def summarize_score_files(files: LooseFiles, summary: FileSummary) -> None:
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
    for name, entries in (("verdicts", audit.verdicts), ("not_run", audit.not_run)):
        summary.content[name] = [*cast(list[object], summary.content.get(name, [])), *entries]
    summary.findings += audit.findings
    summary.sentences += [verdict.text for verdict in audit.verdicts] + [finding.text for finding in audit.findings]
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


def _repeats(means: WindowMeans) -> dict[str, list[str]]:
    """Without an index, only a label such as the study's `V1r` is taken for a repeat: `larger` may be an arm."""
    guessed = {arm: [pass_label(arm, 2)] for arm in means.arms if not arm[-1].islower()}
    known = guessed if means.repeats is None else means.repeats
    return {arm: later for arm in means.arms if (later := [one for one in known.get(arm, []) if one in means.arms])}


def _indexes_beside(scores: Mapping[Path, Json]) -> list[Json]:
    """Those that were written with the files, and not named."""
    names = {
        path.with_name(Path(SCORES_INDEX.path(one.get("panel"))).name)
        for path, one in scores.items()
        if "provenance" in one
    }
    return [read_object(path) for path in sorted(names - scores.keys()) if path.is_file()]


def _as_panel(name: str, means: WindowMeans) -> ScoredPanel:
    """Every row takes its window's mean, which leaves each figure by window or document as it was."""
    sizes, *others = ([(id_, int(entry["rows"])) for id_, entry in arm.items()] for arm in means.arms.values())
    if any(other != sizes for other in others):
        raise InputError(f"The arms of panel {name} were not scored on the same windows.")
    facts, rows = {id_: means.facts[id_] for id_, _ in sizes}, [size for _, size in sizes]
    windows = [
        WindowRecord(window_id=id_, doc_id=one.doc_id or id_, block=one.block, bucket=one.bucket)
        for id_, one in facts.items()
    ]
    kind: PanelKind = "reference" if "plus-tail" in means.kl_kind else "teacher"
    panel = ScoredPanel(name, kind, None, default_bootstrap(kind), windows, ReferenceFacts(), [], _repeats(means))
    where = {
        "window": np.repeat(np.arange(len(rows)), rows),
        "row": np.repeat([one.score_from for one in facts.values()], rows),
    }
    for arm, by_window in means.arms.items():
        metrics = set.intersection(*map(set, by_window.values())) - {"rows"}
        columns = {metric: np.repeat([entry[metric] for entry in by_window.values()], rows) for metric in metrics}
        panel.tables[Series(TEACHER, arm)] = where | columns
    return panel


def _comparisons(panel: ScoredPanel, means: WindowMeans) -> Iterator[Comparison]:
    arms = [arm for arm in panel.arms if arm not in panel.repeat_labels]
    for a, b in dict.fromkeys([pair for pair in means.pairs if set(pair) <= set(arms)] or with_default_pairs(arms)):
        yield Comparison(baseline=a, candidate=b, measures=(f"{panel.name}.kl", f"{panel.name}.top1"), unit="window")


def _audit(panels: dict[str, WindowMeans]) -> Audit:
    """The study's reading rule, and the checks that need no per-row results."""
    verdicts, results = [], list[Finding | NotRun]()
    for name, means in panels.items():
        panel = _as_panel(name, means)
        results += few_clusters(panel)
        results += [NotRun(f"{check}:{name}", "it needs per-row results") for check in _ROW_CHECKS]
        for contrast in Contrast.all_in(panel, _comparisons(panel, means), Margins(top1=0.005), is_revised=False):
            for metric in contrast.metrics:
                verdicts.append(judge(contrast.names, contrast.measure(metric), contrast.difference(metric)))
            results += [result for check in WINDOW_CHECKS for result in check(contrast)]
            if not any(facts.doc_id for facts in means.facts.values()):
                reason = "no file says which documents the windows come from"
                results.append(NotRun(contrast.id("shared-sources"), reason))
    return Audit.of(verdicts, results)
