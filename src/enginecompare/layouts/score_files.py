"""The layouts of the study's result files, which scoring writes so that the two can be laid side by side."""

from enginecompare.base.stored import Number, Stored
from enginecompare.compare.bootstrap import Estimate, Group, Metric, Metrics
from enginecompare.layouts.fidelity import AbsoluteVerdict, OneSidedComparison, PairedVerdict
from enginecompare.layouts.row_sources import ReferenceFacts, RowSource
from enginecompare.runs.artifacts import Artifact


class Stat(Stored):
    """A mean over rows, with its interval from resampling clusters."""

    value: Number
    n: float
    clusters: int
    ci95: list[float] | None
    boot_se: float | None
    clustered_se: float | None

    @classmethod
    def of(cls, mean: Estimate | None) -> "Stat | None":
        if mean is None:
            return None
        return cls(
            value=mean.value,
            n=mean.n,
            clusters=mean.clusters,
            ci95=mean.ci95,
            boot_se=mean.boot_se,
            clustered_se=mean.clustered_se,
        )


class Gap(Stored):
    """A paired difference, with its interval from resampling clusters."""

    A: float | None
    B: float | None
    B_minus_A: Number
    ci95: list[float] | None
    boot_se: float | None
    clustered_se: float | None

    @classmethod
    def of(cls, a: float | None, b: float | None, gap: Estimate | None) -> "Gap | None":
        if gap is None:
            return None
        return cls(A=a, B=b, B_minus_A=gap.value, ci95=gap.ci95, boot_se=gap.boot_se, clustered_se=gap.clustered_se)


Means = dict[str, Number | None]
"""`rows`, `clusters` and the bare mean of each metric."""
Figures = dict[str, Stat | Gap | Means | int | str | None]
"""`rows`, `clusters` and an entry for each metric."""


def stats_of(group: Group, metrics: Metrics) -> Figures:
    size: Figures = {"rows": len(group.rows), "clusters": len(group.ids)}
    return size | {name: Stat.of(group.estimate(metric)) for name, metric in metrics.items()}


def gap_of(group: Group, first: Metric, second: Metric) -> Gap | None:
    return Gap.of(group.mean(first), group.mean(second), group.difference(first, second))


def gaps_of(group: Group, first: Metrics, second: Metrics) -> Figures:
    head = stats_of(group, {}) | {"direction": "B - A"}
    return head | {name: gap_of(group, first[name], second[name]) for name in first}


def means_by_cluster(group: Group, metrics: Metrics) -> dict[str, Means]:
    means = {name: group.cluster_means(metric) for name, metric in metrics.items()}
    return {
        id_: {"rows": int(size), "clusters": 1, **{name: means[name][id_] for name in means}}
        for id_, size in zip(map(str, group.ids), group.sizes, strict=True)
    }


class Alignment(Stored):
    """Mean NLL of the tokens around the predicted one. Rows in their place predict that one far best."""

    nll_offset_minus1: float | None
    nll_offset_0: float | None
    nll_offset_plus1: float | None
    aligned: bool


class ByRole(Stored):
    """The figures of a reference panel's generated rows (`gen`), its context rows (`ctx`) or `all`."""

    overall: Figures
    by_block: dict[str, Figures]
    by_bucket: dict[str, Figures]
    by_window: dict[str, Means]


Resampling = dict[str, Number | str]


class TeacherScore(Artifact):
    """One arm against a teacher's full rows."""

    format_name = "pa-score"

    arm: str
    panel: str
    kl_kind: str
    bootstrap: Resampling
    engine_dir: str
    teacher: ReferenceFacts
    windows: int
    rows: int
    teacher_top1_ties: int
    estimator: str
    overall: Figures
    per_window: dict[str, Means]
    sources: dict[str, RowSource]
    alignment: dict[str, dict[str, Alignment]]
    errors: list[str]
    notes: list[str]


class TeacherPair(Artifact):
    """B minus A, both against a teacher's full rows."""

    format_name = "pa-paired"

    A: str
    B: str
    panel: str
    kl_kind: str
    bootstrap: Resampling
    overall: Figures
    top1_discordance: Means | None


class ReferenceScore(Artifact):
    """One arm against a top-k reference."""

    format_name = "pb-score"

    arm: str
    panel: str
    kl_kind: str
    bootstrap: Resampling
    engine: str
    layout: str
    reference: ReferenceFacts
    sum_order: str
    windows: int
    positions: int
    reference_top1_ties: int
    clamped_negative_kl: int | None
    min_unclamped_kl: Number
    cuteafd_verdict_gen: AbsoluteVerdict | None
    summary: dict[str, ByRole]
    sources: dict[str, RowSource]
    alignment: dict[str, Alignment]
    errors: list[str]
    notes: list[str]


class ReferencePair(Artifact):
    """B minus A, both against a top-k reference."""

    format_name = "pb-paired"

    A: str
    B: str
    panel: str
    kl_kind: str
    bootstrap: Resampling
    gen: ByRole
    ctx: ByRole
    all: ByRole
    cuteafd_compare: OneSidedComparison | None
    cuteafd_paired_gate: PairedVerdict | None
    engine_argmax_agreement_gen: float | None


class PairScore(Artifact):
    """Two arms against each other, with no teacher."""

    format_name = "q2-score"

    A: str
    B: str
    A_dir: str
    B_dir: str
    A_repeat: str | None
    B_repeat: str | None
    panel: str
    kl_kind: str
    bootstrap: Resampling
    cluster: str
    documents: list[str]
    rows: int
    windows: int
    groups: dict[str, dict[str, Gap | Figures | None]]
    per_window: dict[str, dict[str, Number | str | dict[str, Alignment] | dict[str, RowSource] | None]]
    not_a_result: str
    errors: list[str]
    notes: list[str]
