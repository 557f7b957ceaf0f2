"""The result files of a pair panel, in the study's layout."""

from collections.abc import Iterator

import numpy as np

from enginecompare.base.jsonio import Json
from enginecompare.base.windows import Array
from enginecompare.precision.arm_results import Result, by_window, common_fields, rows_folder
from enginecompare.precision.columns import Columns
from enginecompare.precision.groups import Group, Metric, Metrics
from enginecompare.precision.row_faults import Faults
from enginecompare.precision.scored_panel import ScoredPanel, Series


def pair_metrics(panel: ScoredPanel, table: Columns) -> Metrics:
    columns = {f"{panel.kl_field}_ab": "kl", f"{panel.kl_field}_ba": "kl_ba", "js": "js", "top1_agree": "top1"}
    return {name: Metric(table[column]) for name, column in columns.items()}


def by_document(panel: ScoredPanel, table: Columns, rows: Array | None = None) -> Group:
    return Group(panel.label_of_rows(table, "doc_id"), panel.bootstrap, rows)


def _window_groups(panel: ScoredPanel) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {"overall": list(range(len(panel.windows)))}
    for pattern in ("length={length_bucket}", "type={doc_type}", "length={length_bucket},type={doc_type}"):
        for index, window in enumerate(panel.windows):
            groups.setdefault(pattern.format_map(window), []).append(index)
    return groups


def _summary(panel: ScoredPanel, table: Columns, floors: dict[str, Columns], windows: list[int]) -> Json:
    group, metrics = by_document(panel, table, np.isin(table["window"], windows)), pair_metrics(panel, table)
    summary = {
        "nll_paired": group.diff(Metric(table["a_nll"]), Metric(table["b_nll"])),
        "entropy_paired": group.diff(Metric(table["a_entropy"]), Metric(table["b_entropy"])),
        "between_engines": group.stats(metrics),
    }
    for side, floor in floors.items():
        repeated = np.intersect1d(windows, floor["window"])
        if len(repeated):
            own = by_document(panel, floor, np.isin(floor["window"], repeated))
            same_rows = by_document(panel, table, np.isin(table["window"], repeated))
            summary[f"noise_floor_{side}"] = own.stats(pair_metrics(panel, floor)) | {
                "dnll_repeat": own.diff(Metric(floor["a_nll"]), Metric(floor["b_nll"])),
                "between_engines_same_rows": {name: same_rows.mean(metric) for name, metric in metrics.items()},
            }
    return summary


def _pair(panel: ScoredPanel, series: Series) -> Json:
    table = panel.tables[series]
    arms = dict(zip("AB", series, strict=True))
    repeats = {side: panel.repeats[arm][0] for side, arm in arms.items() if panel.repeats.get(arm)}
    floors = {side: panel.tables[Series(arms[side], label)] for side, label in repeats.items()}

    faults = Faults()
    own = {"nll_A": Metric(table["a_nll"]), "nll_B": Metric(table["b_nll"])}
    per_window = by_window(panel, table).by_cluster({**own, **pair_metrics(panel, table)})
    faults.check_infinite(panel, table, series.name)
    for side, arm in arms.items():
        faults.check_side(panel, table, arm, f"{side.lower()}_", side)
    for side, floor in floors.items():
        faults.check_side(panel, floor, repeats[side], "b_", f"{side}2")
        faults.check_infinite(panel, floor, Series(arms[side], repeats[side]).name)
        metrics = {f"{name}_{side}{side}2": metric for name, metric in pair_metrics(panel, floor).items()}
        for window_id, means in by_window(panel, floor).by_cluster(metrics).items():
            per_window[window_id] |= means
    labels = arms | {f"{side}2": label for side, label in repeats.items()}
    for window in panel.windows:
        window_id = window["window_id"]
        per_window[window_id] |= {key: window[key] for key in ("doc_id", "doc_type", "length_bucket")} | {
            "alignment": faults.alignment[window_id],
            "sources": {
                key: panel.sources[label][window_id]
                for key, label in labels.items()
                if window_id in panel.sources[label]
            },
        }
    return {
        **arms,
        **{f"{side}_dir": rows_folder(panel, arm) for side, arm in arms.items()},
        **{f"{side}_repeat": repeats.get(side) for side in arms},
        **common_fields(panel),
        "cluster": "document",
        "documents": sorted({window["doc_id"] for window in panel.windows}),
        "rows": len(table["row"]),
        "windows": len(panel.windows),
        "groups": {name: _summary(panel, table, floors, windows) for name, windows in _window_groups(panel).items()},
        "per_window": per_window,
        "not_a_result": "This panel measures disagreement. It cannot say which arm is closer to the unquantised model.",
        **faults.fields(panel),
    }


def pair_results(panel: ScoredPanel) -> Iterator[Result]:
    for series in map(Series._make, panel.pairs):
        yield f"{panel.name}-{series.name}.json", "q2-score", _pair(panel, series)
