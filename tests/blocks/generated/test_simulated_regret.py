"""The panel's error rates, by seeded simulation."""

import pytest
from simulate_regret import shares


@pytest.mark.parametrize("regret, prompts, stops_early", [(0.004, 16, False), (0.05, 32, False), (0.2, 32, True)])
@pytest.mark.thorough
def test_equal_arms_are_seldom_called_different(regret, prompts, stops_early):
    found = shares(regret, regret, prompts, 500, stops_early=stops_early)
    assert found["differs"] <= 0.05 and found["regression"] <= 0.02


@pytest.mark.thorough
def test_equal_arms_pass_and_one_at_the_margin_seldom_does():
    assert shares(0.004, 0.004, 64, 50, stops_early=True)["pass"] > 0.9
    assert shares(0.004, 0.009, 32, 200, stops_early=True)["pass"] <= 0.025
    assert shares(0.004, 0.03, 64, 50, stops_early=True)["regression"] > 0.9
