"""The one plot that two blocks share: precision against speed."""

import math
from collections.abc import Iterator

from matplotlib.artist import Artist

from enginecompare.base import figures
from enginecompare.blocks.records import Records
from enginecompare.display.canvas import LINE, Canvas, shortened, text_width
from enginecompare.display.page import Plot
from enginecompare.display.scales import linear_ticks, scale_from_zero

_MOST_NAMED_POINTS = 5
_SCATTER_HEIGHT, _SCATTER_WIDTH = 190, 290


def precision_against_speed(records: Records) -> Iterator[Plot]:
    """The headline's KL against its decode rate, if any arm has both."""
    kl = next(filter(None, (results.divergences() for results in records.results)), None)
    decode = next(filter(None, (results.decode_rates() for results in records.results)), None)
    if kl is None or decode is None:
        return
    finite = {arm: mean for arm, mean in kl.means.items() if math.isfinite(mean)}
    speeds = {arm: spread for arm, spread in decode.rates.items() if arm in finite}
    if not speeds:
        return
    canvas = Canvas("Precision against speed", "Decode, tokens/s a stream", "Mean KL, nats", _SCATTER_HEIGHT)
    legend: dict[str, Artist] = {}
    axes, places = canvas.axes, {}
    scale_from_zero(axes, "y", finite.values())
    axes.set_ylim(top=(axes.transAxes + axes.transData.inverted()).transform((0, 1.08))[1])  # room for a name
    axes.set_xlim(0, 1.15 * max(speed.max for speed in speeds.values()) or 1)
    linear_ticks(axes.xaxis)
    for arm, mean in finite.items():
        look = records.look(arm)
        if speed := speeds.get(arm):
            name = f"{shortened(arm, 24)} (teacher)" if arm == kl.teacher else shortened(arm, 24)
            axes.plot([speed.min, speed.max], [mean, mean], color=look["color"], clip_on=False, zorder=3)
            (legend[name],) = axes.plot(speed.median, mean, markersize=8, clip_on=False, zorder=4, **look)
            places[name] = speed.median, mean
        else:
            name = f"{shortened(arm, 20)} (not timed)"
            legend[name] = axes.axhline(mean, color=look["color"], linestyle=":", linewidth=1.2)
            places[name] = axes.get_xlim()[1], mean
    is_crowded = len(places) > _MOST_NAMED_POINTS
    if not is_crowded:
        _name_points(canvas, places)
    points = (
        f"{arm}, {figures.nats(finite[arm])} nats at {speed.median:.1f} tokens/s" for arm, speed in speeds.items()
    )
    caption = f"Lower and further right is better. {kl.scope}; {decode.scope}; bars span the replicates."
    if infinite := [arm for arm in kl.means if arm not in finite]:
        caption += f" Infinite, and so not drawn: {'; '.join(infinite)}."
    alt = f"Mean KL against decode rate: {'; '.join(points)}."
    yield canvas.finish("precision-speed", alt, caption, legend if is_crowded else None)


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
