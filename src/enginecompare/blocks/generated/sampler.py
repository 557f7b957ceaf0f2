"""Whether a server samples as it was asked to, from its text alone.

The temperature is fitted among the teacher's likeliest tokens, which hardly any cut touches. Cuts are found by
counting unlikely tokens at temperature 1, where the number that is due follows from the teacher's top tokens alone.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from enginecompare.base.windows import Array
from enginecompare.blocks.generated.measures import PROMPT
from enginecompare.blocks.generated.records import ALONE, HOT, NUCLEUS, SAMPLED, WARM, Draws, Tally, TeacherPass
from enginecompare.compare.intervals import Interval
from enginecompare.compare.measure import NATS, POINTS, RATIO, Difference, Measure, Question, Side
from enginecompare.protocol.generated import GENERATED
from enginecompare.protocol.model import Margins

if TYPE_CHECKING:
    from enginecompare.blocks.generated.results import GeneratedResults

RANKS = (1, 2, 5, 16, 48)
_TEMPERATURES = np.geomspace(0.04, 4, 21)
# The likeliest are the first three, and any of the first sixteen that lie so near the first.
_FIRST, _MOST, _NEAR_NATS = 3, 16, 2.5
_SEEN_TOKENS = 64
# Each lies a little beyond the usual cut (top-k 40, min-p 0.05, our top-p), since rounding moves tokens across it.
_FAINT, _OUTER = 0.035, 0.7
# A tail that holds fewer of the tokens counts as this large: to cut it changes little, and could never be ruled out.
_LEAST_TAIL = 0.02
_TOO_COLD = 0.85
# Rough weights favour the tokens that they have seen: in six quantisations, by 0.6 to 1.5 times their noise squared.
_LEAN = 1.5


def draws_of(prompt: Sequence[int], rows: TeacherPass, ends: Collection[int]) -> Draws:
    ids, logprobs = np.array(rows.top_ids), np.maximum(rows.top_logprobs, -100.0)
    chances, is_sent, text = np.exp(logprobs), ids == np.array(rows.tokens)[:, None], [*prompt, *rows.tokens]
    # A row in which an end token was drawn may not be among these.
    is_fair = np.isin(ids[:, :_FIRST], list(ends)).sum(axis=1) == 0

    def tally(is_within: Array, among: Array = is_fair) -> Tally:
        """Of the tokens that are not within."""
        sent, due = ~(is_sent & is_within).any(axis=1), np.maximum(0, 1 - (chances * is_within).sum(axis=1))
        return Tally(sent=int(sent[among].sum()), due=round(float(due[among].sum()), 4))

    def beyond(is_within: Array) -> Tally:
        return tally(is_within, is_fair & ~is_within[:, -1])

    after = [tally(np.arange(ids.shape[1]) < rank) for rank in (0, *RANKS) if rank <= ids.shape[1]]
    between = [Tally(sent=one.sent - other.sent, due=round(one.due - other.due, 4)) for one, other in pairwise(after)]

    gaps = logprobs[:, :_MOST] - logprobs[:, :1]
    is_likely = ((gaps > -_NEAR_NATS) | (np.arange(gaps.shape[1]) < _FIRST)) & ~np.isin(ids[:, :_MOST], list(ends))
    kept = np.flatnonzero(is_fair & (is_sent[:, :_MOST] & is_likely).any(axis=1))
    recent = (text[: len(prompt) + row][-_SEEN_TOKENS:] for row in kept)
    is_seen = np.array([np.isin(ids[row, :_MOST], before) for row, before in zip(kept, recent, strict=True)])
    gaps = gaps[kept]
    shares = np.exp(gaps / _TEMPERATURES[:, None, None]) * is_likely[kept]
    shares /= shares.sum(axis=2, keepdims=True)

    def excess(values: Array) -> list[list[float]]:
        means = (shares * values).sum(axis=2)
        variances = (shares * values**2).sum(axis=2) - means**2
        sums = values[is_sent[kept, :_MOST]].sum() - means.sum(axis=1), variances.sum(axis=1)
        return [one.round(4).tolist() for one in sums]

    (likelier, likelier_variance), (seen, seen_variance) = excess(gaps), excess(is_seen.reshape(gaps.shape) * 1.0)
    return Draws(
        tokens=int(is_fair.sum()),
        likelier=likelier,
        likelier_variance=likelier_variance,
        seen=seen,
        seen_variance=seen_variance,
        by_rank=[*between, after[-1]],
        faint=beyond(chances >= _FAINT * chances[:, :1]),
        outer=beyond(np.cumsum(chances, axis=1) - chances < _OUTER),
    )


Drawn = Mapping[str, Sequence[Draws]]
"""An arm's, by the way in which the prompts were sent."""


def summed(tallies: Iterable[Tally]) -> Tally:
    own = list(tallies)
    return Tally(sent=sum(one.sent for one in own), due=math.fsum(one.due for one in own))


def _z(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


def _fitted(draws: Sequence[Draws], z: float) -> Interval:
    """The temperatures that the score test does not reject. That interval is wide if the model had little choice."""
    excess, variance = np.sum([(one.likelier, one.likelier_variance) for one in draws], axis=0)
    scores = np.maximum.accumulate(excess / np.sqrt(variance + 0.01))
    return Interval(*np.exp(np.interp([0, -z, z], scores, np.log(_TEMPERATURES))).tolist())


def _noise(drawn: Drawn) -> Interval:
    """In the logits, as the temperature that greedy replies seem to have."""
    return _fitted(drawn[ALONE], 1) if drawn.get(ALONE) else Interval(0, 0, 0)


def temperature_used(drawn: Drawn, way: str, level: float) -> Interval:
    """Noise looks like heat, and the squares add."""
    seeming, noise = _fitted(drawn[way], _z(level)), _noise(drawn)
    pairs = (seeming.estimate, noise.estimate), (seeming.low, noise.high), (seeming.high, noise.low)
    return Interval(*(math.sqrt(max(whole**2 - part**2, whole**2 / 2)) for whole, part in pairs))


def _difference(interval: Interval, draws: Sequence[Draws], remark: str) -> Difference:
    return Difference(interval.estimate, len(draws), PROMPT, interval, is_never_zero=True, remarks=(remark,))


def _gravest(found: Sequence[Difference], margin: float) -> Difference:
    """One that lies beyond the margin, or else the one that reaches furthest."""
    return max(found, key=lambda one: (max(one.widest.low, -one.widest.high) > margin, one.bound))


def _temperature(drawn: Drawn, level: float, margin: float) -> Difference:
    def of(way: str) -> Difference:
        used, asked = temperature_used(drawn, way, level), SAMPLED[way][0]
        logs = Interval(*(math.log(one / asked) for one in (used.estimate, *used.bounds)))
        remark = (
            f"it samples at temperature {used.estimate:.2f} [{used.low:.2f}, {used.high:.2f}] when asked for {asked:g}"
        )
        return _difference(logs, drawn[way], remark)

    return _gravest([of(WARM), of(HOT)], margin)


def poisson_interval(count: int, level: float) -> Interval:
    from scipy.special import gammaincinv

    tail = (1 - level) / 2
    return Interval(count, float(gammaincinv(count, tail)) if count else 0, float(gammaincinv(count + 1, 1 - tail)))


def _size_of(tail: Tally, draws: Sequence[Draws]) -> float:
    return max(tail.due, _LEAST_TAIL * sum(one.tokens for one in draws), 1)


def _tail(drawn: Drawn, level: float, margin: float) -> Difference | None:
    draws = drawn[HOT]

    def missing(tail: Tally, what: str) -> Difference:
        sent, size = poisson_interval(tail.sent, level), _size_of(tail, draws)
        shares = Interval(*(max(0.0, (tail.due - one) / size) for one in (sent.estimate, sent.high, sent.low)))
        return _difference(shares, draws, f"it sent {tail.sent:,} tokens where {tail.due:,.0f} were due {what}")

    used = temperature_used(drawn, HOT, level)
    if used.estimate < _TOO_COLD and math.log(used.high) < -margin / 3:  # that thins the tail by itself
        return None
    rank = RANKS[len(draws[0].by_rank) - 2]
    far = missing(summed(one.by_rank[-1] for one in draws), f"beyond rank {rank}, which a hidden top-k cuts")
    faint = missing(
        summed(one.faint for one in draws),
        f"with under {_FAINT:.1%} of the first one's chance, which a hidden min-p cuts",
    )
    # A min-p cuts the far tokens too, while a top-k leaves many faint ones.
    return faint if faint.widest.low > margin and faint.estimate > 0.75 else _gravest([far, faint], margin)


def _top_p(drawn: Drawn, level: float, margin: float) -> Difference:
    draws = drawn[NUCLEUS]
    tail = summed(one.outer for one in draws)
    sent, size = poisson_interval(tail.sent, level), _size_of(tail, draws)
    remark = (
        f"asked for a top-p of {SAMPLED[NUCLEUS][1]}, it sent {tail.sent:,} tokens from well beyond that, where no cut"
        f" would give {tail.due:,.0f}"
    )
    return _difference(Interval(*(one / size for one in (sent.estimate, *sent.bounds))), draws, remark)


def _penalty(drawn: Drawn, level: float, margin: float) -> Difference:
    excess, information = 0.0, 0.01
    for draws in (drawn[WARM], drawn[HOT]):
        seeming, sums = _fitted(draws, 1).estimate, np.sum([(one.seen, one.seen_variance) for one in draws], axis=0)
        seen, variance = (float(np.interp(math.log(seeming), np.log(_TEMPERATURES), one)) for one in sums)
        excess, information = excess + seen / seeming, information + variance / seeming**2
    shift, half = -excess / information, _z(level) / math.sqrt(information)
    remark = f"it {'penalises' if shift > 0 else 'favours'} tokens that it has seen before by {abs(shift):.2f} nats"
    lean = _LEAN * _noise(drawn).estimate ** 2
    remark += f", and weights as rough as its own can favour them by {lean:.2f}" * (lean > margin / 2)
    return _difference(Interval(shift, shift - half, shift + half + lean), drawn[HOT], remark)


@dataclass(frozen=True)
class SamplerCheck:
    measure: Measure
    _find: Callable[[Drawn, float, float], Difference | None]

    def difference(self, drawn: Drawn, level: float) -> Difference | None:
        return self._find(drawn, level, self.measure.margin) if all(map(drawn.get, SAMPLED)) else None


def sampler_checks(margins: Margins) -> list[SamplerCheck]:
    table = [
        ("temperature", "temperature, over that asked for", RATIO, margins.temperature, _temperature),
        ("tail", "share of the tail that is cut unasked", POINTS, margins.cut, _tail),
        ("top-p", "share of a top-p cut that is not made", POINTS, margins.cut, _top_p),
        ("penalty", "penalty that was not asked for", NATS, margins.penalty, _penalty),
    ]
    checks = []
    for metric, title, scale, tolerance, find in table:
        measure = Measure(
            part=GENERATED,
            metric=metric,
            title=title,
            short_title=metric,
            topic="sampling",
            scale=scale,
            higher_is_better=False,
            tolerance=tolerance,
            compare=lambda *_: None,
            gating="never",
            why_no_difference="most sampled replies could not be scored" + ", or it samples too cold" * (find is _tail),
            is_optional=find is _tail,
            says_which_is_right=False,
        )
        checks.append(SamplerCheck(replace(measure, compare=partial(_compare, SamplerCheck(measure, find))), find))
    return checks


def _compare(
    check: SamplerCheck, _: Side["GeneratedResults"], side: Side["GeneratedResults"], question: Question
) -> Difference | None:
    sample = side.results.sample
    assert sample
    return check.difference(sample.drawn(side.arm), sample.plan.pace.level(sample.size, question.level))
