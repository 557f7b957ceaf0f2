"""Scoring against a reference of top-k log-probs plus a tail (the study's panel P-B)."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from enginecompare.base.hashing import sha256_file
from enginecompare.base.windows import Array, Window
from enginecompare.blocks.precision import row_metrics
from enginecompare.blocks.precision.kernel import RowScan
from enginecompare.blocks.precision.records import WindowScores
from enginecompare.blocks.precision.row_files import RowBlocks, RowRule, Rows, require_finite
from enginecompare.blocks.precision.row_writer import MIN_VOCAB_FOR_CONSTANT
from enginecompare.blocks.precision.top_files import read_top_rows
from enginecompare.compare.bootstrap import Columns
from enginecompare.layouts.reference_files import ReferenceRows, read_reference_rows
from enginecompare.layouts.row_sources import RowSource

_RULE = RowRule(superset=True, needs_index=True)


def score_arms(
    window: Window, path: Path, arms: Mapping[str, Rows], vocab: int, top_k: int | None
) -> dict[str, WindowScores]:
    reference = read_reference_rows(path, window, vocab)
    of_reference = {
        "generated": reference.generated,
        "confident": np.exp(reference.logprobs[:, 0]) >= 0.5,
        "ref_nll": 0.0 - reference.next_token_logprob,
        "ref_argmax": reference.ids[:, 0].astype(np.int32),
        "ref_entropy": -row_metrics.weighted_sum(reference.logprobs, reference.logprobs),
        "ref_tie": (reference.logprobs[:, 0] == reference.logprobs[:, 1]) & (reference.ids.shape[1] > 1),
    }
    reference_source = RowSource(sha256=sha256_file(path), layout="reference-file")
    scores = {}
    for label, rows in arms.items():
        arm, source = (
            _top_arm(label, rows, window, reference, vocab, top_k)
            if top_k
            else _full_arm(label, rows, window, reference, vocab)
        )
        rank = reference.ids[:, :3] == arm["argmax"][:, None]
        columns = {"top1": rank[:, 0], "top3": rank.any(axis=1), "kl_unclamped": arm["kl"], **arm, **of_reference}
        columns["kl"] = row_metrics.non_negative(arm["kl"], label, window)
        scores[label] = WindowScores(columns, [reference_source, source])
    return scores


def _full_arm(
    label: str, rows: Rows, window: Window, reference: ReferenceRows, vocab: int
) -> tuple[Columns, RowSource]:
    with RowBlocks([(label, rows)], window, _RULE, vocab) as blocks:
        return score_blocks(label, window, vocab, blocks, reference), blocks.sources()[label]


def score_blocks(
    label: str, window: Window, vocab: int, blocks: Iterable[tuple[slice, Array]], reference: ReferenceRows
) -> Columns:
    """One arm's columns, from blocks shaped [1, rows, vocabulary], which are overwritten."""
    neighbours = row_metrics.neighbour_tokens(window)
    argmax, peak = np.zeros(len(neighbours), np.int64), np.zeros((len(neighbours), 1))
    top, near = np.zeros(reference.ids.shape), np.zeros(neighbours.shape)
    scan = RowScan(1, neighbours[:, :0])
    for span, block in blocks:
        for row, values in enumerate(block[0], span.start):
            argmax[row] = values.argmax()
            peak[row], top[row], near[row] = values[argmax[row]], values[reference.ids[row]], values[neighbours[row]]
            # The tail is summed under its own maximum: 1 minus the top's mass would cancel near 1e-13.
            values[reference.ids[row]] = -np.inf
        scan.add(span, block)
    require_finite([label], window, peak.T)
    top -= peak
    tail = scan.finish()
    empty = tail.peak[0] == -np.inf
    cells = np.column_stack([top, np.where(empty, -np.inf, tail.peak[0] - peak[:, 0] + np.log(tail.total[0]))])
    log_total = np.log(np.exp(cells).sum(axis=1, keepdims=True))
    cells -= log_total

    entropy = np.exp(cells[:, -1]) * np.where(empty, 0, tail.entropy[0]) - row_metrics.weighted_sum(cells, cells)
    constant = (np.abs(entropy - np.log(vocab)) < 1e-12) & (vocab >= MIN_VOCAB_FOR_CONSTANT)
    kl = row_metrics.cell_kl(reference.logprobs, cells)
    return {"kl": kl} | row_metrics.side_columns(neighbours, near - peak - log_total, argmax, entropy, constant)


def _top_arm(
    label: str, path: Rows, window: Window, reference: ReferenceRows, vocab: int, top_k: int
) -> tuple[Columns, RowSource]:
    """KL over those of the engine's top ids that the reference holds, and one cell for the rest."""
    rows, source = read_top_rows(label, path, window, _RULE, top_k, vocab)
    known = row_metrics.look_up(reference.ids, reference.logprobs[:, :-1], rows.ids)
    reference_cells, _ = row_metrics.with_rest(known, np.isfinite(known))
    arm_cells, floored = row_metrics.with_rest(rows.logprobs, np.isfinite(known))
    coverage = {"floored": floored, "cover": -np.expm1(reference_cells[:, -1])}
    kl = row_metrics.cell_kl(reference_cells, arm_cells)
    return {"kl": kl} | row_metrics.top_side(window, rows) | coverage, source
