"""Block Q's tables. Each holds one panel, so that kinds of KL never share a column."""

from collections.abc import Mapping

import numpy as np

from enginecompare.audit.clusters import BROKEN, cluster_interval, is_broken, primary_rows
from enginecompare.base import figures
from enginecompare.base.figures import Spelling
from enginecompare.base.jsonio import Json
from enginecompare.base.text import counted
from enginecompare.precision.arm_results import by_window
from enginecompare.precision.groups import Metric, minus
from enginecompare.precision.pair_results import by_document
from enginecompare.precision.result_files import ResultFiles
from enginecompare.precision.scored_panel import ScoredPanel
from enginecompare.report.table import NOT_AVAILABLE, Cell, Table, count, figure

_WORST_ROWS = 3


def _stat(stat: Json | None, spell: Spelling, key: str = "value") -> Cell:
    return figure(stat[key], spell, stat["ci95"]) if stat else NOT_AVAILABLE


def describe_kl(panel: ScoredPanel) -> str:
    cut = f", cut to the engine's top {panel.top_k}" if panel.top_k else ""
    if panel.kind == "reference":
        return f"KL from the reference's top {panel.reference['top_k']} plus tail{cut}"
    if panel.kind == "teacher":
        return f"KL from the teacher{cut or ', over the full vocabulary'}"
    return f"KL between arms{cut or ', with no teacher'}"


def panel_tables(panel: ScoredPanel, results: ResultFiles, absent: Mapping[str, str]) -> list[Table]:
    """`absent` holds the reason for each label that should be there and is not."""
    tables = (
        [_between_arms(panel, absent)]
        if panel.kind == "pair"
        else [_against_teacher(panel, absent), _differences(panel)]
    )
    tails = [tails_table(content) for _, schema, content in results.documents if schema == "tails"]
    return [table for table in (*tables, _gates(panel, results), *tails, _worst_rows(panel)) if table.rows]


def _size(panel: ScoredPanel) -> str:
    table = max(panel.tables.values(), key=lambda table: len(table["row"]))
    rows = primary_rows(table)
    windows, documents = (len(np.unique(panel.label_of_rows(table, label)[rows])) for label in ("window_id", "doc_id"))
    return f"{counted(int(rows.sum()), 'row')} in {counted(windows, 'window')} of {counted(documents, 'document')}"


def _against_teacher(panel: ScoredPanel, absent: Mapping[str, str]) -> Table:
    columns = ["Arm", "Mean KL, nats", "Top-1 agreement", "NLL over teacher's", "Remark"]
    table = Table(
        f"{panel.name}-arms",
        f"Panel {panel.name}: {describe_kl(panel)}",
        columns,
        f"{_size(panel)}; 95% intervals resample windows.",
    )
    for arm in panel.arms:
        rows = panel.table(arm)
        group = by_window(panel, rows, primary_rows(rows))
        kl, top1, excess = (
            group.stat(Metric(values)) for values in (rows["kl"], rows["top1"], minus(rows["nll"], rows["ref_nll"]))
        )
        remark = next((f"repeat of {first}" for first, labels in panel.repeats.items() if arm in labels), "")
        cells = _stat(kl, figures.nats), _stat(top1, figures.percent), _stat(excess, figures.signed_nats)
        table.add(arm, *cells, BROKEN if is_broken(rows) else remark)
    for arm, reason in absent.items():
        table.add(arm, "", "", "", reason)
    return table


def _differences(panel: ScoredPanel) -> Table:
    columns = ["B - A", "KL, by window", "KL, by document", "Top-1 points, by window"]
    note = (
        "By window: the study's bootstrap. By document: a t-interval on the documents' means. A+B is the per-row mean"
        " of passes."
    )
    table = Table(f"{panel.name}-pairs", f"Panel {panel.name}: paired differences", columns, note, detail=True)
    for a, b in panel.pairs:
        first, second = panel.table(a), panel.table(b)
        rows = primary_rows(first)
        kl, top1 = (
            by_window(panel, first, rows).diff(Metric(first[name]), Metric(second[name])) for name in ("kl", "top1")
        )
        careful = cluster_interval(by_document(panel, first, rows), minus(second["kl"], first["kl"]))
        table.add(
            f"{b} - {a}",
            _stat(kl, figures.signed_nats, "B_minus_A"),
            figure(careful.estimate, figures.signed_nats, careful.bounds) if careful else NOT_AVAILABLE,
            _stat(top1, figures.points, "B_minus_A"),
        )
    return table


def _between_arms(panel: ScoredPanel, absent: Mapping[str, str]) -> Table:
    columns = ["A, B", "KL(A || B), nats", "Same top-1", "NLL, B - A", "Remark"]
    note = (
        f"{_size(panel)}; 95% intervals resample documents. This is disagreement: it does not say which arm is right."
    )
    table = Table(f"{panel.name}-arms", f"Panel {panel.name}: {describe_kl(panel)}", columns, note)
    for series, rows in panel.tables.items():
        group = by_document(panel, rows)
        table.add(
            ", ".join(series),
            _stat(group.stat(Metric(rows["kl"])), figures.nats),
            _stat(group.stat(Metric(rows["top1"])), figures.percent),
            _stat(group.diff(Metric(rows["a_nll"]), Metric(rows["b_nll"])), figures.signed_nats, "B_minus_A"),
            (
                f"noise floor, on {counted(len(group.ids), 'document')}"
                if series.second in panel.repeats.get(series.first, [])
                else ""
            ),
        )
    for arm, reason in absent.items():
        table.add(arm, "", "", "", reason)
    return table


def _gates(panel: ScoredPanel, results: ResultFiles) -> Table:
    note = "The limits are those of CuteAFD's fidelity tool. Its paired gate is meant for changes within one engine."
    table = Table(
        f"{panel.name}-gates",
        f"Panel {panel.name}: absolute verdicts and paired gates",
        ["Of", "Result", "Why"],
        note,
        detail=True,
    )
    for _, _, content in results.documents:
        if verdict := content.get("cuteafd_verdict_gen") or content.get("cuteafd_paired_gate"):
            subject = content.get("arm") or f"{content['B']} against {content['A']}"
            table.add(subject, "pass" if verdict["pass"] else "fail", "; ".join(verdict["reasons"]))
    return table


def tails_table(tails: Json) -> Table:
    shown = {
        "Mean": "kl_mean",
        "Median": "kl_p50",
        "p90": "kl_p90",
        "p99": "kl_p99",
        "p99.9": "kl_p99.9",
        "Max": "kl_max",
    }
    columns = ["Of", "Rows", *shown, "Share of worst 1%"]
    table = Table(
        f"{tails['panel']}-tails", f"Panel {tails['panel']}: tails of {tails['metric']}, nats", columns, detail=True
    )
    for name, tail in (tails.get("arms") or tails["between_engines"] | tails["within_engine"]).items():
        cells = (figure(tail.get(key), figures.nats) for key in shown.values())
        table.add(name, count(tail["n"]), *cells, figure(tail.get("kl_share_top1pct"), figures.percent))
    return table


def _worst_rows(panel: ScoredPanel) -> Table:
    table = Table(
        f"{panel.name}-worst",
        f"Panel {panel.name}: worst rows",
        ["Of", "Window", "Document", "Position", "KL, nats"],
        detail=True,
    )
    table.note = "A position is the index of the predicted token in its window."
    for series, rows in panel.tables.items():
        candidates = np.flatnonzero(primary_rows(rows))
        for index in candidates[np.argsort(-rows["kl"][candidates], kind="stable")[:_WORST_ROWS]]:
            window = panel.windows[rows["window"][index]]
            table.add(
                series.name,
                window["window_id"],
                window["doc_id"],
                count(rows["row"][index] + 1),
                figure(rows["kl"][index], figures.nats),
            )
    return table
