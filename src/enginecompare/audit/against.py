"""A run beside an earlier one, or beside the study's published files: does it reproduce them?"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from enginecompare.audit.published import WindowMeans
from enginecompare.base.jsonio import Json
from enginecompare.base.text import listing
from enginecompare.serving.receipts import Receipt
from enginecompare.serving.throughput import paired_requests
from enginecompare.stats.intervals import Interval, t_interval

# In the study, a second launch moved mean KL by about 1%; another build moves it by far more.
RELATIVE_TOLERANCE = 0.05
_IDENTICAL = 1e-12
# In a window's mean NLL, a float32 teacher moves by under 1e-6 between two CPUs, and by over 5e-5 in float16.
_SAME_TEACHER_NLL = 1e-5


@dataclass(frozen=True)
class Reproduction:
    panel: str
    arm: str
    result: str
    """`identical`, `reproduces`, `does not reproduce`, `inconclusive` or `not comparable`."""
    reason: str = ""
    earlier: Json = field(default_factory=dict)
    now: Json = field(default_factory=dict)
    """The means over all windows."""
    kl_change: Interval | None = None
    windows: list[Json] = field(default_factory=list)


def teachers_differ(earlier: Mapping[str, Json], now: Mapping[str, Json]) -> str | None:
    """From each window's `teacher_sha256` and `teacher_nll`, where known. Another machine's rounding is allowed."""

    def is_other(first: Json, second: Json) -> bool:
        (a, b), (x, y) = ([side.get(key) for side in (first, second)] for key in ("teacher_sha256", "teacher_nll"))
        if a and a == b:
            return False
        return bool(a and b) if x is None or y is None else not math.isclose(x, y, abs_tol=_SAME_TEACHER_NLL)

    odd = [id_ for id_ in now if is_other(earlier.get(id_, {}), now[id_])]
    return f"the teacher's rows of window {listing(odd, 3)} differ by more than rounding" if odd else None


def what_differs(earlier: WindowMeans, now: WindowMeans, arm: str) -> str | None:
    """Why two results of a panel may not be compared, if they may not."""
    before, after = earlier.arms[arm], now.arms[arm]
    if earlier.kl_kind != now.kl_kind:
        return f"the kind of KL was {earlier.kl_kind} and is {now.kl_kind}"
    if odd := [id_ for id_ in before | after if before.get(id_, {}).get("rows") != after.get(id_, {}).get("rows")]:
        return f"window {listing(odd, 3)} is missing on one side, or has other rows"
    hashes = {id_: [side.labels.get(id_, {}).get("tokens_sha256") for side in (earlier, now)] for id_ in after}
    if odd := [id_ for id_, (a, b) in hashes.items() if a and b and a != b]:
        return f"the tokens of window {listing(odd, 3)} differ"
    return teachers_differ(earlier.labels, now.labels)


def _overall(windows: dict[str, Json]) -> Json:
    entries = list(windows.values())
    sizes = [entry["rows"] for entry in entries]
    return {
        metric: float(np.average([entry[metric] for entry in entries], weights=sizes))
        for metric in entries[0]
        if metric != "rows"
    }


def reproduction(name: str, earlier: WindowMeans, now: WindowMeans, arm: str) -> Reproduction:
    if reason := what_differs(earlier, now, arm):
        return Reproduction(name, arm, "not comparable", reason)
    before, after = earlier.arms[arm], now.arms[arm]
    means = _overall(before), _overall(after)
    windows = [{"window": id_, "earlier": before[id_], "now": after[id_]} for id_ in after]
    changes = [after[id_]["kl"] - before[id_]["kl"] for id_ in after]
    change, tolerance = t_interval(changes), RELATIVE_TOLERANCE * means[0]["kl"]
    if all(
        abs(after[id_][metric] - before[id_][metric]) <= _IDENTICAL
        for id_ in after
        for metric in before[id_].keys() & after[id_]
    ):
        result = "identical"
    elif change and max(-change.low, change.high) <= tolerance:
        result = "reproduces"
    else:
        result = (
            "does not reproduce" if change and (change.low > tolerance or change.high < -tolerance) else "inconclusive"
        )
    return Reproduction(name, arm, result, "", *means, change, windows)


def receipts_differ(earlier: Receipt, now: Receipt) -> str | None:
    """What makes two receipts of one block unlike, if anything."""
    keys = [
        key
        for key in ("max_tokens", "temperature", "top_p", "extra_body")
        if (earlier.content.get(key) or 0) != (now.content.get(key) or 0)
    ]
    if keys:
        return ", ".join(f"{key} was {earlier.content.get(key)} and is {now.content.get(key)}" for key in keys)
    if now.content["block"] == "L":
        before, after = (
            {(r["prompt_sha256"], r["cap"], r["seed"]) for s in side.content["stages"] for r in s["requests"]}
            for side in (earlier, now)
        )
        return None if before == after else "the prompts, caps or seeds differ"
    pairs = paired_requests(earlier, now)
    if not pairs:
        return "they have no cell in common"
    unlike = sum(a["prompt_sha256"] != b["prompt_sha256"] for _, a, b in pairs)
    return f"the prompts of {unlike} of {len(pairs)} requests differ" if unlike else None
