"""Block L's results in a run."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial

from typing_extensions import Self

from enginecompare.base.console import progress
from enginecompare.base.errors import EcError
from enginecompare.base.files import inside
from enginecompare.base.jsonio import strict
from enginecompare.base.text import counted
from enginecompare.blocks.block import Block
from enginecompare.blocks.long_output.analysis_record import ANALYSES, ReplyAnalysis
from enginecompare.blocks.long_output.answer_tables import Recalled, calls_table, changes_table, recall_table, recalled
from enginecompare.blocks.long_output.exhibits import reply_exhibits
from enginecompare.blocks.long_output.findings import answer_findings, pairing_findings, reply_findings, server_findings
from enginecompare.blocks.long_output.plan import StagesPlan
from enginecompare.blocks.long_output.receipt import STAGES_RECEIPT, LongRequest, StagesReceipt
from enginecompare.blocks.long_output.replies import LOOPED, PASSED, ReplyRate, paired_replies, replies_of
from enginecompare.blocks.long_output.reply_judging import ReplyJudging
from enginecompare.blocks.long_output.reply_texts import in_data_folder
from enginecompare.blocks.long_output.stages import declared_stages, grades_answers, stages_of
from enginecompare.blocks.long_output.summary import LONG_OUTPUT_SUMMARY, LongOutputSummary
from enginecompare.blocks.long_output.tables import long_output_tables
from enginecompare.blocks.receipt_results import ReceiptResults
from enginecompare.blocks.records import Records
from enginecompare.blocks.results import Headline
from enginecompare.client.targets import Target
from enginecompare.display.exhibits import Choice, Exhibits
from enginecompare.display.page import Page, Section
from enginecompare.display.table import NOT_AVAILABLE, Cell, Table
from enginecompare.inspection.inspection import Inspection
from enginecompare.inspection.outcome import Check
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.runs.artifacts import Artifact
from enginecompare.runs.run import Run
from enginecompare.stats.finding import Finding, Findings, NotRun, Subject
from enginecompare.stats.measure import Side


class LongOutputResults(ReceiptResults[StagesReceipt]):
    def __init__(self, block: Block, records: Records) -> None:
        super().__init__(block, records, STAGES_RECEIPT)
        self._analyses = {
            label: record.results for label, record in records.by_name(ANALYSES, lambda one: one.label).items()
        }
        for label in self.planned_labels:
            receipt = self.receipts.get(label)
            caps = (
                {stage.stage: stage.cap for stage in receipt.stages}
                if receipt and receipt.provenance.deviations
                else {}
            )
            tally = StagesPlan(records.run, Target(label=label), caps).tally(receipt, self._analyses.get(label, []))
            if kept := self.hold_against_plan(tally, receipt):
                self.receipts[label] = kept
        block_l = self.protocol.block_l
        min_loop = block_l.analysis.min_loop if block_l else 0
        self.replies = {
            label: replies_of(receipt, self._analyses.get(label, []), min_loop)
            for label, receipt in self.receipts.items()
        }

    @cached_property
    def summary(self) -> LongOutputSummary:
        return LongOutputSummary.of(self.receipts, self.replies, self.pairs)

    def documents(self) -> Mapping[str, Artifact]:
        return {LONG_OUTPUT_SUMMARY.path(): self.summary} if self.receipts else {}

    def totals(self) -> Mapping[str, object]:
        return {"outcomes": self.summary.outcomes}

    def unlike(self, part: str, arm: str, other: Side[Self]) -> str | None:
        """Within a run, a stage that is only for some arms keeps no pair apart."""
        receipts = [self.receipts[arm], other.results.receipts[other.arm]]
        if other.results is self:
            block = declared_stages(self.protocol)
            shared = set(stages_of(block, arm)) & set(stages_of(block, other.arm))
            receipts = [one.without({r.key for r in one.requests if r.stage not in shared}) for one in receipts]
        return receipts[0].unlike(receipts[1])

    def findings(self) -> Findings:
        if not self.receipts:
            yield NotRun("long-output", Subject("l"), "Block L has not been measured")
        for label, receipt in self.receipts.items():
            yield from reply_findings(label, self.replies[label], len(receipt.abandoned))
            yield from server_findings(label, receipt)
            yield from answer_findings(label, self.replies[label])
            if short := sum(reply.is_too_short_to_loop for reply in self.replies[label]):
                text = (
                    f"Block L, {label}: {counted(short, 'reply', 'replies')} of {len(self.replies[label])} had fewer"
                    f" than the {self.replies[label][0].min_loop} tokens that it takes to loop. The share of loops"
                    " leaves out such replies."
                )
                yield Finding("l-too-short", Subject.arm("l", label), "note", text, {"count": short})
        for a, b in self.pairs:
            yield from pairing_findings(a, b, paired_replies(self.replies[a], self.replies[b]))

    @property
    def topic(self) -> str:
        return "answers" if grades_answers(self.protocol) else "long output"

    def amount(self) -> str:
        replies = [reply for own in self.replies.values() for reply in own]
        if not replies:
            return ""
        prompts, cap = len({reply.prompt for reply in replies}), max(reply.request.cap for reply in replies)
        return f"replies of up to {cap:,} tokens to {counted(prompts, 'prompt')}"

    def headline(self) -> Headline:
        def cell(rate: ReplyRate, arm: str) -> Cell:
            if arm not in self.receipts:
                return self.records.headline_of_absent("l", arm)
            share = self.summary.side_by_side[arm].rates[rate.metric]
            return Cell(f"{share.count} of {share.n}", {"value": share.value}) if share else NOT_AVAILABLE

        is_partial = any(self.records.hindrance("l", label) for label in self.receipts)
        note = "Long output: the stages as far as they are measured." if is_partial else "Long output: all stages."
        if shared := self.summary.shared:
            note = f"Long output: {shared.scope}{', as far as they are measured' if is_partial else ''}."
        rates = [PASSED] if grades_answers(self.protocol) else [LOOPED, PASSED]
        return Headline({rate.column: partial(cell, rate) for rate in rates}, note, "l")

    def tables(self) -> list[Table]:
        block = declared_stages(self.protocol)
        absent: dict[tuple[str, str], str] = {}
        for label in dict.fromkeys([*block.arms, *self.receipts]):
            stages = {stage.stage: stage for stage in self.receipts[label].stages} if label in self.receipts else {}
            closed = (f"not run: the gate of {name} is closed" for name, stage in stages.items() if stage.gate_reasons)
            reason = next(closed, self.records.remark_on_absent("l", label))
            absent |= {(label, name): reason for name in stages_of(block, label) if name not in stages}
        tables = long_output_tables(self.summary, absent)
        more = changes_table(self.replies, self.pairs), calls_table(self.replies), recall_table(self._recalled)
        tables += [table for table in more if table.rows]
        return tables

    @cached_property
    def _recalled(self) -> Recalled:
        index = self.records.run.find(PROMPT_INDEX, "l") if self.records.has_plan else None
        depths = {entry.id: entry.depth for entry in index.prompts if entry.depth is not None} if index else {}
        return recalled(self.replies, depths)

    def exhibits(self, run: Run, choice: Choice) -> Exhibits:
        return reply_exhibits(run, self.receipts, self.replies, self.pairs, choice)

    def page(self, tables: list[Table]) -> Page:
        from enginecompare.blocks.long_output.plots import outcome_plots, position_plots, recall_plots

        outcomes = [*outcome_plots(self.summary), *self.records.difference_plots("l")]
        positions = list(position_plots(self.records.look, self.summary))
        answers = [table for table in tables if table.id in ("l-changes", "l-calls", "l-recall")]
        main = [table for table in tables if not table.detail and table not in answers]
        sections = [
            Section("Outcomes", plots=outcomes, tables=main[:1]),
            Section("Answers", lead=answers, plots=list(recall_plots(self.records.look, self._recalled))),
            Section("Decode rate by position", plots=positions, tables=main[1:]),
            Section("In detail", tables=[table for table in tables if table.detail]),
        ]
        about = "What becomes of long replies: whether they end, loop or pass their check, and whether decoding slows."
        return Page("long-output", self.block.title, about, sections)

    def frozen_and_used(self, receipt: StagesReceipt) -> Iterator[tuple[str, object, object]]:
        if block := self.protocol.block_l:
            for stage in receipt.stages:
                yield f"the cap of {stage.stage}", block.stages[stage.stage].cap, stage.cap

    def _analysed(self, label: str) -> list[tuple[LongRequest, ReplyAnalysis]]:
        return [(reply.request, reply.analysis) for reply in self.replies[label] if reply.analysis]

    def check(self, inspection: Inspection) -> None:
        super().check(inspection)
        with inspection.check("receipts") as check:
            for label in self.receipts:
                for request, analysis in self._analysed(label):
                    problems = (f"{request.request_id}.{problem}" for problem in analysis.disagreements(request))
                    check.fail_each(ANALYSES.path(label), problems)

    def left_to_deep(self) -> str | None:
        return "Block L's loops and answers, which were only recounted: judging needs --deep" if self.receipts else None

    def check_deeply(self, inspection: Inspection, run: Run) -> None:
        if not self.receipts:
            return
        with inspection.check("replies") as check:
            judged = 0
            try:
                if self.protocol.tokenizer:
                    self.records.require_own_place(run, self.protocol.tokenizer)
                judging = ReplyJudging(run)
            except EcError as error:
                inspection.result.not_checked.append(f"the replies, whose outcomes were only recounted: {error}")
            else:
                judged = sum(self._judge_again(inspection, check, run, judging, label) for label in self.receipts)
            check.detail = f"{counted(judged, 'reply', 'replies')} judged again"

    def _judge_again(self, inspection: Inspection, check: Check, run: Run, judging: ReplyJudging, label: str) -> int:
        name, not_checked = ANALYSES.path(label), inspection.result.not_checked
        folder = in_data_folder(run.data, self.receipts[label].text_dir)
        analysed = self._analysed(label)
        here = [(request, stored) for request, stored in analysed if inside(folder, request.text_file).is_file()]
        if absent := len(analysed) - len(here):
            not_checked.append(f"{counted(absent, 'reply', 'replies')} of {label}: the text is not in {folder}")
        with progress(f"Judging the replies of {label} again", len(here)) as advance:
            for request, stored in here:
                with check.on(name):
                    fresh = judging.analysis(request, folder)
                    if stored.check.is_unchecked or fresh.check.is_unchecked:
                        reason = fresh.check.reason or "the run left it unchecked"
                        not_checked.append(f"the answer of {request.request_id}: {run.door.apply(reason)}")
                        fresh.check = stored.check
                    # A record may hold the check with its quotes, or without them.
                    if run.door.apply(fresh.check.as_json()) != stored.check.as_json():
                        fresh.check = fresh.check.published()
                    computed = run.door.apply(strict(fresh))
                    check.fail_each(name, inspection.comparer.differences(strict(stored), computed, request.request_id))
                advance(1)
        return len(here)
