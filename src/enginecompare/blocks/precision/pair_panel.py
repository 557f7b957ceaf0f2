"""Scoring one arm against another, with no teacher (the study's panel Q2)."""

from collections.abc import Iterable, Sequence

import numpy as np

from enginecompare.base.windows import Array, Window
from enginecompare.blocks.precision import row_metrics
from enginecompare.blocks.precision.kernel import PairScan
from enginecompare.blocks.precision.records import WindowScores
from enginecompare.blocks.precision.row_files import RowBlocks, RowRule, Rows
from enginecompare.blocks.precision.top_files import read_top_rows, stored_top_k
from enginecompare.compare.bootstrap import Columns

_RULE = RowRule(superset=True)

Sides = Sequence[tuple[str, Rows]]


def score_pair(window: Window, sides: Sides, vocab: int | None, top_k: int | None) -> WindowScores:
    scores = _top_pair(window, sides, vocab, top_k) if top_k else _full_pair(window, sides, vocab)
    for name in ("kl", "kl_ba"):
        scores.columns[name] = row_metrics.non_negative(scores.columns[name], sides[1][0], window)
    return scores


def _pair_columns(first: Columns, second: Columns, kl: Array, reverse_kl: Array, js: Array) -> Columns:
    between = {"kl": kl, "kl_ba": reverse_kl, "js": js, "top1": first["argmax"] == second["argmax"]}
    return between | row_metrics.prefixed("a_", first) | row_metrics.prefixed("b_", second)


def score_blocks(labels: list[str], window: Window, vocab: int, blocks: Iterable[tuple[slice, Array]]) -> Columns:
    scan = PairScan(row_metrics.neighbour_tokens(window))
    for span, values in blocks:
        scan.add(span, values)
    sums = scan.finish()
    first, second = row_metrics.full_sides(labels, window, vocab, sums)
    return _pair_columns(first, second, sums.kl[1], sums.reverse_kl[1], scan.jensen_shannon(sums))


def _full_pair(window: Window, sides: Sides, vocab: int | None) -> WindowScores:
    with RowBlocks(sides, window, _RULE, vocab) as blocks:
        columns = score_blocks(blocks.labels, window, blocks.vocab, blocks)
        return WindowScores(columns, list(blocks.sources().values()))


def _top_pair(window: Window, sides: Sides, vocab: int | None, top_k: int) -> WindowScores:
    """The divergences over the ids that both sides hold, and one cell for the rest."""
    if full := [(label, path) for label, path in sides if not stored_top_k(label, path, window)]:
        with RowBlocks(full, window, _RULE, vocab) as blocks:  # refuses unequal widths, which cutting would hide
            vocab = blocks.vocab
    (first, first_source), (second, second_source) = (
        read_top_rows(*side, window, _RULE, top_k, vocab) for side in sides
    )
    held = (first.ids[:, :, None] == second.ids[:, None, :]).any(axis=2)
    a, a_floored = row_metrics.with_rest(first.logprobs, held)
    b, b_floored = row_metrics.with_rest(row_metrics.look_up(second.ids, second.logprobs, first.ids), held)
    mixture = np.where(a == b, a, np.logaddexp(a, b) - np.log(2))
    js = np.maximum(row_metrics.cell_kl(a, mixture) + row_metrics.cell_kl(b, mixture), 0) / 2
    top_sides = row_metrics.top_side(window, first), row_metrics.top_side(window, second)
    columns = _pair_columns(*top_sides, row_metrics.cell_kl(a, b), row_metrics.cell_kl(b, a), js)
    coverage = {"floored": a_floored | b_floored, "cover": -np.expm1(a[:, -1])}
    return WindowScores(columns | coverage, [first_source, second_source])
