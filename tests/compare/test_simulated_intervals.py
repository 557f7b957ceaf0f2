"""Seeded trials, fewer than those of tools/simulate_intervals.py, in which the truth lies at or beyond the margin."""

import math

import numpy as np
import pytest
from scipy import stats
from simulate_intervals import kl_passes, rate_passes, top1_passes

from enginecompare.compare.intervals import t_interval, widened_for_skew

TRIALS = 400


def agrees(share, expected):
    return stats.binomtest(round(share * TRIALS), TRIALS, expected).pvalue > 0.01


@pytest.mark.parametrize(
    ("log_sd", "plain", "widened"), [(0.13, 0.033, 0.026), (0.67, 0.098, 0.041), (1, 0.156, 0.051)]
)
def test_false_passes_of_skewed_kl(log_sd, plain, widened):
    assert agrees(kl_passes(log_sd, 12, TRIALS, widened=False), plain)
    assert agrees(kl_passes(log_sd, 12, TRIALS, widened=True), widened)


def test_false_passes_of_skewed_top1_are_halved():
    before, now = (top1_passes(1, 8, 256, TRIALS, widened=widened) for widened in (False, True))
    assert now < before / 2


def test_many_replies_to_few_prompts_no_longer_pass_an_arm_that_loops_on_a_quarter():
    assert agrees(rate_passes(0.25, 4, 8, TRIALS, widened=False), 0.75**4)
    assert max(rate_passes(0.25, prompts, 8, TRIALS, widened=True) for prompts in (4, 17, 32)) <= 0.031


def test_widening_moves_only_the_far_end_and_does_not_depend_on_which_arm_is_first():
    rng, open_ends = np.random.default_rng(0), 0
    for _ in range(200):
        a, b = rng.lognormal(0, 1.2, (2, 5))
        plain, sizes = t_interval(list(b - a)), list(a + b)
        forth, back = widened_for_skew(plain, sizes), widened_for_skew(t_interval(list(a - b)), sizes)
        assert forth.bounds == pytest.approx([-back.high, -back.low])
        assert forth.low <= plain.low and plain.high <= forth.high
        assert (forth.low == plain.low) == (plain.estimate > 0)
        open_ends += math.isinf(forth.high - forth.low)
    assert 0 < open_ends < 200
