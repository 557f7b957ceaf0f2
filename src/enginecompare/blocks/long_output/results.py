"""Block L's results in a run."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from typing_extensions import Self

from enginecompare.base.console import progress
from enginecompare.base.errors import EcError, InputError
from enginecompare.base.files import inside
from enginecompare.base.jsonio import MAX_JSON_BYTES, strict
from enginecompare.base.text import counted, read_text
from enginecompare.blocks.block import Block, Headline
from enginecompare.blocks.long_output.analysis import METHOD, ReplyJudging
from enginecompare.blocks.long_output.checkers.judge import has_changed_rule
from enginecompare.blocks.long_output.findings import answer_findings, pairing_findings, reply_findings, server_findings
from enginecompare.blocks.long_output.plan import StagesPlan, declared_stages, grades_answers, stages_of
from enginecompare.blocks.long_output.records import (
    ANALYSES,
    STAGES_RECEIPT,
    LongRequest,
    ReplyAnalysis,
    StagesReceipt,
    in_data_folder,
    read_reply_text,
)
from enginecompare.blocks.long_output.replies import (
    LOOPED,
    PASSED,
    Flips,
    LongReply,
    ReplyRate,
    paired_replies,
    replies_of,
)
from enginecompare.blocks.long_output.summary import LONG_OUTPUT_SUMMARY, LongOutputSummary
from enginecompare.blocks.long_output.tables import (
    Recalled,
    Replies,
    calls_table,
    changes_table,
    compared,
    long_output_tables,
    recall_table,
    recalled,
)
from enginecompare.blocks.receipts import ReceiptResults
from enginecompare.blocks.records import Records
from enginecompare.client.targets import Target
from enginecompare.compare.finding import Finding, Findings, NotRun, Subject
from enginecompare.compare.measure import Side
from enginecompare.display.exhibits import Case, Choice, Exhibits, Kind, ShownReply
from enginecompare.display.page import Page, Section
from enginecompare.display.table import NOT_AVAILABLE, Cell, Table
from enginecompare.inspection.inspection import Check, Inspection
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.prompts.prompt_set import load_prompts
from enginecompare.protocol.model import Pair
from enginecompare.runs.artifacts import Artifact
from enginecompare.runs.run import Run


class _Found(NamedTuple):
    kind: Kind
    what: str
    replies: Sequence[tuple[str, LongReply]]


def _flipped(replies: Replies, pairs: Sequence[Pair]) -> Iterator[_Found]:
    for (a, b), paired in compared(replies, pairs):
        flips, where = Flips.of(paired), "in its own repeat" if a == b else f"from {a} to {b}"
        for way, flipped in (("right to wrong", flips.to_wrong), ("wrong to right", flips.to_right)):
            yield from (_Found("flipped", f"{way}, {where}", [(a, first), (b, second)]) for first, second in flipped)


def _by_outcome(replies: Replies) -> Iterator[_Found]:
    by_slot: dict[str, list[tuple[str, LongReply]]] = {}
    for arm, own in replies.items():
        for reply in own:
            by_slot.setdefault(reply.request.key, []).append((arm, reply))
    seen: set[tuple[Kind, object]] = set()
    for together in sorted(by_slot.values(), key=lambda together: together[0][1].request.seed):
        outcomes, prompt = {reply.outcome for _, reply in together}, together[0][1].prompt
        kinds: list[Kind] = [kind for kind in ("looped", "failed") if kind in outcomes]
        if not kinds and len(together) == len(replies) and all(reply.passed is False for _, reply in together):
            kinds = ["wrong"]
        yield from (_Found(kind, "", together) for kind in kinds if (kind, prompt) not in seen)
        seen |= {(kind, prompt) for kind in kinds}


def _shown(run: Run, receipt: StagesReceipt, reply: LongReply) -> ShownReply:
    request, analysis = reply.request, reply.analysis
    folder = in_data_folder(run.data, receipt.text_dir)
    saved = read_reply_text(inside(folder, request.text_file), request.text_file_sha256)
    parts = [saved.reasoning and f"(reasoning) {saved.reasoning}", saved.content]
    parts += [call.in_words() for call in saved.tool_calls]
    if request.error_file and (words := in_data_folder(run.data, request.error_file)).is_file():
        parts.append(f"(the server said) {read_text(words, MAX_JSON_BYTES)}")
    detail = request.failure or ""
    if analysis and analysis.loop and not detail:
        detail = f"from token {analysis.loop.onset:,}"
    elif analysis and reply.outcome == "wrong" and analysis.check.status != "wrong":
        detail = analysis.check.status.replace("_", " ")
    outcome = ": ".join(filter(None, [reply.outcome, detail]))
    return ShownReply(receipt.label, outcome, "\n".join(filter(None, parts)), reply.outcome in ("correct", "finished"))


def reply_exhibits(
    run: Run, receipts: Mapping[str, StagesReceipt], replies: Replies, pairs: Sequence[Pair], choice: Choice
) -> Exhibits:
    exhibits, chosen = Exhibits(), []
    for found in (*_flipped(replies, pairs), *_by_outcome(replies)):
        concerned = [arm for arm, reply in found.replies if found.kind in ("flipped", "wrong", reply.outcome)]
        if found.kind in choice.kinds and any(arm in choice.arms for arm in concerned):
            exhibits.totals[found.kind] = exhibits.totals.get(found.kind, 0) + 1
            chosen += [found] if exhibits.totals[found.kind] <= choice.limit else []
    try:
        prompts = {prompt.entry.id: prompt for prompt in load_prompts(run, "l").prompts} if chosen else {}
        for kind, what, together in chosen:
            prompt = prompts[together[0][1].request.prompt_id]
            asked = "\n".join([prompt.chat.in_words(), *(f"then: {turn}" for turn in prompt.later_turns)])
            shown = [_shown(run, receipts[arm], reply) for arm, reply in together]
            title = ": ".join(filter(None, [prompt.entry.id, what]))
            exhibits.cases.append(Case(kind, title, asked, prompt.checker.in_words() if prompt.checker else "", shown))
    except InputError as error:
        exhibits.notes.append(f"Block L's replies cannot be shown: {error}")
    return exhibits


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
            coverage = StagesPlan(records.run, Target(label=label), caps).coverage(
                receipt, self._analyses.get(label, [])
            )
            if kept := self.hold_against_plan(coverage, receipt):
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
            share = self.summary.shared.runs[arm].rates[rate.metric]
            return Cell(f"{share.count} of {share.n}", {"value": share.value}) if share else NOT_AVAILABLE

        is_partial = any(self.records.hindrance("l", label) for label in self.receipts)
        note = f"Long output: {self.summary.shared.scope}{', as far as they are measured' if is_partial else ''}."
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
        more = changes_table(self.replies, self.pairs), calls_table(self.replies), recall_table(self._recalled)
        return [*long_output_tables(self.summary, absent), *(table for table in more if table.rows)]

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
        analysed, record = self._analysed(label), run.find(ANALYSES, label)
        is_earlier = record and record.method < METHOD
        here = [(request, stored) for request, stored in analysed if inside(folder, request.text_file).is_file()]
        if absent := len(analysed) - len(here):
            not_checked.append(f"{counted(absent, 'reply', 'replies')} of {label}: the text is not in {folder}")
        with progress(f"Judging the replies of {label} again", len(here)) as advance:
            for request, stored in here:
                with check.on(name):
                    fresh = judging.analysis(request, folder)
                    is_counted = fresh.loop and fresh.loop.kind == "counted"
                    is_new = is_counted or has_changed_rule(judging.checkers[request.prompt_id])
                    if is_earlier and is_new and (fresh.check.published(), fresh.loop) != (stored.check, stored.loop):
                        remedy = f"`ec block-l {label} --analyse` judges it again"
                        not_checked.append(f"{request.request_id}, which an earlier release judged otherwise: {remedy}")
                        fresh.check, fresh.loop = stored.check, stored.loop
                    if stored.check.is_unchecked or fresh.check.is_unchecked:
                        reason = fresh.check.reason or "the run left it unchecked"
                        not_checked.append(f"the answer of {request.request_id}: {run.redactor.apply(reason)}")
                        fresh.check = stored.check
                    # A record may hold the check with its quotes, or without them.
                    if run.redactor.apply(fresh.check.as_json()) != stored.check.as_json():
                        fresh.check = fresh.check.published()
                    computed = run.redactor.apply(strict(fresh))
                    check.fail_each(name, inspection.comparer.differences(strict(stored), computed, request.request_id))
                advance(1)
        return len(here)
