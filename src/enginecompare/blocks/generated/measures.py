"""The panel's measures: each quantity between two arms, and between an arm's conditions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from enginecompare.blocks.generated.differences import BLUNDERS, REGRET, TOP_KL, Quantity, difference
from enginecompare.blocks.generated.records import ALONE, CONDITIONS
from enginecompare.protocol.generated import GENERATED, Generated
from enginecompare.protocol.model import Margins
from enginecompare.stats.difference import Difference
from enginecompare.stats.measure import NATS, Measure, Question, Side

if TYPE_CHECKING:
    from enginecompare.blocks.generated.results import GeneratedResults


@dataclass(frozen=True)
class Contrast:
    """The candidate under a condition, against the baseline alone."""

    quantity: Quantity
    condition: str = ALONE

    def measure(self, margins: Margins) -> Measure:
        quantity, is_alone = self.quantity, self.condition == ALONE
        lacking = "a server gives no raw log-probs" if quantity is TOP_KL else "most replies could not be scored"
        return Measure(
            part=GENERATED,
            metric=quantity.metric if is_alone else f"{quantity.metric}-{self.condition}",
            title=f"{quantity.title} " + ("in generated text" if is_alone else f"{CONDITIONS[self.condition]}"),
            short_title=quantity.title.removeprefix("share of ")
            + ("" if is_alone else f" {CONDITIONS[self.condition]}"),
            scale=quantity.scale,
            higher_is_better=False,
            tolerance=margins.blunders if quantity is BLUNDERS else margins.kl,
            compare=partial(_compare, self),
            figure=partial(_figure, self),
            baseline_figure=partial(_figure, Contrast(quantity)),
            gating="never" if not is_alone else "where measured" if quantity is TOP_KL else "by default",
            why_no_difference=lacking,
        )


def contrasts(panel: Generated) -> Iterator[Contrast]:
    yield from map(Contrast, (REGRET, BLUNDERS, TOP_KL))
    for condition in panel.conditions:
        yield from (Contrast(quantity, condition) for quantity in (REGRET, BLUNDERS))


def _compare(
    contrast: Contrast, baseline: Side["GeneratedResults"], candidate: Side["GeneratedResults"], question: Question
) -> Difference | None:
    first, second = baseline.results.course, candidate.results.course
    assert first and second
    if (scores := second.scores(candidate.arm, contrast.condition)) is None:
        return None
    level = second.plan.level(second.size, question.level)
    return difference(contrast.quantity, first.scores(baseline.arm, ALONE), scores, level)


def _figure(contrast: Contrast, side: Side["GeneratedResults"]) -> str | None:
    quantity, course = contrast.quantity, side.results.course
    own = course and course.own(quantity, side.arm, contrast.condition)
    return quantity.spell(own.estimate) + (NATS.suffix if quantity.scale is NATS else "") if own else None
