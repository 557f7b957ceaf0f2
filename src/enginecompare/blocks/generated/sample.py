"""The sample as it stands: which replies and scores are good, where it ends, and how a saved reply is scored."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from enginecompare.blocks.generated import server_checks
from enginecompare.blocks.generated.measures import TOP_KL, ByPrompt, Quantity, contrasts, difference
from enginecompare.blocks.generated.plan import GeneratedPlan
from enginecompare.blocks.generated.records import (
    ALONE,
    GENERATED_RECEIPT,
    SCORES,
    GeneratedReceipt,
    GeneratedRequest,
    ReplyScore,
    SavedReply,
    SavedRows,
    Scores,
    Signs,
    Slot,
    TeacherPass,
    load,
)
from enginecompare.blocks.generated.regret import Speller, score_reply
from enginecompare.blocks.generated.server_checks import Cause
from enginecompare.compare.decision import outcome_of
from enginecompare.compare.intervals import LEVEL, Interval
from enginecompare.engines.arms import awaits_sources
from enginecompare.prompts.prompt_set import load_prompts, load_tokenizer
from enginecompare.protocol.generated import GENERATED
from enginecompare.runs.run import Run
from enginecompare.schedule.coverage import Coverage


class PromptSample:
    """A pure function of the records, so that the steps, the summary and `ec verify` agree on it."""

    def __init__(self, plan: GeneratedPlan, receipts: Mapping[str, GeneratedReceipt], stored: Scores | None) -> None:
        self.plan, self.receipts, self.stored = plan, receipts, stored
        self.requests = {arm: self._usable(arm) for arm in plan.arms}
        by_key = {(score.arm, score.key): score for score in stored.results} if stored else {}
        self.scored: dict[str, dict[Slot, ReplyScore]] = {arm: {} for arm in plan.arms}
        for arm, requests in self.requests.items():
            for slot in requests:
                if (score := by_key.get((arm, slot.key))) and score.fingerprint == self.score_fingerprint(arm, slot):
                    self.scored[arm][slot] = score

    @classmethod
    def on_disk(cls, plan: GeneratedPlan) -> "PromptSample":
        run = plan.run
        found = {arm: run.find(GENERATED_RECEIPT, arm) for arm in plan.arms if not awaits_sources(run, arm)}
        scores = None if awaits_sources(run, plan.panel.teacher) else run.find(SCORES)
        return cls(plan, {arm: receipt for arm, receipt in found.items() if receipt}, scores)

    def _usable(self, arm: str) -> dict[Slot, GeneratedRequest]:
        if (receipt := self.receipts.get(arm)) is None:
            return {}
        coverage = self.plan.coverage(arm, receipt, 0)
        return {request.slot: request for request in receipt.without({*coverage.unusable, *coverage.surplus}).replies}

    def beside(self, arm: str, slot: Slot) -> GeneratedRequest | None:
        other = self.plan.beside(arm, slot)
        request = other and self.requests[other[0]].get(other[1])
        return request if request and not request.failed else None

    def score_fingerprint(self, arm: str, slot: Slot) -> str:
        return self.plan.score_fingerprint(self.requests[arm][slot], self.beside(arm, slot))

    def scores(self, arm: str, condition: str, size: int | None = None) -> ByPrompt | None:
        """Of the prompts that count. The teacher has none."""
        if arm not in self.scored:
            return None
        slots = (Slot(condition, index) for index in range(size or self.size))
        return {slot.prompt_index: self.scored[arm][slot] for slot in slots if slot in self.scored[arm]}

    def signs(self, arm: str, size: int | None = None) -> Signs:
        return server_checks.total(
            [score.signs for score in (self.scores(arm, ALONE, size) or {}).values() if score.signs]
        )

    def causes(self, arm: str, size: int | None = None) -> list[Cause]:
        if arm not in self.receipts or not self.requests.get(arm):
            return []
        slots = (Slot(ALONE, index) for index in range(size or self.size))
        sent = [request for request in map(self.requests[arm].get, slots) if request and not request.failed]
        sampling = server_checks.ignored_temperature(self.receipts[arm]) or server_checks.penalty(self.signs(arm, size))
        return list(filter(None, [server_checks.other_template(sent), sampling]))

    def own(self, quantity: Quantity, arm: str, condition: str) -> Interval | None:
        """An arm's own rate, by evidence that all the arms have. Both ends are the rate if there is no interval."""
        if not (scores := self.scores(arm, condition)) or self.causes(arm):
            return None
        everyone = [self.scores(other, each) or {} for other in self.scored for each in self.plan.conditions]
        level = self.plan.level(self.size, LEVEL)
        if (found := difference(quantity, None, scores, level, () if quantity is TOP_KL else everyone)) is None:
            return None
        interval = found.for_quoting.declared or Interval(*[found.estimate] * 3)
        return replace(interval, low=max(0.0, interval.low))

    @cached_property
    def size(self) -> int:
        """The prompts that count: those of the first look that decides every verdict, or else all."""
        return self.plan.pace.end(self._is_whole, lambda size: bool(found := [*self._decisions(size)]) and all(found))

    def _is_whole(self, size: int) -> bool:
        arms, slots = self.participants, self.plan.slots(size)
        return bool(arms) and all(slot in self.scored[arm] for arm in arms for slot in slots)

    @property
    def participants(self) -> list[str]:
        """An arm that would not start keeps no other from ending."""
        return [arm for arm in self.plan.arms if self.requests[arm]]

    def _decisions(self, size: int) -> Iterator[bool]:
        """For all that the gate would look at. Where there is no difference to judge, more prompts would not help."""
        protocol, level = self.plan.run.protocol, self.plan.level(size, LEVEL)
        for contrast in contrasts(self.plan.panel):
            measure = contrast.measure(protocol.margins)
            own = [(arm, arm) for arm in self.plan.arms]
            for pair in protocol.declared_pairs(GENERATED, protocol.arms) if contrast.condition == ALONE else own:
                baseline, candidate = self.scores(pair[0], ALONE, size), self.scores(pair[1], contrast.condition, size)
                has_cause = any(self.causes(arm, size) for arm in pair)
                found = (
                    difference(contrast.quantity, baseline, candidate, level) if candidate and not has_cause else None
                )
                yield outcome_of(measure, found) != "undecided"

    def reply_coverage(self, arm: str) -> Coverage:
        return self.plan.coverage(arm, self.receipts.get(arm), self.size)

    def score_coverage(self, arm: str) -> Coverage:
        """Scores follow from the replies, so one that is out of date is only missing."""
        slots = self.plan.slots(self.size)
        times = Counter(score.key for score in self.stored.results if score.arm == arm) if self.stored else {}
        return Coverage(
            part=GENERATED,
            arm=arm,
            subject=f"the teacher's scoring of {arm}",
            command=self.plan.command(None),
            items="replies",
            planned=[slot.key for slot in slots],
            missing=[slot.key for slot in slots if slot not in self.scored[arm]],
            faults={key: "is scored twice" for key, count in times.items() if count > 1},
        )


Rows = Callable[[Sequence[int], Sequence[int]], TeacherPass]
"""Gives the teacher's rows for a prompt's tokens and a reply's."""


class Scoring:
    def __init__(self, run: Run, sample: PromptSample) -> None:
        """`run` is placed on this machine, with its bulk data."""
        self._run, self._sample = run, sample
        self.speller, self.prompts = Speller(load_tokenizer(run)), load_prompts(run, GENERATED)

    def score(self, arm: str, slot: Slot, rows: Rows) -> tuple[ReplyScore, SavedRows | None]:
        run, sample, tokenizer = self._run, self._sample, self.speller.tokenizer
        request, beside = sample.requests[arm][slot], sample.beside(arm, slot)
        reply, chat = load(run, request.reply_sha256, SavedReply), self.prompts.of(slot.content)[slot.prompt_index].chat
        prompt = tokenizer.encode(tokenizer.render(chat, run.protocol.sampling.thinking, day=reply.day)).ids.tolist()
        score = ReplyScore(arm=arm, key=slot.key, fingerprint=sample.score_fingerprint(arm, slot))
        other = load(run, beside.reply_sha256, SavedReply) if beside else None
        return score, score_reply(score, request, reply, other, prompt, partial(rows, prompt), self.speller)
