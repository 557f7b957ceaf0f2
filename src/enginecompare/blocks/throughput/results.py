"""Block T's results in a run."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, combinations

from enginecompare.base import figures
from enginecompare.base.text import counted
from enginecompare.blocks.block import Block, DecodeRates, Headline
from enginecompare.blocks.receipts import ReceiptResults
from enginecompare.blocks.records import Records
from enginecompare.blocks.throughput.findings import throughput_findings
from enginecompare.blocks.throughput.grid import declared_grid, grid_cells, skip_reason
from enginecompare.blocks.throughput.measures import Timed, Timings, least_band, share_served
from enginecompare.blocks.throughput.plan import PROBING, GridPlan, ProbePlan, phases
from enginecompare.blocks.throughput.ratios import DECODE, FIRST_TOKEN, Speed, geometric_mean
from enginecompare.blocks.throughput.records import (
    CACHE_PROBE,
    GRID_RECEIPT,
    PHASES,
    CacheProbeRecord,
    GridCell,
    GridReceipt,
    at_length,
)
from enginecompare.blocks.throughput.request_checks import server_findings
from enginecompare.blocks.throughput.rounds import RoundLog
from enginecompare.blocks.throughput.summary import THROUGHPUT_SUMMARY, CellSummary, ThroughputSummary
from enginecompare.blocks.throughput.sustained import rate_summaries, sustained_findings, sustained_tables
from enginecompare.blocks.throughput.tables import cache_probe_table, throughput_tables
from enginecompare.client.findings import TIMED
from enginecompare.client.request import Request
from enginecompare.client.targets import Target
from enginecompare.compare.finding import Finding, Findings, NotRun, Subject
from enginecompare.display.page import Page, Section
from enginecompare.display.table import Cell, Table, figure
from enginecompare.engines.llama_cpp.cpu_features import lacks_vector_instructions
from enginecompare.inspection.inspection import Inspection
from enginecompare.protocol.grid import SustainedLoad
from enginecompare.runs.artifacts import Artifact


class ThroughputResults(ReceiptResults[GridReceipt]):
    topic = "speed"

    def __init__(self, block: Block, records: Records) -> None:
        super().__init__(block, records, GRID_RECEIPT)
        self._repeats = {phase: self.read_receipts(place) for phase, place in PHASES.items() if phase != "main"}
        self.cache_probes = records.by_name(CACHE_PROBE, lambda probe: probe.label)
        self._log: RoundLog | None = None
        if labels := self.planned_labels:
            self._hold(labels)

    def _hold(self, labels: Sequence[str]) -> None:
        block, able = declared_grid(self.protocol), self.records.able_arms("t")
        if in_rounds := [arm for arm in able if block.rounds and not self._was_measured_alone(arm)]:
            self._hold_rounds(in_rounds)
        order = phases(block, able)
        for label in labels:
            planned = {phase.name for phase in order if phase.arm == label}
            if label not in in_rounds:
                self._hold_grid(label, planned)
            if block.cache_probe and (PROBING in planned or label in self.cache_probes):
                probe = ProbePlan(self.records.run, Target(label=label))
                self.hold_against_plan(probe.coverage(self.cache_probes.get(label)), None)

    def _was_measured_alone(self, arm: str) -> bool:
        receipt = self.receipts.get(arm)
        return bool(receipt and receipt.round_cap is None and receipt.provenance.deviations)

    def _hold_rounds(self, arms: list[str]) -> None:
        log = self._log = RoundLog(self.records.run, {arm: self.receipts.get(arm) for arm in arms})
        for coverage in log.coverages:
            self.hold_against_plan(coverage, None)
        # Stale rounds that are all there is stay, and the caveat says what they are.
        if log.whole:
            self.receipts |= log.timings(log.whole).receipts

    def _hold_grid(self, label: str, planned: Collection[str]) -> None:
        run, block, first = self.records.run, declared_grid(self.protocol), self.receipts.get(label)

        def target(receipt: GridReceipt | None) -> Target:
            return Target(
                label=label, max_tokens=receipt.max_tokens if receipt and receipt.provenance.deviations else None
            )

        if kept := self.hold_against_plan(GridPlan(run, target(first)).coverage(first), first):
            self.receipts[label] = kept
        for phase, repeats in self._repeats.items():
            if block.drift and ((repeat := repeats.get(label)) or phase in planned):
                coverage = GridPlan(run, target(repeat), phase=phase).coverage(repeat, first)
                coverage.deviates |= bool(first and first.deviates)
                if kept := self.hold_against_plan(coverage, repeat):
                    repeats[label] = kept
                # Its ratios would set two engines or settings side by side.
                if coverage.stale:
                    del repeats[label]

    @property
    def repeats(self) -> dict[str, list[GridReceipt]]:
        repeats: dict[str, list[GridReceipt]] = {}
        for label, receipt in chain.from_iterable(by_label.items() for by_label in self._repeats.values()):
            repeats.setdefault(label, []).append(receipt)
        return repeats

    @cached_property
    def timings(self) -> Timings:
        return Timings(self.protocol, self.receipts, self.summary.drift)

    @property
    def _load(self) -> SustainedLoad | None:
        return self.protocol.block_t.sustained if self.protocol.block_t else None

    @cached_property
    def summary(self) -> ThroughputSummary:
        band = least_band(self.protocol)
        summary = ThroughputSummary.of(self.receipts, self.repeats, self.pairs, band)
        if load := self._load:
            summary.sustained = {label: rate_summaries(receipt, load) for label, receipt in self.receipts.items()}
        return summary

    def drafted(self, arm: str) -> bool | None:
        return True if arm in self.receipts and self.summary.runs[arm].draft else super().drafted(arm)

    def documents(self) -> Mapping[str, Artifact]:
        return {THROUGHPUT_SUMMARY.path(): self.summary} if self.receipts else {}

    def findings(self) -> Findings:
        if not self.receipts:
            yield NotRun("throughput", Subject("t"), "Block T has not been measured")
        yield from throughput_findings(self.receipts, self.repeats, self.summary)
        for label, receipt in self.receipts.items():
            yield from server_findings(label, receipt)
        yield from self._failures_beside_the_grid()
        yield from self._without_fast_kernels()
        if self.receipts and declared_grid(self.protocol).launch == "capture":
            text = "Every arm was timed in capture mode. Its speeds compare with each other, not with those of serving."
            yield Finding("t-capture-mode", Subject("t"), "notice", text)
        if self._log:
            yield from _how_rounds_ended(self._log)
        if load := self._load:
            for label, rates in self.summary.sustained.items():
                yield from sustained_findings(label, self.receipts[label], rates, load)

    def _without_fast_kernels(self) -> Findings:
        """On such a build, the order of two quantisations' speeds can be the reverse of that on a proper one."""
        arms = self.protocol.arms
        facts = {arm: self.records.build_facts(arm) for arm in self.receipts if arm in arms}
        slow = {arm for arm, own in facts.items() if any(map(lacks_vector_instructions, own))}
        for arm in sorted(filter(self.records.has_fetched_build, slow)):
            text = (
                f"The build that ec fetched for {arm} lacks this processor's vector instructions, so it is not timed."
            )
            yield Finding("t-narrow-build", Subject.arm("t", arm), "objection", text, metrics=TIMED, voids=True)
        for a, b in combinations(facts, 2):
            if slow & {a, b} and arms[a].model != arms[b].model:
                text = (
                    f"{a} and {b} have different weights, and a build that lacks vector instructions can reverse the"
                    " order of their speeds. Use a build that is made for this processor."
                )
                yield Finding("t-slow-kernels", Subject.pair("t", a, b), "objection", text, metrics=TIMED)

    def amount(self) -> str:
        batches = [batch for receipt in self.receipts.values() for batch in receipt.measured]
        if not batches:
            return ""
        requests = max(sum(len(batch.requests) for batch in one.measured) for one in self.receipts.values())
        repeats = counted(len({batch.rep for batch in batches}), "round" if self.summary.rounds else "replicate")
        return f"{counted(requests, 'request')} in {repeats}"

    def _failures_beside_the_grid(self) -> Findings:
        for label in self.records.labels:
            batches = self.receipts[label].batches if label in self.receipts else []
            sent: dict[str, Sequence[Request]] = {
                "the warm-up": [one for batch in batches if batch.kind == "warmup" for one in batch.requests],
                "the priming of the cached cell": [one for batch in batches for one in batch.primer],
                "the cache probe": self.cache_probes[label].requests if label in self.cache_probes else [],
            }
            failed = {where: sum(request.failed for request in requests) for where, requests in sent.items()}
            if total := sum(failed.values()):
                places = " and ".join(where for where, number in failed.items() if number)
                text = (
                    f"{counted(total, 'request')} to {label} failed in {places}. `ec run --redo failed` repeats that."
                )
                yield Finding("t-other-failures", Subject.arm("t", label), "note", text, {"failed": total})

    @cached_property
    def _primary_cell(self) -> GridCell | None:
        """The first cell in the protocol's order that the most arms were measured in."""
        measured = [summary.cell for _, summary in self.summary.cells()]
        contents = list(self.protocol.block_t.contents) if self.protocol.block_t else []

        def order(cell: GridCell) -> tuple[int, int, int]:
            return cell.length, contents.index(cell.content) if cell.content in contents else 0, cell.level

        return max(sorted(set(measured), key=order), key=measured.count, default=None)

    def _in_primary_cell(self) -> tuple[dict[str, CellSummary], str]:
        """By arm, and the cell in words."""
        cell = self._primary_cell
        scope = f"{cell.content} {at_length(cell.length)}, {cell.level} at a time" if cell else ""
        return {label: summary for label, summary in self.summary.cells() if summary.cell == cell}, scope

    def headline(self) -> Headline:
        summaries, scope = self._in_primary_cell()
        common = self.timings.common_cells
        if common:
            scope = f"geometric mean over {counted(len(common), 'cell')}" if len(common) > 1 else common[0].name
            scope += f", in {counted(self.summary.rounds, 'round')}" if self.summary.rounds else ""

        def cell(speed: Speed, arm: str) -> Cell:
            if arm not in summaries:
                return self.records.headline_of_absent("t", arm)
            spread, failed = summaries[arm].of(speed), self.summary.runs[arm].errors
            shown = figure(spread.median if spread else None, speed.spell)
            if common:  # what the verdicts are about
                shown = figure(geometric_mean(self.receipts[arm], speed, common), speed.spell_closely)
            return Cell(f"{shown.text}, {failed} failed", shown.figures) if failed and speed is DECODE else shown

        columns = {"Decode, tok/s": partial(cell, DECODE), "First token, s": partial(cell, FIRST_TOKEN)}
        if load := self._load:
            columns["Within the limits"] = partial(self._share_within, load)
        return Headline(columns, f"Speed: {scope}." if scope else "", "t")

    def _share_within(self, load: SustainedLoad, arm: str) -> Cell:
        if arm not in self.receipts:
            return self.records.headline_of_absent("t", arm)
        return figure(share_served(load.rates, Timed(self.timings, arm)), figures.percent)

    def decode_rates(self) -> DecodeRates | None:
        summaries, scope = self._in_primary_cell()
        rates = {arm: summary.decode for arm, summary in summaries.items() if summary.decode}
        return DecodeRates(rates, scope) if rates else None

    def tables(self) -> list[Table]:
        block = declared_grid(self.protocol)

        def absence(label: str, cell: GridCell) -> str:
            reason = skip_reason(block, label, cell)
            return f"skipped: {reason}" if reason else self.records.remark_on_absent("t", label)

        labels = list(dict.fromkeys([*block.arms, *self.receipts]))
        tables = throughput_tables(self.summary, labels, grid_cells(block), absence)
        tables += sustained_tables(self.summary.sustained, block.sustained) if block.sustained else []
        return [*tables, cache_probe_table(self.cache_probes.values())] if self.cache_probes else tables

    def page(self, tables: list[Table]) -> Page:
        from enginecompare.blocks.throughput.plots import sustained_plots, throughput_plots

        contents = [*declared_grid(self.protocol).contents, *(cell.content for _, cell in self.summary.cells())]
        of_load = [table for table in tables if table.id.startswith("t-sustained")]
        sections = [
            Section("Declared comparisons", plots=list(self.records.difference_plots("t"))),
            *(
                Section(f"Content: {content}", plots=list(throughput_plots(self.records.look, self.summary, content)))
                for content in dict.fromkeys(contents)
            ),
            Section("Every cell", tables=[table for table in tables if not (table.detail or table in of_load)]),
            Section("In detail", tables=[table for table in tables if table.detail]),
        ]
        if load := self._load:
            plots = list(sustained_plots(self.records.look, self.summary, load))
            sections.insert(1, Section("Sustained load", plots=plots, tables=of_load))
        about = (
            "How fast each arm serves, as a client sees it. Decode is the rate of one stream after its first token;"
            " throughput is the aggregate of all streams, with queueing and prefill."
        )
        return Page("throughput", self.block.title, about, sections)

    def frozen_and_used(self, receipt: GridReceipt) -> Iterator[tuple[str, object, object]]:
        if self.protocol.block_t:
            yield "max_tokens", self.protocol.block_t.max_tokens, receipt.max_tokens

    def check(self, inspection: Inspection) -> None:
        super().check(inspection)
        with inspection.check("receipts") as check:
            check.count(len(self.cache_probes), "receipt")
            for label, probe in self.cache_probes.items():
                check.fail_each(CACHE_PROBE.path(label), _probe_disagreements(probe))


def _how_rounds_ended(log: RoundLog) -> Findings:
    if log.missing:
        return
    cap, still_open = log.schedule.rounds.cap, len(log.open)
    text = f"Block T stopped after {log.end} of at most {cap} rounds, since nothing was left to decide."
    if still_open:
        text = (
            f"Block T reached its cap of {cap} rounds with {counted(still_open, 'verdict')} undecided. A new run with"
            " a higher cap, longer replies or a quieter machine may decide more."
        )
    if 0 < log.load_end < log.end:
        text += f" Sustained load was sent in the first {log.load_end}."
    if later := log.beyond_the_end:
        text += f" The receipts hold {counted(later, 'later round')} too, which no figure counts."
    yield Finding("t-rounds", Subject("t"), "note", text, {"rounds": log.end, "undecided": still_open})


def _probe_disagreements(probe: CacheProbeRecord) -> Iterator[str]:
    for probed in probe.lengths:
        for number, send in enumerate(probed.sends):
            yield from (
                f"length {probed.length}, sends[{number}].{problem}" for problem in send.recompute(is_ours=True)
            )
