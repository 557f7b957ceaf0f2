"""Finding a measure's difference in the records, within one run or between two."""

from dataclasses import dataclass

from enginecompare.audit import differences
from enginecompare.audit.differences import Difference, Measure, PanelSide
from enginecompare.audit.records import Records
from enginecompare.serving.long_output import replies_of
from enginecompare.serving.throughput import noise_band
from enginecompare.stats.intervals import LEVEL


@dataclass(frozen=True)
class Side:
    records: Records
    arm: str

    def absence(self, part: str) -> str | None:
        """Why this arm has nothing for a panel or block, if it has not."""
        records = self.records
        measured = {"t": records.throughput, "l": records.long_output}.get(part)
        panel = records.panels.get(part)
        if self.arm in (measured or ()) or (measured is None and panel and PanelSide.of(panel, self.arm)):
            return None
        reason = records.unable.get(part, {}).get(self.arm)
        return f"{self.arm} cannot be measured so ({reason})" if reason else f"{self.arm} has not been measured"

    def incompleteness(self, part: str) -> str | None:
        """Why a block that was begun cannot stand for the whole, if it cannot."""
        receipt = {"t": self.records.throughput, "l": self.records.long_output}.get(part, {}).get(self.arm)
        return (
            f"Block {part.upper()} of {self.arm} is unfinished"
            if receipt and "finished" not in receipt.content
            else None
        )


def difference_between(
    baseline: Side, candidate: Side, measure: Measure, unit: str, level: float = LEVEL
) -> Difference | None:
    part, metric, sides = measure.part, measure.metric, (baseline, candidate)
    if any(side.absence(part) for side in sides):
        return None
    if part == "t":
        drifts = [drift for side in sides if (drift := side.records.throughput_summary["drift"].get(side.arm))]
        first, second = (side.records.throughput[side.arm] for side in sides)
        return differences.speed_difference(
            first, second, metric, noise_band(drifts, metric) if measure.is_ratio else None, level
        )
    if part == "l":
        before, after = (
            replies_of(side.records.long_output[side.arm], side.records.analyses.get(side.arm)) for side in sides
        )
        return differences.reply_difference(before, after, metric, level)
    panel = candidate.records.panels[part]
    if panel.kind == "pair":
        same_run = baseline.records is candidate.records
        return differences.pair_difference(panel, baseline.arm, candidate.arm, level) if same_run else None
    a, b = (PanelSide.of(side.records.panels[part], side.arm) for side in sides)
    return differences.panel_difference(a, b, metric, unit, level) if a and b else None
