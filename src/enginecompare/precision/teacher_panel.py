"""Scoring against a teacher's full rows (the study's panel P-A)."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from enginecompare.base.windows import Array, Window
from enginecompare.precision import row_metrics
from enginecompare.precision.columns import Columns, WindowScores, concatenated
from enginecompare.precision.kernel import RowSums, ranks_and_ties, sum_rows
from enginecompare.precision.row_files import RowBlocks, RowRule
from enginecompare.precision.scored_panel import TEACHER
from enginecompare.precision.top_files import read_top_rows

_RULE = RowRule(superset=False)


def _against_teacher(teacher: Columns, confident: Array, tied: Array, arm: Columns, kl: Array, rank: Array) -> Columns:
    agreement = {"kl": kl, "top1": rank == 0, "top3": rank < 3, "confident": confident, "ref_tie": tied}
    return agreement | arm | row_metrics.prefixed("ref_", teacher)


def _is_confident(sums: RowSums) -> Array:
    return np.asarray(sums.total[0] <= 2)  # the largest probability is 1 / Z


def score_block(labels: list[str], window: Window, span: slice, values: Array) -> list[Columns]:
    """Each arm's columns for rows shaped [teacher and arms, rows, vocabulary]."""
    sums = sum_rows(values)
    row_metrics.require_finite(labels, window, span, sums.peak)
    teacher, *arms = row_metrics.full_sides(window, span, values, sums)
    ranks, tied = ranks_and_ties(values[0], sums.argmax[1:], sums.argmax[0])
    confident = _is_confident(sums)
    return [_against_teacher(teacher, confident, tied, *arm) for arm in zip(arms, sums.kl[1:], ranks, strict=True)]


def score_full_rows(
    window: Window, teacher: Path, arms: Mapping[str, Path], vocab: int | None
) -> dict[str, WindowScores]:
    """All arms in one read of the teacher."""
    with RowBlocks([(TEACHER, teacher), *arms.items()], window, _RULE, vocab) as blocks:
        parts = [score_block(blocks.labels, window, span, values) for span, values in blocks]
        sources = blocks.sources()
    scores = {}
    for index, label in enumerate(arms):
        columns = concatenated([part[index] for part in parts])
        columns["kl"] = row_metrics.non_negative(columns["kl"], label, window)
        scores[label] = WindowScores(columns, [sources[TEACHER], sources[label]])
    return scores


def score_top_rows(
    window: Window, teacher: Path, arms: Mapping[str, Path], vocab: int | None, top_k: int
) -> dict[str, WindowScores]:
    """KL over the engine's top ids, the actual next token and one cell for the rest."""
    with RowBlocks([(TEACHER, teacher)], window, _RULE, vocab) as blocks:
        read = {label: read_top_rows(label, path, window, _RULE, top_k, blocks.vocab) for label, path in arms.items()}
        ids = np.stack([np.column_stack([rows.ids, window.next_tokens]) for rows, _ in read.values()], axis=1)
        parts = []
        for span, values in blocks:
            sums = sum_rows(values)
            row_metrics.require_finite(blocks.labels, window, span, sums.peak)
            ranks, tied = ranks_and_ties(values[0], np.ascontiguousarray(ids[span, :, 0].T), sums.argmax[0])
            logprobs = sums.logprobs(values, ids[span].reshape(len(tied), -1))[0].reshape(ids[span].shape)
            shared = {"logprobs": logprobs, "ranks": ranks.T, "tied": tied, "confident": _is_confident(sums)}
            parts.append(row_metrics.full_sides(window, span, values, sums)[0] | shared)
        teacher_source = blocks.sources()[TEACHER]
    own = concatenated(parts)
    logprobs, ranks, tied, confident = (own.pop(name) for name in ("logprobs", "ranks", "tied", "confident"))

    scores = {}
    for index, (label, (rows, source)) in enumerate(read.items()):
        held = np.column_stack([np.ones(rows.ids.shape, bool), (rows.ids != window.next_tokens[:, None]).all(axis=1)])
        teacher_cells, _ = row_metrics.with_rest(logprobs[:, index], held)
        arm_cells, floored = row_metrics.with_rest(np.column_stack([rows.logprobs, rows.next_token_logprob]), held)
        kl = row_metrics.non_negative(row_metrics.cell_kl(teacher_cells, arm_cells), label, window)
        columns = _against_teacher(own, confident, tied, row_metrics.top_side(window, rows), kl, ranks[:, index])
        coverage = {"floored": floored, "cover": -np.expm1(teacher_cells[:, -1])}
        scores[label] = WindowScores(columns | coverage, [teacher_source, source])
    return scores
