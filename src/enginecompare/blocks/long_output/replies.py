"""One outcome for each reply, the rates that count them, and what changed between paired replies."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from enginecompare.base.text import counted
from enginecompare.blocks.long_output.records import LongRequest, ReplyAnalysis, StagesReceipt, by_text
from enginecompare.compare.intervals import LEVEL, Interval, clustered_rate_interval
from enginecompare.compare.measure import Difference, Unit

OUTCOMES = ("failed", "looped", "truncated", "unchecked", "correct", "wrong", "finished")
PROMPT = Unit("prompt", has_floor=False)


@dataclass(frozen=True)
class LongReply:
    request: LongRequest
    analysis: ReplyAnalysis | None
    min_loop: int = 0
    """The tokens that it takes to loop."""

    @property
    def prompt(self) -> tuple[str, int]:
        return self.request.content, self.request.prompt_index

    @property
    def is_too_short_to_loop(self) -> bool:
        return self.looped is False and bool(self.analysis and self.analysis.retokenized_tokens < self.min_loop)

    @cached_property
    def outcome(self) -> str:
        """The first that applies. A reply that has not been analysed is at best unchecked."""
        if self.request.failed:
            return "failed"
        if self.analysis and self.analysis.loop:
            return "looped"
        if self.request.was_cut:
            return "truncated"
        if not self.analysis or self.analysis.check.is_unchecked:
            return "unchecked"
        return {True: "correct", False: "wrong", None: "finished"}[self.analysis.check.passed]

    @property
    def looped(self) -> bool | None:
        return self.outcome == "looped" if self.analysis and not self.request.failed else None

    @property
    def lacks_answer(self) -> bool:
        """Whether its checker found nothing to grade."""
        return bool(self.analysis and self.analysis.check.status == "no_answer" and not self.request.failed)

    @property
    def passed(self) -> bool | None:
        """A reply that was cut or looped has not passed; one whose task has no pass mark does not count."""
        if not self.analysis or self.analysis.check.kind == "prose" or self.analysis.check.is_unchecked:
            return None
        return self.outcome == "correct"


ReplyPairs = Sequence[tuple[LongReply, LongReply]]


def replies_of(receipt: StagesReceipt, analyses: Iterable[ReplyAnalysis], min_loop: int = 0) -> list[LongReply]:
    known = by_text(analyses)
    return [
        LongReply(request, known.get((request.request_id, request.text_file_sha256)), min_loop)
        for request in receipt.requests
    ]


def paired_replies(first: Sequence[LongReply], second: Sequence[LongReply]) -> list[tuple[LongReply, LongReply]]:
    ours, theirs = ({(reply.request.key, reply.request.seed): reply for reply in side} for side in (first, second))
    return [(ours[key], theirs[key]) for key in sorted(ours.keys() & theirs.keys())]


@dataclass(frozen=True)
class ReplyRate:
    """A share of replies. Each becomes a measure, with the margin of its name, and a column of the tables."""

    metric: str
    title: str
    column: str
    counts: Callable[[LongReply], bool | None]
    """None for a reply of which it cannot be said."""
    higher_is_better: bool = False
    had_no_chance: Callable[[LongReply], bool] = lambda _: False
    """Whether a reply's "no" is no evidence."""

    def flag(self, reply: LongReply) -> bool | None:
        return None if self.had_no_chance(reply) else self.counts(reply)

    def difference(self, pairs: Sequence[tuple[LongReply, LongReply]], level: float = LEVEL) -> Difference | None:
        """Second minus first. Replies to one prompt are not independent, so the unit is the prompt."""
        by_prompt: dict[tuple[str, int], list[tuple[bool, bool]]] = {}
        left_out = 0
        for a, b in pairs:
            first, second = self.counts(a), self.counts(b)
            if first is None or second is None:
                continue
            # A pair stays if its other reply looped, or an arm that loops where the other is brief would pass.
            if not (first or second) and (self.had_no_chance(a) or self.had_no_chance(b)):
                left_out += 1
            else:
                by_prompt.setdefault(a.prompt, []).append((first, second))
        if not (prompts := list(by_prompt.values())):
            return None
        interval = clustered_rate_interval(prompts, level)
        remark = f"without {counted(left_out, 'pair')} in which a reply was too short to loop"
        return Difference(interval.estimate, len(prompts), PROMPT, interval, remarks=(remark,) if left_out else ())


FAILED = ReplyRate("errors", "share of failed requests", "Failed", lambda reply: reply.request.failed)
LOOPED = ReplyRate(
    "loops",
    "share of looping replies",
    "Looped",
    lambda reply: reply.looped,
    had_no_chance=lambda reply: reply.is_too_short_to_loop,
)
PASSED = ReplyRate("passed", "share of passed tasks", "Passed", lambda reply: reply.passed, higher_is_better=True)
RATES = (FAILED, LOOPED, PASSED)


_PASSED_OR_CUT = replace(
    PASSED, counts=lambda reply: None if reply.passed is None else reply.outcome in ("correct", "truncated")
)


def passed_difference(pairs: ReplyPairs, level: float = LEVEL) -> Difference | None:
    """A reply that the cap has cut might have come right, so the interval holds both readings of such replies."""
    plain, hopeful = PASSED.difference(pairs, level), _PASSED_OR_CUT.difference(pairs, level)
    if not (plain and plain.declared and hopeful and hopeful.declared) or plain.estimate == hopeful.estimate:
        return plain
    both = Interval(
        plain.estimate, min(plain.declared.low, hopeful.declared.low), max(plain.declared.high, hopeful.declared.high)
    )
    cut = sum(reply.outcome == "truncated" and reply.passed is not None for pair in pairs for reply in pair)
    remark = f"the interval allows for {counted(cut, 'reply', 'replies')} cut short, which a higher cap would settle"
    return replace(plain, declared=both, remarks=(*plain.remarks, remark))


def is_broken_evaluation(pairs: ReplyPairs) -> bool:
    """Whether equal scores would only show that the grading does not fit these replies."""
    graded = [(a, b) for a, b in pairs if None not in (a.passed, b.passed)]
    lacking = [sum(pair[side].lacks_answer for pair in graded) for side in (0, 1)]
    return not any(a.passed or b.passed for a, b in graded) or 2 * min(lacking) > len(graded)


def own_repeats(replies: Sequence[LongReply]) -> ReplyPairs:
    """The first two replies to each prompt that have the same cap."""
    groups: dict[object, list[LongReply]] = {}
    for reply in sorted(replies, key=lambda reply: reply.request.seed):
        groups.setdefault((reply.prompt, reply.request.cap), []).append(reply)
    return first_of_each_prompt([(group[0], group[1]) for group in groups.values() if len(group) > 1])


def first_of_each_prompt(pairs: ReplyPairs) -> ReplyPairs:
    """So that a count of pairs is one of prompts, and can stand beside another."""
    firsts: dict[object, tuple[LongReply, LongReply]] = {}
    for pair in sorted(pairs, key=lambda pair: pair[0].request.seed):
        firsts.setdefault(pair[0].prompt, pair)
    return list(firsts.values())


@dataclass(frozen=True)
class Flips:
    graded: int
    to_wrong: ReplyPairs
    to_right: ReplyPairs

    @classmethod
    def of(cls, pairs: ReplyPairs) -> "Flips":
        graded = [(a, b) for a, b in first_of_each_prompt(pairs) if None not in (a.passed, b.passed)]
        to_wrong, to_right = ([(a, b) for a, b in graded if a.passed == was != b.passed] for was in (True, False))
        return cls(len(graded), to_wrong, to_right)


@dataclass(frozen=True)
class Length:
    """A count of tokens in each reply. Each becomes a measure, and a column of the table of changes."""

    metric: str
    title: str
    tokens: Callable[[LongReply], int]

    def difference(self, pairs: ReplyPairs, level: float = LEVEL) -> Difference | None:
        """The mean log ratio by prompt. A count of none is taken as one, so that its ratio is finite."""
        by_prompt: dict[object, list[float]] = {}
        usable = [pair for pair in pairs if all(one.analysis and not one.request.failed for one in pair)]
        for a, b in usable:
            if self.tokens(a) or self.tokens(b):
                by_prompt.setdefault(a.prompt, []).append(math.log(max(1, self.tokens(b)) / max(1, self.tokens(a))))
        found = Difference.of_gaps(list(map(fmean, by_prompt.values())), replace(PROMPT, fewest=4), level)
        if found and (cut := sum(a.request.was_cut or b.request.was_cut for a, b in usable)):
            return replace(found, remarks=(f"in {counted(cut, 'pair')} a reply was cut at its cap",))
        return found


def _reasoning_tokens(reply: LongReply) -> int:
    """Counted in the text, since servers count differently, unless the server did not send it."""
    assert reply.analysis
    return max(reply.analysis.reasoning_tokens, reply.request.reasoning_tokens if reply.request.hidden_tokens else 0)


def _all_tokens(reply: LongReply) -> int:
    assert reply.analysis
    if reply.request.tool_call_chars:  # calls come as JSON, and not as the model wrote them
        return reply.request.completion_tokens or 0
    return _reasoning_tokens(reply) + reply.analysis.content_tokens


LENGTHS = (Length("length", "reply length", _all_tokens), Length("reasoning", "reasoning length", _reasoning_tokens))
