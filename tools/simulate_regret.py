"""How often the panel of generated text is wrong, in seeded trials through ec's own intervals and looks.

    python tools/simulate_regret.py [TRIALS]

At each token the teacher's two best lie a random gap apart, and an arm adds a normal error to that gap. If the error
turns their order, the gap is the token's regret. Prompts differ in how many near ties they have, and in length.
"""

import sys
from collections import Counter

import numpy as np

from enginecompare.blocks.generated.differences import REGRET, difference
from enginecompare.blocks.generated.measures import Contrast
from enginecompare.blocks.generated.plan import FIRST_LOOK
from enginecompare.blocks.generated.records import Regrets, ReplyScore
from enginecompare.protocol.model import Margins
from enginecompare.stats.gate import status_of
from enginecompare.stats.looks import level_at, looks
from enginecompare.stats.verdicts import result_of

MEASURE = Contrast(REGRET).measure(Margins())
_MEAN_GAP, _LOG_SD_OF_PROMPTS, _MOST_TOKENS = 2.0, 0.5, 128


def _replies(rng: np.random.Generator, regret: float, ties: np.ndarray, lengths: np.ndarray) -> dict[int, ReplyScore]:
    # With gaps of density f near zero and errors of variance s^2, the mean regret is f s^2 / 4.
    gaps = rng.exponential(_MEAN_GAP / ties[:, None], (len(ties), _MOST_TOKENS))
    is_turned = rng.normal(0, np.sqrt(4 * regret * _MEAN_GAP), gaps.shape) > gaps
    totals = (gaps * is_turned * (np.arange(_MOST_TOKENS) < lengths[:, None])).sum(axis=1)
    sums = (
        Regrets(tokens=length, regret=total, blunders=0, blunder_regret=0)
        for length, total in zip(lengths, totals, strict=True)
    )
    return {prompt: ReplyScore(arm="", key="", fingerprint="", known=one) for prompt, one in enumerate(sums)}


def shares(baseline: float, candidate: float, prompts: int, trials: int, *, stops_early: bool) -> Counter[str]:
    """Of each status of the gate, and of the verdict `differs`."""
    rng, found = np.random.default_rng(1), Counter[str]()
    for _ in range(trials):
        ties = rng.lognormal(-(_LOG_SD_OF_PROMPTS**2) / 2, _LOG_SD_OF_PROMPTS, prompts)
        first, second = (
            _replies(rng, regret, ties, rng.integers(_MOST_TOKENS // 4, _MOST_TOKENS + 1, prompts))
            for regret in (baseline, candidate)
        )
        for size in looks(prompts, FIRST_LOOK) if stops_early else [prompts]:
            level = level_at(size, prompts, first=FIRST_LOOK) if stops_early else 0.95
            gap = difference(REGRET, first, {prompt: second[prompt] for prompt in range(size)}, level)
            if (status := status_of(MEASURE, gap)) != "inconclusive":
                break
        found.update([status, *["differs"] * (result_of(MEASURE, gap, True) == "differs")])
    return Counter({name: count / trials for name, count in found.items()})


def main(trials: int = 4000) -> None:
    print("| Regret of baseline, candidate | Prompts | Called different | Passes | Fails |\n|---|---|--:|--:|--:|")
    for pair in ((0.0001, 0.0001), (0.004, 0.004), (0.05, 0.05), (0.2, 0.2), (0.004, 0.0096), (0.004, 0.02)):
        for prompts, stops_early in ((16, False), (64, False), (64, True)):
            found = shares(*pair, prompts, trials, stops_early=stops_early)
            cells = " | ".join(f"{found[name]:.1%}" for name in ("differs", "pass", "regression"))
            print(f"| {pair[0]}, {pair[1]} | {'up to ' * stops_early}{prompts} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
