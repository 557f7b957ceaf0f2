"""`ec selfcheck`: the blocks' known answers, and the study's of everything that is seeded or serialised."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.known_answer import KnownAnswer
from enginecompare.base.windows import Window
from enginecompare.blocks.registry import BUILT_IN_BLOCKS
from enginecompare.compare.bootstrap import NUMPY_BOOTSTRAP, SPLITMIX_BOOTSTRAP, estimate, index_rows, splitmix64
from enginecompare.layouts.plans import plan_bytes
from enginecompare.prompts.nonces import Nonces
from enginecompare.protocol.panels import BootstrapSettings

_Q2_DOCUMENT_MEANS = (
    0.0007833594491125639, 0.00015022241848894335, 0.007838747512872576,
    -0.0016262303271693905, -0.0032101000286344217, -0.0007188571771778266,
)  # fmt: skip
_STUDY_NONCES = "205 178 160 450 151 195 187 125"


def _start_and_sum(settings: BootstrapSettings, clusters: int) -> list[object]:
    matrix = np.concatenate(list(index_rows(settings.rng, settings.seed, clusters, settings.iters)))
    return [matrix[0, :10].tolist(), int(matrix.sum())]


def _q2_interval() -> list[float | None]:
    mean = estimate(np.array(_Q2_DOCUMENT_MEANS) * 12288, np.full(6, 12288), NUMPY_BOOTSTRAP)
    return [mean.value, mean.quantile(0.025), mean.quantile(0.975)] if mean else []


def _plan_hash() -> str:
    return sha256_bytes(plan_bytes(154880, [Window("w0", np.array([5, 0, 154879]), np.array([0, 1]))]))


def _order(groups: str) -> object:
    return np.argsort(groups.split(), kind="stable").tolist()


def _nonce_order() -> object:
    """The study's 177 groups come from its tokenizer. They ascend, so any other 177 are drawn in the same order."""
    nonces = Nonces("{nonce}", [f"{number:03d}" for number in range(177)], " ")
    return _order(" ".join(nonces.nonce("V1-r1:1793064953235561649", seed) for seed in (739000000, "cached-cell")))


def _shuffled(items: range, seed: int) -> list[int]:
    order = list(items)
    random.Random(seed).shuffle(order)
    return order


CHECKS = (
    KnownAnswer(
        "PCG64 bootstrap, 25 clusters",
        lambda: _start_and_sum(NUMPY_BOOTSTRAP, 25),
        [[5, 8, 13, 19, 21, 12, 18, 2, 24, 0], 6002289],
    ),
    KnownAnswer("PCG64 bootstrap, 6 clusters", lambda: _start_and_sum(NUMPY_BOOTSTRAP, 6)[0], [1, 2, 3, 4, 5, 3]),
    KnownAnswer("SplitMix64, first output", lambda: int(splitmix64(0, 0, 1)[0]), 0xE220A8397B1DCDAF),
    KnownAnswer(
        "SplitMix64 bootstrap, 53 clusters",
        lambda: _start_and_sum(SPLITMIX_BOOTSTRAP, 53),
        [[22, 49, 45, 4, 44, 18, 10, 16, 44, 7], 6885499],
    ),
    KnownAnswer(
        "a published interval",
        _q2_interval,
        [0.0005361903079145439, -0.0017525885982765264, 0.0036984095080702353],
        1e-14,
    ),
    KnownAnswer("hash of a plan", _plan_hash, "699e97d39afec25e2c5e94e3762af136ef5f1b8af60a788ebbfe301aa8b51f51"),
    KnownAnswer("order of the groups in two nonces", _nonce_order, _order(_STUDY_NONCES)),
    KnownAnswer("shuffle of code tasks", lambda: _shuffled(range(164), 261003)[:2], [129, 49]),
    KnownAnswer("shuffle of prose tasks", lambda: _shuffled(range(30, 56), 261002)[:4], [47, 46, 31, 55]),
)


@dataclass(frozen=True)
class Checked:
    group: str
    name: str
    ok: bool
    failure: str | None


def run_checks() -> Iterator[Checked]:
    groups: dict[str, Iterable[KnownAnswer]] = {"generators": CHECKS}
    for block in BUILT_IN_BLOCKS:
        groups |= block.known_answers()
    for group, checks in groups.items():
        for check in checks:
            failure = check.failure()
            yield Checked(group, check.name, failure is None, failure)
