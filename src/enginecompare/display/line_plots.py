"""A line for each arm, with the range of its replicates."""

from collections.abc import Mapping, Sequence

from matplotlib.artist import Artist

from enginecompare.display.canvas import Canvas, Looks
from enginecompare.display.scales import scale_from_zero
from enginecompare.stats.spread import Spread

Lines = Mapping[str, Mapping[float, Spread]] | Mapping[str, Mapping[int, Spread]]
"""By arm and place on the x-axis."""
_MOST_MARKERS = 12


def draw_lines(canvas: Canvas, looks: Looks, lines: Lines, in_view: Sequence[float] = ()) -> dict[str, Artist]:
    """Returns the legend."""
    legend: dict[str, Artist] = {}
    extent = list(in_view)
    for arm, points in lines.items():
        look, (x, spreads) = looks(arm), zip(*sorted(points.items()), strict=True)
        low, middle, high = ([getattr(spread, key) for spread in spreads] for key in ("min", "median", "max"))
        if len(x) > _MOST_MARKERS:
            canvas.axes.fill_between(x, low, high, color=look["color"], alpha=0.15, linewidth=0)
        else:
            canvas.axes.vlines(x, low, high, color=look["color"], linewidth=1)
        (legend[arm],) = canvas.axes.plot(x, middle, markevery=-(-len(x) // _MOST_MARKERS), clip_on=False, **look)
        extent += middle + high
    scale_from_zero(canvas.axes, "y", extent)
    return legend
