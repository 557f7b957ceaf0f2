"""What is left of a series without its rows: sums by window, and how KL is spread over the panel.

A value that is stored for each token can be matched against the public model, one token after another. Sorting or
rounding such values is no cure, so of a private text a run holds none.
"""

import math
import re
from itertools import pairwise

import numpy as np

from enginecompare.base.windows import Array
from enginecompare.blocks.precision.records import Faults, KlSpread, WindowSums, primary_rows
from enginecompare.compare.bootstrap import Columns, quantile

TAIL_SHARE = 0.01
LARGE_KL = 1.0
_POSITION_BINS = 12
_QUANTILES_A_DECADE = 7
# With fewer rows, the quantiles and bins of a panel would be those of a good part of its tokens.
_FEWEST_PRIVATE_ROWS = 1000
# These say which token or row it was, or mean nothing as a sum.
_NOT_SUMMED = re.compile(r"window|row|kl_unclamped|.*(argmax|constant|align_\w+)")


def _context_bands(contexts: Array) -> dict[str, Array]:
    """The rows in each range of context. Each range ends at twice the last one's end, unless that leaves only one."""
    shortest, longest = int(contexts.min()), int(contexts.max())
    edges = [edge for share in (8, 4, 2) if (edge := (longest + 1) // share) >= shortest]
    edges = [0, *(edges or [(shortest + longest) // 2]), longest]
    bands = [(low < contexts) & (contexts <= high) for low, high in pairwise(edges)]
    return {f"{contexts[band].min():,}-{contexts[band].max():,}": band for band in bands if band.any()}


def spread_of(table: Columns, windows: int) -> KlSpread | None:
    if not (rows := primary_rows(table)).any():
        return None
    kl, places, contexts = table["kl"][rows], table["window"][rows], table["row"][rows].astype(np.int64) + 1

    def by_window(values: Array, chosen: Array | slice = slice(None)) -> Array:
        return np.bincount(places[chosen], values[chosen], windows) / np.bincount(places[chosen], minlength=windows)

    ordered, bands = np.sort(kl), _context_bands(contexts)
    steps = range(2, math.ceil(_QUANTILES_A_DECADE * math.log10(len(kl))) + 1)
    shares = [10 ** (-step / _QUANTILES_A_DECADE) for step in steps]
    bins = (contexts - contexts.min()) * _POSITION_BINS // (np.ptp(contexts) + 1)
    members = [bins == number for number in np.unique(bins)]
    short, *_, long = [*bands.values()] * 2
    with np.errstate(invalid="ignore"):
        return KlSpread(
            quantiles=[(share, quantile(ordered, 1 - share)) for share in shares],
            by_position=[(float(contexts[own].mean()), float(kl[own].mean())) for own in members],
            by_context={name: float(kl[band].mean()) for name, band in bands.items()},
            growth=(by_window(kl, long) - by_window(kl, short)).tolist(),
            beyond_p99=by_window(kl > quantile(ordered, 1 - TAIL_SHARE)).tolist(),
            large=by_window(kl > LARGE_KL).tolist(),
        )


def kl_beyond(spread: KlSpread, share: float) -> float:
    """The KL that this share of the rows exceed."""
    shares, values = np.array(spread.quantiles[::-1]).T
    return float(np.interp(math.log(max(share, shares[0])), np.log(shares), values))


def _without_single_rows(spread: KlSpread, rows: int) -> KlSpread:
    if rows < _FEWEST_PRIVATE_ROWS:
        return spread.model_copy(update={"quantiles": [], "by_position": [], "by_context": {}})
    return spread.model_copy(update={"quantiles": [(share, float(f"{kl:.3g}")) for share, kl in spread.quantiles]})


def window_sums(table: Columns, spread: KlSpread | None, faults: Faults | None) -> WindowSums:
    columns = {name: values for name, values in table.items() if not _NOT_SUMMED.fullmatch(name)}
    if "confident" in table:
        columns["confident_top1"] = table["top1"] & table["confident"]
    is_primary = primary_rows(table)
    keys, entries, rows = np.unique(2 * table["window"] + is_primary, return_inverse=True, return_counts=True)
    return WindowSums(
        windows=(keys // 2).tolist(),
        rows=rows.tolist(),
        sums={name: np.bincount(entries, values).tolist() for name, values in columns.items()},
        spread=spread and _without_single_rows(spread, int(is_primary.sum())),
        faults=faults,
    )


def table_of_means(sums: WindowSums) -> Columns:
    """Every row takes its window's mean, which leaves each mean over windows as it was. It has no column `row`."""
    means = {name: np.divide(values, sums.rows) for name, values in sums.sums.items()}
    if "confident" in means:
        means["confident_top1"] /= np.where(means["confident"], means["confident"], 1)
    if "generated" in means:
        means["generated"] = means["generated"] > 0
    return {name: np.repeat(values, sums.rows) for name, values in (means | {"window": np.array(sums.windows)}).items()}
