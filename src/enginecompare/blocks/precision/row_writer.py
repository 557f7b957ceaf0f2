"""Writing captured rows in the study's layout, hashed as they are written."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from enginecompare.base.errors import MachineError
from enginecompare.base.files import atomic_file
from enginecompare.base.tensors import STORAGE, float_type, header_bytes, widen
from enginecompare.base.windows import Array, Window
from enginecompare.engines.adapter import log_softmax_rows, top_entries
from enginecompare.engines.failures import Broken
from enginecompare.layouts.row_sources import RowFile

# With fewer ids than this, equal values are an honest distribution and no sign of an unfilled buffer.
MIN_VOCAB_FOR_CONSTANT = 16


def window_metadata(window: Window, shape: str) -> dict[str, str]:
    """Nothing here names the arm or the time, so that equal rows give equal files."""
    counts = {"n_tokens": str(len(window.tokens)), "n_rows": str(len(window.rows))}
    return {"window_id": window.id, "tokens_sha256": window.sha256, **counts, "score_path": shape}


def _write(path: Path, pieces: Iterable[bytes | memoryview]) -> tuple[str, int]:
    """Returns the file's hash and size."""
    digest = hashlib.sha256()
    with atomic_file(path) as file:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
        return digest.hexdigest(), file.tell()


def write_tensors(path: Path, tensors: Mapping[str, tuple[str, Array]], metadata: Mapping[str, str]) -> tuple[str, int]:
    """A small file, each tensor with the dtype to store it in. Unlike the library's, the header's order is fixed."""
    header = header_bytes({name: (dtype, values.shape) for name, (dtype, values) in tensors.items()}, metadata)
    return _write(path, [header, *(values.astype(STORAGE[dtype]).tobytes() for dtype, values in tensors.values())])


class CheckedRows:
    """An engine's full rows for a window, as the pieces of their file. Rows that no scorer could use are refused."""

    def __init__(self, window: Window, blocks: Iterable[Array], shape: str, vocab: int) -> None:
        self.window, self.shape, self._vocab, remaining = window, shape, vocab, iter(blocks)
        first = next(remaining, None)
        if first is None:
            raise MachineError(f"Window {window.id}: the engine gave no rows, for a vocabulary of {vocab}.")
        if first.ndim != 2 or first.shape[1] < vocab:
            raise MachineError(
                f"Window {window.id}: the engine gave rows of shape {list(first.shape)}, for a vocabulary of {vocab}."
                " If the tokenizer has ids that the model lacks, set `vocab` in the protocol."
            )
        self.dtype, self.width, count = float_type(first), first.shape[1], len(window.rows)
        tensors = {"logits": (self.dtype, (count, self.width)), "rows": ("I32", (count,))}
        self.header = header_bytes(tensors, window_metadata(window, shape))
        self.ending = window.rows.astype("<i4").tobytes()
        self.shaped = self._shaped(chain([first], remaining), first.dtype)
        """The blocks, with only their shapes checked, for one who looks at every value anyway."""
        self.blocks = self._with_values_checked()

    def _shaped(self, blocks: Iterable[Array], dtype: np.dtype[Any]) -> Iterator[Array]:
        window, given = self.window, 0
        for block in blocks:
            given += len(block)
            if (block.dtype, block.shape[1:]) != (dtype, (self.width,)) or given > len(window.rows):
                raise MachineError(
                    f"Window {window.id}: the engine gave more rows than planned, or rows of another kind."
                )
            yield np.ascontiguousarray(block)
        if given != len(window.rows):
            raise MachineError(f"Window {window.id}: the engine gave {given} rows of {len(window.rows)}.")

    def _with_values_checked(self) -> Iterator[Array]:
        given = 0
        for block in self.shaped:
            for index, row in enumerate(block, given):
                _require_distribution(widen(row[: self._vocab]), self.window, index)
            given += len(block)
            yield block

    def file(self, sha256: str) -> RowFile:
        values = len(self.window.rows) * self.width * STORAGE[self.dtype].itemsize
        return RowFile(
            sha256=sha256, bytes=len(self.header) + values + len(self.ending), dtype=self.dtype, width=self.width
        )


def write_rows(path: Path, window: Window, blocks: Iterable[Array], shape: str, vocab: int) -> RowFile:
    """Full rows in the type that the engine gave."""
    rows = CheckedRows(window, blocks, shape, vocab)
    sha256, _ = _write(path, chain([rows.header], (block.data.cast("B") for block in rows.blocks), [rows.ending]))
    return rows.file(sha256)


def write_reference_rows(path: Path, window: Window, blocks: Iterable[Array], top_k: int, vocab: int) -> RowFile:
    """Cut a teacher's full rows down to a reference file. Log-probs are kept in float32, not the study's float16."""
    top_k = min(top_k, vocab)
    ids, logprobs, tails, actual = [], [], [], []
    for row, token in zip(log_softmax_rows(blocks, window, vocab), window.next_tokens, strict=True):
        ids.append(top_entries(row, top_k))
        logprobs.append(row[ids[-1]])
        actual.append(row[token])
        row[ids[-1]] = -np.inf
        peak = row.max()
        tails.append(peak if peak == -np.inf else peak + np.log(np.exp(row - peak).sum()))
    tensors = {
        "positions": ("U32", window.rows + 1),
        "next_token_ids": ("U32", window.next_tokens),
        "top_ids": ("U32", np.array(ids)),
        "top_log_probs": ("F32", np.array(logprobs)),
        "tail_log_mass": ("F32", np.array(tails)),
        "next_token_log_prob": ("F32", np.array(actual)),
        "roles": ("U8", np.ones(len(window.rows))),
    }
    sha256, size = write_tensors(path, tensors, {"tokens_sha256": window.sha256})
    return RowFile(sha256=sha256, bytes=size, dtype="F32", width=top_k)


def _require_distribution(row: Array, window: Window, index: int) -> None:
    peak = row.max()
    if not np.isfinite(peak):
        raise Broken.at(window, index)
    if len(row) >= MIN_VOCAB_FOR_CONSTANT and row.min() == peak:
        raise Broken.at(window, index, "is constant: the engine did not fill it")
