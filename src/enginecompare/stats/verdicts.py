"""The verdict on one declared comparison: differs, no difference beyond a bound, or inconclusive."""

import math
from dataclasses import dataclass, field
from typing import Literal

from enginecompare.base.stored import Number
from enginecompare.base.text import counted
from enginecompare.protocol.model import Pair
from enginecompare.stats.difference import Difference
from enginecompare.stats.intervals import observations_needed
from enginecompare.stats.measure import Measure

Outcome = Literal["differs", "no difference", "inconclusive"]

_HOPELESS = 100_000


@dataclass(frozen=True)
class Verdict:
    """The answer to one declared comparison in one measure."""

    id: str
    baseline: str
    candidate: str
    measure: str
    verdict: Outcome
    text: str
    figures: dict[str, Number] = field(default_factory=dict)
    """Ratios for speed, differences for the rest."""


def result_of(difference: Difference | None, margin: float) -> Outcome:
    if difference and math.isinf(difference.estimate):
        return "differs"
    if difference is None or not difference.is_claimable:
        return "inconclusive"
    # Where the declared interval is the bootstrap's, which runs narrow, the t-interval must agree.
    widest = difference.widest
    if widest.excludes_zero and abs(difference.estimate) > (difference.floor or 0):
        return "differs"
    return "no difference" if difference.bound <= margin else "inconclusive"


def more_needed(difference: Difference, margin: float) -> int | None:
    """How many more units would either exclude zero or bring the interval within the margin, if the gap stays."""
    if not difference.is_claimable:
        return max(1, max(difference.unit.fewest, 3) - difference.count)
    size = abs(difference.estimate)
    floor = difference.floor or 0
    half_width = max(size if size > floor else 0, margin - size if floor <= margin else 0)
    needed = observations_needed(difference.widest, difference.count, half_width)
    return needed - difference.count if needed and needed < _HOPELESS else None


def judge(pair: Pair, measure: Measure, difference: Difference | None, absence: str = "") -> Verdict:
    """`absence` says why there is no difference to judge."""
    (baseline, candidate), margin = pair, measure.margin
    result = result_of(difference, margin)
    head = f"{measure.name}:{baseline}-vs-{candidate}", baseline, candidate, measure.name, result
    subject = f"{candidate} against {baseline}, {measure.title}"
    if difference is None:
        return Verdict(*head, f"{subject}: inconclusive, since {absence or 'it has not been measured on both'}.")
    numbers: dict[str, Number] = {"estimate": measure.shown(difference.estimate), "n": float(difference.count)}
    if not math.isfinite(difference.estimate):
        return Verdict(
            *head, f"{subject}: {result}; one of them gives no probability to a token that the other allows.", numbers
        )

    measured = (
        measure.spell_interval(difference.declared) if difference.declared else measure.spell(difference.estimate)
    )
    evidence = f"{measured} over {difference.unit.counted(difference.count)}"
    if difference.declared:
        numbers |= {"low": measure.shown(difference.declared.low), "high": measure.shown(difference.declared.high)}
    if difference.floor is not None:
        numbers["noise_floor"] = measure.shown(difference.floor)
    if difference.by_document:
        numbers |= {"by_document_low": difference.by_document.low, "by_document_high": difference.by_document.high}

    if result == "differs":
        return Verdict(*head, f"{subject}: {_differs(measure, difference, margin, evidence)}.", numbers)
    if result == "no difference":
        bound = difference.bound
        text = f"{subject}: no difference beyond {measure.spell_size(bound)}; {evidence}"
        coarser = difference.by_document
        if coarser and max(-coarser.low, coarser.high) > margin:
            text += f", though by document it is {measure.spell_interval(coarser)}"
        return Verdict(*head, f"{text}.", numbers | {"bound": measure.shown(bound)})
    more = more_needed(difference, margin)
    within_floor = difference.floor is not None and abs(difference.estimate) <= difference.floor
    noise = f", within the noise floor of {measure.spell_size(difference.floor or 0)}" if within_floor else ""
    remedy = f"about {difference.unit.more(more)} would settle it" if more else "only less noise would settle it"
    return Verdict(
        *head,
        f"{subject}: inconclusive; {evidence}{noise}; {remedy}.",
        numbers | ({"more_needed": float(more)} if more else {}),
    )


def _differs(measure: Measure, difference: Difference, margin: float, evidence: str) -> str:
    text = f"differs, {'worse' if difference.estimate * measure.harm > 0 else 'better'} at {evidence}"
    if difference.bound <= margin:
        text += ", all of it within the margin"
    if difference.floor is None and difference.unit.has_floor:
        text += ", with no repeat to give a noise floor"
    if difference.documents is not None and not (difference.by_document and difference.by_document.excludes_zero):
        documents = counted(difference.documents, "document")
        coarser = (
            f"it is {measure.spell_interval(difference.by_document)}, which includes zero"
            if difference.by_document
            else "there is no interval"
        )
        text += f"; but they come from {documents}, and by document {coarser}"
    return text
