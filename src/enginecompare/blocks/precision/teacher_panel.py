"""Scoring against a teacher's full rows (the study's panel P-A)."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from enginecompare.base.windows import Array, Window
from enginecompare.blocks.precision import row_metrics
from enginecompare.blocks.precision.kernel import RowSums, TeacherScan
from enginecompare.blocks.precision.records import WindowScores
from enginecompare.blocks.precision.row_files import RowBlocks, RowRule, Rows
from enginecompare.blocks.precision.sketch import read_sketch, score_against
from enginecompare.blocks.precision.top_files import read_top_rows
from enginecompare.compare.bootstrap import Columns
from enginecompare.protocol.panels import TEACHER

_RULE = RowRule(superset=False)


def _against_teacher(teacher: Columns, sums: RowSums, tied: Array, arm: Columns, kl: Array, rank: Array) -> Columns:
    confident = sums.total[0] <= 2  # the largest probability is 1 / Z
    agreement = {"kl": kl, "top1": rank == 0, "top3": rank < 3, "confident": confident, "ref_tie": tied}
    return agreement | arm | row_metrics.prefixed("ref_", teacher)


def score_blocks(labels: list[str], window: Window, vocab: int, blocks: Iterable[tuple[slice, Array]]) -> list[Columns]:
    """Each arm's columns, from blocks shaped [teacher and arms, rows, vocabulary]."""
    scan = TeacherScan(len(labels), row_metrics.neighbour_tokens(window))
    for span, values in blocks:
        scan.add(span, values)
    sums = scan.finish()
    teacher, *arms = row_metrics.full_sides(labels, window, vocab, sums)
    return [
        _against_teacher(teacher, sums, scan.tied, arm, row_metrics.non_negative(kl, label, window), rank)
        for label, arm, kl, rank in zip(labels[1:], arms, sums.kl[1:], scan.ranks, strict=True)
    ]


def score_full_rows(
    window: Window, teacher: Path, arms: Mapping[str, Rows], vocab: int | None
) -> dict[str, WindowScores]:
    """All arms in one read of the teacher."""
    with RowBlocks([(TEACHER, teacher), *arms.items()], window, _RULE, vocab) as blocks:
        scored = score_blocks(blocks.labels, window, blocks.vocab, blocks)
        sources = blocks.sources()
    return {
        label: WindowScores(columns, [sources[TEACHER], sources[label]])
        for label, columns in zip(arms, scored, strict=True)
    }


def score_by_sketch(window: Window, teacher: Path, arms: Mapping[str, Rows], vocab: int) -> dict[str, WindowScores]:
    (sketch, source), scores = read_sketch(teacher, window, vocab), {}
    for label, path in arms.items():
        with RowBlocks([(label, path)], window, _RULE, vocab) as blocks:
            columns = score_against(sketch, window, blocks.distributions(), vocab)
            scores[label] = WindowScores(columns, [source, blocks.sources()[label]])
    return scores


def score_top_rows(
    window: Window, teacher: Path, arms: Mapping[str, Rows], vocab: int | None, top_k: int
) -> dict[str, WindowScores]:
    """KL over the engine's top ids, the actual next token and one cell for the rest."""
    with RowBlocks([(TEACHER, teacher)], window, _RULE, vocab) as blocks:
        read = {label: read_top_rows(label, path, window, _RULE, top_k, blocks.vocab) for label, path in arms.items()}
        ids = np.stack([np.column_stack([rows.ids, window.next_tokens]) for rows, _ in read.values()], axis=1)
        wanted = np.column_stack([row_metrics.neighbour_tokens(window), ids.reshape(len(ids), -1)])
        scan = TeacherScan(1, wanted, choices=ids[:, :, 0].T)
        for span, values in blocks:
            scan.add(span, values)
        teacher_source = blocks.sources()[TEACHER]
    sums = scan.finish()
    [side] = row_metrics.full_sides(blocks.labels, window, blocks.vocab, sums)
    logprobs = sums.logprobs[0, :, 3:].reshape(ids.shape)

    scores = {}
    for index, (label, (rows, source)) in enumerate(read.items()):
        held = np.column_stack([np.ones(rows.ids.shape, bool), (rows.ids != window.next_tokens[:, None]).all(axis=1)])
        teacher_cells, _ = row_metrics.with_rest(logprobs[:, index], held)
        arm_cells, floored = row_metrics.with_rest(np.column_stack([rows.logprobs, rows.next_token_logprob]), held)
        kl = row_metrics.non_negative(row_metrics.cell_kl(teacher_cells, arm_cells), label, window)
        columns = _against_teacher(side, sums, scan.tied, row_metrics.top_side(window, rows), kl, scan.ranks[index])
        coverage = {"floored": floored, "cover": -np.expm1(teacher_cells[:, -1])}
        scores[label] = WindowScores(columns | coverage, [teacher_source, source])
    return scores
