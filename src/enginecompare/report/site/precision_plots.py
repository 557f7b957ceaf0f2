"""Block Q's plots. Each draws one panel, so that kinds of KL never share an axis."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from matplotlib.artist import Artist

from enginecompare.audit.clusters import primary_rows
from enginecompare.audit.differences import PanelSide
from enginecompare.audit.records import Records
from enginecompare.base import figures
from enginecompare.base.windows import Array
from enginecompare.precision.scored_panel import TEACHER, ScoredPanel
from enginecompare.report.headline import primary_cell, primary_panel
from enginecompare.report.precision_tables import describe_kl
from enginecompare.report.site.canvas import LINE, Canvas, Plot, arm_look, shortened, text_width
from enginecompare.report.site.scales import linear_ticks, scale_from_zero
from enginecompare.serving.throughput import cell_of

_POSITION_BINS = 12
_TAIL_POINTS = 30
_MOST_NAMED_POINTS = 5
_DASHES = ("-", "--", ":", "-.")
_SCATTER_HEIGHT, _SCATTER_WIDTH = 190, 290

Curve = Callable[[Array, Array], tuple[Array, Array]]
"""From the rows' positions and their KL to the points of a line."""


def _left_out(names: list[str], what: str) -> str:
    return f" {what} not drawn: {'; '.join(names)}." if names else ""


def _mean_kl(panel: ScoredPanel, arm: str) -> float | None:
    side = PanelSide.of(panel, arm)
    if side is None or not primary_rows(side.table).any():
        return None
    return float(side.values("kl")[primary_rows(side.table)].mean())


def precision_against_speed(records: Records) -> Iterator[Plot]:
    """The headline's KL against its decode rate, if any arm has both."""
    panel, chosen = primary_panel(records), primary_cell(records)
    if panel is None or chosen is None:
        return
    arms = [arm for arm in records.protocol.used_arms if not records.protocol.arms[arm].relaunch_of]
    means = {arm: mean for arm in arms if (mean := _mean_kl(panel, arm)) is not None}
    finite = {arm: mean for arm, mean in means.items() if math.isfinite(mean)}
    speeds = {
        arm: cell["decode"]
        for arm, run in records.throughput_summary["runs"].items()
        for cell in run["cells"]
        if arm in finite and cell_of(cell) == chosen and cell["decode"]
    }
    if not speeds:
        return
    canvas = Canvas("Precision against speed", "Decode, tokens/s a stream", "Mean KL, nats", _SCATTER_HEIGHT)
    legend: dict[str, Artist] = {}
    axes, places = canvas.axes, {}
    scale_from_zero(axes, "y", finite.values())
    axes.set_ylim(top=(axes.transAxes + axes.transData.inverted()).transform((0, 1.08))[1])  # room for a name
    axes.set_xlim(0, 1.15 * max(speed["max"] for speed in speeds.values()) or 1)
    linear_ticks(axes.xaxis)
    for arm, mean in finite.items():
        look = arm_look(records, arm)
        if speed := speeds.get(arm):
            name = shortened(arm, 24) + " (teacher)" * (arm not in panel.arms)
            axes.plot([speed["min"], speed["max"]], [mean, mean], color=look["color"], clip_on=False, zorder=3)
            (legend[name],) = axes.plot(speed["median"], mean, markersize=8, clip_on=False, zorder=4, **look)
            places[name] = speed["median"], mean
        else:
            name = f"{shortened(arm, 20)} (not timed)"
            legend[name] = axes.axhline(mean, color=look["color"], linestyle=":", linewidth=1.2)
            places[name] = axes.get_xlim()[1], mean
    is_crowded = len(places) > _MOST_NAMED_POINTS
    if not is_crowded:
        _name_points(canvas, places)
    points = (
        f"{arm}, {figures.nats(finite[arm])} nats at {speed['median']:.1f} tokens/s" for arm, speed in speeds.items()
    )
    yield canvas.finish(
        "precision-speed",
        f"Mean KL against decode rate: {'; '.join(points)}.",
        f"Lower and further right is better. Panel {panel.name}; {chosen[1]} at {chosen[0]:,} tokens,"
        f" {chosen[2]} at a time; bars span the replicates."
        + _left_out([arm for arm in means if arm not in finite], "Infinite, and so"),
        legend if is_crowded else None,
    )


def _name_points(canvas: Canvas, places: dict[str, tuple[float, float]]) -> None:
    """Each name above its point, or in the nearest place that no other name has taken."""
    axes = canvas.axes
    to_axes = axes.transData + axes.transAxes.inverted()
    taken: list[tuple[float, float, float]] = []
    for name, place in places.items():
        x, y = to_axes.transform(place) * (_SCATTER_WIDTH, _SCATTER_HEIGHT)
        half = text_width(name) / 2
        x = min(max(x, half), _SCATTER_WIDTH - half)
        heights = (y + side * (LINE * steps - 2) for steps in range(1, 12) for side in (1, -1))
        free = (
            height
            for height in heights
            if 0 < height < _SCATTER_HEIGHT + 8
            and all(abs(x - at) > half + reach or abs(height - level) >= LINE - 3 for at, level, reach in taken)
        )
        y = next(free, y)
        taken.append((x, y, half))
        axes.text(x / _SCATTER_WIDTH, y / _SCATTER_HEIGHT, name, transform=axes.transAxes, ha="center", va="center")


def _tail(_: Array, kl: Array) -> tuple[Array, Array]:
    ranks = np.unique(np.geomspace(1, max(1, len(kl) // 2), _TAIL_POINTS).round().astype(int))
    return ranks / len(kl), np.sort(kl)[::-1][ranks - 1]


def _by_position(positions: Array, kl: Array) -> tuple[Array, Array]:
    bins = (positions - positions.min()) * _POSITION_BINS // (np.ptp(positions) + 1)
    members = [bins == number for number in np.unique(bins)]
    return np.array([positions[own].mean() for own in members]), np.array([kl[own].mean() for own in members])


def _draw_series(
    canvas: Canvas, records: Records, panel: ScoredPanel, curve: Curve, marker_step: int
) -> tuple[dict[str, Artist], str]:
    """Returns the legend, and a sentence on what could not be drawn."""
    repeats = {label for labels in panel.repeats.values() for label in labels}
    firsts = list(dict.fromkeys(series.first for series in panel.tables))
    legend: dict[str, Artist] = {}
    drawn: list[float] = []
    infinite = []
    for series, table in panel.tables.items():
        rows = primary_rows(table)
        if not rows.any() or (series.first == TEACHER and series.second in repeats):
            continue
        name = series.second if series.first == TEACHER else ", ".join(series)
        x, y = curve(table["row"][rows].astype(np.int64) + 1, table["kl"][rows])
        finite = np.isfinite(y)
        infinite += [name] * (not finite.all())
        # Rounding can leave a KL just below zero.
        y = np.where(finite, np.maximum(y, 0), np.nan)
        drawn += y.tolist()
        dashes = _DASHES[firsts.index(series.first) % len(_DASHES)]
        look = arm_look(records, series.second)
        (legend[name],) = canvas.axes.plot(x, y, linestyle=dashes, markevery=marker_step, clip_on=False, **look)
    scale_from_zero(canvas.axes, "y", drawn)
    return legend, _left_out(infinite, "Infinite values are")


def panel_plots(records: Records, panel: ScoredPanel) -> Iterator[Plot]:
    most_rows = max((int(primary_rows(table).sum()) for table in panel.tables.values()), default=0)
    if not most_rows:
        return
    canvas = Canvas(f"Panel {panel.name}: KL tails", "Worst share of rows", "KL, nats")
    canvas.axes.set_xscale("log")
    shares = [0.5, *(10.0**-power for power in range(1, int(math.log10(most_rows)) + 1))]
    canvas.axes.set_xticks(shares, [f"{100 * share:g}%" for share in shares])
    canvas.axes.set_xlim(0.6 if most_rows > 1 else 1.2, 0.7 / max(most_rows, 2))
    legend, remark = _draw_series(canvas, records, panel, _tail, marker_step=5)
    yield canvas.finish(
        f"q-{panel.name}-tails",
        f"{describe_kl(panel)}, from the median row to the worst, with a line each for {'; '.join(legend)}.",
        f"The KL that the worst rows reach, from the median on the left to the worst row on the right.{remark}",
        legend,
    )

    canvas = Canvas(f"Panel {panel.name}: KL by position", "Position in the window, tokens", "Mean KL, nats")
    legend, remark = _draw_series(canvas, records, panel, _by_position, marker_step=1)
    linear_ticks(canvas.axes.xaxis, integer=True)
    yield canvas.finish(
        f"q-{panel.name}-positions",
        f"{describe_kl(panel)}, against position, with a line each for {'; '.join(legend)}.",
        f"Means over rows at like positions. A line that climbs shows an error that grows with context.{remark}",
        legend,
    )
