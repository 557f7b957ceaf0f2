"""Block L's tables."""

from collections.abc import Mapping

from enginecompare.base import figures
from enginecompare.base.jsonio import Json
from enginecompare.report.table import NOT_AVAILABLE, Cell, Table, count, figure, median_and_range
from enginecompare.serving.long_output import OUTCOMES

RATE_TITLES = {"errors": "Failed", "loops": "Looped", "passed": "Passed"}

_MOST_POSITIONS = 8


def rate_cell(rate: Json | None) -> Cell:
    if rate is None:
        return NOT_AVAILABLE
    shown = figure(rate["value"], figures.whole_percent, rate["ci95"])
    return Cell(f"{rate['count']} of {rate['n']}: {shown.text}", shown.figures)


def long_output_tables(summary: Json, absent: Mapping[tuple[str, str], str]) -> list[Table]:
    """`absent` holds the reason for each arm and stage that should be there and is not."""
    tables = [_outcomes(summary, absent), _by_position(summary), _rates(summary), _contents(summary), _paired(summary)]
    return [table for table in tables if table.rows]


def _outcomes(summary: Json, absent: Mapping[tuple[str, str], str]) -> Table:
    note = "Each reply has the first outcome that applies, from left to right. Finished: the task has no pass mark."
    table = Table(
        "l-outcomes", "Outcomes of long replies", ["Arm", "Stage", *map(str.capitalize, OUTCOMES), "Remark"], note
    )
    for label, run in summary["runs"].items():
        for stage in run["stages"]:
            remarks = [f"{stage['not_started']} not started"] * bool(stage["not_started"])
            remarks += [f"gate closed: {reason}" for reason in stage["gate_reasons"]]
            table.add(label, stage["stage"], *map(count, stage["outcomes"].values()), "; ".join(remarks))
    for (label, stage), reason in absent.items():
        table.add(label, stage, *[""] * len(OUTCOMES), reason)
    return table


def _by_position(summary: Json) -> Table:
    stages = [
        (label, stage) for label, run in summary["runs"].items() for stage in run["stages"] if stage["by_position"]
    ]
    starts = sorted({bucket["start"] for _, stage in stages for bucket in stage["by_position"]})
    starts = starts[:: -(-len(starts) // _MOST_POSITIONS) or 1]
    note = "The median over the replies that got so far, in the bucket that starts at each token."
    table = Table(
        "l-positions", "Decode by position, tokens/s", ["Arm", "Stage", *(f"{start:,}" for start in starts)], note
    )
    for label, stage in stages:
        rates = {bucket["start"]: bucket["tok_s"]["median"] for bucket in stage["by_position"]}
        table.add(
            label,
            stage["stage"],
            *(figure(rates[start], figures.fixed(1)) if start in rates else "" for start in starts),
        )
    return table


def _rates(summary: Json) -> Table:
    note = "Over all stages, with 95% Wilson intervals. Passed counts only tasks with a pass mark."
    table = Table("l-rates", "Rates", ["Arm", *RATE_TITLES.values()], note, detail=True)
    for label, run in summary["runs"].items():
        table.add(label, *(rate_cell(run["rates"][name]) for name in RATE_TITLES))
    return table


def _contents(summary: Json) -> Table:
    columns = [
        "Arm",
        "Stage",
        "Content",
        "Replies",
        "Tokens",
        "Reasoning",
        "Checker passed",
        "Looped",
        "Study's loop flag",
        "Of those, restated",
    ]
    note = "Tokens: median (min-max). The checker also judges replies that were cut off or looped."
    table = Table("l-contents", "Long replies by content", columns, note, detail=True)
    for label, run in summary["runs"].items():
        for stage in run["stages"]:
            for content, group in stage["contents"].items():
                table.add(
                    label,
                    stage["stage"],
                    content,
                    count(group["n"]),
                    median_and_range(group["completion_tokens"], figures.fixed(0)),
                    figure(group["reasoning_share"], figures.whole_percent),
                    count(group["checker_passed"]) if group["rates"]["passed"] else NOT_AVAILABLE,
                    *map(count, (group["outcomes"]["looped"], group["terminal_loops"], group["restated"])),
                )
    return table


def _paired(summary: Json) -> Table:
    note = (
        "Percentage points, over replies paired by prompt and seed. The 95% intervals allow for replies that share a"
        " prompt."
    )
    table = Table(
        "l-pairs", "Paired differences of rates", ["B - A", "Pairs", *RATE_TITLES.values()], note, detail=True
    )
    for comparison in summary["comparisons"]:
        rates = (comparison["rates"][name] for name in RATE_TITLES)
        cells = (figure(rate["B_minus_A"], figures.points, rate["ci95"]) if rate else NOT_AVAILABLE for rate in rates)
        table.add(f"{comparison['B']} - {comparison['A']}", count(len(comparison["pairs"])), *cells)
    return table
