"""Paired differences with their intervals and noise floors: one plot a measure, from the decisions' own figures."""

import math
from collections.abc import Iterator, Sequence

from matplotlib.artist import Artist

from enginecompare.base.text import capitalised
from enginecompare.compare.decision import Decision
from enginecompare.compare.measure import Measure
from enginecompare.display.canvas import (
    BAND,
    MUTED,
    PAPER,
    Canvas,
    Look,
    Looks,
    ratio_scale,
    scale_from_zero,
    shortened,
)
from enginecompare.display.page import Plot

_ROW_HEIGHT, _ROW_CHARACTERS = 44, 60
_ENDS = ("estimate", "low", "high", "by_document_low", "by_document_high")


def difference_plot(
    looks: Looks, measure: Measure, decisions: Sequence[Decision], *, declared: bool = True
) -> Iterator[Plot]:
    rows = [decision for decision in decisions if "estimate" in decision.figures]
    if not any(math.isfinite(decision.figures["estimate"]) for decision in rows):
        return
    label, factor, spell = measure.scale.axis, measure.scale.axis_factor, measure.scale.spell
    title = capitalised(measure.title)
    canvas = Canvas(title, label, height=_ROW_HEIGHT * len(rows))
    legend: dict[str, Artist] = {}
    axes, texts = canvas.axes, []
    axes.set(yticks=[], ylim=(len(rows) - 0.65, -0.65))
    axes.axvline(float(measure.scale.is_ratio), color=MUTED, linewidth=1)
    sides = ([measure.harm] if measure.says_which_is_right else [-1, 1]) if declared else []
    extent = [factor * measure.shown(side * measure.margin) for side in sides]
    for margin in extent:
        legend["margin"] = axes.axvline(margin, color=MUTED, linewidth=1, linestyle="--")
    for place, decision in enumerate(rows):
        on_axis = {key: factor * value for key, value in decision.figures.items() if math.isfinite(value)}
        legend |= _draw_row(canvas, looks(decision.candidate), measure, on_axis, place)
        extent += [on_axis[key] for key in _ENDS if key in on_axis]
        extent += _noise(measure, on_axis)
        estimate = spell(decision.figures["estimate"])
        texts.append(_row_text(decision, f"{estimate}, {decision.outcome}" if declared else estimate))
        backing = {"facecolor": PAPER, "edgecolor": "none", "pad": 1.5}
        axes.text(0, place - 0.3, texts[-1], transform=axes.get_yaxis_transform(), size=10, bbox=backing)
    if measure.scale.is_ratio:
        ratio_scale(axes, [row.figures["estimate"] for row in rows], extent)
    else:
        # An interval's end or a floor may lie next to zero, which is no reason for a logarithmic scale.
        smallest = min(filter(None, (abs(factor * row.figures["estimate"]) for row in rows)), default=math.inf)
        widest = max(map(abs, extent))
        size = smallest if len(rows) > 1 and smallest < widest else widest
        scale_from_zero(axes, "x", [math.copysign(max(abs(value), size), value) for value in extent if value])
    has_open_end = _draw_open_ends(canvas, looks, factor, rows)
    side = f" A loss lies to the {'right' if measure.harm > 0 else 'left'}." * measure.says_which_is_right
    caption = f"Paired, with 95% intervals.{side}"
    if {row.figures.get("noise_floor") for row in rows} - {None} == {0}:
        caption += " Where an arm was repeated, the noise floor is zero."
    if has_open_end:
        caption += " An arrow marks an interval that is open at that end."
    if not declared:
        caption += " Not a declared comparison."
    yield canvas.finish(f"difference-{measure.part}-{measure.metric}", f"{title}. {'; '.join(texts)}.", caption, legend)


def _draw_open_ends(canvas: Canvas, looks: Looks, factor: float, rows: Sequence[Decision]) -> bool:
    """Each such interval runs to the edge, so the axis must have its limits. Returns whether there was any."""
    axes, is_drawn = canvas.axes, False
    for place, decision in enumerate(rows):
        own = "", place, looks(decision.candidate)["color"], 2.2
        for prefix, height, colour, width in (own, ("by_document_", place + 0.14, MUTED, 1)):
            low, high = (factor * decision.figures.get(f"{prefix}{end}", 0) for end in ("low", "high"))
            if math.isinf(low) or math.isinf(high):
                left, right = axes.get_xlim()
                ends, arrow = ((low, right), ">") if math.isinf(high) else ((high, left), "<")
                axes.plot(ends, [height] * 2, scalex=False, color=colour, linewidth=width)
                axes.plot(ends[1], height, scalex=False, color=colour, marker=arrow, clip_on=False)
                is_drawn = True
    return is_drawn


def _row_text(decision: Decision, result: str) -> str:
    if decision.baseline == decision.candidate:
        return f"{shortened(decision.candidate, _ROW_CHARACTERS - len(f': {result}'))}: {result}"
    room = _ROW_CHARACTERS - len(f" against : {result}")
    baseline = shortened(decision.baseline, max(room // 2, room - len(decision.candidate)))
    return f"{shortened(decision.candidate, room - len(baseline))} against {baseline}: {result}"


def _noise(measure: Measure, on_axis: dict[str, float]) -> list[float]:
    floor = on_axis.get("noise_floor")
    return [1 / floor if measure.scale.is_ratio else -floor, floor] if floor else []


def _draw_row(canvas: Canvas, look: Look, measure: Measure, on_axis: dict[str, float], place: int) -> dict[str, Artist]:
    """Returns what the legend has to explain."""
    axes = canvas.axes
    legend: dict[str, Artist] = {}
    if noise := _noise(measure, on_axis):
        legend["noise floor"] = axes.fill_between(noise, place - 0.17, place + 0.17, color=BAND, linewidth=2)
    if {"by_document_low", "by_document_high"} <= on_axis.keys():
        ends = on_axis["by_document_low"], on_axis["by_document_high"]
        (legend["interval by document"],) = axes.plot(ends, [place + 0.14] * 2, color=MUTED, linewidth=1)
    if {"low", "high"} <= on_axis.keys():
        axes.plot([on_axis["low"], on_axis["high"]], [place] * 2, color=look["color"], linewidth=2.2)
    if "estimate" in on_axis:
        axes.plot(on_axis["estimate"], place, markersize=7, **look)
    return legend
