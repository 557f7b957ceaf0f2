"""The sample as it stands: which replies and scores are good, where it ends, and how a saved reply is scored."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from enginecompare.base.chats import Chat
from enginecompare.blocks.generated import server_checks
from enginecompare.blocks.generated.measures import TOP_KL, ByPrompt, Quantity, UnderCondition, contrasts, difference
from enginecompare.blocks.generated.plan import GeneratedPlan
from enginecompare.blocks.generated.records import (
    ALONE,
    GENERATED_RECEIPT,
    HOT,
    SAMPLED,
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
from enginecompare.blocks.generated.sampler import Drawn, sampler_checks
from enginecompare.blocks.generated.server_checks import Cause
from enginecompare.compare.decision import LOSSES, Outcome, outcome_of
from enginecompare.compare.intervals import LEVEL, Interval
from enginecompare.compare.measure import Difference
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

    def _alone(self, arm: str, size: int | None) -> list[ReplyScore]:
        return list((self.scores(arm, ALONE, size) or {}).values())

    def signs(self, arm: str, size: int | None = None) -> Signs:
        return server_checks.total([score.signs for score in self._alone(arm, size) if score.signs])

    def causes(self, arm: str, size: int | None = None) -> list[Cause]:
        if not self.requests.get(arm):
            return []
        sampling = server_checks.ignored_temperature(self.receipts[arm]) or server_checks.penalty(self.signs(arm, size))
        return list(filter(None, [server_checks.other_template(self.sent(arm, ALONE, size)), sampling]))

    def sent(self, arm: str, condition: str, size: int | None = None) -> list[GeneratedRequest]:
        """Those that have not failed."""
        slots = (Slot(condition, index) for index in range(size or self.size))
        return [request for request in map(self.requests[arm].get, slots) if request and not request.failed]

    def cache_hits(self, arm: str, size: int | None = None) -> int | None:
        """The prompts that came from its cache when they had not the first time. None if it does not say."""
        again = self.sent(arm, "cache", size)
        firsts = {one.prompt_index: one.cached_tokens or 0 for one in self.sent(arm, ALONE, size)}
        if all(one.cached_tokens is None for one in again):
            return None
        return sum(
            (one.cached_tokens or 0) > max((one.prompt_tokens or 0) / 2, firsts.get(one.prompt_index, 0))
            for one in again
        )

    def has_cache(self, arm: str, size: int | None = None) -> bool:
        return 2 * (self.cache_hits(arm, size) or 0) > len(self.sent(arm, "cache", size))

    def difference(
        self, contrast: UnderCondition, baseline: ByPrompt | None, arm: str, size: int, level: float
    ) -> Difference | None:
        if not (scores := self.scores(arm, contrast.condition, size)):
            return None
        found = difference(contrast.quantity, baseline, scores, level)
        # A server may have a cache and not say so. A loss shows that, while no loss shows nothing.
        is_lost = outcome_of(contrast.measure(self.plan.run.protocol.margins), found) == "worse"
        return None if contrast.needs_no_hit and not (is_lost or self.has_cache(arm, size)) else found

    def drawn(self, arm: str, size: int | None = None) -> Drawn:
        """Of each way in which most replies could be scored. Text that is not greedy says nothing of noise."""
        is_greedy = not (arm in self.receipts and server_checks.ignored_temperature(self.receipts[arm]))
        scores = {way: (self.scores(arm, way, size) or {}).values() for way in (*[ALONE] * is_greedy, *SAMPLED)}
        drawn = {way: [score.draws for score in own if score.draws] for way, own in scores.items()}
        return {way: draws for way, draws in drawn.items() if 2 * len(draws) > len(scores[way])}

    def why_not_raw(self, arm: str, size: int | None = None) -> str | None:
        return server_checks.why_not_raw([score.gaps for score in self._alone(arm, size) if score.gaps])

    def wrong_ends(self, arm: str, size: int | None = None) -> str | None:
        return server_checks.wrong_ends(self._alone(arm, size))

    def own(self, quantity: Quantity, arm: str, condition: str) -> Interval | None:
        """An arm's own rate, by evidence that all the arms have. Both ends are the rate if there is no interval."""
        if not (scores := self.scores(arm, condition)) or self.causes(arm):
            return None
        if quantity is TOP_KL and self.why_not_raw(arm):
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
        lost = {arm for arm in self.plan.arms if self.wrong_ends(arm, size)}
        outcomes: list[tuple[str, Outcome]] = []
        for contrast in contrasts(self.plan.panel):
            measure, is_between = contrast.measure(protocol.margins), contrast.condition == ALONE
            own = [(arm, arm) for arm in self.plan.arms]
            for pair in protocol.declared_pairs(GENERATED, protocol.arms) if is_between else own:
                is_void = any(
                    self.causes(arm, size) or (contrast.quantity is TOP_KL and self.why_not_raw(arm, size))
                    for arm in pair
                )
                baseline = self.scores(pair[0], ALONE, size)
                outcome = outcome_of(
                    measure, None if is_void else self.difference(contrast, baseline, pair[1], size, level)
                )
                lost |= {pair[1]} if outcome in LOSSES else set()
                if is_between:
                    yield outcome != "undecided"
                else:
                    outcomes.append((pair[1], outcome))
        for arm in self.plan.arms:
            drawn = self.drawn(arm, size)
            outcomes += [
                (arm, outcome_of(one.measure, one.difference(drawn, self.plan.pace.level(size, LEVEL))))
                for one in sampler_checks(protocol.margins)
                if drawn.get(HOT)
            ]
        # What else is wrong with an arm that has lost is not worth the wait.
        lost |= {arm for arm, outcome in outcomes if outcome in LOSSES}
        yield from (arm in lost or outcome != "undecided" for arm, outcome in outcomes)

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

    def prompt_of(self, chat: Chat, reply: SavedReply) -> list[int]:
        """As the teacher reads it."""
        tokenizer = self.speller.tokenizer
        text = reply.prompt or tokenizer.render(chat, self._run.protocol.sampling.thinking, day=reply.day)
        return list(tokenizer.encode(text).ids.tolist())

    def score(self, arm: str, slot: Slot, rows: Rows) -> tuple[ReplyScore, SavedRows | None]:
        run, sample = self._run, self._sample
        request, beside = sample.requests[arm][slot], sample.beside(arm, slot)
        reply, chat = load(run, request.reply_sha256, SavedReply), self.prompts.of(slot.content)[slot.prompt_index].chat
        prompt = self.prompt_of(chat, reply)
        score = ReplyScore(arm=arm, key=slot.key, fingerprint=sample.score_fingerprint(arm, slot))
        other = load(run, beside.reply_sha256, SavedReply) if beside else None
        return score, score_reply(score, request, reply, other, prompt, partial(rows, prompt), self.speller)
