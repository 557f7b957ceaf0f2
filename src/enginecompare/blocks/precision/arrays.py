"""Scoring logits that are already in memory."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from enginecompare.base.errors import InputError
from enginecompare.base.windows import Array, Window
from enginecompare.blocks.precision.row_files import block_spans
from enginecompare.blocks.precision.teacher_panel import score_blocks
from enginecompare.protocol.panels import TEACHER


@dataclass(frozen=True, kw_only=True)
class RowScores:
    """One value for each row, in nats where it has a unit."""

    kl: NDArray[np.float64]
    """KL(teacher || engine); infinite where the engine rules out a token that the teacher allows."""
    top1: NDArray[np.bool_]
    """Whether both find the same token likeliest; ties go to the lower id."""
    entropy: NDArray[np.float64]
    teacher_entropy: NDArray[np.float64]
    nll: NDArray[np.float64] | None
    """Of the next tokens, where they were given."""
    teacher_nll: NDArray[np.float64] | None


def _rows(name: str, values: ArrayLike, vocab: int | None) -> Array:
    rows = np.atleast_2d(values)
    if rows.ndim != 2 or rows.dtype.kind not in "fi" or 0 in rows.shape:
        raise InputError(f"`{name}` must be numbers shaped [rows, vocabulary], not {rows.dtype} {list(rows.shape)}.")
    if vocab is not None and not 0 < vocab <= rows.shape[1]:
        raise InputError(f"`{name}` has {rows.shape[1]} columns, but the vocabulary has {vocab}.")
    return rows[:, :vocab]


def score_logits(
    teacher: ArrayLike, engine: ArrayLike, *, next_tokens: ArrayLike | None = None, vocab: int | None = None
) -> RowScores:
    """Score an engine's logits or log-probs against a teacher's, in float64, with the kernel of `ec score`.

    Both are shaped [rows, vocabulary]. Columns beyond `vocab` are padding, and are cut first. NaN, +inf or a row of
    only -inf raises InputError.
    """
    sides = _rows("teacher", teacher, vocab), _rows("engine", engine, vocab)
    if sides[0].shape != sides[1].shape:
        raise InputError(
            f"`teacher` is {list(sides[0].shape)} and `engine` {list(sides[1].shape)}. For padding, give `vocab`."
        )
    count, width = sides[0].shape
    following = np.zeros(count, np.int64) if next_tokens is None else np.atleast_1d(next_tokens)
    if following.shape != (count,):
        raise InputError(f"`next_tokens` must hold one id for each of the {count} rows.")
    window = Window("given", np.concatenate([following[:1], following]), np.arange(count))
    window.require_vocabulary(width)
    dtype = np.result_type(*sides, np.float32)
    blocks = (
        (span, np.stack([side[span] for side in sides], dtype=dtype))
        for span in block_spans(count, 2 * width * dtype.itemsize)
    )
    [columns] = score_blocks([TEACHER, "engine"], window, width, blocks)
    nll, teacher_nll = (None if next_tokens is None else columns[name] for name in ("nll", "ref_nll"))
    return RowScores(
        kl=columns["kl"],
        top1=columns["top1"],
        entropy=columns["entropy"],
        teacher_entropy=columns["ref_entropy"],
        nll=nll,
        teacher_nll=teacher_nll,
    )
