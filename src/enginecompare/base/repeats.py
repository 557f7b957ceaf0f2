"""Repetition in a sequence of ids, in time near linear in its length."""

from collections.abc import Iterable
from itertools import takewhile

import numpy as np

from enginecompare.base.windows import Array


def _ranks(values: Array) -> Array:
    return np.asarray(np.unique(values, return_inverse=True)[1], np.int64)


def _joined(names: Array, shift: int) -> Array:
    """From names of runs of one length, those of runs that are `shift` longer."""
    return _ranks(names[:-shift] * (len(names) + 1) + names[shift:])


def run_names(ids: Array, length: int) -> Array:
    """A number for each run of `length` ids, equal exactly where the runs are: no hash, so no collision."""
    if len(ids) < length:
        return np.empty(0, np.int64)
    names, size = _ranks(ids), 1
    while size < length:
        shift = min(size, length - size)
        names, size = _joined(names, shift), size + shift
    return names


def times_seen_before(names: Array) -> Array:
    order = np.argsort(names, kind="stable")
    starts = np.searchsorted(names[order], names[order])
    counts = np.empty(len(names), np.int64)
    counts[order] = np.arange(len(names)) - starts
    return counts


def longest_repeat(ids: Array) -> tuple[int, int, int]:
    """The length of the longest run that occurs twice, overlap allowed, and its first two starts."""

    def has_repeat(names: Array) -> bool:
        return len(names) > 1 and names.max() + 1 < len(names)

    names, size = _ranks(ids), 1
    if not has_repeat(names):
        return 0, 0, 0
    while size < len(names) and has_repeat(longer := _joined(names, size)):
        names, size = longer, 2 * size
    shift = size // 2
    while shift:
        if shift < len(names) and has_repeat(longer := _joined(names, shift)):
            names, size = longer, size + shift
        shift //= 2
    second = int(np.flatnonzero(times_seen_before(names))[0])
    return size, int((names == names[second]).argmax()), second


def periodic_ending(ids: Array, min_length: int, min_copies: float) -> tuple[int, int] | None:
    """The longest ending that repeats with some period at least so many times: its length, and its shortest period."""
    backwards = ids[::-1].tolist()
    border, best = [0] * len(backwards), None
    matched = 0
    for index in range(1, len(backwards)):  # the failure function of Knuth, Morris and Pratt
        while matched and backwards[index] != backwards[matched]:
            matched = border[matched - 1]
        matched += backwards[index] == backwards[matched]
        border[index] = matched
        length, period = index + 1, index + 1 - matched
        if length >= min_length and length >= min_copies * period:
            best = length, period
    return best


def window_means(flags: Array, window: int) -> Array:
    totals = np.concatenate([[0], np.cumsum(flags)])
    return np.asarray((totals[window:] - totals[:-window]) / window)


def shared_length(first: Iterable[object], second: Iterable[object]) -> int:
    """How far two sequences begin alike."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
