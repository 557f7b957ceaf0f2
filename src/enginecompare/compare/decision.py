"""The one decision on a pair of arms and a measure. The answer, the gate, the card and the plots are views of it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from enginecompare.base.stored import Number, Stored
from enginecompare.base.text import counted
from enginecompare.compare.finding import Finding, NotRun, StoredFinding, StoredNotRun
from enginecompare.compare.intervals import Interval
from enginecompare.compare.measure import Difference, Measure
from enginecompare.protocol.model import Pair
from enginecompare.runs.artifacts import Artifact

Outcome = Literal["worse", "differs", "better", "not checked", "undecided", "within margin"]
SIGNS: dict[Outcome, str] = {
    "worse": "✗",
    "differs": "≠",
    "better": "✓",
    "not checked": "!",
    "undecided": "?",
    "within margin": "=",
}
"""The outcome that matters most to a choice comes first."""
LOSSES: tuple[Outcome, ...] = ("worse", "differs")
PASSES: tuple[Outcome, ...] = ("better", "within margin")
OPEN: tuple[Outcome, ...] = ("not checked", "undecided")


class Verdict(Stored):
    """A decision, as a run stores it."""

    id: str
    baseline: str
    candidate: str
    measure: str
    verdict: Outcome
    reason: str
    text: str
    """One sentence that holds all of this."""
    figures: dict[str, Number]
    """Ratios for speed, differences for the rest."""


@dataclass(frozen=True)
class Decision:
    baseline: str
    candidate: str
    measure: Measure
    difference: Difference | None
    outcome: Outcome
    reason: str

    @property
    def pair(self) -> Pair:
        return self.baseline, self.candidate

    @property
    def id(self) -> str:
        return f"{self.measure.name}:{self.baseline}-vs-{self.candidate}"

    @property
    def is_against_itself(self) -> bool:
        """As an arm under load is held against the same arm alone."""
        return self.baseline == self.candidate

    @property
    def is_moot(self) -> bool:
        return self.measure.is_optional and self.reason == self.measure.why_no_difference

    @property
    def subject(self) -> str:
        return f"{self.candidate} against {'itself' if self.is_against_itself else self.baseline}, {self.measure.title}"

    @property
    def change(self) -> str:
        """The difference, with its interval if it has one that may be quoted."""
        if (difference := self.difference) is None:
            return ""
        if math.isinf(difference.estimate):
            return "infinite"
        if difference.declared and difference.is_claimable:
            return self.measure.spell_interval(difference.declared)
        return self.measure.spell(difference.estimate)

    @property
    def text(self) -> str:
        if (difference := self.difference) is None:
            return f"{self.subject}: {self.outcome}, since {self.reason}."
        evidence = f"{self.change} over {difference.unit.counted(difference.count)}"
        return f"{self.subject}: {self.outcome}; {evidence}; {self.reason}."

    @property
    def figures(self) -> dict[str, float]:
        if (difference := self.difference) is None:
            return {}
        shown = self.measure.shown
        figures = {"estimate": shown(difference.estimate), "n": float(difference.count)}
        if math.isinf(difference.estimate):
            return figures
        if interval := difference.declared:
            figures |= {"low": shown(interval.low), "high": shown(interval.high)}
        if difference.floor is not None:
            figures["noise_floor"] = shown(difference.floor)
        if coarser := difference.by_document:
            figures |= {"by_document_low": coarser.low, "by_document_high": coarser.high}
        return figures

    def stored(self) -> Verdict:
        return Verdict(
            id=self.id,
            baseline=self.baseline,
            candidate=self.candidate,
            measure=self.measure.name,
            verdict=self.outcome,
            reason=self.reason,
            text=self.text,
            figures=self.figures,
        )

    def as_json(self) -> dict[str, object]:
        return self.stored().as_json()


def _losses(measure: Measure, interval: Interval) -> tuple[float, float]:
    """The least and the most that an interval allows of a change for the worse. Of a distance, any change is one."""
    least, most = sorted(end * measure.harm for end in interval.bounds)
    return (least, most) if measure.says_which_is_right else (max(least, -most), max(most, -least))


def outcome_of(measure: Measure, difference: Difference | None, *, may_gain: bool = True) -> Outcome:
    """By the figures alone. A loss counts once it is beyond the margin, and a gain once it is real and may be."""
    if difference is None:
        return "not checked"
    loss: Outcome = "worse" if measure.says_which_is_right else "differs"
    if math.isinf(difference.estimate):
        return loss if difference.estimate * measure.harm > 0 else "better"
    if not difference.is_claimable or (difference.needs_floor and difference.floor is None):
        return "undecided"
    least, most = _losses(measure, difference.widest)
    if least > measure.margin and difference.is_told_from_zero:
        return loss
    if may_gain and most < 0 and difference.is_told_from_zero and difference.bound > measure.margin:
        return "better"
    is_too_noisy = difference.needs_floor and (difference.floor or 0) > measure.margin
    return "within margin" if most <= measure.margin and not is_too_noisy else "undecided"


def decide(
    pair: Pair,
    measure: Measure,
    difference: Difference | None,
    objections: Iterable[Finding] = (),
    *,
    absence: str = "",
    doubt_of_gain: str = "",
) -> Decision:
    """`absence` says why there is no difference. With a `doubt_of_gain`, a gain counts only as no loss."""
    outcome = outcome_of(measure, difference, may_gain=not doubt_of_gain)
    for objection in sorted(objections, key=lambda one: not one.voids):
        if objection.bears_on(measure, pair) and _withholds(objection, pair, outcome) and not absence:
            shown = None if objection.voids else difference
            return Decision(*pair, measure, shown, "not checked", objection.text.removesuffix("."))
    if difference is None:
        return Decision(
            *pair, measure, None, outcome, absence or measure.why_no_difference or "there is nothing to pair"
        )
    reasons = [_reason(measure, difference, outcome), doubt_of_gain, *_remarks(measure, difference, outcome)]
    return Decision(*pair, measure, difference, outcome, "; ".join(filter(None, reasons)))


def _withholds(objection: Finding, pair: Pair, outcome: Outcome) -> bool:
    baseline, candidate = pair
    if objection.voids or objection.cuts_both_ways or objection.subject.is_pair:
        return True
    winner = candidate if outcome in PASSES else baseline if outcome in LOSSES and baseline != candidate else None
    return winner in (objection.subject.arms or pair)


def _reason(measure: Measure, difference: Difference, outcome: Outcome) -> str:
    margin = f"the margin of {measure.spelt_tolerance}"
    if math.isinf(difference.estimate):
        return "one of them gives no probability to a token that the other allows"
    if outcome in LOSSES:
        return f"the whole interval lies beyond {margin}"
    if outcome == "better":
        return "the whole interval lies on the side of a gain"
    if outcome == "within margin":
        is_real = difference.is_told_from_zero and not difference.is_never_zero
        return f"{'the change is real, but ' * is_real}the interval rules out a loss beyond {margin}"
    if not (difference.declared and difference.is_claimable):
        return "that is too few to go by"
    if difference.needs_floor and difference.floor is None:
        return "with no rounds and no drift repeat, a change in the machine could have made it"
    (least, most), (near, far) = (_losses(measure, one) for one in (difference.widest, difference.declared))
    if not least <= measure.margin < most:
        return f"repeats of one arm differ by {measure.spell_size(difference.floor or 0)}"
    if difference.second_opinion and not near <= measure.margin < far:
        confirming = measure.spell_interval(difference.second_opinion)
        return f"the t-interval that has to confirm it, {confirming}, spans {margin}"
    if math.isinf(most):
        return f"the {difference.unit.name}s are too unequal for so few to give a bound"
    return f"the interval spans {margin}"


def _remarks(measure: Measure, difference: Difference, outcome: Outcome) -> Iterator[str]:
    """How far a decision reaches."""
    floor = difference.floor
    if outcome == "within margin" and floor and floor > measure.margin:
        yield f"repeats of one arm differ by {measure.spell_size(floor)}"
    if math.isfinite(difference.estimate) and outcome not in OPEN:
        if outcome != "within margin" and floor is None and difference.unit.has_floor:
            yield "there is no repeat to give a noise floor"
        if difference.documents is not None:
            yield from _by_document(measure, difference, outcome)
    yield from difference.remarks
    if outcome in PASSES:
        yield from difference.remarks_on_pass


def _by_document(measure: Measure, difference: Difference, outcome: Outcome) -> Iterator[str]:
    """Where the unit is the window, and the documents tell another story."""
    coarser, origin = difference.by_document, f"they come from {counted(difference.documents or 0, 'document')}"
    if coarser is None:
        yield f"{origin}, and by document there is no interval"
    elif difference.is_told_from_zero and not coarser.excludes_zero:
        yield f"{origin}, and by document it is {measure.spell_interval(coarser)}, which includes zero"
    elif outcome == "within margin" and _losses(measure, coarser)[1] > measure.margin:
        yield f"{origin}, and by document it is {measure.spell_interval(coarser)}"


class StoredAudit(Artifact):
    """A verdict for each declared comparison and for any other loss in the answer, then what every check found."""

    format_name = "findings"
    format_version = 2

    verdicts: list[Verdict]
    findings: list[StoredFinding]
    """The objections come first, then the other caveats, and then the notes."""
    not_run: list[StoredNotRun]


@dataclass(frozen=True)
class Audit:
    decisions: list[Decision]
    findings: list[Finding]
    not_run: list[NotRun]

    @classmethod
    def of(cls, decisions: Iterable[Decision], results: Iterable[Finding | NotRun]) -> "Audit":
        distinct = {(type(result), result.id): result for result in results}.values()
        findings = [result for result in distinct if isinstance(result, Finding)]
        findings.sort(key=lambda finding: ("objection", "notice", "note").index(finding.severity))
        return cls(list(decisions), findings, [result for result in distinct if isinstance(result, NotRun)])

    @property
    def caveats(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity != "note"]

    @property
    def notes(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "note"]

    def stored(self) -> StoredAudit:
        return StoredAudit(
            verdicts=[one.stored() for one in self.decisions],
            findings=[one.stored() for one in self.findings],
            not_run=[one.stored() for one in self.not_run],
        )

    def lists(self) -> dict[str, object]:
        """For a command's JSON output."""
        return {"verdicts": self.decisions, "findings": self.findings, "not_run": self.not_run}
