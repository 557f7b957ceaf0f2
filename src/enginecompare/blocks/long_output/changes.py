"""What changed between two arms, or between an arm and its own repeat: answers both ways, and lengths."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from enginecompare.base.text import counted
from enginecompare.blocks.long_output.replies import PROMPT, LongReply, ReplyPairs
from enginecompare.stats.difference import Difference
from enginecompare.stats.intervals import LEVEL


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
