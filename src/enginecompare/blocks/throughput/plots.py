"""Block T's plots."""

from collections.abc import Callable, Iterator
from typing import Literal

from enginecompare.blocks.throughput.ratios import AGGREGATE, DECODE, FIRST_TOKEN, Speed
from enginecompare.blocks.throughput.records import at_length
from enginecompare.blocks.throughput.summary import CellSummary, ThroughputSummary
from enginecompare.blocks.throughput.sustained import RateSummary, limits_in_words
from enginecompare.compare.spread import Percentiles, Spread
from enginecompare.display.canvas import MUTED, Canvas, Looks, draw_lines, measured_ticks
from enginecompare.display.page import Plot
from enginecompare.protocol.grid import SustainedLoad

_SUBJECTS = {AGGREGATE: "Throughput", DECODE: "Decode rate", FIRST_TOKEN: "First token"}
_Cells = list[tuple[str, CellSummary]]


def throughput_plots(looks: Looks, summary: ThroughputSummary, content: str) -> Iterator[Plot]:
    """Against streams at the length with the most levels, and against length at the level with the most lengths."""
    cells = [(arm, cell) for arm, cell in summary.cells() if cell.content == content]
    grid = {(cell.length, cell.level) for _, cell in cells}
    if not grid:
        return
    lengths, levels = (sorted(values) for values in zip(*grid, strict=True))
    length, level = max(lengths, key=lengths.count), max(levels, key=levels.count)
    if lengths.count(length) > 1 or levels.count(level) == 1:
        chosen = [(arm, cell) for arm, cell in cells if cell.length == length]
        for speed in (AGGREGATE, FIRST_TOKEN):
            yield from _against(looks, chosen, "streams", speed, f"{content} {at_length(length)}")
    if levels.count(level) > 1:
        chosen = [(arm, cell) for arm, cell in cells if cell.level == level]
        for speed in (DECODE, FIRST_TOKEN):
            yield from _against(looks, chosen, "length", speed, f"{content} prompts, {level} at a time")


def _against(
    looks: Looks, cells: _Cells, variable: Literal["streams", "length"], speed: Speed, scope: str
) -> Iterator[Plot]:
    lines: dict[str, dict[float, Spread]] = {}
    for arm, cell in cells:
        if spread := cell.of(speed):
            lines.setdefault(arm, {})[cell.level if variable == "streams" else cell.length] = spread
    if not lines:
        return
    better = "Higher" if speed.higher_is_better else "Lower"
    title = f"{_SUBJECTS[speed]} against {variable}"
    x_label = "Streams" if variable == "streams" else "Prompt length, tokens"
    canvas = Canvas(title, x_label, speed.heading.removesuffix(" a stream"))
    measured_ticks(canvas.axes, (place for points in lines.values() for place in points))
    legend = draw_lines(canvas, looks, lines)
    yield canvas.finish(
        f"t-{cells[0][1].content}-{speed.metric}-{variable}",
        f"{title} for {scope}, with a line each for {', '.join(lines)}.",
        f"For {scope}: median and range of the replicates. {better} is better.",
        legend,
    )


def sustained_plots(looks: Looks, summary: ThroughputSummary, load: SustainedLoad) -> Iterator[Plot]:
    def up_to_p90(times: Percentiles | None) -> Spread | None:
        if times is None or times.p50 is None:
            return None
        return Spread(min=times.p50, median=times.p50, max=times.p90 or times.p50, n=times.n)

    def share(one: RateSummary) -> Spread | None:
        return None if one.within_limits is None else Spread.of([100 * one.within_limits])

    times = "The median, with a bar up to the 90th percentile where there are 100 requests or more. Lower is better."
    subjects: list[tuple[str, str, str, Callable[[RateSummary], Spread | None], float | None, str]] = [
        ("ttft", "First token", "s from when it was due", lambda one: up_to_p90(one.ttft_s), load.ttft_limit_s, times),
        ("token", "Time per token", "s", lambda one: up_to_p90(one.time_per_token_s), load.token_limit_s, times),
        ("share", "Within the limits", "% of requests", share, None, f"The limits are {limits_in_words(load)}."),
    ]
    for name, subject, unit, spread_of, limit, caption in subjects:
        lines = {
            arm: points
            for arm, rates in summary.sustained.items()
            if (points := {one.rate: spread for one in rates if (spread := spread_of(one))})
        }
        if not lines:
            continue
        title = f"{subject} against rate"
        canvas = Canvas(title, "Requests a second", unit)
        measured_ticks(canvas.axes, (rate for points in lines.values() for rate in points))
        legend = draw_lines(canvas, looks, lines, [limit] if limit else [])
        if limit:
            legend["limit"] = canvas.axes.axhline(limit, color=MUTED, linewidth=1, linestyle="dashed")
        yield canvas.finish(
            f"t-sustained-{name}", f"{title}, with a line each for {', '.join(lines)}.", caption, legend
        )
