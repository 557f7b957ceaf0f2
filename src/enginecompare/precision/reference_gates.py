"""The verdicts that CuteAFD's fidelity tool gives on a reference panel's generated rows."""

import math

import numpy as np

from enginecompare.base.jsonio import Json
from enginecompare.base.windows import Array
from enginecompare.precision.columns import Columns
from enginecompare.precision.groups import Group, Metric, minus
from enginecompare.protocol.panels import BootstrapSettings

_Z_95_ONE_SIDED = 1.6448536269514722
_RATE_SLACK = 1e-12
_WINDOW_TOP1_MIN = 0.80
_BLOCK_C_NLL_MARGIN = 0.01
_ERFC_SERIES = (
    -1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806,
    0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277,
)  # fmt: skip


def absolute_verdict(table: Columns, group: Group, expect: Json) -> Json:
    tripwires = expect.get("tripwires") or {}
    top1 = Metric(table["top1"])
    found: Json = {
        "positions": len(group.rows),
        "top1": group.mean(top1),
        "kl": group.mean(Metric(table["kl"])),
        "confident_top1": group.mean(Metric(table["top1"], table["confident"])),
        "top3_contained": group.mean(Metric(table["top3"])),
        "top1_min": max(expect.get("top1_min", 0), 0.90),
        "kl_max": min(expect.get("kl_max", math.inf), 0.06),
        "confident_top1_min": tripwires.get("confident_top1_min", 0.98),
        "top3_min": tripwires.get("top3_min", 0.99),
        "windows_below_80pct": [
            window
            for window, means in group.by_cluster({"top1": top1}).items()
            if means["top1"] + _RATE_SLACK < _WINDOW_TOP1_MIN
        ],
    }
    minima = {"top1": "top1_min", "confident_top1": "confident_top1_min", "top3_contained": "top3_min"}
    reasons = [
        f"{name} is {found[name]:.4f}, below {found[limit]}"
        for name, limit in minima.items()
        if found[name] is not None and found[name] + _RATE_SLACK < found[limit]
    ]
    if not found["kl"] <= found["kl_max"]:
        reasons.append(f"kl is {found['kl']:.4f}, above {found['kl_max']}")
    if found["windows_below_80pct"]:
        reasons.append(f"top1 is below {_WINDOW_TOP1_MIN} in {len(found['windows_below_80pct'])} of the windows")
    return {"pass": not reasons, **found, "reasons": reasons}


def mcnemar_p(first_only: int, second_only: int) -> float:
    """With continuity correction, through the approximation of erfc whose digits the study published."""
    if first_only + second_only == 0:
        return 1.0
    x = math.sqrt(max(abs(first_only - second_only) - 1, 0) ** 2 / (first_only + second_only) / 2)
    t = 1 / (1 + x / 2)
    return min(1.0, t * math.exp(-x * x + float(np.polyval(_ERFC_SERIES[::-1], t))))


def one_sided_comparison(baseline: Columns, candidate: Columns, windows: Array, bootstrap: BootstrapSettings) -> Json:
    generated = baseline["generated"]
    group = Group(windows, bootstrap, generated)
    lost = minus(baseline["top1"], candidate["top1"])
    baseline_only, candidate_only = int((lost[generated] > 0).sum()), int((lost[generated] < 0).sum())
    top1, kl = group.estimate(Metric(lost)), group.estimate(Metric(minus(candidate["kl"], baseline["kl"])))
    assert top1 and kl

    def loss(name: str, rows: Array) -> Json | None:
        chosen = Group(windows, bootstrap, rows)
        found = chosen.estimate(Metric(minus(baseline[name], candidate[name])))
        if found is None:
            return None
        return {
            "baseline": chosen.mean(Metric(baseline[name])),
            "candidate": chosen.mean(Metric(candidate[name])),
            "loss": found.value,
            "lower95": found.quantile(0.05),
            "upper95": found.quantile(0.95),
        }

    return {
        "positions": len(group.rows),
        "windows": len(group.ids),
        "baseline_only": baseline_only,
        "candidate_only": candidate_only,
        "discordance": (baseline_only + candidate_only) / len(group.rows),
        "top1_loss": top1.value,
        "top1_upper95": None if top1.boot_se is None else top1.value + _Z_95_ONE_SIDED * top1.boot_se,
        "top1_se_bootstrap": top1.boot_se,
        "kl_delta": kl.value,
        "kl_upper95": kl.quantile(0.95),
        "kl_se_clustered": kl.clustered_se,
        "mcnemar_p": mcnemar_p(baseline_only, candidate_only),
        "confident_top1": loss("top1", generated & baseline["confident"]),
        "top3": loss("top3", generated),
        "bootstrap": bootstrap.iters,
        "seed": bootstrap.seed,
    }


def paired_gate(comparison: Json, both_pass: bool, block_c_nll_rise: float | None, reference: Json) -> Json:
    """Meant for changes within one engine; across engines it is only an analogy."""
    bar, tripwires = reference.get("paired_bar") or {}, (reference.get("expect") or {}).get("tripwires") or {}
    reasons = [] if both_pass else ["an arm fails the absolute verdict"]
    if comparison["windows"] < 2:
        return {"pass": False, "reasons": [*reasons, "there are fewer than 2 windows"]}
    for name, margin in (("top1_upper95", bar.get("top1_margin", 0.005)), ("kl_upper95", bar.get("kl_margin", 0.005))):
        if comparison[name] is None or not comparison[name] < margin:
            reasons.append(
                f"{name} is {math.inf if comparison[name] is None else comparison[name]:.4f}, not below {margin}"
            )
    drops = {
        "confident_top1": tripwires.get("confident_drop_margin", 0.01),
        "top3": tripwires.get("top3_drop_margin", 0.005),
    }
    for name, margin in drops.items():
        if (lower := (comparison[name] or {}).get("lower95") or 0) > margin:
            reasons.append(f"{name} drops by at least {lower:.4f}, more than {margin}")
    if block_c_nll_rise is not None and not block_c_nll_rise <= _BLOCK_C_NLL_MARGIN:
        reasons.append(f"block C's NLL rises by {block_c_nll_rise:.4f}, more than {_BLOCK_C_NLL_MARGIN}")
    return {"pass": not reasons, "reasons": reasons}
