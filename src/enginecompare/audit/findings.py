"""The audit of a run: a verdict for each declared comparison, then every check that its records allow."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass

from enginecompare.audit import row_checks, run_checks
from enginecompare.audit.comparing import Side, difference_between
from enginecompare.audit.differences import Measure, PanelSide
from enginecompare.audit.finding import Finding, NotRun
from enginecompare.audit.records import Records
from enginecompare.audit.throughput_checks import throughput_findings
from enginecompare.audit.verdicts import Verdict, judge
from enginecompare.audit.window_checks import WINDOW_CHECKS, Contrast, Findings, few_clusters
from enginecompare.base.jsonio import Json
from enginecompare.precision.scored_panel import ScoredPanel
from enginecompare.protocol.model import Comparison, Margins


@dataclass(frozen=True)
class Audit:
    verdicts: list[Verdict]
    findings: list[Finding]
    """Caveats first."""
    not_run: list[NotRun]

    @classmethod
    def of(cls, verdicts: Sequence[Verdict], results: Iterable[Finding | NotRun]) -> "Audit":
        distinct = {(type(result), result.id): result for result in results}.values()
        findings = sorted(
            (r for r in distinct if isinstance(r, Finding)), key=lambda finding: finding.severity != "caveat"
        )
        return cls(list(verdicts), findings, [result for result in distinct if isinstance(result, NotRun)])

    @property
    def caveats(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "caveat"]

    def as_json(self) -> Json:
        return asdict(self)


def contrasts(panel: ScoredPanel, comparisons: Iterable[Comparison], margins: Margins) -> Iterator[Contrast]:
    for comparison in comparisons if panel.kind != "pair" else ():
        names = comparison.baseline, comparison.candidate
        metrics = tuple(
            measure.metric for measure in map(Measure.named, comparison.measures) if measure.part == panel.name
        )
        baseline, candidate = (PanelSide.of(panel, arm) for arm in names)
        if metrics and baseline and candidate:
            contrast = Contrast(baseline, candidate, names, metrics, comparison.unit, margins)
            yield from [contrast] if contrast.rows.any() else []


def _verdicts(records: Records) -> Iterator[Verdict]:
    for comparison in records.protocol.comparisons:
        sides = Side(records, comparison.baseline), Side(records, comparison.candidate)
        for measure in map(Measure.named, comparison.measures):
            absence = " and ".join(filter(None, (side.absence(measure.part) for side in sides)))
            difference = difference_between(*sides, measure, comparison.unit)
            yield judge(
                comparison.baseline,
                comparison.candidate,
                measure,
                difference,
                measure.margin(records.protocol.margins),
                absence,
            )


def _precision_findings(records: Records) -> Findings:
    protocol = records.protocol
    if not records.panels:
        yield NotRun("precision", "Block Q has not been scored")
    for name, panel in records.panels.items():
        yield from row_checks.faults(panel, records.results[name])
        yield from row_checks.paired_bar(panel, records.results[name])
        for check in (
            few_clusters,
            row_checks.determinism,
            row_checks.matched_floor,
            row_checks.outliers,
            row_checks.duplicated_text,
            row_checks.fragile_windows,
        ):
            yield from check(panel)
        for contrast in contrasts(panel, protocol.comparisons, protocol.margins):
            for contrast_check in (*WINDOW_CHECKS, row_checks.repeat_noise):
                yield from contrast_check(contrast)
            yield from row_checks.entropy(contrast, protocol.panels[name].text_origin == "greedy")


def audit_run(records: Records) -> Audit:
    verdicts = list(_verdicts(records))
    speed: Iterable[Finding | NotRun] = [NotRun("throughput", "Block T has not been measured")]
    if records.throughput:
        speed = throughput_findings(records.throughput, records.drift, records.pairs("t", list(records.throughput)))
    return Audit.of(
        verdicts,
        [
            *run_checks.deviations(records),
            *_precision_findings(records),
            *speed,
            *run_checks.long_replies(records),
            *run_checks.multiplicity(records, verdicts),
            *run_checks.scope(records),
        ],
    )
