"""The result files of a pair panel, in the study's layout."""

from collections.abc import Iterator

import numpy as np

from enginecompare.base.windows import Array
from enginecompare.blocks.precision.arm_results import ResultFile, folder_of_rows, resampling_of
from enginecompare.blocks.precision.panel_figures import PanelFigures
from enginecompare.blocks.precision.records import PAIR_SCORE
from enginecompare.blocks.precision.row_faults import Faults, noise_floors
from enginecompare.blocks.precision.scored_panel import ScoredPanel, Series
from enginecompare.layouts.positions_csv import kl_field
from enginecompare.layouts.score_files import Figures, Gap, PairScore, gap_of, means_by_cluster, stats_of
from enginecompare.stats.groups import Columns, Group, Metric, Metrics


def _metrics(panel: ScoredPanel, table: Columns) -> Metrics:
    kl = kl_field(panel.kind, panel.top_k)
    columns = {f"{kl}_ab": "kl", f"{kl}_ba": "kl_ba", "js": "js", "top1_agree": "top1"}
    return {name: Metric(table[column]) for name, column in columns.items()}


def _window_groups(panel: ScoredPanel) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {"overall": list(range(len(panel.windows)))}
    for pattern in ("length={0.length_bucket}", "type={0.doc_type}", "length={0.length_bucket},type={0.doc_type}"):
        for index, window in enumerate(panel.windows):
            groups.setdefault(pattern.format(window), []).append(index)
    return groups


def _summary(panel: ScoredPanel, series: Series, windows: list[int]) -> dict[str, Gap | Figures | None]:
    def by_document(table: Columns, chosen: Array | list[int]) -> Group:
        return panel.grouped(table, "doc_id", np.isin(table["window"], chosen))

    table = panel.tables[series]
    group, metrics = by_document(table, windows), _metrics(panel, table)
    summary: dict[str, Gap | Figures | None] = {
        "nll_paired": gap_of(group, Metric(table["a_nll"]), Metric(table["b_nll"])),
        "entropy_paired": gap_of(group, Metric(table["a_entropy"]), Metric(table["b_entropy"])),
        "between_engines": stats_of(group, metrics),
    }
    for side, repeat in noise_floors(panel, series).items():
        floor = panel.tables[repeat]
        if len(repeated := np.intersect1d(windows, floor["window"])):
            within, between = by_document(floor, repeated), by_document(table, repeated)
            summary[f"noise_floor_{side}"] = stats_of(within, _metrics(panel, floor)) | {
                "dnll_repeat": gap_of(within, Metric(floor["a_nll"]), Metric(floor["b_nll"])),
                "between_engines_same_rows": {name: between.mean(metric) for name, metric in metrics.items()},
            }
    return summary


def _pair(panel: ScoredPanel, series: Series, faults: Faults) -> PairScore:
    table, floors = panel.tables[series], noise_floors(panel, series)
    nll = {"nll_A": Metric(table["a_nll"]), "nll_B": Metric(table["b_nll"])}
    means = means_by_cluster(panel.grouped(table, "window_id"), {**nll, **_metrics(panel, table)})
    for side, repeat in floors.items():
        floor = panel.tables[repeat]
        metrics = {f"{name}_{side}{side}2": metric for name, metric in _metrics(panel, floor).items()}
        for window_id, within in means_by_cluster(panel.grouped(floor, "window_id"), metrics).items():
            means[window_id] |= within
    labels = {"A": series.first, "B": series.second} | {f"{side}2": repeat.second for side, repeat in floors.items()}
    windows = {window.window_id: window for window in panel.windows}
    return PairScore(
        A=series.first,
        B=series.second,
        A_dir=folder_of_rows(panel, series.first),
        B_dir=folder_of_rows(panel, series.second),
        A_repeat=labels.get("A2"),
        B_repeat=labels.get("B2"),
        panel=panel.name,
        kl_kind=panel.kl_kind,
        bootstrap=resampling_of(panel),
        cluster="document",
        documents=sorted({window.doc_id for window in panel.windows}),
        rows=len(table["row"]),
        windows=len(panel.windows),
        groups={name: _summary(panel, series, chosen) for name, chosen in _window_groups(panel).items()},
        per_window={
            id_: {
                **means[id_],
                **{key: getattr(windows[id_], key) for key in ("doc_id", "doc_type", "length_bucket")},
                "alignment": faults.alignment[id_],
                "sources": {
                    key: panel.sources[label][id_] for key, label in labels.items() if id_ in panel.sources[label]
                },
            }
            for id_ in means
        },
        not_a_result="This panel measures disagreement. It cannot say which arm is closer to the unquantised model.",
        errors=faults.errors,
        notes=faults.notes,
    )


def pair_results(derived: PanelFigures) -> Iterator[ResultFile]:
    for series, faults in derived.faults.items():
        yield PAIR_SCORE.path(derived.panel.name, *series), _pair(derived.panel, series, faults)
