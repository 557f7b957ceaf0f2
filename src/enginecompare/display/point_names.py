"""Names beside the points of a scatter plot."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from matplotlib.axes import Axes

from enginecompare.display.canvas import FONT_SIZE, PAPER, text_width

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
