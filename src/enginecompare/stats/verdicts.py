"""The verdict on one declared comparison: differs, no difference beyond a bound, no worse, or inconclusive."""

import math
from dataclasses import dataclass, field
from typing import Literal

from enginecompare.base.stored import Number
from enginecompare.base.text import counted
from enginecompare.protocol.model import Pair
from enginecompare.stats.difference import Difference
from enginecompare.stats.gate import Status, is_too_noisy, remarks_on, status_of, why_undecided
from enginecompare.stats.measure import Measure
from enginecompare.stats.projection import more_needed

Outcome = Literal["differs", "no difference", "no worse", "inconclusive"]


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


def verdict_id(measure: Measure, pair: Pair) -> str:
    return f"{measure.name}:{pair[0]}-vs-{pair[1]}"


def in_words(pair: Pair) -> str:
    baseline, candidate = pair
    return f"{candidate} against {'itself' if baseline == candidate else baseline}"


def is_told_from_zero(difference: Difference) -> bool:
    """Where the declared interval is the bootstrap's, which runs narrow, the t-interval must agree."""
    return difference.widest.excludes_zero and abs(difference.estimate) > (difference.floor or 0)


def result_of(measure: Measure, difference: Difference | None, is_revised: bool) -> Outcome:
    if difference and math.isinf(difference.estimate):
        return "differs"
    if difference is None or not difference.is_claimable:
        return "inconclusive"
    status = status_of(measure, difference)
    if difference.is_never_zero:
        return "differs" if status == "regression" else "no worse" if status == "pass" else "inconclusive"
    if is_told_from_zero(difference):
        return "differs"
    if difference.bound <= measure.margin and not is_too_noisy(measure, difference):
        return "no difference"
    return "no worse" if is_revised and status == "pass" else "inconclusive"


def judge(
    pair: Pair, measure: Measure, difference: Difference | None, absence: str = "", *, is_revised: bool = True
) -> Verdict:
    """`absence` says why there is no difference to judge. `is_revised` is that of `Records`."""
    (baseline, candidate), result = pair, result_of(measure, difference, is_revised)
    head = verdict_id(measure, pair), baseline, candidate, measure.name, result
    subject = f"{in_words(pair)}, {measure.title}"
    if difference is None:
        absence = absence or (measure.why_no_difference if is_revised else "")
        return Verdict(*head, f"{subject}: inconclusive, since {absence or 'it has not been measured on both'}.")
    numbers = _figures(measure, difference)
    if not math.isfinite(difference.estimate):
        return Verdict(
            *head, f"{subject}: {result}; one of them gives no probability to a token that the other allows.", numbers
        )

    measured = (
        measure.spell_interval(difference.declared) if difference.declared else measure.spell(difference.estimate)
    )
    evidence, status = f"{measured} over {difference.unit.counted(difference.count)}", status_of(measure, difference)
    margin = f"the margin of {measure.spell_size(measure.margin)}"
    if difference.is_never_zero and result != "inconclusive":
        text = f"{'within' if status == 'pass' else 'beyond'} {margin}, at {evidence}"
    elif result == "differs":
        text = _differs(measure, difference, evidence, status if is_revised else None)
    elif result == "no difference":
        text = _no_difference(measure, difference, evidence)
        numbers["bound"] = measure.shown(difference.bound)
    elif result == "no worse":
        text = f"no worse, within {margin}; {evidence}"
    elif is_revised:
        reason = why_undecided(measure, difference) if difference.is_claimable else "that is too few to go by"
        text = f"inconclusive; {evidence}; {reason}"
    else:
        more = more_needed(difference, measure.margin)
        text = _with_projection(measure, difference, evidence, more)
        numbers |= {"more_needed": float(more)} if more else {}
    return Verdict(*head, f"{subject}: {'; '.join([text, *remarks_on(difference, status)])}.", numbers)


def _figures(measure: Measure, difference: Difference) -> dict[str, Number]:
    numbers: dict[str, Number] = {"estimate": measure.shown(difference.estimate), "n": float(difference.count)}
    if not math.isfinite(difference.estimate):
        return numbers
    if difference.declared:
        numbers |= {"low": measure.shown(difference.declared.low), "high": measure.shown(difference.declared.high)}
    if difference.floor is not None:
        numbers["noise_floor"] = measure.shown(difference.floor)
    if difference.by_document:
        numbers |= {"by_document_low": difference.by_document.low, "by_document_high": difference.by_document.high}
    return numbers


def _no_difference(measure: Measure, difference: Difference, evidence: str) -> str:
    text, coarser = f"no difference beyond {measure.spell_size(difference.bound)}; {evidence}", difference.by_document
    if coarser and max(-coarser.low, coarser.high) > measure.margin:
        text += f", though by document it is {measure.spell_interval(coarser)}"
    return text


def _with_projection(measure: Measure, difference: Difference, evidence: str, more: int | None) -> str:
    within_floor = difference.floor is not None and abs(difference.estimate) <= difference.floor
    noise = f", within the noise floor of {measure.spell_size(difference.floor or 0)}" if within_floor else ""
    remedy = f"about {difference.unit.more(more)} would settle it" if more else "only less noise would settle it"
    return f"inconclusive; {evidence}{noise}; {remedy}"


def _differs(measure: Measure, difference: Difference, evidence: str, status: Status | None) -> str:
    is_worse = difference.estimate * measure.harm > 0
    text = f"differs, {'worse' if is_worse else 'better'} at {evidence}"
    if difference.bound <= measure.margin:
        text += ", all of it within the margin"
    elif is_worse and status:
        text += ", beyond the margin" if status == "regression" else ", which may or may not be within the margin"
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
