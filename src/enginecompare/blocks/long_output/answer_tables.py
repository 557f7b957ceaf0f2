"""Block L's tables of what changed, of tool calls, and of recall by depth."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from enginecompare.blocks.long_output.changes import LENGTHS, Flips, own_repeats
from enginecompare.blocks.long_output.replies import LongReply, ReplyPairs, paired_replies
from enginecompare.display.table import NOT_DECLARED, Cell, Table, count, figure
from enginecompare.protocol.model import Pair
from enginecompare.stats.difference import Difference
from enginecompare.stats.measure import RATIO

Replies = Mapping[str, Sequence[LongReply]]
Recalled = dict[str, dict[str, dict[float, list[bool]]]]
"""By content, arm and depth: whether each fact was recalled."""

_CALL_STATUSES = {
    "correct": "Right",
    "no_call": "No call",
    "unwanted_call": "Unwanted call",
    "wrong_function": "Wrong function",
    "broken_arguments": "Not JSON",
    "invalid_arguments": "Against the schema",
    "wrong_arguments": "Other arguments",
}


def compared(replies: Replies, pairs: Sequence[Pair]) -> Iterator[tuple[Pair, ReplyPairs]]:
    """Each pair of arms, and then each arm that was sent its prompts twice, with itself."""
    for a, b in pairs:
        yield (a, b), paired_replies(replies[a], replies[b])
    for arm, own in replies.items():
        yield (arm, arm), own_repeats(own)


def _ratio(found: Difference | None) -> Cell:
    if found is None:
        return NOT_DECLARED
    interval = found.for_quoting.declared
    return figure(math.exp(found.estimate), RATIO.spell, interval.exp().bounds if interval else None)


def changes_table(replies: Replies, pairs: Sequence[Pair]) -> Table:
    note = (
        "Each graded prompt counts once. An arm's own repeat shows how many answers change with no change of arm."
        " Lengths are the second's over the first's, with 95% intervals by prompt."
    )
    columns = ["From", "To", "Graded", "Right to wrong", "Wrong to right", *(one.title.capitalize() for one in LENGTHS)]
    table = Table("l-changes", "What changed", columns, note)
    for (a, b), paired in compared(replies, pairs):
        if paired:
            flips = Flips.of(paired)
            counts = flips.graded, len(flips.to_wrong), len(flips.to_right)
            table.add(
                a,
                "its own repeat" if a == b else b,
                *(count(one) if flips.graded else NOT_DECLARED for one in counts),
                *(_ratio(length.difference(paired)) for length in LENGTHS),
            )
    return table


def calls_table(replies: Replies) -> Table:
    table = Table("l-calls", "Tool calls", ["Arm", "Stage", *_CALL_STATUSES.values()])
    for arm, own in replies.items():
        graded = [one for one in own if one.analysis and one.analysis.check.kind == "tools" and not one.request.failed]
        statuses = Counter((one.request.stage, one.analysis.check.status) for one in graded if one.analysis)
        for stage in dict.fromkeys(stage for stage, _ in statuses):
            table.add(arm, stage, *(count(statuses[stage, status]) for status in _CALL_STATUSES))
    return table


def recalled(replies: Replies, depths: Mapping[str, float]) -> Recalled:
    """Of each arm's first reply to a prompt. `depths` has those of the recall prompts, by id."""
    found: Recalled = {}
    for arm, own in replies.items():
        firsts = {one.prompt: one for one in sorted(own, key=lambda reply: -reply.request.seed)}
        for reply in firsts.values():
            if (depth := depths.get(reply.request.prompt_id)) is not None and reply.passed is not None:
                found.setdefault(reply.request.content, {}).setdefault(arm, {}).setdefault(depth, []).append(
                    reply.passed
                )
    return dict(sorted(found.items()))


def recall_table(found: Recalled) -> Table:
    depths = sorted({depth for arms in found.values() for own in arms.values() for depth in own})
    note = "Facts that were recalled, by how far into the context they stood."
    table = Table("l-recall", "Recall by depth", ["Content", "Arm", *(f"{100 * depth:g}%" for depth in depths)], note)
    for content, arms in found.items():
        for arm, own in arms.items():
            hits = (own.get(depth) for depth in depths)
            cells = (Cell(f"{sum(one)} of {len(one)}", {"value": sum(one) / len(one)}) if one else "" for one in hits)
            table.add(content, arm, *cells)
    return table
