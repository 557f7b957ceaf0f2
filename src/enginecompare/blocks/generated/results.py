"""The panel's results in a run."""

from collections.abc import Iterator, Sequence
from functools import partial

from typing_extensions import Self

from enginecompare.base.console import progress
from enginecompare.base.errors import EcError, InputError
from enginecompare.base.jsonio import Json, strict
from enginecompare.base.text import counted
from enginecompare.blocks.block import Block
from enginecompare.blocks.generated.course import Course
from enginecompare.blocks.generated.differences import REGRET
from enginecompare.blocks.generated.exhibits import regret_exhibits
from enginecompare.blocks.generated.findings import arm_findings
from enginecompare.blocks.generated.plan import PanelPlan, declared_panel
from enginecompare.blocks.generated.records import ALONE, GENERATED_RECEIPT, SCORES, GeneratedReceipt, ReplyScore, Slot
from enginecompare.blocks.generated.saved import SavedRows, TeacherPass, load, path_of
from enginecompare.blocks.generated.scoring import Scoring
from enginecompare.blocks.generated.tables import is_from_text, own_cell, regret_table, replies_table, template_table
from enginecompare.blocks.receipt_results import ReceiptResults
from enginecompare.blocks.records import Records
from enginecompare.blocks.results import Headline
from enginecompare.display.exhibits import Choice, Exhibits
from enginecompare.display.page import Page, Section
from enginecompare.display.table import Cell, Table
from enginecompare.inspection.inspection import Inspection
from enginecompare.protocol.generated import GENERATED
from enginecompare.runs.artifacts import Place
from enginecompare.runs.run import Run
from enginecompare.stats.finding import Finding, Findings, NotRun, Subject
from enginecompare.stats.measure import Side


class GeneratedResults(ReceiptResults[GeneratedReceipt]):
    topic = "precision"

    def __init__(self, block: Block, records: Records) -> None:
        super().__init__(block, records, GENERATED_RECEIPT)
        self._scores = records.find(SCORES) if self.parts else None
        self.course: Course | None = None
        if self.parts and records.has_plan:
            self.course = course = Course(PanelPlan(records.run), self.receipts, self._scores)
            for arm in course.plan.arms:
                replies = course.reply_tally(arm)
                self._tallies += [replies, course.score_tally(arm)] if replies.is_whole else [replies]

    def read_receipts(self, place: Place[GeneratedReceipt]) -> dict[str, GeneratedReceipt]:
        # Another package's block may have had this folder before there was such a panel.
        return super().read_receipts(place) if self.parts else {}

    def _is_teacher(self, arm: str) -> bool:
        panel = self.protocol.generated
        return bool(panel and arm == panel.teacher and arm not in panel.arms)

    def has(self, part: str, arm: str) -> bool:
        if self.course is None:
            return False
        return self._scores is not None if self._is_teacher(arm) else arm in self.course.participants

    def unlike(self, part: str, arm: str, other: Side[Self]) -> str | None:
        if other.results is self:
            return None
        assert self.course and other.results.course
        return self.course.plan.unlike(other.results.course.plan)

    def engine_facts(self, arm: str) -> list[Json]:
        return [self._scores.engine] if self._scores and arm == self._scores.teacher else []

    def findings(self) -> Findings:
        if self.course and self.course.participants:
            for arm in self.course.participants:
                yield from arm_findings(self.course, arm)
            text = (
                "Regret sees only which token comes first at temperature 0. It says nothing of the sampler, of unlikely"
                " tokens, of where a reply ends, or of prompts unlike these."
            )
            yield Finding("gen-reach", Subject(GENERATED), "note", text)
        else:
            yield NotRun("generated-text", Subject(GENERATED), "no text has been generated")

    def headline(self) -> Headline:
        if (course := self.course) is None:
            return Headline()

        def cell(arm: str) -> Cell:
            if self._is_teacher(arm):
                return Cell("teacher")
            if arm not in course.participants:
                return self.records.headline_of_absent(GENERATED, arm)
            return own_cell(course, REGRET, arm, ALONE, with_interval=False)

        how = ", from the text alone and so without blunders" if is_from_text(course) else ""
        note = (
            f"Regret: greedy replies to {counted(course.size, 'prompt')}, scored by {course.plan.panel.teacher}{how}."
        )
        return Headline({"Regret, nats": cell}, note, GENERATED)

    def amount(self) -> str:
        if not (self.course and self.course.participants):
            return ""
        panel, prompts = self.course.plan.panel, counted(self.course.size, "prompt")
        return f"replies of up to {panel.max_tokens:,} tokens to {prompts}, scored by {panel.teacher}"

    def tables(self) -> list[Table]:
        makers = (regret_table, replies_table, template_table)
        return [table for make in makers if (table := make(self.course)).rows] if self.course else []

    def page(self, tables: list[Table]) -> Page:
        from enginecompare.blocks.generated.plots import regret_plots

        plots = list(regret_plots(self.records.look, self.course)) if self.course else []
        plots += self.records.difference_plots(GENERATED)
        about = (
            "The arms answered the same prompts at temperature 0, and a teacher scored every token that they sent."
            " Regret is in nats and of the size of KL, but it is not KL: do not set the two side by side."
        )
        return Page("generated-text", self.block.title, about, [Section("Regret", "", tables[:1], plots, tables[1:])])

    def exhibits(self, run: Run, choice: Choice) -> Exhibits:
        return regret_exhibits(run, self.course, choice) if self.course else Exhibits()

    def frozen_and_used(self, receipt: GeneratedReceipt) -> Iterator[tuple[str, object, object]]:
        yield "the temperature", 0, receipt.temperature
        yield "extra_body", declared_panel(self.protocol).extra_body, receipt.extra_body

    def _scored(self) -> list[tuple[str, Slot, ReplyScore]]:
        by_arm = self.course.scored if self.course else {}
        return [(arm, slot, score) for arm, scores in by_arm.items() for slot, score in scores.items()]

    def check(self, inspection: Inspection) -> None:
        super().check(inspection)
        for arm, slot, score in self._scored():
            assert self.course
            with inspection.check("receipts") as check:
                problems = score.disagreements(self.course.requests[arm][slot])
                check.fail_each(SCORES.path(), (f"{arm}, {slot.key}: {problem}" for problem in problems))

    def left_to_deep(self) -> str | None:
        return "that each reply's regret follows from the teacher's rows, which needs --deep" if self._scores else None

    def check_deeply(self, inspection: Inspection, run: Run) -> None:
        if not (scored := self._scored()):
            return
        assert self.course and self.protocol.tokenizer
        not_checked, name = inspection.result.not_checked, SCORES.path()
        try:
            self.records.require_own_place(run, self.protocol.tokenizer)
            scoring = Scoring(run, self.course)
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
        assert self.course
        requests = filter(None, (self.course.requests[arm][slot], self.course.beside(arm, slot)))
        return [*(request.reply_sha256 for request in requests), *filter(None, [score.rows_sha256])]


def _saved_pass(saved: Sequence[TeacherPass], prompt: Sequence[int], reply: Sequence[int]) -> TeacherPass:
    for rows in saved:
        if rows.tokens == list(reply):
            return rows
    raise InputError("the teacher's saved rows are not those of the reply")
