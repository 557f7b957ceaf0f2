"""Rows of which an engine gives only the largest log-probs."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.tensors import widen
from enginecompare.base.windows import Array, Window


@dataclass(frozen=True)
class TopRows:
    """For each scored row: the k likeliest ids with their log-probs, and the log-prob of the actual next token."""

    ids: Array
    """[rows, k], most likely first; ties go to the lower id."""
    logprobs: Array
    next_token_logprob: Array


def top_entries(row: Array, top_k: int) -> Array:
    """The ids of a row's largest values, falling, with ties to the lower id."""
    candidates = np.flatnonzero(row >= np.partition(row, -top_k)[-top_k])
    return np.asarray(candidates[np.argsort(-row[candidates], kind="stable")[:top_k]])


def log_softmax_rows(blocks: Iterable[Array], window: Window, vocab: int) -> Iterable[Array]:
    """Each row of a window as float64 log-probs, with any padding cut first."""
    count = 0
    for block in blocks:
        for stored in widen(block):
            if count == len(window.rows) or len(stored) < vocab:
                raise InputError(
                    f"Window {window.id}: more rows than planned, or {len(stored)} columns for {vocab} ids."
                )
            row = stored[:vocab].astype(np.float64)
            if not np.isfinite(peak := row.max()):
                raise InputError(f"Window {window.id}, row {window.rows[count]} holds NaN, +inf or nothing but -inf.")
            row -= peak
            count += 1
            yield row - np.log(np.exp(row).sum())
    if count != len(window.rows):
        raise InputError(f"Window {window.id} has {count} rows where {len(window.rows)} are planned.")


def cut_to_top(blocks: Iterable[Array], window: Window, top_k: int, vocab: int) -> TopRows:
    ids, logprobs, actual = [], [], []
    for row, token in zip(log_softmax_rows(blocks, window, vocab), window.next_tokens, strict=True):
        ids.append(top_entries(row, min(top_k, vocab)))
        logprobs.append(row[ids[-1]])
        actual.append(row[token])
    return TopRows(np.array(ids), np.array(logprobs), np.array(actual))
