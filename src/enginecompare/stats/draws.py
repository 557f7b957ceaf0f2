"""The two streams of cluster indexes that the study's intervals rest on."""

from collections.abc import Callable, Iterator

import numpy as np

from enginecompare.base.windows import Array

_CHUNK = 1 << 18
_GOLDEN = 0x9E3779B97F4A7C15


def splitmix64(seed: int, start: int, count: int) -> Array:
    """Outputs `start` to `start + count - 1` of SplitMix64."""
    z = np.uint64(seed % 2**64) + np.arange(start + 1, start + count + 1, dtype=np.uint64) * np.uint64(_GOLDEN)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(z ^ (z >> np.uint64(31)))


def _splitmix_indexes(seed: int, bound: int) -> Iterator[Array]:
    start = 0
    while True:
        outputs = splitmix64(seed, start, _CHUNK)
        start += _CHUNK
        yield outputs[outputs >= np.uint64((2**64 - bound) % bound)] % np.uint64(bound)


def _pcg_indexes(seed: int, bound: int) -> Iterator[Array]:
    # What Generator.integers gives today (Lemire's method), from raw output: only that is promised to stay.
    generator = np.random.PCG64(seed)
    while True:
        halves = np.asarray(generator.random_raw(_CHUNK // 2)).astype("<u8").view("<u4")
        scaled = halves.astype(np.uint64) * np.uint64(bound)
        yield scaled[(scaled & np.uint64(2**32 - 1)) >= (2**32 - bound) % bound] >> np.uint64(32)


_STREAMS: dict[str, Callable[[int, int], Iterator[Array]]] = {"numpy": _pcg_indexes, "splitmix": _splitmix_indexes}


def index_rows(rng: str, seed: int, clusters: int, iters: int) -> Iterator[Array]:
    """The [iters, clusters] matrix of indexes, some whole rows at a time."""
    pending = np.empty(0, np.int64)
    for drawn in _STREAMS[rng](seed, clusters):
        pending = np.concatenate([pending, drawn.astype(np.int64)])
        rows = min(iters, len(pending) // clusters)
        yield pending[: rows * clusters].reshape(rows, clusters)
        pending = pending[rows * clusters :]
        iters -= rows
        if iters == 0:
            return
