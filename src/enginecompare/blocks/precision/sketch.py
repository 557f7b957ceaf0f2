"""A sketch of the teacher's rows, and an arm's KL over the full vocabulary from it.

A row keeps its likeliest tokens, the head, and as many draws from its tail in proportion to p. With d = log q - log p,
KL is the sum of p (e^d - 1 - d), of which no term is negative. The head's terms are exact, and so is that of the tail
as one cell. The draws give what lies within the tail.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import expecting_layout
from enginecompare.base.tensors import widen
from enginecompare.base.text import read_bytes
from enginecompare.base.windows import Array, Window
from enginecompare.blocks.precision import row_metrics
from enginecompare.blocks.precision.records import MAX_COLUMN_FILE_BYTES
from enginecompare.blocks.precision.row_files import fault
from enginecompare.blocks.precision.row_writer import MIN_VOCAB_FOR_CONSTANT, write_tensors
from enginecompare.compare.bootstrap import Columns, splitmix64
from enginecompare.engines.failures import Broken
from enginecompare.layouts.row_sources import RowFile, RowSource
from enginecompare.protocol.panels import TEACHER
from enginecompare.sources.sketch_files import tensors_in

TOP = 64
# The draws miss a rare token that only the arm favours. That shows as a part of its tail which they cannot account for,
# and counts once it is so many standard errors, in a row or over the window.
_UNSEEN_ERRORS = 4
# A tail below this holds nothing but the kernel's least weights.
_LOG_OF_NOTHING = -70.0


@dataclass(frozen=True)
class Sketch:
    """Of one window, by row. Log-probs are rounded to float32 on both sides, so that equal rows give exactly zero."""

    ids: Array
    """The head, falling, and then the draws."""
    logprobs: Array
    log_tail: Array
    neighbours: Array
    """The log-probs of the token that a row predicts, and of those before and after it."""
    entropy: Array
    argmax: Array

    @property
    def top(self) -> int:
        return int(self.ids.shape[1]) // 2

    def side(self, window: Window, vocab: int) -> Columns:
        constant = (np.abs(self.entropy - math.log(vocab)) < 1e-9) & (vocab >= MIN_VOCAB_FOR_CONSTANT)
        logprobs = self.neighbours.astype(np.float64)
        return row_metrics.side_columns(
            row_metrics.neighbour_tokens(window), logprobs, self.argmax, self.entropy, constant
        )


def reduced(window: Window, blocks: Iterable[Array], vocab: int, ids: Array | None = None, top: int = TOP) -> Sketch:
    """A teacher's sketch, or with its `ids` what an arm says of those."""
    from enginecompare.blocks.precision.sketch_kernel import reduce_rows  # numba is slow to load

    count, top = len(window.rows), min(top, vocab) if ids is None else ids.shape[1] // 2
    offsets = splitmix64(int(window.sha256[:16], 16), 0, count) / 2.0**64 if ids is None else np.empty(0)
    wanted = np.zeros((count, 2 * top), np.int64) if ids is None else ids
    wanted = np.column_stack([wanted, row_metrics.neighbour_tokens(window)])
    picked, sums, start = np.empty(wanted.shape), np.empty((count, 4)), 0
    for block in blocks:
        rows, span = np.ascontiguousarray(widen(block), np.float32).view(), slice(start, start := start + len(block))
        rows.flags.writeable = False  # or the kernel would be compiled once for each
        reduce_rows(rows, vocab, top, offsets[span], wanted[span], picked[span], sums[span])
    argmax, peak, tail, moment = sums.T
    with np.errstate(invalid="ignore"):
        shifted = picked - peak[:, None]
        weights = np.exp(head := shifted[:, :top])
        total = weights.sum(axis=1) + tail
        entropy = np.log(total) - (np.where(weights == 0, 0, weights * head).sum(axis=1) + moment) / total
    if not (is_sound := np.isfinite(entropy)).all():
        raise Broken.at(window, int(is_sound.argmin()))
    logprobs, log_tail = (shifted - np.log(total)[:, None]).astype(np.float32), np.log(tail / total).astype(np.float32)
    sketch = Sketch(wanted[:, :-3], logprobs[:, :-3], log_tail, logprobs[:, -3:], entropy, argmax.astype(np.int32))
    if (constant := sketch.side(window, vocab)["constant"]).any():
        raise Broken.at(window, int(constant.argmax()), "is constant: the engine did not fill it")
    return sketch


def _terms(logp: Array, logq: Array) -> Array:
    """p (e^d - 1 - d), also where either side rules a token out."""
    logp, logq = logp.astype(np.float64), logq.astype(np.float64)
    p, d = np.exp(logp), logq - logp
    return np.where(p == 0, np.exp(logq), np.where(d == -np.inf, np.inf, np.exp(logq) - p - p * d).clip(0))


def sketch_kl(teacher: Sketch, arm: Sketch) -> Array:
    top, has_tail = teacher.top, teacher.log_tail > _LOG_OF_NOTHING
    with np.errstate(invalid="ignore", over="ignore"):
        cells = (np.column_stack([one.logprobs[:, :top], one.log_tail]) for one in (teacher, arm))
        exact = _terms(*cells).sum(axis=1)
        p, q = (one.logprobs[:, top:].astype(np.float64) - one.log_tail[:, None] for one in (teacher, arm))
        d = np.where(has_tail[:, None] & np.isfinite(p), q - p, 0.0)
        tail, excess = np.exp(teacher.log_tail.astype(np.float64)), np.expm1(d)
        within = tail * (excess - d).mean(axis=1)
    unseen, error = -tail * excess.mean(axis=1), tail * excess.std(axis=1) / math.sqrt(top)
    is_clear = unseen > _UNSEEN_ERRORS * error
    rest, errors = unseen[~is_clear].sum(), np.where(is_clear, 0, error)
    is_clear_over_all = rest > _UNSEEN_ERRORS * math.sqrt(np.square(errors).sum())
    spread = errors * rest / errors.sum() if is_clear_over_all else 0
    return np.asarray(exact + within + np.where(is_clear, unseen, spread))


def score_against(teacher: Sketch, window: Window, blocks: Iterable[Array], vocab: int) -> Columns:
    """The columns of a teacher panel."""
    arm = reduced(window, blocks, vocab, teacher.ids)
    rank = teacher.ids[:, : min(3, teacher.top)] == arm.argmax[:, None]
    agreement = {
        "kl": sketch_kl(teacher, arm),
        "top1": rank[:, 0],
        "top3": rank.any(axis=1),
        "confident": teacher.logprobs[:, 0] >= np.float32(math.log(0.5)),
        "ref_tie": (teacher.logprobs[:, 0] == teacher.logprobs[:, 1]) & (teacher.top > 1),
    }
    return agreement | arm.side(window, vocab) | row_metrics.prefixed("ref_", teacher.side(window, vocab))


def write_sketch(path: Path, window: Window, sketch: Sketch) -> RowFile:
    tensors = {
        "entropy": ("F64", sketch.entropy),
        "tokens": ("U32", window.tokens),
        "rows": ("U32", window.rows),
        "ids": ("U32", sketch.ids),
        "logprobs": ("F32", sketch.logprobs),
        "log_tail": ("F32", sketch.log_tail),
        "neighbours": ("F32", sketch.neighbours),
    }
    sha256, size = write_tensors(path, tensors, {})
    return RowFile(sha256=sha256, bytes=size, dtype="F32", width=sketch.ids.shape[1])


def read_sketch(path: Path, window: Window, vocab: int) -> tuple[Sketch, RowSource]:
    """It may be a stranger's, and its ids are used as places in memory."""
    data, count = read_bytes(path, MAX_COLUMN_FILE_BYTES), len(window.rows)
    tensors = tensors_in(data, path)
    with expecting_layout(path, "a sketch"), np.errstate(all="ignore"):
        ids, names = tensors["ids"].astype(np.int64), ("logprobs", "log_tail", "neighbours", "entropy")
        logprobs, log_tail, neighbours, entropy = (tensors[name] for name in names)
        top = ids.shape[1] // 2
        shapes = [one.shape for one in (ids, logprobs, log_tail, neighbours, entropy)]
        if not top or shapes != [(count, 2 * top), (count, 2 * top), (count,), (count, 3), (count,)]:
            raise ValueError(f"its tensors do not fit {count} rows")
        if not (np.array_equal(tensors["tokens"], window.tokens) and np.array_equal(tensors["rows"], window.rows)):
            raise ValueError("it was made from other tokens than planned")
        head = logprobs[:, :top].astype(np.float64)
        faults = {
            "an id lies outside the vocabulary": ((ids < 0) | (ids >= vocab)).any(axis=1),
            "an id is in its head twice": (np.diff(np.sort(ids[:, :top]), axis=1) == 0).any(axis=1),
            "it holds what is no log-prob": ~(np.column_stack([logprobs, neighbours, -entropy]) <= 1e-6).all(axis=1),
            "its probabilities do not add up to 1": ~(abs(np.exp(head).sum(axis=1) + np.exp(log_tail) - 1) < 1e-4),
            "its log-probs do not fall": (np.diff(head, axis=1) > 0).any(axis=1),
        }
    for problem, where in faults.items():
        if where.any():
            raise fault(TEACHER, window, f"in its sketch, {problem}.", int(where.argmax()))
    source = RowSource(sha256=sha256_bytes(data), layout="sketch", token_meta_checked=True)
    return Sketch(ids, logprobs, log_tail, neighbours, entropy, ids[:, 0]), source
