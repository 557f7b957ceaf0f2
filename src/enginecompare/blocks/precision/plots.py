"""Block Q's plots. Each draws one panel, so that kinds of KL never share an axis."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator

from enginecompare.base import figures
from enginecompare.base.files import format_bytes
from enginecompare.blocks.precision.records import KlSpread, primary_rows
from enginecompare.blocks.precision.scored_panel import ScoredPanel
from enginecompare.blocks.precision.standings import Standing, differ_in_size
from enginecompare.blocks.precision.tables import describe_kl
from enginecompare.compare.bootstrap import FEWEST_BEYOND
from enginecompare.display.canvas import (
    BAND,
    MUTED,
    PAPER,
    Canvas,
    Looks,
    linear_ticks,
    name_points,
    scale_from_zero,
    shortened,
    tick_text,
)
from enginecompare.display.page import Plot, listed
from enginecompare.protocol.panels import TEACHER

_DASHES = ("-", "--", ":", "-.")

Curve = Callable[[KlSpread], Sequence[tuple[float, float]]]
"""The points of a line."""


def _draw_series(
    canvas: Canvas, looks: Looks, panel: ScoredPanel, curve: Curve, marker_step: int
) -> tuple[dict[str, Artist], str]:
    """Returns the legend, and a sentence on what could not be drawn."""
    firsts = list(dict.fromkeys(series.first for series in panel.tables))
    legend: dict[str, Artist] = {}
    drawn: list[float] = []
    infinite = []
    for series, spread in panel.spreads.items():
        if not (spread and curve(spread)) or (series.first == TEACHER and series.second in panel.repeat_labels):
            continue
        name, (x, y) = series.in_words, np.array(curve(spread)).T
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

    def tail(spread: KlSpread) -> list[tuple[float, float]]:
        return [(share, kl) for share, kl in spread.quantiles if share * most_rows >= first_rank]

    legend, remark = _draw_series(canvas, looks, panel, tail, marker_step=3)
    last = f"about the {first_rank}th worst"
    return canvas.finish(
        f"q-{panel.name}-tails",
        f"{describe_kl(panel)}, from the median row to {last}, with a line each for {'; '.join(legend)}.",
        f"The KL that the worst rows reach, from the median on the left to {last} row on the right.{remark}",
        legend,
    )


def panel_plots(looks: Looks, panel: ScoredPanel) -> Iterator[Plot]:
    most_rows = max((int(primary_rows(table).sum()) for table in panel.tables.values()), default=0)
    if not any(spread and spread.by_position for spread in panel.spreads.values()):
        return
    if most_rows // 2 > FEWEST_BEYOND:
        yield _tail_plot(looks, panel, most_rows, FEWEST_BEYOND + 1)

    canvas = Canvas(f"{panel.heading}: KL by position", "Position in the window, tokens", "Mean KL, nats")
    legend, remark = _draw_series(canvas, looks, panel, lambda spread: spread.by_position, marker_step=1)
    linear_ticks(canvas.axes.xaxis, integer=True)
    yield canvas.finish(
        f"q-{panel.name}-positions",
        f"{describe_kl(panel)}, against position, with a line each for {'; '.join(legend)}.",
        f"Means over rows at like positions. A line that climbs shows an error that grows with context.{remark}",
        legend,
    )


_NAME = "card"
_HEIGHT, _NEAR_WIDTH, _ROW_HEIGHT = 230, 290, 32


def _ends(arm: Standing) -> list[float]:
    return [max(0.0, end) for end in arm.kl.widest.bounds] if arm.kl.is_claimable else [arm.kl.estimate] * 2


def _finite(arms: Sequence[Standing], margin: float | None) -> list[float]:
    """What the axis of KL has to hold. An interval of no use runs off its edge."""
    ends = (min(max(end, arm.kl.estimate / 3), 3 * arm.kl.estimate) for arm in arms for end in _ends(arm))
    return [*filter(None, [margin]), *ends]


def _log_scale(axes: Axes, values: Sequence[float]) -> None:
    low, high = min(values) / 1.5, max(values) * 1.5
    axes.set(yscale="log", ylim=(low, high), ylabel="Mean KL, nats (log scale)")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,), numticks=9))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: tick_text(value)))


def _against_size(
    looks: Looks, arms: Sequence[Standing], best: Sequence[Standing], margin: float | None
) -> tuple[Canvas, dict[str, Artist]]:
    unit, name = (1e9, "GB") if max(arm.size or 0 for arm in arms) >= 1e9 else (1e6, "MB")
    canvas = Canvas("KL against size", f"Size, {name}", "Mean KL, nats", _HEIGHT)
    axes, places = canvas.axes, {arm: ((arm.size or 0) / unit, arm.kl.estimate) for arm in arms}
    if min(values := _finite(arms, margin)) > 0:
        _log_scale(axes, values)
    else:
        scale_from_zero(axes, "y", values)
    smallest, *_, largest = sorted(size for size, _ in places.values())
    axes.set_xlim(smallest - 0.08 * (largest - smallest), largest + 0.12 * (largest - smallest))
    linear_ticks(axes.xaxis)
    legend: dict[str, Artist] = (
        {"margin": axes.axhline(margin, color=MUTED, linestyle="--", linewidth=1)} if margin else {}
    )
    if front := [places[arm] for arm in best if arm in places]:
        axes.plot(*zip(*sorted(front), strict=True), color=BAND, linewidth=2.5)
    markers, (bottom, top) = {}, axes.get_ylim()
    for arm, (size, kl) in places.items():
        look, (low, high) = looks(arm.name), _ends(arm)
        axes.plot([size, size], [max(low, bottom), min(high, top)], color=look["color"], linewidth=1.2)
        fill = look["color"] if arm in best or not best else PAPER
        (markers[shortened(arm.name, 28)],) = axes.plot(size, kl, "", markersize=7, markerfacecolor=fill, **look)
    named = {shortened(arm.name, 28): place for arm, place in places.items()}
    return canvas, legend | {name: markers[name] for name in name_points(axes, named, _NEAR_WIDTH, _HEIGHT)}


def _by_arm(looks: Looks, arms: Sequence[Standing], margin: float | None) -> tuple[Canvas, dict[str, Artist]]:
    canvas = Canvas("KL by file", "Mean KL, nats", height=max(3, len(arms)) * _ROW_HEIGHT)
    axes = canvas.axes
    scale_from_zero(axes, "x", _finite(arms, margin))
    axes.set_yticks(range(len(arms)), [shortened(arm.name, 22) for arm in arms])
    axes.set_ylim(len(arms) - 0.5, -0.5)
    for place, arm in enumerate(arms):
        look, (low, high) = looks(arm.name), _ends(arm)
        axes.plot([low, min(high, axes.get_xlim()[1])], [place, place], color=look["color"], linewidth=2.2)
        axes.plot(arm.kl.estimate, place, markersize=7, **look)
    return canvas, {"margin": axes.axvline(margin, color=MUTED, linestyle="--", linewidth=1)} if margin else {}


def card_plot(
    looks: Looks, arms: Sequence[Standing], best: Sequence[Standing], margin: float | None, teacher: str
) -> Plot | None:
    drawn = [arm for arm in arms if math.isfinite(arm.kl.estimate)]
    if not drawn:
        return None
    caption = f"Mean KL from {teacher}" + (", with 95% intervals." if drawn[0].kl.is_claimable else ".")
    if differ_in_size(drawn):
        drawn = [arm for arm in drawn if arm.size]
        canvas, legend = _against_size(looks, drawn, best, margin)
        caption += " Lower and further left is better."
        caption += " A hollow mark is a file that is beaten, or not ranked." if 0 < len(best) < len(drawn) else ""
    else:
        canvas, legend = _by_arm(looks, drawn, margin)
    if left_out := [arm.name for arm in arms if arm not in drawn]:
        caption += f" Of infinite KL or unknown size, and so not drawn: {listed(left_out)}."
    points = (
        f"{arm.name}, {figures.nats(arm.kl.estimate)} nats" + (f" at {format_bytes(arm.size)}" if arm.size else "")
        for arm in drawn
    )
    return canvas.finish(_NAME, f"Mean KL from {teacher}: {'; '.join(points)}.", caption, legend)
