"""The rows of one registered prompt, written as its chunks pass."""

import hashlib
import json
from typing import Any

import numpy as np

from .batches import Chunk, to_host
from .exchange import Array, TicketFiles, append_line, make_readable

# Bounds what a copy takes, on the host and, for logits that are not contiguous, on the GPU.
_ROWS_PER_COPY = 64
_DTYPE_NAMES = {"float64": "F64", "float32": "F32", "float16": "F16", "uint16": "BF16"}


class Dump:
    def __init__(self, files: TicketFiles, sha256: str, rows: Array, request: str) -> None:
        self.files, self.sha256, self.rows, self.request = files, sha256, rows, request
        self.failed = False
        self.restarts = 0
        self.steps: list[dict[str, Any]] = []
        self._clear()

    def _clear(self) -> None:
        self.files.rows.write_bytes(b"")
        make_readable(self.files.rows)
        self.digest = hashlib.sha256()
        self.rows_written = self.next_start = 0
        self.layout: tuple[str, int] | None = None

    def fail(self, message: str) -> None:
        self.failed = True
        append_line(self.files.errors, {"request": self.request, "error": message})

    def begin_chunk(self, chunk: Chunk, batch_size: int) -> None:
        if chunk.start != self.next_start:
            self.fail(f"a chunk starts at token {chunk.start}, but the last one ended at {self.next_start}")
            if chunk.start == 0:
                self.restarts += 1
                self._clear()
        self.next_start = chunk.start + chunk.length
        self.steps.append(
            {"chunk_start": chunk.start, "chunk_len": chunk.length, "offset": chunk.offset, "batch_size": batch_size}
        )

    def take(self, chunk: Chunk, logits: Any, first: int) -> None:
        """Keep the wanted rows of `logits`, which begin at row `first` of all that the step asks for."""
        window_row_of_first = chunk.start + first - chunk.offset
        start, stop = max(chunk.start, window_row_of_first), min(chunk.stop, window_row_of_first + len(logits))
        for block_start in range(start, stop, _ROWS_PER_COPY):
            low, high = np.searchsorted(self.rows, [block_start, min(block_start + _ROWS_PER_COPY, stop)])
            if low < high:
                wanted = self.rows[low:high] - window_row_of_first
                self._append(to_host(logits[int(wanted[0]) : int(wanted[-1]) + 1])[wanted - wanted[0]])

    def _append(self, block: Array) -> None:
        layout = _DTYPE_NAMES[block.dtype.name], block.shape[1]
        if self.layout not in (None, layout):
            raise ValueError(f"the logits changed from {self.layout} to {layout}")
        self.layout, data = layout, block.tobytes()
        with self.files.rows.open("ab") as file:
            file.write(data)
        self.digest.update(data)
        self.rows_written += len(block)

    def finish(self, chunk: Chunk, hook: str) -> None:
        dtype, width = self.layout or (None, None)
        receipt = {
            "complete": not self.failed and self.rows_written == len(self.rows),
            "hook": hook,
            "n_tokens": chunk.prompt_length,
            "tokens_sha256": self.sha256,
            "rows_written": self.rows_written,
            "rows_sha256": self.digest.hexdigest(),
            "logits_dtype": dtype,
            "width": width,
            "restarts": self.restarts,
            "steps": self.steps,
        }
        partial = self.files.receipt.with_suffix(".partial")
        partial.write_text(json.dumps(receipt))
        make_readable(partial)
        partial.replace(self.files.receipt)
