"""Reading what the vLLM plugin wrote for a window, and the checks that it has to pass."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from enginecompare.base.errors import MachineError
from enginecompare.base.jsonio import Json
from enginecompare.base.tensors import STORAGE, widen
from enginecompare.base.windows import Array, Window

CHOSEN_TOLERANCE = 1e-3
"""Nats between our log-prob of the next token and vLLM's, which comes from the same logits in float32."""
_BLOCK_BYTES = 32 * 2**20
_OWN_SAMPLES = 8


class PluginDump:
    def __init__(self, window: Window, path: Path, receipt: Json, own_logprobs: Array) -> None:
        """`own_logprobs` are those of each scored row's next token, from the server's reply."""
        self.window, self.path, self.receipt, self.own_logprobs = window, path, receipt, own_logprobs
        self.largest_difference = 0.0

    def checked_blocks(self) -> Iterator[Array]:
        """The logits. They count only if this runs to its end, where the file's hash is known."""
        receipt, count = self.receipt, len(self.window.rows)
        wanted = {
            "n_tokens": len(self.window.tokens),
            "tokens_sha256": self.window.sha256,
            "rows_written": count,
            "complete": True,
        }
        for key, value in wanted.items():
            if receipt[key] != value:
                raise self._error(f"the plugin's receipt has {key} = {receipt[key]}, not {value}")
        storage, width = STORAGE[receipt["logits_dtype"]], receipt["width"]
        row_bytes, size = width * storage.itemsize, self.path.stat().st_size
        if size != count * row_bytes:
            raise self._error(f"the plugin's file has {size:,} bytes, not {count * row_bytes:,}")
        self.window.require_vocabulary(width)
        digest, rows_per_block = hashlib.sha256(), max(1, _BLOCK_BYTES // row_bytes)
        with self.path.open("rb") as file:
            for first in range(0, count, rows_per_block):
                data = file.read(rows_per_block * row_bytes)
                digest.update(data)
                block = np.frombuffer(data, storage).reshape(-1, width)
                self._check_against_own(block, first)
                yield block
        if digest.hexdigest() != receipt["rows_sha256"]:
            raise self._error("the plugin's file does not hold the bytes that were written to it")

    def _check_against_own(self, block: Array, first: int) -> None:
        tokens = self.window.next_tokens
        for index, stored in enumerate(block, first):
            row, where = widen(stored).astype(np.float64), f"row {self.window.rows[index]}"
            if not np.isfinite(peak := row.max()):
                raise self._error(f"{where} holds NaN, +inf or nothing but -inf")
            ours = float(row[tokens[index]] - peak - np.log(np.exp(row - peak).sum()))
            theirs = float(self.own_logprobs[index])
            difference = 0.0 if ours == theirs else abs(ours - theirs)
            if not difference <= CHOSEN_TOLERANCE:
                raise self._error(
                    f"{where} gives the next token a log-prob of {ours:.5f}, and vLLM itself {theirs:.5f}. "
                    "Either the row is not the one that vLLM scored, or --logprobs-mode is set to logits"
                )
            self.largest_difference = max(self.largest_difference, difference)

    def facts(self) -> Json:
        """Enough to check the capture again without the server."""
        steps, rows = self.receipt["steps"], self.window.rows
        samples = np.unique(np.linspace(0, len(rows) - 1, _OWN_SAMPLES).round().astype(int))
        summary = ("hook", "complete", "n_tokens", "tokens_sha256", "rows_written", "rows_sha256", "restarts")
        return {
            "receipt": {key: self.receipt[key] for key in summary},
            "chunk_lens": [step["chunk_len"] for step in steps],
            "steps_with_other_requests": sum(step["batch_size"] > 1 for step in steps),
            "steps_behind_other_rows": sum(step["offset"] > 0 for step in steps),
            "chosen_max_abs_diff": self.largest_difference,
            "own_logprobs": [[int(rows[index]), float(self.own_logprobs[index])] for index in samples],
        }

    def _error(self, what: str) -> MachineError:
        return MachineError(f"Window {self.window.id}: {what}.")
