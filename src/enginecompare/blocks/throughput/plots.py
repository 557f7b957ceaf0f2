"""Block T's plots."""

from collections.abc import Iterator
from typing import Literal

from enginecompare.blocks.throughput.speeds import AGGREGATE, DECODE, FIRST_TOKEN, Speed
from enginecompare.blocks.throughput.summary import CellSummary, ThroughputSummary
from enginecompare.display.canvas import Canvas, Looks
from enginecompare.display.line_plots import draw_lines
from enginecompare.display.page import Plot
from enginecompare.display.scales import measured_ticks
from enginecompare.stats.spread import Spread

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
            yield from _against(looks, chosen, "streams", speed, f"{content} at {length:,} tokens")
    if levels.count(level) > 1:
        chosen = [(arm, cell) for arm, cell in cells if cell.level == level]
        for speed in (DECODE, FIRST_TOKEN):
            yield from _against(looks, chosen, "length", speed, f"{content} prompts, {level} at a time")


def _against(
    looks: Looks, cells: _Cells, variable: Literal["streams", "length"], speed: Speed, scope: str
) -> Iterator[Plot]:
    lines: dict[str, dict[int, Spread]] = {}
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
