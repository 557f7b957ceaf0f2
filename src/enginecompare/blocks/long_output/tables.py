"""Block L's tables."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from enginecompare.base import figures
from enginecompare.blocks.long_output.replies import (
    LENGTHS,
    OUTCOMES,
    PASSED,
    RATES,
    Flips,
    LongReply,
    ReplyPairs,
    own_repeats,
    paired_replies,
)
from enginecompare.blocks.long_output.summary import LongOutputSummary, Share
from enginecompare.compare.measure import RATIO, Difference
from enginecompare.display.table import NOT_AVAILABLE, NOT_DECLARED, Cell, Table, count, figure, median_and_range
from enginecompare.protocol.model import Pair

_RATE_COLUMNS = [rate.column for rate in RATES]
_MOST_POSITIONS = 8


def long_output_tables(summary: LongOutputSummary, absent: Mapping[tuple[str, str], str]) -> list[Table]:
    """`absent` holds the reason for each arm and stage that should be there and is not."""
    tables = _outcomes(summary, absent), _by_position(summary), _rates(summary), _contents(summary), _paired(summary)
    return [table for table in tables if table.rows]


def _outcomes(summary: LongOutputSummary, absent: Mapping[tuple[str, str], str]) -> Table:
    note = "Each reply has the first outcome that applies, from left to right. Finished: the task has no pass mark."
    columns = ["Arm", "Stage", *map(str.capitalize, OUTCOMES), "Remark"]
    table = Table("l-outcomes", "Outcomes of long replies", columns, note)
    for label, stage in summary.stages():
        remarks = [f"{stage.not_started} not started"] if stage.not_started else []
        remarks += [f"gate closed: {reason}" for reason in stage.gate_reasons]
        table.add(label, stage.stage, *map(count, stage.outcomes.values()), "; ".join(remarks))
    for (label, name), reason in absent.items():
        table.add(label, name, *("" for _ in OUTCOMES), reason)
    return table


def _by_position(summary: LongOutputSummary) -> Table:
    stages = [(label, stage) for label, stage in summary.stages() if stage.by_position]
    starts = sorted({bucket.start for _, stage in stages for bucket in stage.by_position})
    starts = starts[:: math.ceil(len(starts) / _MOST_POSITIONS) or 1]
    note = "The median over the replies that got so far, in the bucket that starts at each token."
    columns = ["Arm", "Stage", *(f"{start:,}" for start in starts)]
    table = Table("l-positions", "Decode by position, tokens/s", columns, note)
    for label, stage in stages:
        rates = {bucket.start: figure(bucket.tok_s.median, figures.fixed(1)) for bucket in stage.by_position}
        table.add(label, stage.stage, *(rates.get(start, "") for start in starts))
    return table


def _share_cell(share: Share | None) -> Cell:
    if share is None:
        return NOT_AVAILABLE
    shown = figure(share.value, figures.whole_percent, share.ci95)
    return Cell(f"{share.count} of {share.n}: {shown.text}", shown.figures)


def _rates(summary: LongOutputSummary) -> Table:
    shared = summary.shared
    note = (
        f"Over {shared.scope}. Each prompt counts once in a share and its 95% Wilson interval. Looped leaves out"
        " replies too short to loop, and Passed counts only tasks with a pass mark."
    )
    table = Table("l-rates", "Rates", ["Arm", *_RATE_COLUMNS, "Too short to loop"], note, detail=True)
    for label, run in shared.runs.items():
        table.add(label, *map(_share_cell, run.rates.values()), count(shared.too_short_to_loop[label]))
    return table


def _contents(summary: LongOutputSummary) -> Table:
    columns = ["Arm", "Stage", "Content", "Replies", "Tokens", "Reasoning", "Checker passed"]
    columns += ["Looped", "N-gram loop flag", "Of those, restated"]
    note = "Tokens: median (min-max). The checker also judges replies that were cut off or looped."
    table = Table("l-contents", "Long replies by content", columns, note, detail=True)
    for label, stage in summary.stages():
        for content, group in stage.contents.items():
            table.add(
                label,
                stage.stage,
                content,
                count(group.n),
                median_and_range(group.completion_tokens, figures.fixed(0)),
                figure(group.reasoning_share, figures.whole_percent),
                count(group.checker_passed) if group.rates[PASSED.metric] else NOT_AVAILABLE,
                *map(count, (group.outcomes["looped"], group.terminal_loops, group.restated)),
            )
    return table


def _paired(summary: LongOutputSummary) -> Table:
    note = (
        "Percentage points, over replies paired by prompt and seed. The 95% intervals allow for replies that share a"
        " prompt."
    )
    table = Table("l-pairs", "Paired differences of rates", ["B - A", "Pairs", *_RATE_COLUMNS], note, detail=True)
    for comparison in summary.comparisons:
        gaps = comparison.rates.values()
        cells = (figure(gap.B_minus_A, figures.points, gap.ci95) if gap else NOT_AVAILABLE for gap in gaps)
        table.add(f"{comparison.B} - {comparison.A}", count(len(comparison.pairs)), *cells)
    return table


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
