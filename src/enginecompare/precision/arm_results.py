"""The result files of teacher and reference panels, in the study's layouts."""

from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

import numpy as np

from enginecompare.base.jsonio import Json
from enginecompare.base.windows import Array
from enginecompare.precision.columns import Columns
from enginecompare.precision.groups import Group, Metric, Metrics, minus
from enginecompare.precision.reference_gates import absolute_verdict, one_sided_comparison, paired_gate
from enginecompare.precision.row_faults import Faults
from enginecompare.precision.scored_panel import MEAN_OF, TEACHER, ScoredPanel

Result = tuple[str, str, Json]
"""A file's name, its schema and its content."""


def arm_metrics(panel: ScoredPanel, table: Columns) -> Metrics:
    reference = "teacher" if panel.kind == "teacher" else "ref"
    return {
        panel.kl_field: Metric(table["kl"]),
        "nll": Metric(table["nll"]),
        f"{reference}_nll": Metric(table["ref_nll"]),
        "dnll": Metric(minus(table["nll"], table["ref_nll"])),
        "top1": Metric(table["top1"]),
        "confident_top1": Metric(table["top1"], table["confident"]),
        "confident_fraction": Metric(table["confident"]),
        "top3": Metric(table["top3"]),
        "agree_text": Metric(table["agree_text"]),
        "entropy": Metric(table["entropy"]),
        f"{reference}_entropy": Metric(table["ref_entropy"]),
        **{name: Metric(table[name]) for name in ("cover", "floored") if name in table},
    }


def by_window(panel: ScoredPanel, table: Columns, rows: Array | None = None) -> Group:
    return Group(panel.label_of_rows(table, "window_id"), panel.bootstrap, rows)


def common_fields(panel: ScoredPanel) -> Json:
    return {
        "panel": panel.name,
        "kl_kind": panel.kl_kind,
        "bootstrap": panel.bootstrap.model_dump() | {"lo": 0.025, "hi": 0.975},
    }


def rows_folder(panel: ScoredPanel, label: str) -> str:
    return str(PurePosixPath(next(iter(panel.sources[label].values()))["path"]).parent)


def _arm_faults(panel: ScoredPanel, arm: str) -> Json:
    faults, table = Faults(), panel.table(arm)
    faults.check_side(panel, table, arm, "", "engine")
    if panel.kind == "teacher":
        faults.check_side(panel, table, TEACHER, "ref_", "teacher")
    faults.check_infinite(panel, table, arm)
    found = (
        faults.alignment
        if panel.kind == "teacher"
        else {key: sides["engine"] for key, sides in faults.alignment.items()}
    )
    return {"sources": panel.sources[arm], "alignment": found, **faults.fields(panel)}


def _argmax_agreement(first: Columns, second: Columns, rows: Array | slice) -> float | None:
    same = (first["argmax"] == second["argmax"])[rows] if "argmax" in first and "argmax" in second else []
    return float(np.mean(same)) if len(same) else None


def teacher_results(panel: ScoredPanel) -> Iterator[Result]:
    for arm in panel.arms:
        table = panel.table(arm)
        group, metrics = by_window(panel, table), arm_metrics(panel, table)
        content = {
            "arm": arm,
            **common_fields(panel),
            "engine_dir": rows_folder(panel, arm),
            "teacher": panel.reference,
            "windows": len(group.ids),
            "rows": len(group.rows),
            "teacher_top1_ties": int(table["ref_tie"].sum()),
            "estimator": "mean over rows; percentile interval from resampling windows",
            "overall": group.stats(metrics),
            "per_window": group.by_cluster(metrics),
        }
        yield f"{panel.name}-{arm}.json", "pa-score", content | _arm_faults(panel, arm)
    for a, b in panel.pairs:
        first, second = panel.table(a), panel.table(b)
        lost = minus(first["top1"], second["top1"])
        discordance = {
            "A_only": int((lost > 0).sum()),
            "B_only": int((lost < 0).sum()),
            "engine_argmax_agreement": _argmax_agreement(first, second, slice(None)),
        }
        content = {
            "A": a,
            "B": b,
            **common_fields(panel),
            "overall": by_window(panel, first).diffs(arm_metrics(panel, first), arm_metrics(panel, second)),
            "top1_discordance": None if MEAN_OF in a + b else discordance,
        }
        yield f"{panel.name}-pair-{a}-vs-{b}.json", "pa-paired", content


def _by_role(panel: ScoredPanel, table: Columns, summarise: Callable[[Group], Json], bare: Metrics) -> Json:
    roles = {"gen": table["generated"], "ctx": ~table["generated"], "all": np.ones(len(table["row"]), bool)}
    windows = panel.label_of_rows(table, "window_id")
    summary: Json = {}
    for role, rows in roles.items():
        overall = Group(windows, panel.bootstrap, rows)
        summary[role] = {"overall": summarise(overall)}
        for label in ("block", "bucket"):
            values = panel.label_of_rows(table, label)
            groups = {
                str(value): Group(windows, panel.bootstrap, rows & (values == value))
                for value in np.unique(values[rows])
            }
            summary[role][f"by_{label}"] = {value: summarise(group) for value, group in groups.items()}
        summary[role]["by_window"] = overall.by_cluster(bare)
    return summary


def _verdict(panel: ScoredPanel, table: Columns) -> Json | None:
    """The limits are for the reference's own kind of KL, so top-k captures get no verdict."""
    if panel.top_k or not table["generated"].any():
        return None
    return absolute_verdict(table, by_window(panel, table, table["generated"]), panel.reference.get("expect") or {})


def _reference_arm(panel: ScoredPanel, arm: str) -> Json:
    table = panel.table(arm)
    metrics = arm_metrics(panel, table)
    dumped = any(source["layout"] == "cuteafd-dump" for source in panel.sources[arm].values())
    return {
        "arm": arm,
        **common_fields(panel),
        "engine": rows_folder(panel, arm),
        "layout": "cuteafd-dump" if dumped else "files",
        "reference": panel.reference,
        "sum_order": "rust",
        "windows": len(panel.sources[arm]),
        "positions": len(table["row"]),
        "reference_top1_ties": int(table["ref_tie"].sum()),
        "clamped_negative_kl": int((table["kl_unclamped"] < 0).sum()),
        "min_unclamped_kl": float(table["kl_unclamped"].min()),
        "cuteafd_verdict_gen": _verdict(panel, table),
        "summary": _by_role(panel, table, lambda group: group.stats(metrics), metrics),
    } | _arm_faults(panel, arm)


def _reference_pair(panel: ScoredPanel, a: str, b: str) -> Json:
    first, second = panel.table(a), panel.table(b)
    first_metrics, second_metrics = arm_metrics(panel, first), arm_metrics(panel, second)
    bare = {
        name: Metric(minus(second_metrics[name].values, metric.values), metric.counted)
        for name, metric in first_metrics.items()
    }
    comparison = gate = None
    verdicts = [_verdict(panel, table) for table in (first, second)]
    if all(verdicts) and MEAN_OF not in a + b:
        comparison = one_sided_comparison(first, second, panel.label_of_rows(first, "window_id"), panel.bootstrap)
        block_c = by_window(panel, first, panel.label_of_rows(first, "block") == "C")
        both_pass = all(verdict and verdict["pass"] for verdict in verdicts)
        gate = paired_gate(comparison, both_pass, block_c.mean(bare["nll"]), panel.reference)
    return {
        "A": a,
        "B": b,
        **common_fields(panel),
        **_by_role(panel, first, lambda group: group.diffs(first_metrics, second_metrics), bare),
        "cuteafd_compare": comparison,
        "cuteafd_paired_gate": gate,
        "engine_argmax_agreement_gen": _argmax_agreement(first, second, first["generated"]),
    }


def reference_results(panel: ScoredPanel) -> Iterator[Result]:
    for arm in panel.arms:
        yield f"{panel.name}-{arm}.json", "pb-score", _reference_arm(panel, arm)
    for a, b in panel.pairs:
        yield f"{panel.name}-pair-{a}-{b}.json", "pb-paired", _reference_pair(panel, a, b)
