"""Block L's tables."""

import math
from collections.abc import Mapping

from enginecompare.base import figures
from enginecompare.blocks.long_output.replies import OUTCOMES, PASSED, RATES
from enginecompare.blocks.long_output.summary import LongOutputSummary, Share
from enginecompare.display.table import NOT_AVAILABLE, Cell, Table, count, figure, median_and_range

_RATE_COLUMNS = [rate.column for rate in RATES]
_MOST_POSITIONS = 8


def long_output_tables(summary: LongOutputSummary, absent: Mapping[tuple[str, str], str]) -> list[Table]:
    """`absent` holds the reason for each arm and stage that should be there and is not."""
    tables = [
        _outcomes(summary, absent),
        _by_position(summary),
        _rates(summary),
        _contents(summary),
        _paired(summary),
    ]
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
    note = "Over all stages, with 95% Wilson intervals. Passed counts only tasks with a pass mark."
    table, shared = Table("l-rates", "Rates", ["Arm", *_RATE_COLUMNS], note, detail=True), summary.shared
    if shared:
        table.columns.append("Too short to loop")
        table.note = (
            f"Over {shared.scope}. Each prompt counts once in a share and its 95% Wilson interval. Looped leaves out"
            " replies too short to loop, and Passed counts only tasks with a pass mark."
        )
    for label, run in summary.side_by_side.items():
        too_short = [count(shared.too_short_to_loop[label])] if shared else []
        table.add(label, *map(_share_cell, run.rates.values()), *too_short)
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
