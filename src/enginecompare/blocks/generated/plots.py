"""The panel's plots: regret, and the tokens that were sampled against those that were due."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from enginecompare.base import figures
from enginecompare.blocks.generated.measures import REGRET
from enginecompare.blocks.generated.records import ALONE, CONDITIONS, HOT
from enginecompare.blocks.generated.sample import PromptSample
from enginecompare.blocks.generated.sampler import RANKS, poisson_interval, summed
from enginecompare.blocks.generated.tables import is_from_text, rows_of
from enginecompare.compare.intervals import LEVEL
from enginecompare.display.canvas import PAPER, Canvas, Looks, scale_from_zero, shortened
from enginecompare.display.page import Plot

_ROW_HEIGHT = 44


def regret_plots(looks: Looks, sample: PromptSample) -> Iterator[Plot]:
    rows = [(*row, own) for row in rows_of(sample) if (own := sample.own(REGRET, *row[:2]))]
    if not rows:
        return
    canvas = Canvas("Regret of generated text", "Regret a token, nats", height=_ROW_HEIGHT * len(rows))
    axes, means, texts, from_text = canvas.axes, [], [], is_from_text(sample)
    axes.set(yticks=[], ylim=(len(rows) - 0.65, -0.65))
    for place, (arm, condition, scores, own) in enumerate(rows):
        chosen = [(one, sums) for one in scores if (sums := one.from_text if from_text else one.known or one.from_text)]
        rates = [(REGRET.amount(score, sums) or 0) / sums.tokens for score, sums in chosen]
        look = looks(arm)
        axes.plot(rates, [place + 0.17] * len(rates), "|", color=look["color"], alpha=0.5)
        axes.plot([own.low, own.high if math.isfinite(own.high) else max(rates)], [place] * 2, color=look["color"])
        axes.plot(own.estimate, place, markersize=7, **look)
        sent = "" if condition == ALONE else f" {CONDITIONS[condition]}"
        texts.append(f"{shortened(arm, 28)}{sent}: {figures.nats(own.estimate)}")
        backing = {"facecolor": PAPER, "edgecolor": "none", "pad": 1.5}
        axes.text(0, place - 0.25, texts[-1], transform=axes.get_yaxis_transform(), size=10, bbox=backing)
        means += [own.estimate, max(rates), *([own.high] if math.isfinite(own.high) else [])]
    scale_from_zero(axes, "x", means)
    caption = "Left is closer to the teacher. Each mean has its interval, and each tick below it is one reply."
    yield canvas.finish("gen-regret", f"Mean regret in nats. {'; '.join(texts)}.", caption)


def sampler_plots(looks: Looks, sample: PromptSample) -> Iterator[Plot]:
    drawn = {arm: draws for arm in sample.participants if (draws := sample.drawn(arm).get(HOT))}
    if not drawn:
        return
    canvas, texts = Canvas("Tokens sent against those due", "The teacher's rank of the token", "Sent over due"), []
    legend = {}
    for number, (arm, draws) in enumerate(drawn.items()):
        bands = [summed(band) for band in zip(*(one.by_rank for one in draws), strict=True)]
        places = np.arange(len(bands)) + 0.1 * (number - (len(drawn) - 1) / 2)
        sent = [poisson_interval(band.sent, LEVEL) for band in bands]
        shares = np.array([[one.estimate, *one.bounds] for one in sent]).T / [max(1, band.due) for band in bands]
        canvas.axes.vlines(places, shares[1], shares[2], color=looks(arm)["color"])
        (legend[arm],) = canvas.axes.plot(places, shares[0], **looks(arm))
        texts.append(f"{arm} sent {bands[-1].sent:,} of the {bands[-1].due:,.0f} least likely")
    edges = (0, *RANKS[: len(bands) - 1])
    names = [f"{low + 1}–{high}" if high > low + 1 else str(high) for low, high in pairwise(edges)]  # noqa: RUF001
    canvas.axes.axhline(1, color="grey", linewidth=1)
    canvas.axes.set(xticks=range(len(bands)), xticklabels=[*names, f"over {edges[-1]}"], ylim=(0, None))
    caption = "At temperature 1, a sampler with no cut stays near 1. A hidden top-k or min-p falls away to the right."
    yield canvas.finish("gen-sampler", f"Tokens sent against those due. {'; '.join(texts)}.", caption, legend)
