"""Rates a token, and their differences between two sets of replies. The unit is the prompt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from enginecompare.base import figures
from enginecompare.base.figures import Spelling
from enginecompare.base.text import counted
from enginecompare.base.windows import Array
from enginecompare.blocks.generated.records import Regrets, ReplyScore
from enginecompare.stats.difference import Difference, Unit
from enginecompare.stats.intervals import LEVEL, t_interval, unseen_rate, widened_for_skew
from enginecompare.stats.measure import NATS, POINTS, Scale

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
    lambda score, sums: score.top_kl if sums is score.known else None,
    rare_event=0,
)


def alike(scores: Sequence[ReplyScore]) -> list[Regrets] | None:
    """The sums by which some replies to one prompt can be compared: those of the best evidence that all have."""
    for sums in ([score.known for score in scores], [score.from_text for score in scores]):
        if all(sums):
            return list(filter(None, sums))
    return None


def _shares(amounts: Array, tokens: Array) -> Array:
    """For each prompt, a value whose mean is the rate a token and whose spread is that of this ratio."""
    rate = amounts.sum() / tokens.sum()
    return np.asarray(rate + (amounts - rate * tokens) / tokens.mean())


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
            row = [(quantity.amount(score, own), own.tokens) for score, own in zip(scores, sums, strict=False)]
            if all(amount is not None for amount, _ in row):
                rows.append(row)
                from_text += sums[0] is not scores[0].known
    # Whatever kept so many replies from being scored may well have picked those that would tell.
    if 2 * len(rows) <= len(prompts):
        return None
    amounts, tokens = np.array(rows, np.float64).T
    shares = list(map(_shares, amounts, tokens))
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
