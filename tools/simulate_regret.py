"""How often the panel of generated text is wrong, in seeded trials through ec's own intervals and looks.

    python tools/simulate_regret.py [TRIALS]

At each token the teacher's two best lie a random gap apart, and an arm adds a normal error to that gap. If the error
turns their order, the gap is the token's regret. Prompts differ in how many near ties they have, and in length.
"""

import sys
from collections import Counter
from functools import cache
from itertools import islice

import numpy as np
from scipy.integrate import trapezoid
from scipy.optimize import brentq
from scipy.stats import norm

from enginecompare.blocks.generated.measures import BLUNDERS, REGRET, UnderCondition, difference
from enginecompare.blocks.generated.plan import FIRST_LOOK, interval_level
from enginecompare.blocks.generated.records import BLUNDER_NATS, Regrets, ReplyScore
from enginecompare.compare.decision import PASSES, outcome_of
from enginecompare.compare.intervals import looks
from enginecompare.protocol.model import Margins

QUANTITIES = {quantity: UnderCondition(quantity).measure(Margins()) for quantity in (REGRET, BLUNDERS)}
_MEAN_GAP, _LOG_SD_OF_PROMPTS, _MOST_TOKENS = 2.0, 0.5, 128


def _ties(normal: np.ndarray) -> np.ndarray:
    return np.exp(_LOG_SD_OF_PROMPTS * normal - _LOG_SD_OF_PROMPTS**2 / 2)


@cache
def _error_for(regret: float) -> float:
    """The standard deviation of errors that gives this mean regret, by integration over prompts and gaps."""
    density = _ties(norm.ppf(np.arange(0.5, 400) / 400))[:, None] / _MEAN_GAP

    def mean_regret(error: float) -> float:
        gaps = np.linspace(0, 8 * error, 2000)
        return trapezoid(gaps * norm.sf(gaps / error) * density * np.exp(-density * gaps), gaps).mean()

    return brentq(lambda error: mean_regret(error) - regret, 1e-3, 10)


def _replies(rng: np.random.Generator, regret: float, ties: np.ndarray) -> dict[int, ReplyScore]:
    gaps = rng.exponential(_MEAN_GAP / ties[:, None], (len(ties), _MOST_TOKENS))
    regrets, scores = gaps * (rng.normal(0, _error_for(regret), gaps.shape) > gaps), {}
    for prompt, length in enumerate(rng.integers(_MOST_TOKENS // 4, _MOST_TOKENS + 1, len(ties))):
        own = regrets[prompt, :length]
        large = own[own > BLUNDER_NATS]
        sums = Regrets(tokens=length, regret=own.sum(), blunders=len(large), blunder_regret=large.sum())
        scores[prompt] = ReplyScore(arm="", key="", fingerprint="", known=sums)
    return scores


def shares(baseline: float, candidate: float, prompts: int, trials: int, *, stops_early: bool) -> dict[str, float]:
    """Of each result of the gate, and of trials in which regret or blunders get the verdict `differs`."""
    rng, found = np.random.default_rng(1), Counter[str]()
    for _ in range(trials):
        ties = _ties(rng.normal(size=prompts))
        first, second = (_replies(rng, regret, ties) for regret in (baseline, candidate))
        for size in looks(prompts, FIRST_LOOK) if stops_early else [prompts]:
            level, taken = interval_level(size, prompts if stops_early else None), dict(islice(second.items(), size))
            gaps = [(measure, difference(quantity, first, taken, level)) for quantity, measure in QUANTITIES.items()]
            if "undecided" not in (outcomes := [outcome_of(*one) for one in gaps]):
                break
        found["regression"] += "worse" in outcomes
        found["pass"] += all(outcome in PASSES for outcome in outcomes)
        found["differs"] += any(gap and gap.is_claimable and gap.is_told_from_zero for _, gap in gaps)
    return {name: found[name] / trials for name in ("differs", "pass", "regression")}


def main(trials: int = 2000) -> None:
    print("| Regret of baseline, candidate | Prompts | Called different | Passes | Fails |\n|---|---|--:|--:|--:|")
    for pair in ((0.004, 0.004), (0.05, 0.05), (0.2, 0.2), (0.004, 0.009), (0.004, 0.02)):
        for prompts, stops_early in ((16, False), (64, False), (64, True)):
            cells = " | ".join(
                f"{share:.1%}" for share in shares(*pair, prompts, trials, stops_early=stops_early).values()
            )
            print(f"| {pair[0]}, {pair[1]} | {'up to ' * stops_early}{prompts} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
