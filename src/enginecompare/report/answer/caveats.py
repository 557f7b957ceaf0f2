"""The few caveats that go with the answer: those that bear on a verdict, merged across arms and blocks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from enginecompare.base.text import enumerated
from enginecompare.blocks.records import Records
from enginecompare.report.answer.readings import Reading
from enginecompare.report.run_checks import MULTIPLICITY
from enginecompare.stats.finding import Finding
from enginecompare.stats.verdicts import verdict_id

_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z`])")
# Checks, without their block's prefix, that say that a figure is missing or wrong. The others qualify one.
_GRAVE = (
    "exploratory", "plan", "not-started", "broken", "row-errors", "template", "temperature", "penalty", "failures",
    "failed", "same-command", "launch-settings", "cpu-features",
)  # fmt: skip


@dataclass(frozen=True)
class Caveat:
    text: str
    also_for: Sequence[str] = ()
    """Other arms on which the same check found something."""

    def wordings(self) -> list[str]:
        """Its first sentence, then the first two, and so on."""
        parts = _SENTENCE_END.split(self.text)
        ending = [f"Likewise for {enumerated(self.also_for)}."] if self.also_for else []
        return [" ".join([*parts[:count], *ending]) for count in range(1, len(parts) + 1)]


def caveats_of(records: Records, findings: Sequence[Finding], readings: Sequence[Reading]) -> list[Caveat]:
    """The gravest first. Where nothing is compared, every caveat bears on the figures."""
    alike: dict[str, list[Finding]] = {}
    for finding in (finding for finding in findings if finding.severity == "caveat"):
        if not readings or any(_bears_on(records, finding, reading) for reading in readings):
            part = _part_of(records, finding)
            alike.setdefault(finding.check.removeprefix(f"{part}-"), []).append(finding)
    grave = [_merged(records, alike.pop(check)) for check in _GRAVE if check in alike]
    others = [_merged(records, findings) for findings in alike.values()]
    return [*grave, *_without_a_difference(records, readings), *others, *map(Caveat, records.protocol.notes)]


def _merged(records: Records, alike: Sequence[Finding]) -> Caveat:
    first, *others = alike
    arms = dict.fromkeys(arm for one in others for arm in _arms_of(records, one) if arm not in first.subjects)
    return Caveat(first.text, list(arms))


def _without_a_difference(records: Records, readings: Sequence[Reading]) -> list[Caveat]:
    """Why two arms that were both measured whole still could not be compared."""
    reasons = (
        f"There is no verdict on {one.measure.label}, since {one.measure.why_no_difference}."
        for one in readings
        if one.difference is None
        and one.measure.why_no_difference
        and not any(records.hindrance(one.measure.part, arm) for arm in (one.baseline, one.candidate))
    )
    return list(map(Caveat, dict.fromkeys(reasons)))


def _part_of(records: Records, finding: Finding) -> str | None:
    """A block's checks begin with its name, and those of a panel have its name as their first subject."""
    protocol = records.protocol
    if panel := next((name for name in finding.subjects[:1] if name in protocol.panels), None):
        return panel
    return next((name for name in protocol.parts if finding.check.startswith(f"{name}-")), None)


def _arms_of(records: Records, finding: Finding) -> list[str]:
    return [name for name in finding.subjects if name in records.labels]


def _bears_on(records: Records, finding: Finding, reading: Reading) -> bool:
    part, arms, measure = _part_of(records, finding), _arms_of(records, finding), reading.measure
    if finding.check == MULTIPLICITY:
        is_claim = reading.mark not in ("undecided", "within margin")
        return is_claim and verdict_id(measure, (reading.baseline, reading.candidate)) in finding.figures
    if part not in (None, measure.part) or (arms and {reading.baseline, reading.candidate}.isdisjoint(arms)):
        return False
    metrics = records.results_of(measure.part).block.narrow_checks.get(finding.check)
    return metrics is None or measure.metric.startswith(metrics)
