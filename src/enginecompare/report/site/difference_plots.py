"""Paired differences with their intervals and noise floors: one plot a measure, from the verdicts' own figures."""

import math
from collections.abc import Iterator, Sequence

from matplotlib.artist import Artist

from enginecompare.audit.comparing import Side, difference_between
from enginecompare.audit.differences import Measure
from enginecompare.audit.records import Records
from enginecompare.audit.verdicts import Verdict, judge
from enginecompare.base import figures
from enginecompare.precision.scored_panel import MEAN_OF
from enginecompare.report.site.canvas import BAND, MUTED, PAPER, Canvas, Plot, arm_look, shortened
from enginecompare.report.site.scales import ratio_scale, scale_from_zero

_ROW_HEIGHT, _ROW_CHARACTERS = 44, 60
_ENDS = ("estimate", "low", "high", "by_document_low", "by_document_high")


def difference_plots(records: Records, verdicts: Sequence[Verdict], part: str) -> Iterator[Plot]:
    """Of a panel, or of the block `t` or `l`."""
    by_measure: dict[str, list[Verdict]] = {}
    for verdict in verdicts:
        if Measure.named(verdict.measure).part == part:
            by_measure.setdefault(verdict.measure, []).append(verdict)
    for name, own in by_measure.items():
        yield from _plot(records, Measure.named(name), own, declared=True)
    if not by_measure and part in records.panels and records.panels[part].kind != "pair":
        measure = Measure(part, "kl")
        yield from _plot(records, measure, list(_undeclared(records, measure)), declared=False)


def _undeclared(records: Records, measure: Measure) -> Iterator[Verdict]:
    panel = records.panels[measure.part]
    repeats = {label for labels in panel.repeats.values() for label in labels}
    for pair in panel.pairs:
        if not any(MEAN_OF in label or label in repeats for label in pair):
            difference = difference_between(Side(records, pair[0]), Side(records, pair[1]), measure, "document")
            yield judge(*pair, measure, difference, measure.margin(records.protocol.margins))


def _unit(measure: Measure) -> tuple[str, float, figures.Spelling]:
    """The axis's label, the factor from a figure to the axis, and how a figure is written."""
    if measure.is_ratio:
        return "Ratio (log scale)", 1, lambda value: f"{figures.ratio(value)}x"
    if measure.metric in ("kl", "nll"):
        return "Difference, nats", 1, figures.signed_nats
    return "Difference, percentage points", 100, figures.points


def _plot(records: Records, measure: Measure, verdicts: Sequence[Verdict], declared: bool) -> Iterator[Plot]:
    rows = [verdict for verdict in verdicts if "estimate" in verdict.figures]
    if not any(math.isfinite(verdict.figures["estimate"]) for verdict in rows):
        return
    label, factor, spell = _unit(measure)
    title = measure.title[0].upper() + measure.title[1:]
    canvas = Canvas(title, label, height=_ROW_HEIGHT * len(rows))
    legend: dict[str, Artist] = {}
    axes, extent, texts = canvas.axes, [], []
    axes.set(yticks=[], ylim=(len(rows) - 0.65, -0.65))
    axes.axvline(float(measure.is_ratio), color=MUTED, linewidth=1)
    for place, verdict in enumerate(rows):
        found = {key: factor * value for key, value in verdict.figures.items() if math.isfinite(value)}
        legend |= _draw_row(canvas, records, verdict, found, place)
        extent += [found[key] for key in _ENDS if key in found]
        extent += _noise(measure, found)
        texts.append(_row_text(verdict, spell(verdict.figures["estimate"]) + f", {verdict.verdict}" * declared))
        backing = {"facecolor": PAPER, "edgecolor": "none", "pad": 1.5}
        axes.text(0, place - 0.3, texts[-1], transform=axes.get_yaxis_transform(), size=10, bbox=backing)
    if measure.is_ratio:
        ratio_scale(axes, [row.figures["estimate"] for row in rows], extent)
    else:
        # An interval's end or a floor may lie next to zero, which is no reason for a logarithmic scale.
        smallest = min(filter(None, (abs(factor * row.figures["estimate"]) for row in rows)), default=math.inf)
        widest = max(map(abs, extent))
        size = smallest if len(rows) > 1 and smallest < widest else widest
        scale_from_zero(axes, "x", [math.copysign(max(abs(value), size), value) for value in extent if value])
    worse = "Right" if measure.harm > 0 else "Left"
    caption = f"Paired, with 95% intervals. {worse} of the line is worse."
    caption += " Where an arm was repeated, the noise floor is zero." * (
        {row.figures.get("noise_floor") for row in rows} - {None} == {0}
    )
    caption += " Not a declared comparison." * (not declared)
    yield canvas.finish(f"difference-{measure.part}-{measure.metric}", f"{title}. {'; '.join(texts)}.", caption, legend)


def _row_text(verdict: Verdict, result: str) -> str:
    room = _ROW_CHARACTERS - len(f" against : {result}")
    baseline = shortened(verdict.baseline, max(room // 2, room - len(verdict.candidate)))
    return f"{shortened(verdict.candidate, room - len(baseline))} against {baseline}: {result}"


def _noise(measure: Measure, found: dict[str, float]) -> list[float]:
    floor = found.get("noise_floor")
    return [1 / floor if measure.is_ratio else -floor, floor] if floor else []


def _draw_row(
    canvas: Canvas, records: Records, verdict: Verdict, found: dict[str, float], place: int
) -> dict[str, Artist]:
    """Returns what the legend has to explain."""
    axes, look = canvas.axes, arm_look(records, verdict.candidate)
    legend: dict[str, Artist] = {}
    if noise := _noise(Measure.named(verdict.measure), found):
        legend["noise floor"] = axes.fill_between(noise, place - 0.17, place + 0.17, color=BAND, linewidth=2)
    if {"by_document_low", "by_document_high"} <= found.keys():
        ends = found["by_document_low"], found["by_document_high"]
        (legend["interval by document"],) = axes.plot(ends, [place + 0.14] * 2, color=MUTED, linewidth=1)
    if {"low", "high"} <= found.keys():
        axes.plot([found["low"], found["high"]], [place] * 2, color=look["color"], linewidth=2.2)
    if "estimate" in found:
        axes.plot(found["estimate"], place, markersize=7, **look)
    return legend
