"""The panel's plot: each reply's regret, and each arm's mean."""

import math
from collections.abc import Iterator

from enginecompare.base import figures
from enginecompare.blocks.generated.measures import REGRET
from enginecompare.blocks.generated.records import ALONE, CONDITIONS
from enginecompare.blocks.generated.sample import PromptSample
from enginecompare.blocks.generated.tables import is_from_text, rows_of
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
