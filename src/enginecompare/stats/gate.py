"""The gate: a candidate passes only when the whole interval of each difference lies within the margin."""

import math
from dataclasses import dataclass, field
from typing import Literal

from enginecompare.protocol.model import Pair
from enginecompare.stats.difference import Difference
from enginecompare.stats.measure import Measure

Status = Literal["pass", "regression", "inconclusive"]


@dataclass(frozen=True)
class GateCheck:
    baseline: str
    candidate: str
    measure: str
    status: Status
    difference: str
    limit: str
    reason: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    baseline_value: str = ""
    candidate_value: str = ""
    """Each arm's own figure, with its unit."""


def worst_status(statuses: list[Status]) -> Status:
    return "regression" if "regression" in statuses else "pass" if set(statuses) == {"pass"} else "inconclusive"


def is_too_noisy(measure: Measure, difference: Difference) -> bool:
    return difference.pass_needs_floor and (difference.floor is None or difference.floor > measure.margin)


def status_of(measure: Measure, difference: Difference | None) -> Status:
    """On which side of the margin a difference lies, if that is known."""
    if difference and math.isinf(difference.estimate):
        return "regression" if difference.estimate * measure.harm > 0 else "pass"
    if difference is None or not difference.is_claimable:
        return "inconclusive"
    least, most = sorted(end * measure.harm for end in difference.widest.bounds)
    if most <= measure.margin and not is_too_noisy(measure, difference):
        return "pass"
    is_beyond = least > measure.margin and abs(difference.estimate) > (difference.floor or 0)
    return "regression" if is_beyond else "inconclusive"


def why_undecided(measure: Measure, difference: Difference) -> str:
    least, most = sorted(end * measure.harm for end in difference.widest.bounds)
    if least <= measure.margin < most:
        assert difference.declared
        near, far = sorted(end * measure.harm for end in difference.declared.bounds)
        if difference.second_opinion and not near <= measure.margin < far:
            confirming = measure.spell_interval(difference.second_opinion)
            return f"the t-interval that has to confirm it, {confirming}, spans the limit"
        if math.isinf(most):
            return f"the {difference.unit.name}s are too unequal for so few to give a bound"
        return "the interval spans the limit"
    if difference.floor is None:
        return "no repeat shows how far the machine drifts"
    return f"repeats of one arm differ by {measure.spell_size(difference.floor)}"


def remarks_on(difference: Difference, status: Status) -> list[str]:
    return [*difference.remarks, *(difference.remarks_on_pass if status == "pass" else ())]


def apply_margin(pair: Pair, measure: Measure, difference: Difference | None, absence: str) -> GateCheck:
    margin, status = measure.margin, status_of(measure, difference)
    head, limit = (*pair, measure.name, status), measure.spell(measure.harm * margin)
    if difference is None:
        return GateCheck(*head, "", limit, absence or measure.why_no_difference or "there is nothing to pair")
    numbers = {"estimate": measure.shown(difference.estimate), "limit": measure.shown(measure.harm * margin)}
    if math.isinf(difference.estimate):
        return GateCheck(*head, "infinite", limit, "", numbers)
    if not difference.is_claimable:
        reason = f"too few to go by: {difference.unit.counted(difference.count)}"
        return GateCheck(*head, measure.spell(difference.estimate), limit, reason, numbers)

    assert difference.declared
    interval, floor, reasons = difference.declared, difference.floor or 0, []
    numbers |= {"low": measure.shown(interval.low), "high": measure.shown(interval.high)}
    if status == "regression":
        reasons.append("the whole interval lies beyond the limit")
    elif status == "inconclusive":
        reasons.append(why_undecided(measure, difference))
    elif floor > margin:
        reasons.append(f"though repeats of one arm differ by {measure.spell_size(floor)}")
    reasons += remarks_on(difference, status)
    return GateCheck(*head, measure.spell_interval(interval), limit, "; ".join(reasons), numbers)
