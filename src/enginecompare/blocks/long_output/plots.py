"""Block L's plots."""

from collections.abc import Iterator
from statistics import fmean

from matplotlib.artist import Artist

from enginecompare.base.text import counted
from enginecompare.blocks.long_output.summary import LongOutputSummary, ReplyGroup, StageSummary
from enginecompare.blocks.long_output.tables import Recalled
from enginecompare.display.canvas import Canvas, Looks, draw_lines, linear_ticks, shortened
from enginecompare.display.page import Plot

_MOST_BARS = 12
_SHIFT = 0.015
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


def _stages(summary: LongOutputSummary) -> dict[str, dict[str, StageSummary]]:
    """By stage and arm."""
    stages: dict[str, dict[str, StageSummary]] = {}
    for arm, stage in summary.stages():
        stages.setdefault(stage.stage, {})[arm] = stage
    return stages


def position_plots(looks: Looks, summary: LongOutputSummary) -> Iterator[Plot]:
    for name, arms in _stages(summary).items():
        lines = {
            arm: {bucket.start: bucket.tok_s for bucket in stage.by_position}
            for arm, stage in arms.items()
            if stage.by_position
        }
        if not lines:
            continue
        canvas = Canvas(f"Stage {name}: decode rate by position", "Position in the reply, tokens", "Decode, tokens/s")
        legend = draw_lines(canvas, looks, lines)
        linear_ticks(canvas.axes.xaxis, integer=True)
        workers = counted(next(iter(arms.values())).workers, "request")
        yield canvas.finish(
            f"l-{name}-positions",
            f"Decode rate against position in stage {name}, with a line each for {', '.join(lines)}.",
            f"Median and range of the replies that got so far, with {workers} in flight.",
            legend,
        )


def outcome_plots(summary: LongOutputSummary) -> Iterator[Plot]:
    rows: list[tuple[str, ReplyGroup]] = [
        (f"{shortened(arm, 16)}, {shortened(name, 8)}", stage)
        for name, arms in _stages(summary).items()
        for arm, stage in arms.items()
        if stage.n
    ]
    scope = "each arm and stage"
    if len(rows) > _MOST_BARS:
        rows = [(shortened(arm, 22), run) for arm, run in summary.shared.runs.items() if run.n]
        scope = f"each arm, over {summary.shared.scope}"
    if not rows:
        return
    canvas = Canvas("Outcomes of long replies", "Share of replies", height=21 * len(rows) + 6)
    axes = canvas.axes
    legend: dict[str, Artist] = {}
    starts = [0.0] * len(rows)
    for outcome, colour in _OUTCOME_COLOURS.items():
        for place, (_, group) in enumerate(rows):
            if share := group.outcomes[outcome] / group.n:
                (legend[outcome],) = axes.barh(place, share, 0.74, starts[place], color=colour)
                if share > 0.06:
                    middle, count = starts[place] + share / 2, str(group.outcomes[outcome])
                    axes.text(middle, place, count, color=_ON_OUTCOMES, ha="center", va="center_baseline", size=9.5)
                starts[place] += share
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xticks([0, 0.5, 1], ["0", "50%", "100%"])
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    totals = (f"{count} {outcome}" for outcome, count in summary.outcomes.items() if count)
    yield canvas.finish(
        "l-outcomes",
        f"A stacked bar of outcomes for {scope}. In all: {', '.join(totals)}.",
        f"A bar for {scope}. The figures count replies.",
        legend,
    )


def recall_plots(looks: Looks, recalled: Recalled) -> Iterator[Plot]:
    for content, arms in recalled.items():
        canvas = Canvas(f"Recall by depth: {content}", "Depth of the fact in the context", "Recalled")
        axes, texts = canvas.axes, []
        legend: dict[str, Artist] = {}
        for place, (arm, own) in enumerate(arms.items()):
            depths = sorted(own)
            shares = [fmean(own[depth]) for depth in depths]
            # Arms that recall alike would hide each other.
            shifted = [depth + _SHIFT * (place - (len(arms) - 1) / 2) for depth in depths]
            (legend[arm],) = axes.plot(shifted, shares, clip_on=False, **looks(arm))
            texts.append(f"{arm}, {sum(map(sum, own.values()))} of {sum(map(len, own.values()))}")
        axes.set(xlim=(-0.06, 1.06), ylim=(-0.04, 1.04))
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["start", "25%", "50%", "75%", "end"])
        axes.set_yticks([0, 0.5, 1], ["0", "50%", "100%"])
        facts = counted(max(len(hits) for own in arms.values() for hits in own.values()), "fact")
        alt = f"The share of facts recalled at each depth. In all: {'; '.join(texts)}."
        yield canvas.finish(f"l-recall-{content}", alt, f"Each point is of {facts}, and has no interval.", legend)
