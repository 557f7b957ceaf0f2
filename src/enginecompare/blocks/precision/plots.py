"""Block Q's plots. Each draws one panel, so that kinds of KL never share an axis."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from matplotlib.artist import Artist

from enginecompare.base.windows import Array
from enginecompare.blocks.precision.clusters import primary_rows
from enginecompare.blocks.precision.scored_panel import ScoredPanel
from enginecompare.blocks.precision.tables import describe_kl
from enginecompare.display.canvas import Canvas, Looks
from enginecompare.display.page import Plot
from enginecompare.display.scales import linear_ticks, scale_from_zero
from enginecompare.protocol.panels import TEACHER
from enginecompare.stats.bootstrap import FEWEST_BEYOND

_POSITION_BINS = 12
_TAIL_POINTS = 30
_DASHES = ("-", "--", ":", "-.")

Curve = Callable[[Array, Array], tuple[Array, Array]]
"""From the rows' positions and their KL to the points of a line."""


def _tail(first_rank: int, _: Array, kl: Array) -> tuple[Array, Array]:
    ranks = np.unique(np.geomspace(first_rank, max(first_rank, len(kl) // 2), _TAIL_POINTS).round().astype(int))
    ranks = ranks[ranks <= len(kl)]
    return ranks / len(kl), np.sort(kl)[::-1][ranks - 1]


def _by_position(positions: Array, kl: Array) -> tuple[Array, Array]:
    bins = (positions - positions.min()) * _POSITION_BINS // (np.ptp(positions) + 1)
    members = [bins == number for number in np.unique(bins)]
    return np.array([positions[rows].mean() for rows in members]), np.array([kl[rows].mean() for rows in members])


def _draw_series(
    canvas: Canvas, looks: Looks, panel: ScoredPanel, curve: Curve, marker_step: int
) -> tuple[dict[str, Artist], str]:
    """Returns the legend, and a sentence on what could not be drawn."""
    firsts = list(dict.fromkeys(series.first for series in panel.tables))
    legend: dict[str, Artist] = {}
    drawn: list[float] = []
    infinite = []
    for series, table in panel.tables.items():
        rows = primary_rows(table)
        if not rows.any() or (series.first == TEACHER and series.second in panel.repeat_labels):
            continue
        name = series.second if series.first == TEACHER else ", ".join(series)
        x, y = curve(table["row"][rows].astype(np.int64) + 1, table["kl"][rows])
        finite = np.isfinite(y)
        if not finite.all():
            infinite.append(name)
        # Rounding can leave a KL just below zero.
        y = np.where(finite, np.maximum(y, 0), np.nan)
        drawn += y.tolist()
        dashes = _DASHES[firsts.index(series.first) % len(_DASHES)]
        look = looks(series.second)
        (legend[name],) = canvas.axes.plot(x, y, linestyle=dashes, markevery=marker_step, clip_on=False, **look)
    scale_from_zero(canvas.axes, "y", drawn)
    return legend, f" Infinite values are not drawn: {'; '.join(infinite)}." if infinite else ""


def _tail_plot(looks: Looks, panel: ScoredPanel, most_rows: int, first_rank: int) -> Plot:
    canvas = Canvas(f"{panel.heading}: KL tails", "Worst share of rows", "KL, nats")
    canvas.axes.set_xscale("log")
    shares = [0.5, *(10.0**-power for power in range(1, int(math.log10(most_rows / first_rank)) + 1))]
    canvas.axes.set_xticks(shares, [f"{100 * share:g}%" for share in shares])
    canvas.axes.set_xlim(0.6 if most_rows > 1 else 1.2, 0.7 * first_rank / max(most_rows, 2))
    legend, remark = _draw_series(canvas, looks, panel, partial(_tail, first_rank), marker_step=5)
    last = "the worst" if first_rank == 1 else f"the {first_rank}th worst"
    return canvas.finish(
        f"q-{panel.name}-tails",
        f"{describe_kl(panel)}, from the median row to {last}, with a line each for {'; '.join(legend)}.",
        f"The KL that the worst rows reach, from the median on the left to {last} row on the right.{remark}",
        legend,
    )


def panel_plots(looks: Looks, panel: ScoredPanel) -> Iterator[Plot]:
    most_rows = max((int(primary_rows(table).sum()) for table in panel.tables.values()), default=0)
    if not most_rows:
        return
    if most_rows // 2 > FEWEST_BEYOND:
        yield _tail_plot(looks, panel, most_rows, FEWEST_BEYOND + 1)

    canvas = Canvas(f"{panel.heading}: KL by position", "Position in the window, tokens", "Mean KL, nats")
    legend, remark = _draw_series(canvas, looks, panel, _by_position, marker_step=1)
    linear_ticks(canvas.axes.xaxis, integer=True)
    yield canvas.finish(
        f"q-{panel.name}-positions",
        f"{describe_kl(panel)}, against position, with a line each for {'; '.join(legend)}.",
        f"Means over rows at like positions. A line that climbs shows an error that grows with context.{remark}",
        legend,
    )
