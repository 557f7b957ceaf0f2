"""What all plots share: one size, one look for each arm, and an SVG that is the same on every build."""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict, cast

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from enginecompare.base.text import printable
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
