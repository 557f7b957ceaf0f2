"""A row's share of a sketch, in two passes over its values: its peak, and the sum over its tail.

The likeliest tokens are summed apart, in float64. So float32 is enough for the rest, which makes this several times
quicker than the exact kernel. Id i is summed in lane i % LANES, so the order of a sum is the same on every processor.
"""

import math

import numpy as np

from enginecompare.base.windows import Array
from enginecompare.blocks.precision.kernel import fused

LANES = 512
# The least weight, 1.6e-38, is still a normal number. A token of the head is given it too, and so adds nothing.
_FLOOR = np.float32(-87)
_LOG2_E = np.float32(1 / math.log(2))
_ROUNDER = np.float32(1.5 * 2**23)
_ONE = np.float32(1)
# Chebyshev fit of (2^f - 1) / f on [-1/2, 1/2], highest power first. The error is 2e-7 at most.
_EXP2 = tuple(map(np.float32, (0.00133813025, 0.00966636852, 0.0555038101, 0.24022349, 0.693147181)))


@fused
def _exp(x: np.float32) -> np.float32:
    """For _FLOOR <= x <= 0."""
    rounded = x * _LOG2_E + _ROUNDER  # the nearest integer now fills the low bits
    fraction = x * _LOG2_E - (rounded - _ROUNDER)
    series = _EXP2[0]
    for coefficient in _EXP2[1:]:
        series = series * fraction + coefficient
    bits = np.float32(series * fraction + _ONE).view(np.int32) + (np.float32(rounded).view(np.int32) << 23)
    return np.float32(np.int32(bits).view(np.float32))


@fused
def _load(row: Array, vocab: int, tiles: Array, peaks: Array) -> None:
    """Copy a row, and find each lane's largest value."""
    peaks[:] = -np.inf
    tiles[-1] = -np.inf
    for number in range(len(tiles)):
        values, tile = row[number * LANES : min(vocab, (number + 1) * LANES)], tiles[number]
        for lane in range(values.size):
            tile[lane] = value = values[lane]
            peaks[lane] = np.fmax(peaks[lane], value)  # max() becomes a masked store, which AMD's cores are slow at


@fused
def _insert(value: float, token: int, values: Array, tokens: Array) -> None:
    """Into a list that falls, with ties to the lower id. Its last entry drops out."""
    place = values.size
    while place and (value > values[place - 1] or (value == values[place - 1] and token < tokens[place - 1])):
        place -= 1
        if place + 1 < values.size:
            values[place + 1], tokens[place + 1] = values[place], tokens[place]
    if place < values.size:
        values[place], tokens[place] = value, token


@fused
def _likeliest(tiles: Array, peaks: Array, vocab: int, tokens: Array) -> None:
    """As many lanes have a peak as high as the last of them, so only those lanes are searched."""
    values = np.full(tokens.size, -np.inf, np.float32)
    tokens[:] = vocab
    for lane in range(LANES):
        if peaks[lane] > values[-1]:
            _insert(peaks[lane], lane, values, tokens)
    least = values[-1]
    values[:], tokens[:] = -np.inf, vocab
    for lane in range(LANES):
        for number in range(len(tiles) if peaks[lane] >= least else 0):
            if tiles[number, lane] >= least:
                _insert(tiles[number, lane], number * LANES + lane, values, tokens)
    for place in range(tokens.size):
        tokens[place] = min(tokens[place], vocab - 1)  # only a row with NaN leaves a place empty


@fused
def _weigh(tiles: Array, peak: np.float32, totals: Array, moments: Array) -> None:
    """Each value becomes its weight w = exp(d), with d = value - peak. A lane sums w, and w d."""
    totals[:], moments[:] = 0, 0
    for number in range(len(tiles)):
        tile = tiles[number]
        for lane in range(LANES):
            d = tile[lane] - peak
            d = _FLOOR if d < _FLOOR else d  # unlike max(), this lets NaN through
            tile[lane] = weight = _exp(d)
            totals[lane] += weight
            moments[lane] += weight * d


@fused
def _draw(tiles: Array, totals: Array, total: float, offset: float, vocab: int, tokens: Array) -> None:
    """One token from each of so many equal shares of the weight."""
    lane, passed = 0, 0.0
    for place in range(tokens.size):
        target = (place + offset) / tokens.size * total
        while lane < LANES - 1 and passed + totals[lane] < target:
            passed += totals[lane]
            lane += 1
        number, reached = 0, passed + tiles[0, lane]
        while reached < target and (number + 1) * LANES + lane < vocab:
            number += 1
            reached += tiles[number, lane]
        tokens[place] = min(number * LANES + lane, vocab - 1)


@fused
def reduce_rows(rows: Array, vocab: int, top: int, offsets: Array, ids: Array, picked: Array, sums: Array) -> None:
    """`picked` gets each row's values at its `ids`, of which the first `top` are the head.

    `sums` gets its first choice, its peak, and the tail's sums of w and w d. With an offset from 0 to 1 for each row,
    the head is first chosen, and as many ids after it are drawn from the tail.
    """
    tiles = np.empty((-(-vocab // LANES), LANES), np.float32)
    peaks, totals, moments = np.empty(LANES, np.float32), np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    best = np.empty(1, np.int64)
    for index in range(len(rows)):
        row, own = rows[index], ids[index]
        _load(row, vocab, tiles, peaks)
        chosen = own[:top] if offsets.size else best
        _likeliest(tiles, peaks, vocab, chosen)
        peak, total, moment = row[chosen[0]], 0.0, 0.0
        for token in own[:top]:
            tiles[token // LANES, token % LANES] = -np.inf
        _weigh(tiles, peak, totals, moments)
        for lane in range(LANES):
            total += totals[lane]
            moment += moments[lane]
        if offsets.size:
            _draw(tiles, totals, total, offsets[index], vocab, own[top : 2 * top])
        for column in range(own.size):
            picked[index, column] = row[own[column]]
        sums[index, 0], sums[index, 1], sums[index, 2], sums[index, 3] = chosen[0], peak, total, moment
