"""What the three kinds of panel work out alike for each row."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from enginecompare.base.windows import Array, Window
from enginecompare.blocks.precision.row_files import fault, require_finite
from enginecompare.blocks.precision.row_writer import MIN_VOCAB_FOR_CONSTANT
from enginecompare.compare.bootstrap import Columns
from enginecompare.engines.adapter import TopRows

if TYPE_CHECKING:  # numba is slow to load
    from enginecompare.blocks.precision.kernel import RowSums

KL_ROUNDING = 1e-10
# An engine's float32 log-probs cannot tell a smaller remainder from none.
REST_FLOOR = 1e-7


def neighbour_tokens(window: Window) -> Array:
    """For each row: the token before the one it predicts, that one, and the one after, or -1 past the end."""
    return np.asarray(np.append(window.tokens, -1)[window.rows[:, None] + np.arange(3)])


def non_negative(kl: Array, label: str, window: Window) -> Array:
    """KL with rounding below zero removed. Anything further below is a fault."""
    if (wrong := ~(kl >= -KL_ROUNDING)).any():
        raise fault(label, window, f"KL comes out as {kl[wrong.argmax()]}.", int(wrong.argmax()))
    return np.asarray(np.maximum(kl, 0.0))


def side_columns(neighbours: Array, logprobs: Array, argmax: Array, entropy: Array, constant: Array) -> Columns:
    """One side's own results, from its log-probs of the neighbour tokens."""
    nll = np.where(neighbours < 0, np.nan, 0.0 - logprobs)
    with np.errstate(over="ignore"):
        coarse = nll.astype(np.float32)
    return {
        "nll": nll[:, 1],
        "argmax": argmax.astype(np.int32),
        "agree_text": argmax == neighbours[:, 1],
        "entropy": entropy,
        "constant": constant,
        **{f"align_{name}": coarse[:, offset] for offset, name in enumerate(("before", "here", "after"))},
    }


def full_sides(labels: Sequence[str], window: Window, vocab: int, sums: "RowSums") -> list[Columns]:
    """Each side's own results, from a scan whose first three ids were the neighbour tokens."""
    require_finite(labels, window, sums.peak)
    neighbours = neighbour_tokens(window)
    constant = sums.constant & (vocab >= MIN_VOCAB_FOR_CONSTANT)
    sides = zip(sums.logprobs[..., :3], sums.argmax, sums.entropy, constant, strict=True)
    return [side_columns(neighbours, *side) for side in sides]


def top_side(window: Window, rows: TopRows) -> Columns:
    """Entropy counts the rest as one cell, so it is a lower bound."""
    neighbours = neighbour_tokens(window)
    # For alignment, a token outside the top k counts as the k-th: alike for all three, so none is favoured.
    clipped = np.maximum(look_up(rows.ids, rows.logprobs, neighbours), rows.logprobs[:, -1:])
    cells = np.column_stack([rows.logprobs, log_rest(rows.logprobs)[0]])
    entropy = -weighted_sum(cells, cells)
    columns = side_columns(neighbours, clipped, rows.ids[:, 0], entropy, np.zeros(len(entropy), bool))
    if rows.ids.shape[1] < 10:  # too few to tell the offsets apart
        columns |= {name: np.full(len(entropy), np.nan, np.float32) for name in ("align_before", "align_after")}
    return columns | {"nll": 0.0 - rows.next_token_logprob}


def look_up(held: Array, logprobs: Array, ids: Array) -> Array:
    """The log-probs of ids [rows, n]; -inf for those that are not among the `held` ids."""
    picked = np.empty(ids.shape)
    for column in range(ids.shape[1]):
        picked[:, column] = np.where(held == ids[:, column, None], logprobs, -np.inf).max(axis=1)
    return picked


def weighted_sum(logprobs: Array, values: Array) -> Array:
    """Each row's sum of p x value, added left to right; a cell without probability adds nothing."""
    with np.errstate(invalid="ignore"):
        terms = np.where(logprobs == -np.inf, 0.0, np.where(values == np.inf, np.inf, np.exp(logprobs) * values))
    return np.asarray(terms.cumsum(axis=1)[:, -1])


def cell_kl(first: Array, second: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return weighted_sum(first, first - second)


def log_rest(logprobs: Array) -> tuple[Array, Array]:
    """The log of what the cells leave over, and where that had to be raised to the floor."""
    rest = 1 - np.exp(logprobs).sum(axis=1)
    return np.log(np.maximum(rest, REST_FLOOR)), rest < REST_FLOOR


def with_rest(logprobs: Array, held: Array) -> tuple[Array, Array]:
    """The held cells and one for the rest, as a distribution; and where the rest was floored."""
    cells = np.where(held, logprobs, -np.inf)
    rest, floored = log_rest(cells)
    cells = np.column_stack([cells, rest])
    return cells - np.log(np.exp(cells).sum(axis=1, keepdims=True)), floored


def prefixed(prefix: str, columns: Columns) -> Columns:
    return {prefix + name: values for name, values in columns.items()}
