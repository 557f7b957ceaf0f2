"""The audit of a sampler, against plain scipy and by seeded simulation."""

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import log_softmax, softmax
from toy_model import drawn_order

from enginecompare.blocks.generated.records import ALONE, HOT, SAMPLED, WARM, TeacherPass
from enginecompare.blocks.generated.sampler import draws_of, poisson_interval, sampler_checks, temperature_used
from enginecompare.compare.decision import outcome_of
from enginecompare.protocol.model import Margins


def reply(rng, count, noise=0.0, scale=2.5, penalty=0.0, **sampling):
    rows, prompt = log_softmax(rng.normal(scale=scale, size=(count, 300)), axis=1), rng.integers(300, size=64).tolist()
    text = list(prompt)
    for row in rows + noise * rng.normal(size=rows.shape):
        row[text[-64:]] -= penalty
        text.append(int(drawn_order(row, rng, **sampling)[0]))
    top = np.argsort(-rows, axis=1)[:, :128]
    sent = TeacherPass.model_construct(tokens=text[64:], top_ids=top, top_logprobs=np.take_along_axis(rows, top, 1))
    return draws_of(prompt, sent, ()), rows, np.array(text[64:])


def outcomes(rng, prompts=32, **server):
    ways = {ALONE: (0, 1), **SAMPLED}
    drawn = {
        way: [reply(rng, 64, **{"temperature": temperature, "top_p": top_p} | server)[0] for _ in range(prompts)]
        for way, (temperature, top_p) in ways.items()
    }
    return {
        one.measure.metric: outcome_of(one.measure, one.difference(drawn, 0.99)) for one in sampler_checks(Margins())
    }


def test_the_fit_and_the_counts_equal_plain_scipy():
    draws, rows, sent = reply(np.random.default_rng(0), 2000, temperature=0.8)
    ranks, gaps = np.argsort(np.argsort(-rows, axis=1), axis=1), rows - rows.max(axis=1, keepdims=True)
    is_likely, places = (ranks < 3) | ((ranks < 16) & (gaps > -2.5)), np.arange(len(sent))

    def loss(temperature):
        own = log_softmax(np.where(is_likely, rows / temperature, -np.inf), axis=1)[places, sent]
        return -own[np.isfinite(own)].sum()

    best = optimize.minimize_scalar(loss, bounds=(0.1, 3), method="bounded").x
    assert temperature_used({WARM: [draws]}, WARM, 0.95).estimate == pytest.approx(best, rel=0.01)
    assert abs(best - 0.8) < 0.1
    assert draws.by_rank[-1].sent == (ranks[places, sent] >= 48).sum()
    assert draws.by_rank[-1].due == pytest.approx((softmax(rows, axis=1) * (ranks >= 48)).sum(), rel=1e-4)
    assert poisson_interval(7, 0.9).bounds == pytest.approx(
        [stats.chi2.ppf(0.05, 14) / 2, stats.chi2.ppf(0.95, 16) / 2]
    )


@pytest.mark.thorough
def test_the_interval_of_the_temperature_holds_its_level():
    rng = np.random.default_rng(1)
    found = [temperature_used({HOT: [reply(rng, 200, temperature=1)[0]]}, HOT, 0.9) for _ in range(200)]
    assert stats.binomtest(sum(one.low < 1 < one.high for one in found), 200, 0.9).pvalue > 0.01


@pytest.mark.thorough
def test_noise_is_not_taken_for_heat_and_a_penalty_is_found():
    rng = np.random.default_rng(2)
    assert "differs" not in outcomes(rng, noise=0.6).values()
    assert outcomes(rng, penalty=0.8)["penalty"] == "differs"


@pytest.mark.thorough
def test_the_lean_of_rough_weights_is_taken_for_no_penalty_and_hides_none():
    """SmolLM2's Q4_0 has a noise of 0.6, and favours seen tokens by 0.6 nats. A penalty as large cancels that."""
    rng = np.random.default_rng(4)
    assert [outcomes(rng, noise=0.8, penalty=net)["penalty"] for net in (-0.6, 0)] == ["undecided"] * 2
    assert [outcomes(rng, penalty=net)["penalty"] for net in (-0.8, 0)] == ["differs", "within margin"]


def test_a_model_that_has_no_choice_shows_no_temperature():
    assert outcomes(np.random.default_rng(3), prompts=8, scale=3000)["temperature"] == "undecided"
