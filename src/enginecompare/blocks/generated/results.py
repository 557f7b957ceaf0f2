"""The panel's results in a run."""

from collections.abc import Iterator, Sequence
from functools import partial

from typing_extensions import Self

from enginecompare.base.console import progress
from enginecompare.base.errors import EcError, InputError
from enginecompare.base.jsonio import Json, strict
from enginecompare.base.text import counted
from enginecompare.blocks.block import Block, Exercise, Headline, WindowValue
from enginecompare.blocks.generated.findings import arm_findings, is_batched
from enginecompare.blocks.generated.measures import REGRET
from enginecompare.blocks.generated.plan import GeneratedPlan, declared_panel
from enginecompare.blocks.generated.records import (
    ALONE,
    CONDITIONS,
    GENERATED_RECEIPT,
    HOT,
    SCORES,
    GeneratedReceipt,
    ReplyScore,
    SavedRows,
    Slot,
    TeacherPass,
    load,
    path_of,
)
from enginecompare.blocks.generated.regret import regrets_of
from enginecompare.blocks.generated.sample import PromptSample, Scoring
from enginecompare.blocks.generated.tables import (
    is_from_text,
    own_cell,
    regret_table,
    replies_table,
    sampler_table,
    template_table,
)
from enginecompare.blocks.receipts import ReceiptResults
from enginecompare.blocks.records import Records
from enginecompare.changes.change import Change, EnginePath
from enginecompare.compare.finding import Findings, NotRun, Subject
from enginecompare.compare.measure import Side
from enginecompare.display.exhibits import Choice, Exhibits, Passage, Token, token_texts
from enginecompare.display.page import Page, Section
from enginecompare.display.table import Cell, Table
from enginecompare.inspection.inspection import Inspection
from enginecompare.prompts.probes import AWKWARD_CHATS
from enginecompare.protocol.generated import GENERATED
from enginecompare.protocol.model import Pair
from enginecompare.runs.artifacts import RecordPath
from enginecompare.runs.run import Run

_OF_ANY_REPLY: list[EnginePath] = ["prefill", "decoding", "tokenising", "rendering", "stopping", "drafting"]


def _passage(run: Run, sample: PromptSample, scoring: Scoring, slot: Slot, score: ReplyScore) -> Passage:
    saved, speller = load(run, score.rows_sha256 or "", SavedRows), scoring.speller
    rows, prompt = saved.passes[saved.scored], scoring.prompts.of(slot.content)[slot.prompt_index]
    texts = token_texts(speller.pieces[token] for token in rows.tokens)
    tokens = [
        Token(text, regret, speller.text(top[:1]), speller.text([token]))
        for text, regret, top, token in zip(texts, regrets_of(rows).tolist(), rows.top_ids, rows.tokens, strict=True)
    ]
    place = f"{prompt.entry.id}, {CONDITIONS[slot.condition]}"
    return Passage(
        score.arm, sample.plan.panel.teacher, "regret", place, [Token(f"{prompt.chat.in_words()}\n\n"), *tokens]
    )


def _size(score: ReplyScore) -> tuple[float, float]:
    sums = score.known or score.from_text
    return (sums.blunder_regret / max(1, sums.blunders), sums.regret) if sums else (0, 0)


def regret_exhibits(run: Run, sample: PromptSample, choice: Choice) -> Exhibits:
    exhibits = Exhibits()
    arms = [arm for arm in sample.participants if arm in choice.arms and "tokens" in choice.kinds]
    try:
        scoring = Scoring(run, sample) if arms else None
        for arm in arms:
            assert scoring
            # The run knows only each reply's sums, so more are opened than will be shown.
            ranked = sorted(sample.scored[arm].items(), key=lambda item: _size(item[1]), reverse=True)
            found = [_passage(run, sample, scoring, *item) for item in ranked[: 20 * choice.limit] if _size(item[1])[1]]
            exhibits.passages += sorted(found, key=lambda one: -(one.tokens[one.worst].value or 0))[: choice.limit]
    except EcError as error:
        exhibits.notes.append(f"The generated text cannot be shown: {error}")
    return exhibits


class GeneratedResults(ReceiptResults[GeneratedReceipt]):
    topic = "precision"

    def __init__(self, block: Block, records: Records) -> None:
        super().__init__(block, records, GENERATED_RECEIPT)
        self._scores = records.find(SCORES) if self.parts else None
        self.sample: PromptSample | None = None
        if self.parts and records.has_plan:
            self.sample = sample = PromptSample(GeneratedPlan(records.run), self.receipts, self._scores)
            for arm in sample.plan.arms:
                replies = sample.reply_coverage(arm)
                self._coverages += [replies, sample.score_coverage(arm)] if replies.is_whole else [replies]

    def read_receipts(self, place: RecordPath[GeneratedReceipt]) -> dict[str, GeneratedReceipt]:
        # Another package's block may have had this folder before there was such a panel.
        return super().read_receipts(place) if self.parts else {}

    def _is_teacher(self, arm: str) -> bool:
        panel = self.protocol.generated
        return bool(panel and arm == panel.teacher and arm not in panel.arms)

    def has(self, part: str, arm: str) -> bool:
        if self.sample is None:
            return False
        return self._scores is not None if self._is_teacher(arm) else arm in self.sample.participants

    def unlike(self, part: str, arm: str, other: Side[Self]) -> str | None:
        if other.results is self:
            return None
        assert self.sample and other.results.sample
        return self.sample.plan.unlike(other.results.sample.plan)

    def engine_facts(self, arm: str) -> list[Json]:
        return [self._scores.engine] if self._scores and arm == self._scores.teacher else []

    def exercised(self, arm: str) -> list[Exercise]:
        if not (sample := self.sample) or arm not in sample.participants:
            return []
        panel = sample.plan.panel
        is_met: dict[EnginePath, object] = {
            "cache": sample.has_cache(arm),
            "load": "load" in panel.optional_conditions or is_batched(sample.sent(arm, "load")),
            "long": True,
            "sampling": sample.drawn(arm).get(HOT),
        }
        paths = [*_OF_ANY_REPLY, *(one for one in panel.conditions if is_met[one])]
        return [Exercise(GENERATED, paths, max(one.prompt_tokens or 0 for one in sample.requests[arm].values()))]

    def drafted(self, arm: str) -> bool | None:
        if not self.sample or not (requests := self.sample.sent(arm, ALONE) if arm in self.sample.participants else []):
            return None
        timings = [one.server_timings for one in requests if isinstance(one.server_timings, dict)]
        return any(one.get("draft_n") for one in timings) if timings else None

    def changes(self, pair: Pair) -> list[Change]:
        if not (sample := self.sample) or pair[1] not in sample.participants:
            return []
        first, second = (receipt.checks if (receipt := sample.receipts.get(arm)) else None for arm in pair)
        before = {one.case: one.theirs for one in first.templates} if first else {}
        # Servers frame tools each in their own way, whatever the template.
        counts = {
            one.case: (before.get(one.case) or one.ours, one.theirs)
            for one in (second.templates if second else ())
            if one.theirs and "tools" not in AWKWARD_CHATS[one.case]
        }
        found = [
            Change(kind="rendering", name=f"the chat template, with {case}", first=str(ours), second=f"{theirs} tokens")
            for case, (ours, theirs) in counts.items()
            if ours != theirs
        ]
        if second and (second.route == "rendered") != bool(first and first.route == "rendered"):
            found.append(Change(kind="rendering", name="the chat template"))
        ends = None if sample.causes(pair[1]) else sample.wrong_ends(pair[1])
        return [*found[:1], *([Change(kind="stopping", name=ends)] if ends else [])]

    def findings(self) -> Findings:
        if self.sample and self.sample.participants:
            for arm in self.sample.participants:
                yield from arm_findings(self.sample, arm)
        else:
            yield NotRun("generated-text", Subject(GENERATED), "no text has been generated")

    def headline(self) -> Headline:
        if (sample := self.sample) is None:
            return Headline()

        def cell(arm: str) -> Cell:
            if self._is_teacher(arm):
                return Cell("teacher")
            if arm not in sample.participants:
                return self.records.headline_of_absent(GENERATED, arm)
            return own_cell(sample, REGRET, arm, ALONE, with_interval=False)

        how = ", from the text alone and so without blunders" if is_from_text(sample) else ""
        note = (
            f"Regret: greedy replies to {counted(sample.size, 'prompt')}, scored by {sample.plan.panel.teacher}{how}."
        )
        return Headline({"Regret, nats": cell}, note, GENERATED)

    def window_values(self, part: str) -> list[WindowValue]:
        values, sample = [], self.sample
        for arm in sample.participants if sample else ():
            assert sample
            are_raw = not sample.why_not_raw(arm)
            for index, score in (sample.scores(arm, ALONE) or {}).items():
                if sums := score.known or score.from_text:
                    kl = score.top_kl / score.kl_tokens if are_raw and score.top_kl is not None else None
                    place = part, arm, f"p{index}", f"p{index}", "reply", sums.tokens
                    values.append(WindowValue(*place, kl=kl, regret=sums.regret / sums.tokens))
        return values

    def amount(self) -> str:
        if not (self.sample and self.sample.participants):
            return ""
        panel, prompts = self.sample.plan.panel, counted(self.sample.size, "prompt")
        return f"replies of up to {panel.max_tokens:,} tokens to {prompts}, scored by {panel.teacher}"

    def tables(self) -> list[Table]:
        makers = (regret_table, sampler_table, replies_table, template_table)
        return [table for make in makers if (table := make(self.sample)).rows] if self.sample else []

    def page(self, tables: list[Table]) -> Page:
        from enginecompare.blocks.generated.plots import regret_plots, sampler_plots

        look, sample = self.records.look, self.sample
        plots = [*regret_plots(look, sample), *sampler_plots(look, sample)] if sample else []
        plots += self.records.difference_plots(GENERATED)
        about = (
            "The arms answered the same prompts at temperature 0, and a teacher scored every token that they sent."
            " Regret is in nats and of the size of KL, but it is not KL: do not set the two side by side."
        )
        return Page("generated-text", self.block.title, about, [Section("Regret", "", tables[:1], plots, tables[1:])])

    def exhibits(self, run: Run, choice: Choice) -> Exhibits:
        return regret_exhibits(run, self.sample, choice) if self.sample else Exhibits()

    def frozen_and_used(self, receipt: GeneratedReceipt) -> Iterator[tuple[str, object, object]]:
        yield "the temperature", 0, receipt.temperature
        yield "extra_body", declared_panel(self.protocol).extra_body, receipt.extra_body

    def _scored(self) -> list[tuple[str, Slot, ReplyScore]]:
        by_arm = self.sample.scored if self.sample else {}
        return [(arm, slot, score) for arm, scores in by_arm.items() for slot, score in scores.items()]

    def check(self, inspection: Inspection) -> None:
        super().check(inspection)
        for arm, slot, score in self._scored():
            assert self.sample
            with inspection.check("receipts") as check:
                problems = score.disagreements(self.sample.requests[arm][slot])
                check.fail_each(SCORES.path(), (f"{arm}, {slot.key}: {problem}" for problem in problems))

    def left_to_deep(self) -> str | None:
        return "that each reply's regret follows from the teacher's rows, which needs --deep" if self._scores else None

    def check_deeply(self, inspection: Inspection, run: Run) -> None:
        if not (scored := self._scored()):
            return
        assert self.sample and self.protocol.tokenizer
        not_checked, name = inspection.result.not_checked, SCORES.path()
        try:
            self.records.require_own_place(run, self.protocol.tokenizer)
            scoring = Scoring(run, self.sample)
        except EcError as error:
            not_checked.append(f"the regret of each reply, which was only summed again: {error}")
            return
        here = [one for one in scored if all(path_of(run, sha256).is_file() for sha256 in self._files_of(*one))]
        if absent := len(scored) - len(here):
            not_checked.append(f"{counted(absent, 'generated reply', 'generated replies')}: not in {run.data}")
        with inspection.check("generated text") as check, progress("Scoring the replies again", len(here)) as advance:
            for arm, slot, stored in here:
                with check.on(name):
                    saved = load(run, stored.rows_sha256, SavedRows).passes if stored.rows_sha256 else []
                    fresh, _ = scoring.score(arm, slot, partial(_saved_pass, saved))
                    if stored.rows_sha256:
                        fresh.rows_sha256 = stored.rows_sha256
                    where = f"{arm}, {slot.key}"
                    check.fail_each(name, inspection.comparer.differences(strict(stored), strict(fresh), where))
                advance(1)
            check.detail = f"{counted(len(here), 'reply', 'replies')} scored again"

    def _files_of(self, arm: str, slot: Slot, score: ReplyScore) -> list[str]:
        assert self.sample
        requests = filter(None, (self.sample.requests[arm][slot], self.sample.beside(arm, slot)))
        return [*(request.reply_sha256 for request in requests), *filter(None, [score.rows_sha256])]


def _saved_pass(saved: Sequence[TeacherPass], prompt: Sequence[int], reply: Sequence[int]) -> TeacherPass:
    for rows in saved:
        if rows.tokens == list(reply):
            return rows
    raise InputError("the teacher's saved rows are not those of the reply")
