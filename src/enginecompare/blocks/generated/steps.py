"""`ec generate`: each arm's replies, which the teacher then reads after their prompts."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from enginecompare.base.console import Advance, hushed, warn
from enginecompare.base.windows import Window, last_rows, tokens_sha256
from enginecompare.blocks.generated.plan import GeneratedPlan, part_command, reply_tokens
from enginecompare.blocks.generated.records import (
    ALONE,
    GENERATED_RECEIPT,
    SAMPLED,
    SCORES,
    GeneratedReceipt,
    GeneratedRequest,
    SavedReply,
    Scores,
    Slot,
    TeacherPass,
    save,
)
from enginecompare.blocks.generated.sample import PromptSample, Rows, Scoring
from enginecompare.blocks.generated.server_checks import check_server, conversation_for, ignored_temperature
from enginecompare.blocks.receipts import ReceiptJob
from enginecompare.client.connection import Connection
from enginecompare.client.exchange import Exchange
from enginecompare.client.ollama import rendered_by
from enginecompare.client.reply import Reply
from enginecompare.client.streams import run_queue
from enginecompare.client.targets import Target
from enginecompare.engines.adapter import CaptureJob, Scorer
from enginecompare.engines.arms import arm_engine
from enginecompare.engines.identity import Identity
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.prompts.prompt_set import Prompt
from enginecompare.protocol.generated import GENERATED
from enginecompare.runs.afresh import AnotherEngine
from enginecompare.runs.redo import Redo
from enginecompare.runs.run import Command
from enginecompare.schedule.coverage import Coverage
from enginecompare.schedule.engines import ForRows, OpenScorer
from enginecompare.schedule.step import Items, Job, Pace, Progress, Step, Turn

TEACHER_TOP_K = 20
"""As many as vLLM gives unless it is told otherwise."""
_SAMPLED_TOP_K = 128
# Replies to one prompt are scored in a row, and are often the same.
_PASSES_KEPT = 64


class ReplyJob(ReceiptJob[GeneratedReceipt, Sequence[Slot]]):
    def __init__(self, plan: GeneratedPlan, arm: str) -> None:
        target, name = Target(label=arm, greedy=True), GENERATED_RECEIPT.path(arm)
        super().__init__(plan.run, GENERATED, target, plan.panel.extra_body, name, f"The generated text of {arm}")
        self.plan = plan

    def new_receipt(self) -> GeneratedReceipt:
        return GeneratedReceipt(label=self.arm, block="Q", replies=[])

    def coverages(self) -> list[Coverage]:
        return [PromptSample.on_disk(self.plan).reply_coverage(self.arm)]

    def failed(self) -> list[GeneratedRequest]:
        return [request for request in self.record.replies if request.failed]

    @property
    def chosen_items(self) -> list[str]:
        return [self.plan.fingerprint(self.arm, slot) for slot in self.plan.slots(self.plan.cap)]

    def stale(self) -> list[str]:
        return [f"reply {key}" for key in sorted(self.plan.coverage(self.arm, self.record, 0).outdated)]

    def drop(self, redo: Redo) -> None:
        receipt = self.record
        failed = {one.slot.key for one in receipt.replies if redo.covers(failed=one.failed)}
        if again := failed | self.plan.coverage(self.arm, receipt, 0).outdated:
            receipt.replies = receipt.without(again).replies
            self.save()

    def due(self, size: int) -> Iterator[Turn[Sequence[Slot]]]:
        done = {request.slot for request in self.record.replies}
        if todo := [slot for slot in self.plan.slots(size) if slot not in done]:
            yield Turn(f"Generating, {self.arm}", todo, sum(map(self._tokens, todo)))

    def begin(self, session: Connection, work: Sequence[Slot]) -> None:
        super().begin(session, work)
        if not self.record.replies:
            self.record.checks = check_server(session, self.plan.panel)
            if cause := ignored_temperature(self.record):
                warn(f"{self.arm} {cause.evidence}.")

    def measure(self, session: Connection, work: Sequence[Slot], advance: Advance) -> Items:
        # A prompt is sent again at once, since some servers keep only the last one.
        alone = [slot for slot in sorted(work, key=_by_prompt) if slot.condition in (ALONE, "cache")]
        yield from self._send_each(session, alone, 1, advance)
        for condition, workers in (("load", self.plan.panel.streams), *((one, 1) for one in ("long", *SAMPLED))):
            slots = [slot for slot in work if slot.condition == condition]
            yield from self._send_each(session, slots, workers, advance)

    def end(self, session: Connection, work: Sequence[Slot]) -> None:
        self.record.finish()

    def _prompt(self, slot: Slot) -> Prompt:
        return self.prompts.of(slot.content)[slot.prompt_index]

    def _tokens(self, slot: Slot) -> int:
        return reply_tokens(slot.condition, self.plan.panel.max_tokens)

    def _exchange(self, connection: Connection, slot: Slot) -> Exchange:
        assert self.record.checks
        chat, checks = self._prompt(slot).chat, self.record.checks
        conversation = conversation_for(connection, checks.fields, chat, slot.condition)
        temperature, top_p = SAMPLED.get(slot.condition, (0.0, 1.0))
        sampling = conversation.sampling.model_copy(update={"temperature": temperature, "top_p": top_p})
        conversation = replace(conversation, sampling=sampling, is_raw=checks.route == "raw" and chat.is_text)
        return conversation.exchange(chat, self._tokens(slot), self.plan.seed(slot))

    def _send_each(self, connection: Connection, slots: list[Slot], workers: int, advance: Advance) -> Items:
        waiting, outage, last_prompt = deque(slots), None, None
        tokens = max(map(self._tokens, slots), default=0)

        def prepare(slot: Slot) -> Exchange:
            if slot.condition == "cache" and slot.prompt_index != last_prompt:  # after an interruption
                connection.patiently(lambda: self._exchange(connection, slot))
            return self._exchange(connection, slot)

        for slot, reply, others_stream in run_queue(waiting, prepare, workers, tokens, advance):
            if not outage and connection.wait_out([reply]) is not None:
                waiting.appendleft(slot)
            elif reply.error and (outage := outage or connection.outage([reply], others_stream)):
                waiting.clear()
            else:
                request, last_prompt = self._record(connection, slot, reply), slot.prompt_index
                yield request
        if outage:
            raise outage

    def _record(self, connection: Connection, slot: Slot, reply: Reply) -> GeneratedRequest:
        prompt, day, conversation = self._prompt(slot), date.fromtimestamp(reply.wall_send), connection.conversation
        assert self.record.checks
        tokenizer, rendered = conversation.tokenizer, None
        if self.record.checks.route == "rendered" and (text := rendered_by(conversation, prompt.chat)):
            rendered = tokenizer.opening_text + text.removeprefix(tokenizer.opening_text)
        # Some servers say "stop" at the cap too, and all do at a string that they were told to stop at.
        is_short = max(reply.chunks, (reply.usage or {}).get("completion_tokens") or 0) < self._tokens(slot) - 1
        has_ended = reply.finish_reason == "stop" and is_short and "stop" not in conversation.extra_body
        request = connection.record(
            GeneratedRequest,
            reply,
            prompt,
            condition=slot.condition,
            seed=self.plan.seed(slot),
            reply_sha256=save(self.run, SavedReply.of(reply, day, has_ended=has_ended, prompt=rendered)),
            launch=connection.launch.state.record,
            build=self.record.build,
            fingerprint=self.plan.fingerprint(self.arm, slot),
        )
        if prompt.chat.is_text:  # the prompt was counted for another day, and a template may print the date
            text = rendered or tokenizer.render(prompt.chat, conversation.sampling.thinking, day=day)
            request.expected_prompt_tokens = tokenizer.count(text)
        return request


def _by_prompt(slot: Slot) -> tuple[int, bool]:
    return slot.prompt_index, slot.condition != ALONE


class ScoreJob(Job[OpenScorer, int]):
    """Its work is a number of prompts: whatever has been sent of those, and has no score."""

    is_essential = True

    def __init__(self, plan: GeneratedPlan) -> None:
        super().__init__(plan.run, GENERATED, ForRows(plan.panel.teacher), SCORES.path(), "The teacher's scoring")
        self.plan, self._redo, self._launches = plan, Redo.NONE, list[str]()

    @cached_property
    def record(self) -> Scores:
        """It is made anew for each turn, of the scores that stay."""
        return Scores(teacher=self.arm, identity=Identity(), engine={}, results=[])

    def write(self) -> None:
        self.run.write(self.name, self.record, self.run.inputs(PROMPT_INDEX.path(GENERATED), *self._launches))

    def coverages(self) -> list[Coverage]:
        return list(map(PromptSample.on_disk(self.plan).score_coverage, self.plan.arms))

    @property
    def chosen_items(self) -> list[str]:
        return [self.arm]

    def drop(self, redo: Redo) -> None:
        self._redo = redo

    def _todo(self, size: int) -> list[tuple[str, Slot]]:
        return [
            (arm, slot)
            for slot in self.plan.slots(size)
            for arm in self.plan.arms
            if slot in self._sample.requests[arm] and slot not in self._sample.scored[arm]
        ]

    def due(self, size: int) -> Iterator[Turn[int]]:
        self._sample = PromptSample.on_disk(self.plan)
        if self._todo(size):
            yield Turn(f"Scoring the replies with {self.arm}", size, 1)

    def begin(self, session: OpenScorer, work: int) -> None:
        """Keep the scores that stay, under the teacher that is here now."""
        sample = self._sample
        earlier = sample.stored and sample.stored.identity
        if earlier and any(sample.scored.values()) and (changes := earlier.changes(session.identity)):
            if self._redo is Redo.NONE:
                raise AnotherEngine(
                    f"The replies were first scored by another build of {self.arm}: {'; '.join(changes)}.\nGo back"
                    " to the first, or have them all scored again with --redo stale."
                )
            sample.scored = {arm: {} for arm in sample.scored}
        kept = [score for scores in sample.scored.values() for score in scores.values()]
        self.record = Scores(teacher=self.arm, identity=session.identity, engine=session.facts, results=kept)
        self._launches = list(filter(None, [session.launch_record]))

    def measure(self, session: OpenScorer, work: int, advance: Advance) -> Items:
        scoring, todo = Scoring(self.run, self._sample), self._todo(work)
        vocab = self.run.protocol.vocab or len(scoring.speller.pieces)
        passes = lru_cache(_PASSES_KEPT)(partial(_one_pass, session.scorer, vocab))
        is_narrow = arm_engine(self.run, self.arm).cannot_capture(_SAMPLED_TOP_K)

        def rows_for(slot: Slot) -> Rows:
            top_k = min(vocab, _SAMPLED_TOP_K if slot.condition in SAMPLED and not is_narrow else TEACHER_TOP_K)
            return lambda prompt, reply: passes(top_k, tuple(prompt), tuple(reply))

        for arm, slot in todo:
            score, rows = scoring.score(arm, slot, rows_for(slot))
            if rows:
                score.rows_sha256 = save(self.run, rows)
            yield score
            advance(1 / len(todo))


def _one_pass(scorer: Scorer, vocab: int, top_k: int, prompt: Sequence[int], reply: Sequence[int]) -> TeacherPass:
    tokens = np.array([*prompt, *reply], np.int64)
    window = Window(f"g{tokens_sha256(tokens)[:12]}", tokens, last_rows(len(tokens), len(reply)))
    job = CaptureJob(
        panel=GENERATED,
        kind="teacher",
        label="teacher",
        vocab=vocab,
        top_k=top_k,
        windows=[window],
        panel_window_ids=[window.id],
    )
    with hushed():
        scorer.begin(job)
    top = scorer.top_rows(window, top_k, vocab)
    return TeacherPass(
        tokens=list(reply),
        logprobs=top.next_token_logprob.tolist(),
        top_ids=top.ids.tolist(),
        top_logprobs=top.logprobs.tolist(),
    )


class PanelStep(Step):
    """The replies of some arms, and then their scores. With all of them, it stops once nothing is undecided."""

    unit = "prompts"

    def __init__(self, plan: GeneratedPlan, command: Command, arms: Sequence[str], *, scores: bool) -> None:
        jobs: list[Job[Any, Any]] = [*(ReplyJob(plan, arm) for arm in arms), *([ScoreJob(plan)] if scores else [])]
        super().__init__(plan.run, command, jobs, plan.pace if arms and scores else Pace(plan.cap))
        self._plan, self._scores = plan, scores

    @classmethod
    def whole(cls, plan: GeneratedPlan) -> "PanelStep":
        return cls(plan, Command("generate"), plan.arms, scores=True)

    @classmethod
    def part(cls, plan: GeneratedPlan, arm: str | None) -> "PanelStep":
        """One arm's replies, or else the scoring."""
        return cls(plan, part_command(arm), [arm] if arm else [], scores=not arm)

    def has_enough(self, size: int) -> bool:
        return PromptSample.on_disk(self._plan).size == size

    def progress(self) -> list[Progress]:
        if not self._scores:
            return super().progress()
        *senders, scoring = self.jobs
        replies, scores = [coverage for job in senders for coverage in job.coverages()], scoring.coverages()
        total, missing = sum(len(one.planned) for one in scores), sum(len(one.missing) for one in scores)
        stale, failed = sum(len(one.outdated) for one in replies), sum(one.failed for one in replies)
        line = Progress.counting(self.command, "replies", total=total, missing=missing, stale=stale)
        may_stop = missing and self.pace.first_look
        return [
            line.remarking(
                "or fewer if the verdicts are decided" if may_stop else "", f"{failed} failed" if failed else ""
            )
        ]
