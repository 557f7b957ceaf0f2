"""The gate: a candidate passes only when the whole interval of each difference lies within the margin."""

import math
from dataclasses import dataclass, field
from typing import Literal

from enginecompare.protocol.model import Pair
from enginecompare.stats.difference import Difference
from enginecompare.stats.intervals import observations_needed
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


def worst_status(statuses: list[Status]) -> Status:
    return "regression" if "regression" in statuses else "pass" if set(statuses) == {"pass"} else "inconclusive"


def apply_margin(pair: Pair, measure: Measure, difference: Difference | None, absence: str) -> GateCheck:
    margin = measure.margin
    head, limit = (*pair, measure.name), measure.spell(measure.harm * margin)
    if difference is None:
        return GateCheck(*head, "inconclusive", "", limit, absence or "there is nothing to pair")
    numbers = {"estimate": measure.shown(difference.estimate), "limit": measure.shown(measure.harm * margin)}
    if math.isinf(difference.estimate):
        return GateCheck(
            *head, "regression" if difference.estimate * measure.harm > 0 else "pass", "infinite", limit, "", numbers
        )
    if not difference.is_claimable:
        reason = f"too few to go by: {difference.unit.counted(difference.count)}"
        return GateCheck(*head, "inconclusive", measure.spell(difference.estimate), limit, reason, numbers)

    interval = difference.widest
    least, most = sorted(end * measure.harm for end in interval.bounds)
    numbers |= {"low": measure.shown(interval.low), "high": measure.shown(interval.high)}
    shown = measure.spell_interval(interval)
    if most <= margin:
        floor = difference.floor or 0
        remark = f"though repeats of one arm differ by {measure.spell_size(floor)}" if floor > margin else ""
        return GateCheck(*head, "pass", shown, limit, remark, numbers)
    if least > margin and abs(difference.estimate) > (difference.floor or 0):
        return GateCheck(*head, "regression", shown, limit, "the whole interval lies beyond the limit", numbers)
    if least > margin:
        reason = f"repeats of one arm differ by as much, {measure.spell_size(difference.floor or 0)}"
        return GateCheck(*head, "inconclusive", shown, limit, reason, numbers)
    needed = observations_needed(interval, difference.count, abs(margin - difference.estimate * measure.harm))
    remedy = f"; about {difference.unit.more(needed - difference.count)} would settle it" if needed else ""
    return GateCheck(*head, "inconclusive", shown, limit, f"the interval spans the limit{remedy}", numbers)
