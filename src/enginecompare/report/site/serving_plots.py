"""The plots of Blocks T and L."""

from collections.abc import Iterator, Mapping

from matplotlib.artist import Artist

from enginecompare.audit.records import Records
from enginecompare.base.jsonio import Json
from enginecompare.base.text import counted
from enginecompare.report.site.canvas import Canvas, Plot, arm_look, shortened
from enginecompare.report.site.scales import linear_ticks, measured_ticks, scale_from_zero
from enginecompare.report.throughput_tables import METRIC_TITLES

Lines = Mapping[str, Mapping[int, Json]]
"""By arm and place on the x-axis: a median with its min and max."""

_SUBJECTS = {"aggregate": "Throughput", "decode": "Decode rate", "ttft": "First token"}
_MOST_MARKERS = 12
_MOST_BARS = 12

# Warm is bad and cool is good. None is an arm's colour, and each can carry a dark figure on either page.
_OUTCOME_COLOURS = {
    "correct": "#77aadd",
    "finished": "#b5e0f5",
    "unchecked": "#d4d4d4",
    "truncated": "#eedd88",
    "wrong": "#ffaabb",
    "looped": "#ee8866",
    "failed": "#c080c8",
}
_ON_OUTCOMES = "#111111"


def _draw_lines(canvas: Canvas, records: Records, lines: Lines) -> dict[str, Artist]:
    legend: dict[str, Artist] = {}
    extent = []
    for arm, points in lines.items():
        look, x = arm_look(records, arm), sorted(points)
        low, middle, high = ([points[place][key] for place in x] for key in ("min", "median", "max"))
        if len(x) > _MOST_MARKERS:
            canvas.axes.fill_between(x, low, high, color=look["color"], alpha=0.15, linewidth=0)
        else:
            canvas.axes.vlines(x, low, high, color=look["color"], linewidth=1)
        (legend[arm],) = canvas.axes.plot(x, middle, markevery=-(-len(x) // _MOST_MARKERS), clip_on=False, **look)
        extent += middle + high
    scale_from_zero(canvas.axes, "y", extent)
    return legend


def throughput_plots(records: Records, content: str) -> Iterator[Plot]:
    """Against streams at the length with the most levels, and against length at the level with the most lengths."""
    cells = [
        cell | {"arm": arm}
        for arm, run in records.throughput_summary["runs"].items()
        for cell in run["cells"]
        if cell["content"] == content
    ]
    grid = {(cell["length"], cell["level"]) for cell in cells}
    if not grid:
        return
    lengths, levels = (sorted(values) for values in zip(*grid, strict=True))
    length, level = max(lengths, key=lengths.count), max(levels, key=levels.count)
    if lengths.count(length) > 1 or levels.count(level) == 1:
        chosen = [cell for cell in cells if cell["length"] == length]
        for metric in ("aggregate", "ttft"):
            yield from _against(records, chosen, "level", metric, f"{content} at {length:,} tokens")
    if levels.count(level) > 1:
        chosen = [cell for cell in cells if cell["level"] == level]
        for metric in ("decode", "ttft"):
            yield from _against(records, chosen, "length", metric, f"{content} prompts, {level} at a time")


def _against(records: Records, cells: list[Json], key: str, metric: str, scope: str) -> Iterator[Plot]:
    lines: dict[str, dict[int, Json]] = {}
    for cell in cells:
        if cell[metric]:
            lines.setdefault(cell["arm"], {})[cell[key]] = cell[metric]
    if not lines:
        return
    variable, x_label = ("streams", "Streams") if key == "level" else ("length", "Prompt length, tokens")
    title = f"{_SUBJECTS[metric]} against {variable}"
    canvas = Canvas(title, x_label, METRIC_TITLES[metric].removesuffix(" a stream"))
    measured_ticks(canvas.axes, (place for points in lines.values() for place in points))
    legend = _draw_lines(canvas, records, lines)
    yield canvas.finish(
        f"t-{cells[0]['content']}-{metric}-{variable}",
        f"{title} for {scope}, with a line each for {', '.join(lines)}.",
        f"For {scope}: median and range of the replicates. {'Lower' if metric == 'ttft' else 'Higher'} is better.",
        legend,
    )


def _stages(records: Records) -> dict[str, dict[str, Json]]:
    """By stage and arm."""
    stages: dict[str, dict[str, Json]] = {}
    for arm, run in records.long_output_summary["runs"].items():
        for stage in run["stages"]:
            stages.setdefault(stage["stage"], {})[arm] = stage
    return stages


def position_plots(records: Records) -> Iterator[Plot]:
    for name, arms in _stages(records).items():
        lines = {
            arm: {bucket["start"]: bucket["tok_s"] for bucket in stage["by_position"]}
            for arm, stage in arms.items()
            if stage["by_position"]
        }
        if not lines:
            continue
        canvas = Canvas(f"Stage {name}: decode rate by position", "Position in the reply, tokens", "Decode, tokens/s")
        legend = _draw_lines(canvas, records, lines)
        linear_ticks(canvas.axes.xaxis, integer=True)
        workers = counted(next(iter(arms.values()))["workers"], "request")
        yield canvas.finish(
            f"l-{name}-positions",
            f"Decode rate against position in stage {name}, with a line each for {', '.join(lines)}.",
            f"Median and range of the replies that got so far, with {workers} in flight.",
            legend,
        )


def outcome_plots(records: Records) -> Iterator[Plot]:
    rows = [
        (f"{shortened(arm, 16)}, {shortened(name, 8)}", stage)
        for name, arms in _stages(records).items()
        for arm, stage in arms.items()
        if stage["n"]
    ]
    scope = "each arm and stage"
    if len(rows) > _MOST_BARS:
        rows = [(shortened(arm, 22), run) for arm, run in records.long_output_summary["runs"].items() if run["n"]]
        scope = "each arm, over all stages"
    if not rows:
        return
    canvas = Canvas("Outcomes of long replies", "Share of replies", height=21 * len(rows) + 6)
    axes = canvas.axes
    legend: dict[str, Artist] = {}
    starts = [0.0] * len(rows)
    for outcome, colour in _OUTCOME_COLOURS.items():
        for place, (_, group) in enumerate(rows):
            if share := group["outcomes"][outcome] / group["n"]:
                (legend[outcome],) = axes.barh(place, share, 0.74, starts[place], color=colour)
                if share > 0.06:
                    middle, count = starts[place] + share / 2, str(group["outcomes"][outcome])
                    axes.text(middle, place, count, color=_ON_OUTCOMES, ha="center", va="center_baseline", size=9.5)
                starts[place] += share
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xticks([0, 0.5, 1], ["0", "50%", "100%"])
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    totals = (f"{count} {outcome}" for outcome, count in records.long_output_summary["outcomes"].items() if count)
    yield canvas.finish(
        "l-outcomes",
        f"A stacked bar of outcomes for {scope}. In all: {', '.join(totals)}.",
        f"A bar for {scope}. The figures count replies.",
        legend,
    )
