"""The panel's measures: rates a token, between two arms and between an arm's conditions. The unit is the prompt."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from enginecompare.base import figures
from enginecompare.base.figures import Spelling
from enginecompare.base.text import counted
from enginecompare.blocks.generated.records import ALONE, CONDITIONS, Regrets, ReplyScore
from enginecompare.compare.intervals import LEVEL, ratio_values, t_interval, unseen_rate, widened_for_skew
from enginecompare.compare.measure import NATS, POINTS, Difference, Measure, Question, Scale, Side, Unit
from enginecompare.protocol.generated import GENERATED, Generated
from enginecompare.protocol.model import Margins

if TYPE_CHECKING:
    from enginecompare.blocks.generated.results import GeneratedResults


PROMPT = Unit("prompt", fewest=8, has_floor=False)
ByPrompt = Mapping[int, ReplyScore]


@dataclass(frozen=True)
class Quantity:
    metric: str
    title: str
    scale: Scale
    spell: Spelling
    amount: Callable[[ReplyScore, Regrets], float | None]
    """Of one reply, by one of its two sums."""
    tokens: Callable[[ReplyScore, Regrets], int] = lambda _, sums: sums.tokens
    """Those over which the amount is summed."""
    rare_event: float = 1.0
    """What one token adds at the least, if it is of a kind too rare to have been met."""


def _regret(score: ReplyScore, sums: Regrets) -> float:
    """In text that had to be split by a search, a blunder may be the search's own."""
    return sums.regret if sums is score.known else sums.regret - sums.blunder_regret


REGRET = Quantity("regret", "regret", NATS, figures.nats, _regret)
BLUNDERS = Quantity("blunders", "share of blunders", POINTS, "{:.2%}".format, lambda _, sums: sums.blunders)
TOP_KL = Quantity(
    "top-kl",
    "KL over the top log-probs",
    NATS,
    figures.nats,
    lambda score, sums: score.top_kl if sums is score.known and score.kl_tokens else None,
    lambda score, _: score.kl_tokens,
    rare_event=0,
)


def alike(scores: Sequence[ReplyScore]) -> list[Regrets] | None:
    """The sums by which some replies to one prompt can be compared: those of the best evidence that all have."""
    for sums in ([score.known for score in scores], [score.from_text for score in scores]):
        if all(sums):
            return list(filter(None, sums))
    return None


def difference(
    quantity: Quantity,
    baseline: ByPrompt | None,
    candidate: ByPrompt,
    level: float = LEVEL,
    among: Sequence[ByPrompt] = (),
) -> Difference | None:
    """No baseline stands for the teacher. With `among`, a reply's tokens count as known only if those others' are."""
    sides, rows, from_text = [candidate] if baseline is None else [baseline, candidate], [], 0
    prompts = sorted(set(candidate).intersection(*sides))
    for prompt in prompts:
        scores = [side[prompt] for side in sides]
        others = [other[prompt] for other in among if prompt in other and not other[prompt].unscored]
        if sums := alike([*scores, *others]) or alike(scores):
            row = [(quantity.amount(*one), quantity.tokens(*one)) for one in zip(scores, sums, strict=False)]
            if all(amount is not None for amount, _ in row):
                rows.append(row)
                from_text += sums[0] is not scores[0].known
    # Whatever kept so many replies from being scored may well have picked those that would tell.
    if 2 * len(rows) <= len(prompts):
        return None
    amounts, tokens = np.array(rows, np.float64).T
    shares = list(map(ratio_values, amounts, tokens))
    gaps = shares[-1] - (0 if baseline is None else shares[0])
    if interval := t_interval(gaps.tolist(), level):
        unseen = quantity.rare_event * unseen_rate([fmean(tokens[-1])] * len(rows), level)
        interval = widened_for_skew(interval, (np.sum(shares, axis=0) + unseen).tolist(), level).at_least(unseen)
        interval = interval.within(-1.0, 1.0) if quantity.scale is POINTS else interval
    remarks = []
    if from_text and quantity is REGRET:
        where = "" if from_text == len(rows) else f" in {counted(from_text, 'prompt')}"
        remarks.append(f"from the text alone{where}, and so without blunders")
    if left_out := len(prompts) - len(rows):
        remarks.append(f"without {counted(left_out, 'prompt')} that could not be scored so")
    estimate = interval.estimate if interval else float(gaps.mean())
    return Difference(estimate, len(rows), PROMPT, interval, is_never_zero=baseline is None, remarks=tuple(remarks))


@dataclass(frozen=True)
class UnderCondition:
    """The candidate under a condition, against the baseline alone."""

    quantity: Quantity
    condition: str = ALONE
    needs_no_hit: bool = False
    """Whether it is left out for a server that shows no cache hit."""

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
            baseline_figure=partial(_figure, UnderCondition(quantity)),
            gating="never" if not is_alone else "where measured" if quantity is TOP_KL else "by default",
            why_no_difference="no cache hit was seen" if self.needs_no_hit else lacking,
            is_optional=self.needs_no_hit,
        )


def contrasts(panel: Generated) -> Iterator[UnderCondition]:
    yield from map(UnderCondition, (REGRET, BLUNDERS, TOP_KL))
    for condition in (one for one in panel.conditions if one in CONDITIONS):
        needs_no_hit = condition == "cache" and condition in panel.optional_conditions
        yield from (UnderCondition(quantity, condition, needs_no_hit) for quantity in (REGRET, BLUNDERS))


def _compare(
    contrast: UnderCondition,
    baseline: Side["GeneratedResults"],
    candidate: Side["GeneratedResults"],
    question: Question,
) -> Difference | None:
    first, second = baseline.results.sample, candidate.results.sample
    assert first and second
    level = second.plan.level(second.size, question.level)
    return second.difference(contrast, first.scores(baseline.arm, ALONE), candidate.arm, second.size, level)


def _figure(contrast: UnderCondition, side: Side["GeneratedResults"]) -> str | None:
    quantity, sample = contrast.quantity, side.results.sample
    own = sample and sample.own(quantity, side.arm, contrast.condition)
    return quantity.spell(own.estimate) + (NATS.suffix if quantity.scale is NATS else "") if own else None
