"""What CuteAFD's fidelity tool would say of a reference panel, and its own records held against ours."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from enginecompare.base.jsonio import Json, read_json
from enginecompare.blocks.precision.records import engine_scores_file
from enginecompare.blocks.precision.scored_panel import MEAN_OF, ScoredPanel
from enginecompare.display.table import Table
from enginecompare.layouts.fidelity_records import Validation, validate_against_cli
from enginecompare.layouts.fidelity_verdicts import (
    AbsoluteVerdict,
    OneSidedComparison,
    PairedVerdict,
    absolute_verdict,
    one_sided_comparison,
    paired_verdict,
)
from enginecompare.protocol.model import Pair
from enginecompare.runs.run import Run
from enginecompare.stats.finding import Finding, Findings
from enginecompare.stats.groups import Metric, minus


@dataclass(frozen=True)
class FidelityVerdicts:
    absolute: dict[str, AbsoluteVerdict] = field(default_factory=dict)
    paired: dict[Pair, tuple[OneSidedComparison, PairedVerdict]] = field(default_factory=dict)

    @classmethod
    def of(cls, panel: ScoredPanel) -> "FidelityVerdicts":
        verdicts = cls()
        # The limits are for the reference's own kind of KL, so top-k captures get no verdict.
        if panel.kind != "reference" or panel.top_k or not panel.fullest_table["generated"].any():
            return verdicts
        for arm in panel.arms:
            table = panel.table(arm)
            generated = panel.grouped(table, "window_id", table["generated"])
            verdicts.absolute[arm] = absolute_verdict(table, generated, panel.reference)
        for a, b in panel.pairs:
            if MEAN_OF not in a + b:
                first, second = panel.table(a), panel.table(b)
                comparison = one_sided_comparison(
                    first, second, panel.label_of_rows(first, "window_id"), panel.bootstrap
                )
                block_c = panel.grouped(first, "window_id", panel.label_of_rows(first, "block") == "C")
                nll_rise = block_c.mean(Metric(minus(second["nll"], first["nll"])))
                both_pass = verdicts.absolute[a].passes and verdicts.absolute[b].passes
                verdicts.paired[a, b] = comparison, paired_verdict(comparison, both_pass, nll_rise, panel.reference)
        return verdicts

    def table(self, panel: ScoredPanel) -> Table:
        note = (
            "The limits are those of CuteAFD's fidelity tool. Its paired gate is meant for changes within one engine."
        )
        title = f"{panel.heading}: absolute verdicts and paired gates"
        table = Table(f"{panel.name}-gates", title, ["Of", "Result", "Why"], note, detail=True)
        verdicts: dict[str, AbsoluteVerdict | PairedVerdict] = dict(self.absolute)
        verdicts |= {f"{b} against {a}": verdict for (a, b), (_, verdict) in self.paired.items()}
        for subject, verdict in verdicts.items():
            table.add(subject, "pass" if verdict.passes else "fail", "; ".join(verdict.reasons))
        return table

    def findings(self, panel: ScoredPanel) -> Findings:
        for (a, b), (comparison, verdict) in self.paired.items():
            if self.absolute[a].passes and self.absolute[b].passes and not verdict.passes:
                text = (
                    f"{panel.heading}: {a} and {b} both pass the absolute verdict, but {b} fails the paired gate:"
                    f" {'; '.join(verdict.reasons)}. Report both."
                )
                yield Finding(
                    "paired-bar",
                    panel.pair_subject(a, b),
                    "caveat",
                    text,
                    {"top1_loss": comparison.top1_loss},
                    metrics=(),
                )


def validate_arm(panel: ScoredPanel, arm: str, score: Json, *, same_dump: bool) -> Validation:
    table = panel.table(arm)
    labels = {label: panel.label_of_rows(table, label) for label in ("window_id", "block", "bucket")}
    return validate_against_cli(arm, table | labels, score, same_dump=same_dump)


def validations_in(run: Run, panel: ScoredPanel) -> Iterator[Validation]:
    """For each arm whose engine scored its own rows too, where those records are at hand."""
    for arm in panel.arms:
        paths = [engine_scores_file(run, panel.name, arm, window_id) for window_id in panel.sources[arm]]
        if panel.kind == "reference" and all(path.is_file() for path in paths):
            records = [record for path in paths for record in read_json(path)]
            yield validate_arm(panel, arm, {"records": records}, same_dump=True)
