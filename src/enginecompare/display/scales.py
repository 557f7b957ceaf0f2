"""Scales and ticks for values that may be zero, all alike, or many decades apart."""

import math
from collections.abc import Iterable, Sequence

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator

# Beyond this ratio of the largest to the smallest, the smallest would look like zero on a linear scale.
_WIDEST_LINEAR = 40
_MOST_TICKS = 7
_FURTHEST_RATIO = 10


def tick_text(value: float) -> str:
    if abs(value) >= 10_000:
        return f"{value / 1000:g}k"
    return f"{value:.1e}".replace(".0e", "e").replace("e-0", "e-") if 0 < abs(value) < 0.9e-4 else f"{value:.4g}"


def linear_ticks(axis: Axis, integer: bool = False) -> None:
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=integer))
    axis.set_major_formatter(FuncFormatter(lambda value, _: tick_text(value)))


def scale_from_zero(axes: Axes, direction: str, values: Iterable[float]) -> None:
    """Linear, or where the values lie decades apart logarithmic, with a linear stretch that keeps zero in view."""
    finite = [value for value in values if math.isfinite(value)]
    sizes = [abs(value) for value in finite if value]
    low, high = min([0, *finite]), max([0, *finite])
    axis = axes.xaxis if direction == "x" else axes.yaxis
    starts_at_zero = low == 0 and direction == "y"
    if not sizes or max(sizes) <= _WIDEST_LINEAR * min(sizes):
        room = 0.08 * (high - low) or 1
        axes.set(**{f"{direction}lim": (low if starts_at_zero else low - room, high + room)})
        linear_ticks(axis)
        return
    first, last = math.floor(math.log10(min(sizes))), math.ceil(math.log10(max(sizes)))
    sides = 2 if low < 0 < high else 1
    step = math.ceil((last - first + 1) * sides / _MOST_TICKS)
    decades = [10.0**power for power in range(last, first - step, -step)]
    set_scale = axes.set_xscale if direction == "x" else axes.set_yscale
    set_scale("symlog", linthresh=decades[-1], linscale=0.7 * step)
    below = 0 if starts_at_zero else 2 * low or -0.3 * decades[-1]
    axes.set(**{f"{direction}lim": (below, 2 * high or 0.3 * decades[-1])})
    axis.set_major_locator(FixedLocator([*(-decade for decade in decades), 0, *decades]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: tick_text(value)))
    axis.set_label_text(f"{axis.get_label_text()} (log scale)")


def ratio_scale(axes: Axes, estimates: Sequence[float], ends: Sequence[float]) -> None:
    """Logarithmic, so that half and double lie equally far from one. An interval of no use runs off the edge."""
    low = max(min(1, *ends), min(1, *estimates) / _FURTHEST_RATIO)
    high = min(max(1, *ends), max(1, *estimates) * _FURTHEST_RATIO)
    room = max(high / low, 1.1) ** 0.08
    axes.set_xscale("log")
    axes.set_xlim(low / room, high * room)
    if high / low < 3:
        linear_ticks(axes.xaxis)
        return
    base = 2 if high / low < 50 else 10
    powers = range(math.ceil(math.log(low / room, base)), math.floor(math.log(high * room, base)) + 1)
    axes.set_xticks([base**power for power in powers], [tick_text(base**power) for power in powers])


def measured_ticks(axes: Axes, values: Iterable[float]) -> None:
    """A logarithmic x-axis with a tick at each length, level or rate that was measured."""
    ticks = sorted(set(values))
    room = max(ticks[-1] / ticks[0], 2) ** 0.07
    axes.set_xscale("log")
    axes.set_xlim(ticks[0] / room, ticks[-1] * room)
    axes.set_xticks(ticks, [f"{tick // 1024:.0f}K" if tick % 1024 == 0 else f"{tick:,.10g}" for tick in ticks])
