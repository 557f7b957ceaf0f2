"""Every file that follows from a scored panel, in the published study's layouts."""

import math
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from enginecompare.base.console import note
from enginecompare.base.errors import CheckFailed, InputError
from enginecompare.base.files import write_atomic
from enginecompare.base.hashing import sha256_file
from enginecompare.base.text import counted
from enginecompare.base.windows import Array
from enginecompare.blocks.precision.panel_figures import PanelFigures, noise_floors
from enginecompare.blocks.precision.records import (
    PAIR_SCORE,
    REFERENCE_PAIR,
    REFERENCE_SCORE,
    SCORES_INDEX,
    TAILS,
    TEACHER_PAIR,
    TEACHER_SCORE,
    VALIDATION,
    Faults,
    columns_bytes,
    positions_file,
)
from enginecompare.blocks.precision.scored_panel import MEAN_OF, ScoredPanel, Series
from enginecompare.compare.bootstrap import Columns, Group, Metric, Metrics, minus
from enginecompare.layouts.fidelity import Validation
from enginecompare.layouts.positions import Tails, kl_field
from enginecompare.layouts.score_files import (
    ByRole,
    Figures,
    Gap,
    PairScore,
    ReferencePair,
    ReferenceScore,
    Resampling,
    TeacherPair,
    TeacherScore,
    gap_of,
    gaps_of,
    means_by_cluster,
    stats_of,
)
from enginecompare.runs.artifacts import Artifact, Inputs
from enginecompare.runs.redaction import Redactor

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
        "confident_top1": Metric(table.get("confident_top1", table["top1"]), table["confident"]),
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
            teacher_top1_ties=round(float(table["ref_tie"].sum())),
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
            top1_discordance=discordance if panel.has_rows and MEAN_OF not in a + b else None,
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
        positions=len(table["window"]),
        reference_top1_ties=round(float(table["ref_tie"].sum())),
        clamped_negative_kl=int((table["kl_unclamped"] < 0).sum()) if panel.has_rows else None,
        min_unclamped_kl=float(table["kl_unclamped"].min()) if panel.has_rows else math.nan,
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
        rows=len(table["window"]),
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


_RESULTS = {"teacher": teacher_results, "reference": reference_results, "pair": pair_results}


def result_files(derived: PanelFigures) -> dict[str, Artifact]:
    """By their path in a run."""
    files: dict[str, Artifact] = {}
    for name, record in _RESULTS[derived.panel.kind](derived):
        if files.setdefault(name, record) is not record:
            raise InputError(f"Two results would both be written to {PurePosixPath(name).name}. Rename an arm.")
    _, tails = derived.positions
    return files | {TAILS.path(derived.panel.name): tails} if tails else files


class Destination(typing.Protocol):
    folder: Path

    @property
    def redactor(self) -> Redactor: ...

    def write(self, name: str, record: Artifact, inputs: Inputs) -> None: ...


@dataclass(frozen=True)
class Scored:
    derived: PanelFigures
    files: list[str]
    errors: list[str]
    """Faults that make the results doubtful, though they were written."""

    @property
    def failures(self) -> list[str]:
        return [f"{self.derived.panel.name}: {error}" for error in self.errors]


def require_sound(scored: Sequence[Scored]) -> None:
    if failures := [failure for one in scored for failure in one.failures]:
        lines = [f"The results are written, with {counted(len(failures), 'fault')}:", *failures[:10]]
        if len(failures) > 10:
            lines.append(f"and {len(failures) - 10} more, under `errors` in the result files")
        raise CheckFailed("\n  ".join(lines))


def write_panel(
    panel: ScoredPanel, to: Destination, place: Callable[[str], str], inputs: Inputs, validations: Sequence[Validation]
) -> Scored:
    """`place` gives the name in the destination for a path in a run."""
    for sources in panel.sources.values():
        for source in sources.values():
            source.path = to.redactor.apply(source.path)
    derived = PanelFigures(panel)
    documents = result_files(derived) | {VALIDATION.path(panel.name, one.arm): one for one in validations}
    tables = {series: place(panel.rows_file(series)) for series in panel.tables}
    for series, name in tables.items():
        if panel.has_rows:
            write_atomic(to.folder / name, columns_bytes(panel.tables[series]))
        else:
            to.write(name, panel.sums[series], {})
    csv_name, index = place(positions_file(panel.name)), place(SCORES_INDEX.path(panel.name))
    if panel.has_rows:
        write_atomic(to.folder / csv_name, derived.positions[0])
    to.write(index, panel.index(), {**inputs, **{name: sha256_file(to.folder / name) for name in tables.values()}})
    origin = {index: sha256_file(to.folder / index)}
    for name, record in documents.items():
        to.write(place(name), record, origin | {csv_name: record.input_sha256} if isinstance(record, Tails) else origin)
    for message in derived.notes:
        note(f"Note: {message}")
    failures = [
        f"{one.arm} disagrees with the engine's own records: {text}." for one in validations for text in one.failures
    ]
    files = [index, *tables.values(), *[csv_name] * panel.has_rows, *map(place, documents)]
    return Scored(derived, files, derived.errors + failures)
