"""CuteAFD's fidelity tool: the verdicts that it gives on a reference panel, and its own records held against ours."""

import math
from pathlib import Path

import numpy as np
from pydantic import Field

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, expecting_layout, read_json
from enginecompare.base.stored import Number, Stored
from enginecompare.base.windows import Array
from enginecompare.compare.bootstrap import Columns, Group, Metric, minus, quantile
from enginecompare.layouts.row_sources import ReferenceFacts
from enginecompare.protocol.panels import BootstrapSettings
from enginecompare.runs.artifacts import Artifact

Z_95_ONE_SIDED = 1.6448536269514722
_RATE_SLACK = 1e-12
_WINDOW_TOP1_MIN = 0.80
_BLOCK_C_NLL_MARGIN = 0.01
_ERFC_SERIES = (
    -1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806,
    0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277,
)  # fmt: skip


class AbsoluteVerdict(Stored):
    """Whether one arm keeps within the reference's limits."""

    passes: bool = Field(alias="pass")
    positions: int
    top1: float | None
    kl: float | None
    confident_top1: float | None
    top3_contained: float | None
    top1_min: Number
    kl_max: Number
    confident_top1_min: Number
    top3_min: Number
    windows_below_80pct: list[str]
    reasons: list[str]


class Loss(Stored):
    """How much of a share the candidate loses, with one-sided bounds."""

    baseline: float | None
    candidate: float | None
    loss: Number
    lower95: float | None
    upper95: float | None


class OneSidedComparison(Stored):
    """What the candidate loses against the baseline, as the fidelity tool bounds it."""

    positions: int
    windows: int
    baseline_only: int
    candidate_only: int
    discordance: float
    top1_loss: float
    top1_upper95: float | None
    top1_se_bootstrap: float | None
    kl_delta: Number
    kl_upper95: float | None
    kl_se_clustered: float | None
    mcnemar_p: float
    confident_top1: Loss | None
    top3: Loss | None
    bootstrap: int
    seed: int


class PairedVerdict(Stored):
    """Whether that loss is within the reference's bar. The tool calls this its paired gate."""

    passes: bool = Field(alias="pass")
    reasons: list[str]


def absolute_verdict(table: Columns, group: Group, reference: ReferenceFacts) -> AbsoluteVerdict:
    tripwires, agreement = reference.expect.get("tripwires") or {}, Metric(table["top1"])
    top1, top1_min = group.mean(agreement), max(reference.expect.get("top1_min", 0), 0.90)
    confident = group.mean(Metric(table["top1"], table["confident"]))
    confident_min = tripwires.get("confident_top1_min", 0.98)
    top3, top3_min = group.mean(Metric(table["top3"])), tripwires.get("top3_min", 0.99)
    kl, kl_max = group.mean(Metric(table["kl"])), min(reference.expect.get("kl_max", math.inf), 0.06)
    by_window = group.cluster_means(agreement)
    poor = [window for window, share in by_window.items() if (share or 0) + _RATE_SLACK < _WINDOW_TOP1_MIN]

    shares = ("top1", top1, top1_min), ("confident_top1", confident, confident_min), ("top3_contained", top3, top3_min)
    reasons = [
        f"{name} is {share:.4f}, below {least}"
        for name, share, least in shares
        if share is not None and share + _RATE_SLACK < least
    ]
    if kl is None or not kl <= kl_max:
        reasons.append(f"kl is {kl:.4f}, above {kl_max}")
    if poor:
        reasons.append(f"top1 is below {_WINDOW_TOP1_MIN} in {len(poor)} of the windows")
    return AbsoluteVerdict(
        passes=not reasons,
        positions=len(group.rows),
        top1=top1,
        kl=kl,
        confident_top1=confident,
        top3_contained=top3,
        top1_min=top1_min,
        kl_max=kl_max,
        confident_top1_min=confident_min,
        top3_min=top3_min,
        windows_below_80pct=poor,
        reasons=reasons,
    )


def mcnemar_p(first_only: int, second_only: int) -> float:
    """With continuity correction, through the approximation of erfc whose digits the study published."""
    if first_only + second_only == 0:
        return 1.0
    x = math.sqrt(max(abs(first_only - second_only) - 1, 0) ** 2 / (first_only + second_only) / 2)
    t = 1 / (1 + x / 2)
    return min(1.0, t * math.exp(-x * x + float(np.polyval(_ERFC_SERIES[::-1], t))))


def one_sided_comparison(
    baseline: Columns, candidate: Columns, windows: Array, bootstrap: BootstrapSettings
) -> OneSidedComparison:
    generated = baseline["generated"]
    group = Group(windows, bootstrap, generated)
    lost = minus(baseline["top1"], candidate["top1"])
    baseline_only, candidate_only = int((lost[generated] > 0).sum()), int((lost[generated] < 0).sum())
    top1, kl = group.estimate(Metric(lost)), group.estimate(Metric(minus(candidate["kl"], baseline["kl"])))
    assert top1 and kl

    def loss(name: str, rows: Array) -> Loss | None:
        chosen = Group(windows, bootstrap, rows)
        gap = chosen.estimate(Metric(minus(baseline[name], candidate[name])))
        if gap is None:
            return None
        before, after = (chosen.mean(Metric(table[name])) for table in (baseline, candidate))
        return Loss(
            baseline=before, candidate=after, loss=gap.value, lower95=gap.quantile(0.05), upper95=gap.quantile(0.95)
        )

    return OneSidedComparison(
        positions=len(group.rows),
        windows=len(group.ids),
        baseline_only=baseline_only,
        candidate_only=candidate_only,
        discordance=(baseline_only + candidate_only) / len(group.rows),
        top1_loss=top1.value,
        top1_upper95=None if top1.boot_se is None else top1.value + Z_95_ONE_SIDED * top1.boot_se,
        top1_se_bootstrap=top1.boot_se,
        kl_delta=kl.value,
        kl_upper95=kl.quantile(0.95),
        kl_se_clustered=kl.clustered_se,
        mcnemar_p=mcnemar_p(baseline_only, candidate_only),
        confident_top1=loss("top1", generated & baseline["confident"]),
        top3=loss("top3", generated),
        bootstrap=bootstrap.iters,
        seed=bootstrap.seed,
    )


def paired_verdict(
    comparison: OneSidedComparison, both_pass: bool, block_c_nll_rise: float | None, reference: ReferenceFacts
) -> PairedVerdict:
    """Meant for changes within one engine; across engines it is only an analogy."""
    bar, tripwires = reference.paired_bar, reference.expect.get("tripwires") or {}
    reasons = [] if both_pass else ["an arm fails the absolute verdict"]
    if comparison.windows < 2:
        return PairedVerdict(passes=False, reasons=[*reasons, "there are fewer than 2 windows"])
    for name, upper, margin in (
        ("top1_upper95", comparison.top1_upper95, bar.get("top1_margin", 0.005)),
        ("kl_upper95", comparison.kl_upper95, bar.get("kl_margin", 0.005)),
    ):
        if upper is None or not upper < margin:
            reasons.append(f"{name} is {math.inf if upper is None else upper:.4f}, not below {margin}")
    for name, loss, margin in (
        ("confident_top1", comparison.confident_top1, tripwires.get("confident_drop_margin", 0.01)),
        ("top3", comparison.top3, tripwires.get("top3_drop_margin", 0.005)),
    ):
        if loss and (loss.lower95 or 0) > margin:
            reasons.append(f"{name} drops by at least {loss.lower95:.4f}, more than {margin}")
    if block_c_nll_rise is not None and not block_c_nll_rise <= _BLOCK_C_NLL_MARGIN:
        reasons.append(f"block C's NLL rises by {block_c_nll_rise:.4f}, more than {_BLOCK_C_NLL_MARGIN}")
    return PairedVerdict(passes=not reasons, reasons=reasons)


_RECORD_TOLERANCE = 1e-10
_MEAN_TOLERANCE = 1e-12
_REFERENCE_SIDE = {"reference_argmax": "ref_argmax", "ref_nll": "ref_nll", "confident": "confident"}
_ENGINE_SIDE = {"argmax": "argmax", "agree": "top1", "top3_contained": "top3", "agree_text": "agree_text"}


class Validation(Artifact):
    """Our scores of an arm, held against those of the engine's own fidelity tool."""

    format_name = "pb-validation"

    arm: str
    mode: str
    records: int
    passes: bool = Field(alias="pass")
    failures: list[str]
    differences: dict[str, dict[str, Number]] = {}
    unequal_records: dict[str, int] = {}


def read_cli_score(path: Path) -> Json:
    """`records`, and the tool's own `kl` and `top1` if stated, from a run, a standard-tier run or a bare list."""
    content = read_json(path)
    with expecting_layout(path, "a result of cuteafd bench fidelity"):
        if isinstance(content, list):
            return {"records": content}
        if "score" in content:
            return dict(content["score"])
        return {"records": [record for part in ("decode", "prefill") for record in content[part]["score"]["records"]]}


def validate_against_cli(arm: str, table: Columns, score: Json, *, same_dump: bool) -> Validation:
    """`table` also holds each row's `window_id`, `block` and `bucket`.

    With `same_dump` the engine's side must agree too; of another capture its differences are only reported.
    """
    mode = "same-dump" if same_dump else "separate-capture"
    keys = list(zip(table["window_id"].tolist(), (table["row"] + 1).tolist(), strict=True))
    with expecting_layout(f"The records of {arm}", "a list of fidelity records"):
        by_key = {(record["window"], record["position"]): record for record in score["records"]}
        if len(by_key) != len(score["records"]):
            raise InputError(f"The records of {arm} hold a position twice.")
        if strays := sorted(by_key.keys() ^ set(keys)):
            failure = f"{len(strays)} positions are on one side only, first {strays[0]}"
            return Validation(arm=arm, mode=mode, records=len(by_key), passes=False, failures=[failure])
        names = ("role", "block", "bucket", "kl", "nll", *_REFERENCE_SIDE, *_ENGINE_SIDE)
        theirs = {name: np.array([by_key[key][name] for key in keys]) for name in names}
        gaps = {name: minus(table[name], theirs[name].astype(np.float64)) for name in ("kl", "nll")}

    ours = {name: table[column] for name, column in (_REFERENCE_SIDE | _ENGINE_SIDE).items()}
    ours |= {label: table[label] for label in ("block", "bucket")}
    ours["role"] = np.where(table["generated"], "gen", "ctx")
    unequal = {name: values != theirs[name] for name, values in ours.items()}
    must_hold = {name: rows for name, rows in unequal.items() if same_dump or name not in _ENGINE_SIDE}
    means: dict[str, float] = {}
    if same_dump:
        must_hold |= {name: ~(np.abs(gap) <= _RECORD_TOLERANCE) for name, gap in gaps.items()}
        means = {f"mean {name}": gap.mean() for name, gap in gaps.items()}
        if table["generated"].any():
            means |= {f"mean {name} of generated rows": gap[table["generated"]].mean() for name, gap in gaps.items()}
        means |= {f"score.{name}": table[name].mean() - score[name] for name in ("kl", "top1") if name in score}
    failures = [
        f"{name} differs in {rows.sum()} records, first {keys[rows.argmax()]}"
        for name, rows in must_hold.items()
        if rows.any()
    ]
    failures += [f"{name} differs by {gap:.3g}" for name, gap in means.items() if not abs(gap) <= _MEAN_TOLERANCE]
    differences = {
        name: {
            "max_abs": float(np.abs(gap).max()),
            "mean_abs": float(np.abs(gap).mean()),
            "p99_abs": quantile(np.sort(np.abs(gap)), 0.99),
            "mean": float(gap.mean()),
        }
        for name, gap in gaps.items()
    }
    counts = {name: int(rows.sum()) for name, rows in unequal.items()}
    return Validation(
        arm=arm,
        mode=mode,
        records=len(by_key),
        passes=not failures,
        failures=failures,
        differences=differences,
        unequal_records=counts,
    )
