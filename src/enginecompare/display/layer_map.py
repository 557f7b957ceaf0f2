"""A map of a model's tensors: a row for each kind, and the layers from left to right."""

from collections.abc import Sequence
from typing import NamedTuple

from enginecompare.display.canvas import FONT_SIZE, PAPER, Canvas, linear_ticks, look_number, shortened
from enginecompare.display.page import Plot

_ROW_POINTS, _DARKEST = 22, 0.6
# Of the width. A narrower stretch has no room for its figure.
_NARROWEST_NAMED = 0.09


class Stretch(NamedTuple):
    kind: str
    layers: tuple[int, int] | None
    """None spans them all."""
    share: float


def layer_map(name: str, title: str, stretches: Sequence[Stretch], caption: str) -> Plot:
    kinds = list(dict.fromkeys(one.kind for one in stretches))
    depth = 1 + max((one.layers[1] for one in stretches if one.layers), default=0)
    canvas = Canvas(title, "Layer", height=_ROW_POINTS * len(kinds))
    spans = [(one.layers[0], one.layers[1] + 1 - one.layers[0]) if one.layers else (0, depth) for one in stretches]
    densities = [max(0, one.share) / width for one, (_, width) in zip(stretches, spans, strict=True)]
    axes, colour = canvas.axes, look_number(0)["color"]
    for one, (first, width), density in zip(stretches, spans, densities, strict=True):
        row, shade = kinds.index(one.kind), 0.04 + _DARKEST * (density / (max(densities) or 1)) ** 0.5
        axes.barh(row, width, 0.92, first - 0.5, facecolor=(colour, shade), edgecolor=PAPER)
        if width >= _NARROWEST_NAMED * depth:
            text = f"{max(0, one.share):.0%}"
            axes.text(first + (width - 1) / 2, row, text, ha="center", va="center", size=FONT_SIZE - 2)
    axes.grid(False)
    axes.set(xlim=(-0.5, depth - 0.5), ylim=(len(kinds) - 0.5, -0.5))
    axes.set_yticks(range(len(kinds)), [shortened(kind, 18) for kind in kinds])
    linear_ticks(axes.xaxis, integer=True)
    largest = max(stretches, key=lambda one: one.share)
    return canvas.finish(
        name, f"{title}, by layer and kind. The most is {largest.share:.0%}, in {largest.kind}.", caption
    )
