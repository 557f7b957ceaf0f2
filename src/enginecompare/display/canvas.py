"""What all plots share: one size, one look for each arm, scales, labels, and an SVG that is the same on every build."""

import io
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypedDict, cast

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from enginecompare.base.text import printable
from enginecompare.compare.spread import Spread
from enginecompare.display.page import Plot

PAPER, INK, MUTED, RULE, BAND = "#ffffff", "#1c2128", "#59636e", "#e3e7eb", "#cfd6dd"

# Okabe and Ito's colours and Tol's wine, each with the shade that stands for it on a dark page.
_ARM_COLOURS = {
    "#0072b2": "#4a9fe0",
    "#d55e00": "#f07d2e",
    "#009e73": "#1fbf92",
    "#cc79a7": "#dd93bc",
    "#e69f00": "#f0c040",
    "#56b4e9": "#a5dcf8",
    "#882255": "#c8507f",
    "#777777": "#aaaaaa",
}
_IN_THE_DARK = {PAPER: "#12161c", INK: "#e4e9ef", MUTED: "#9aa5b1", RULE: "#2a313a", BAND: "#414b57", **_ARM_COLOURS}
# One fewer than there are colours, so that the pairs repeat only after 56 arms.
_MARKERS = "os^DvPX"

# In points. One narrow size serves a phone and half a desktop page, with text of about the page's size on both.
WIDTH, FONT_SIZE, LINE = 380, 10.5, 15
_CHARACTER = 0.62 * FONT_SIZE
_SIDE, _BOTTOM, _TITLE = 20, 44, 32

_SETTINGS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "enginecompare",
    "text.parse_math": False,
    "text.color": INK,
    "font.family": "DejaVu Sans",
    "font.size": FONT_SIZE,
    "figure.facecolor": PAPER,
    "axes.facecolor": "none",
    "axes.edgecolor": BAND,
    "axes.labelcolor": MUTED,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "grid.color": RULE,
    "xtick.color": BAND,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "ytick.left": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 5.5,
}
# Text is placed for DejaVu Sans, which matplotlib brings along. Each of these is narrower, and so fits.
_FONTS = 'system-ui,-apple-system,"Segoe UI","Liberation Sans",Arial,sans-serif'


@contextmanager
def plot_settings() -> Iterator[None]:
    """matplotlib's own defaults and ours, whatever the user's matplotlibrc says."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser finds a font that has it
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_SETTINGS)
        yield


class Look(TypedDict):
    color: str
    marker: str


Looks = Callable[[str], Look]
"""Gives each label's look."""


def look_number(place: int) -> Look:
    return Look(color=list(_ARM_COLOURS)[place % len(_ARM_COLOURS)], marker=_MARKERS[place % len(_MARKERS)])


def shortened(text: str, most: int) -> str:
    """Cut in the middle, since the names of related arms differ at their ends."""
    half = (most - 1) // 2
    return printable(text if len(text) <= most else f"{text[:half]}\u2026{text[-half:]}")


def text_width(text: str) -> float:
    return len(text) * _CHARACTER


class Canvas:
    """One pair of axes under a title and a legend. Margins are fixed: a layout engine would draw it all twice."""

    def __init__(self, title: str, x_label: str, y_label: str = "", height: float = 170) -> None:
        self.figure = Figure(dpi=72)
        self.axes: Axes = self.figure.add_axes((0, 0, 1, 1))
        self.axes.set(xlabel=x_label, ylabel=y_label)
        self.axes.grid(axis="y" if y_label else "x")
        self._title, self._height = title, height

    def _left_margin(self) -> float:
        axis = self.axes.yaxis
        low, high = sorted(self.axes.get_ylim())
        ticks = axis.get_major_formatter().format_ticks([at for at in axis.get_majorticklocs() if low <= at <= high])
        return _SIDE + max(map(text_width, ticks), default=0) + (12 if axis.get_label_text() else 0)

    def finish(self, name: str, alt: str, caption: str, legend: Mapping[str, Artist] | None = None) -> Plot:
        labels = [shortened(label, 48) for label in legend or {}]
        columns = _legend_columns(labels)
        top = _TITLE + 4 + LINE * -(-len(labels) // columns) + (4 if labels else 0)
        height, left = round(top + self._height + _BOTTOM), self._left_margin()
        self.figure.set_size_inches(WIDTH / 72, height / 72)
        self.axes.set_position((left / WIDTH, _BOTTOM / height, (WIDTH - left - _SIDE) / WIDTH, self._height / height))
        self.figure.text(10 / WIDTH, 1 - 20 / height, shortened(self._title, 48), weight="bold", size=FONT_SIZE + 1)
        if legend:
            self.figure.legend(
                list(legend.values()),
                labels,
                loc="upper left",
                bbox_to_anchor=(10 / WIDTH, 1 - (_TITLE - 2) / height),
                ncols=columns,
                frameon=False,
                borderpad=0,
                borderaxespad=0,
                labelspacing=0.35,
                columnspacing=1,
                handlelength=2.4,
                handletextpad=0.4,
            )
        for axis in (self.axes.xaxis, self.axes.yaxis):
            axis.set_minor_locator(NullLocator())
        return Plot(name, alt, caption, _svg(self.figure), height, WIDTH)


def _legend_columns(labels: Sequence[str]) -> int:
    """The most that fit, when the labels fill one column after another."""
    widths = np.array([text_width(label) + 3.8 * FONT_SIZE for label in labels])
    counts = range(1, len(labels) + 1)
    return max((n for n in counts if sum(column.max() for column in np.array_split(widths, n)) < WIDTH - 10), default=1)


def _svg(figure: Figure) -> bytes:
    """It has its own background and its own dark colours, and so is legible on any page."""
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=cast(Any, dict.fromkeys(("Creator", "Date", "Format", "Type"))))
    svg = "<svg" + text.getvalue().partition("<svg")[2]
    dark = "".join(
        f'[style*="{paint}: {light}"]{{{paint}:{shade}!important}}'
        for light, shade in _IN_THE_DARK.items()
        for paint in ("fill", "stroke")
        if f"{paint}: {light}" in svg
    )
    rules = f"text{{font-family:{_FONTS}!important}} @media (prefers-color-scheme:dark){{{dark}}}"
    return svg.replace("</style>", f" {rules}</style>", 1).encode()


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


_SIZE, _MARKER, _GAP = 9, 5, 8


class _Box(NamedTuple):
    """Its centre, and half its width and height, in points."""

    x: float
    y: float
    reach: float
    rise: float

    def touches(self, other: "_Box") -> bool:
        return abs(self.x - other.x) < self.reach + other.reach and abs(self.y - other.y) < self.rise + other.rise


def name_points(axes: Axes, places: Mapping[str, tuple[float, float]], width: float, height: float) -> list[str]:
    """Each name next to its point, on a side that is free. Returns those for which there is none.

    The axes must have their limits. Their size in points need only be near.
    """
    to_axes = axes.transData + axes.transAxes.inverted()
    points = {name: to_axes.transform(place) * (width, height) for name, place in places.items()}
    taken, left_out = [_Box(x, y, _MARKER, _MARKER) for x, y in points.values()], []
    for name, (x, y) in points.items():
        reach, rise = text_width(name) * _SIZE / FONT_SIZE / 2, _SIZE / 2 + 1
        sides = [(side, lift) for lift in (0, _GAP, -_GAP) for side in (1, -1)]
        boxes = ((side, _Box(x + side * (_GAP + reach), y + lift, reach, rise)) for side, lift in sides)
        inside = ((side, box) for side, box in boxes if reach <= box.x <= width + 2 * _GAP - reach)
        free = next(((side, box) for side, box in inside if not any(map(box.touches, taken))), None)
        if free is None:
            left_out.append(name)
            continue
        side, box = free
        taken.append(box)
        backing = {"facecolor": PAPER, "edgecolor": "none", "pad": 0.5, "alpha": 0.8}
        style: dict[str, Any] = {"size": _SIZE, "va": "center", "ha": "left" if side > 0 else "right", "bbox": backing}
        axes.annotate(name, places[name], (side * _GAP, box.y - y), textcoords="offset points", **style)
    return left_out
