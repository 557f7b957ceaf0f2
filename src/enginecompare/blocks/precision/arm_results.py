"""The result files of teacher and reference panels, in the study's layouts."""

from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

import numpy as np

from enginecompare.base.windows import Array
from enginecompare.blocks.precision.panel_figures import PanelFigures
from enginecompare.blocks.precision.records import REFERENCE_PAIR, REFERENCE_SCORE, TEACHER_PAIR, TEACHER_SCORE
from enginecompare.blocks.precision.row_faults import Faults
from enginecompare.blocks.precision.scored_panel import MEAN_OF, ScoredPanel
from enginecompare.layouts.positions_csv import kl_field
from enginecompare.layouts.score_files import (
    ByRole,
    Figures,
    ReferencePair,
    ReferenceScore,
    Resampling,
    TeacherPair,
    TeacherScore,
    gaps_of,
    means_by_cluster,
    stats_of,
)
from enginecompare.runs.artifacts import Artifact
from enginecompare.stats.groups import Columns, Group, Metric, Metrics, minus

ResultFile = tuple[str, Artifact]
"""A path in a run, and what goes there."""


def arm_metrics(panel: ScoredPanel, table: Columns) -> Metrics:
    reference = "teacher" if panel.kind == "teacher" else "ref"
    return {
        kl_field(panel.kind, panel.top_k): Metric(table["kl"]),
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


def resampling_of(panel: ScoredPanel) -> Resampling:
    return panel.bootstrap.model_dump() | {"lo": 0.025, "hi": 0.975}


def folder_of_rows(panel: ScoredPanel, label: str) -> str:
    return str(PurePosixPath(next(iter(panel.sources[label].values())).path).parent)


def _argmax_agreement(first: Columns, second: Columns, rows: Array | slice) -> float | None:
    same = (first["argmax"] == second["argmax"])[rows] if "argmax" in first and "argmax" in second else []
    return float(np.mean(same)) if len(same) else None


def teacher_results(derived: PanelFigures) -> Iterator[ResultFile]:
    panel = derived.panel
    for (_, arm), faults in derived.faults.items():
        table = panel.table(arm)
        group, metrics = panel.grouped(table, "window_id"), arm_metrics(panel, table)
        score = TeacherScore(
            arm=arm,
            panel=panel.name,
            kl_kind=panel.kl_kind,
            bootstrap=resampling_of(panel),
            engine_dir=folder_of_rows(panel, arm),
            teacher=panel.reference,
            windows=len(group.ids),
            rows=len(group.rows),
            teacher_top1_ties=int(table["ref_tie"].sum()),
            estimator="mean over rows; percentile interval from resampling windows",
            overall=stats_of(group, metrics),
            per_window=means_by_cluster(group, metrics),
            sources=panel.sources[arm],
            alignment=faults.alignment,
            errors=faults.errors,
            notes=faults.notes,
        )
        yield TEACHER_SCORE.path(panel.name, arm), score
    for a, b in panel.pairs:
        first, second = panel.table(a), panel.table(b)
        lost = minus(first["top1"], second["top1"])
        discordance = {
            "A_only": int((lost > 0).sum()),
            "B_only": int((lost < 0).sum()),
            "engine_argmax_agreement": _argmax_agreement(first, second, slice(None)),
        }
        overall = gaps_of(panel.grouped(first, "window_id"), arm_metrics(panel, first), arm_metrics(panel, second))
        pair = TeacherPair(
            A=a,
            B=b,
            panel=panel.name,
            kl_kind=panel.kl_kind,
            bootstrap=resampling_of(panel),
            overall=overall,
            top1_discordance=None if MEAN_OF in a + b else discordance,
        )
        yield TEACHER_PAIR.path(panel.name, a, b), pair


def _by_role(
    panel: ScoredPanel, table: Columns, summarise: Callable[[Group], Figures], bare: Metrics
) -> dict[str, ByRole]:
    windows, blocks, buckets = (panel.label_of_rows(table, label) for label in ("window_id", "block", "bucket"))

    def of_role(rows: Array) -> ByRole:
        by_block, by_bucket = (
            {
                str(one): summarise(Group(windows, panel.bootstrap, rows & (labels == one)))
                for one in np.unique(labels[rows])
            }
            for labels in (blocks, buckets)
        )
        overall = Group(windows, panel.bootstrap, rows)
        return ByRole(
            overall=summarise(overall),
            by_block=by_block,
            by_bucket=by_bucket,
            by_window=means_by_cluster(overall, bare),
        )

    generated = table["generated"]
    return {"gen": of_role(generated), "ctx": of_role(~generated), "all": of_role(np.ones_like(generated))}


def _reference_arm(derived: PanelFigures, arm: str, faults: Faults) -> ReferenceScore:
    panel, table = derived.panel, derived.panel.table(arm)
    metrics = arm_metrics(panel, table)
    dumped = any(source.layout == "cuteafd-dump" for source in panel.sources[arm].values())
    return ReferenceScore(
        arm=arm,
        panel=panel.name,
        kl_kind=panel.kl_kind,
        bootstrap=resampling_of(panel),
        engine=folder_of_rows(panel, arm),
        layout="cuteafd-dump" if dumped else "files",
        reference=panel.reference,
        sum_order="rust",
        windows=len(panel.sources[arm]),
        positions=len(table["row"]),
        reference_top1_ties=int(table["ref_tie"].sum()),
        clamped_negative_kl=int((table["kl_unclamped"] < 0).sum()),
        min_unclamped_kl=float(table["kl_unclamped"].min()),
        cuteafd_verdict_gen=derived.fidelity.absolute.get(arm),
        summary=_by_role(panel, table, lambda group: stats_of(group, metrics), metrics),
        sources=panel.sources[arm],
        alignment={window_id: sides["engine"] for window_id, sides in faults.alignment.items()},
        errors=faults.errors,
        notes=faults.notes,
    )


def _reference_pair(derived: PanelFigures, a: str, b: str) -> ReferencePair:
    panel = derived.panel
    first, second = panel.table(a), panel.table(b)
    before, after = arm_metrics(panel, first), arm_metrics(panel, second)
    bare = {name: Metric(minus(after[name].values, metric.values), metric.counted) for name, metric in before.items()}
    roles = _by_role(panel, first, lambda group: gaps_of(group, before, after), bare)
    comparison, verdict = derived.fidelity.paired.get((a, b), (None, None))
    return ReferencePair(
        A=a,
        B=b,
        panel=panel.name,
        kl_kind=panel.kl_kind,
        bootstrap=resampling_of(panel),
        gen=roles["gen"],
        ctx=roles["ctx"],
        all=roles["all"],
        cuteafd_compare=comparison,
        cuteafd_paired_gate=verdict,
        engine_argmax_agreement_gen=_argmax_agreement(first, second, first["generated"]),
    )


def reference_results(derived: PanelFigures) -> Iterator[ResultFile]:
    for (_, arm), faults in derived.faults.items():
        yield REFERENCE_SCORE.path(derived.panel.name, arm), _reference_arm(derived, arm, faults)
    for a, b in derived.panel.pairs:
        yield REFERENCE_PAIR.path(derived.panel.name, a, b), _reference_pair(derived, a, b)
