"""Files that hold only an engine's top log-probs."""

from pathlib import Path

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import sha256_file
from enginecompare.base.tensors import FLOAT_TYPES, Header, read_header, widen
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.row_files import RowBlocks, RowRule, Rows, check_tokens, fault, planned_places
from enginecompare.blocks.precision.row_writer import window_metadata, write_tensors
from enginecompare.engines.adapter import TopRows, cut_to_top
from enginecompare.engines.failures import Broken
from enginecompare.layouts.row_sources import RowFile, RowSource

# Float32 log-probs can add up to a little over 1. Logits given for log-probs add up to far more.
_MAX_MASS = 1.001
_SLACK = 1e-3


def write_top_rows(path: Path, window: Window, rows: TopRows, shape: str, vocab: int) -> RowFile:
    if found := _first_fault(window, rows, vocab):
        raise Broken.at(window, *found)
    tensors = {
        "top_logprobs": ("F64", rows.logprobs),
        "next_token_logprob": ("F64", rows.next_token_logprob),
        "top_ids": ("I32", rows.ids),
        "rows": ("I32", window.rows),
    }
    sha256, size = write_tensors(path, tensors, window_metadata(window, shape))
    return RowFile(sha256=sha256, bytes=size, dtype="F64", width=rows.ids.shape[1])


def stored_top_k(label: str, path: Rows, window: Window) -> int | None:
    """How many entries a row of this file has; None if it holds full rows."""
    try:
        tensor = read_header(path).tensors.get("top_ids") if isinstance(path, Path) and path.is_file() else None
    except InputError as error:
        raise fault(label, window, error) from error
    return tensor.shape[-1] if tensor and tensor.shape else None


def read_top_rows(
    label: str, path: Rows, window: Window, rule: RowRule, top_k: int, vocab: int | None
) -> tuple[TopRows, RowSource]:
    """The first `top_k` entries of each planned row, and the source. Full rows are cut down."""
    if not (isinstance(path, Path) and stored_top_k(label, path, window)):
        with RowBlocks([(label, path)], window, rule, vocab) as blocks:
            return cut_to_top(blocks.distributions(), window, top_k, blocks.vocab), blocks.sources()[label]
    try:
        rows, source = _read_stored(read_header(path), window, rule, top_k)
    except InputError as error:
        raise fault(label, window, error) from error
    if found := _first_fault(window, rows, vocab):
        raise fault(label, window, f"it {found[1]}.", found[0])
    return rows, source


def _read_stored(header: Header, window: Window, rule: RowRule, top_k: int) -> tuple[TopRows, RowSource]:
    ids, values, actual = (header.tensors.get(name) for name in ("top_ids", "top_logprobs", "next_token_logprob"))
    if not (
        ids and values and actual and len(ids.shape) == 2 and (values.shape, actual.shape) == (ids.shape, ids.shape[:1])
    ):
        raise InputError(
            f"{header.path} needs top_ids and top_logprobs as [rows, k], and next_token_logprob as [rows]."
        )
    if ids.dtype[0] not in "IU" or not {values.dtype, actual.dtype} <= set(FLOAT_TYPES) or ids.shape[1] < top_k:
        raise InputError(
            f"{header.path} holds {ids.shape[1]} entries a row, where {top_k} integer ids with float log-probs are"
            " needed."
        )
    checked = check_tokens(header, window)
    places, rows_source = planned_places(header, ids.shape[0], window, rule)
    all_ids, logprobs = header.load("top_ids")[places].astype(np.int64), widen(header.load("top_logprobs"))[places]
    order = np.lexsort((all_ids, np.where(np.isnan(logprobs), -np.inf, -logprobs)))[:, :top_k]
    rows = TopRows(
        np.take_along_axis(all_ids, order, 1),
        np.take_along_axis(logprobs, order, 1).astype(np.float64),
        widen(header.load("next_token_logprob"))[places].astype(np.float64),
    )
    return rows, RowSource(
        sha256=sha256_file(header.path),
        layout="top-k-file",
        dtype=values.dtype,
        rows_source=rows_source,
        token_meta_checked=checked,
        score_path=header.metadata.get("score_path"),
    )


def _first_fault(window: Window, rows: TopRows, vocab: int | None) -> tuple[int, str] | None:
    """A row that holds no log-probs, and what is wrong with it."""
    is_next = rows.ids == window.next_tokens[:, None]
    with np.errstate(all="ignore"):
        mass = np.exp(rows.logprobs).sum(axis=1) + np.where(is_next.any(axis=1), 0, np.exp(rows.next_token_logprob))
        disagrees = is_next & (np.abs(rows.logprobs - rows.next_token_logprob[:, None]) > _SLACK)
        left_out = ~is_next.any(axis=1) & (rows.next_token_logprob > rows.logprobs[:, -1] + _SLACK)
    faults = {
        "holds NaN, +inf or nothing but -inf": ~np.isfinite(rows.logprobs[:, 0]) | np.isnan(rows.next_token_logprob),
        "holds NaN among its entries": np.isnan(rows.logprobs).any(axis=1),
        "has probabilities that add up to more than 1: these are not log-probs": mass > _MAX_MASS,
        "has an id that is there twice": (np.diff(np.sort(rows.ids), axis=1) == 0).any(axis=1),
        "has an id outside the vocabulary": ((rows.ids < 0) | (rows.ids >= (vocab or np.inf))).any(axis=1),
        "leaves out a next token that is likelier than entries of the top": left_out,
        "has a next_token_logprob that is not the log-prob of the planned next token": disagrees.any(axis=1),
    }
    return next(((int(where.argmax()), problem) for problem, where in faults.items() if where.any()), None)
