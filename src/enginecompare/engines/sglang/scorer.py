"""Rows from SGLang over HTTP. A full row is the top k with the size of the vocabulary for k."""

import uuid
from collections.abc import Iterator

import numpy as np

from enginecompare.base.errors import MachineError
from enginecompare.base.jsonio import Json
from enginecompare.base.windows import Array, Window
from enginecompare.engines.adapter import CaptureJob, Endpoint, Scorer
from enginecompare.engines.http import call, refusal, send, served_model
from enginecompare.engines.sglang.info import describe
from enginecompare.engines.sglang.replies import PromptRows, read_prompt_rows
from enginecompare.engines.top_rows import TopRows
from enginecompare.runs.door import as_name

_TIMEOUT_S = 3600.0
_FLUSH_WAIT_S = 20
# Log-probs in one reply: about 180 MB in the flat form. As JSON lists, each takes 20 times the memory.
_MOST_FLAT, _MOST_NESTED = 2**24, 2**21


class SglangScorer(Scorer):
    """A window is asked for in pieces, each with all the tokens before it, and none of them from the cache."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._vocab = self._width = 0
        self._most_values, self._must_flush = 0, False

    def facts(self) -> Json:
        described = describe(self._endpoint, {})
        model = as_name(served_model(self._endpoint))
        return {"route": "generate", "model": model, "version": described["version"], "settings": described["settings"]}

    def begin(self, job: CaptureJob) -> None:
        self._vocab = self._width = job.vocab
        if not self._most_values:  # learnt beforehand, so that a window is always cut into the same pieces
            is_flat = "input_top_logprobs_val_flat_b64" in self._generate(np.arange(2), 0, 1)
            self._most_values = _MOST_FLAT if is_flat else _MOST_NESTED

    def rows(self, window: Window) -> Iterator[Array]:
        for rows in self._pieces(window, self._vocab):
            top = self._covering(window, rows)
            block = np.full((len(rows), self._width), np.nan, np.float32)
            np.put_along_axis(block, top.ids, top.logprobs, axis=1)
            yield block[:, : self._vocab]

    def _covering(self, window: Window, rows: Array) -> PromptRows:
        """Rows that hold every id of the tokenizer.

        Where the model's vocabulary is padded, ids of the padding push others out, and more must be asked for. Never
        more than is known to exist: that would end the server of an earlier version.
        """
        while (top := self._top(window, rows, self._width)).ids.max() >= self._width:
            self._width = int(top.ids.max()) + 1
        return top

    def top_rows(self, window: Window, top_k: int, vocab: int) -> TopRows:
        parts = [self._top(window, rows, min(top_k, vocab)) for rows in self._pieces(window, top_k)]
        ids, logprobs = np.concatenate([part.ids for part in parts]), np.concatenate([part.logprobs for part in parts])
        order = np.lexsort((ids, -logprobs))
        return TopRows(
            np.take_along_axis(ids, order, axis=1),
            np.take_along_axis(logprobs, order, axis=1),
            np.concatenate([part.next_token_logprob for part in parts]),
        )

    def _pieces(self, window: Window, top_k: int) -> Iterator[Array]:
        rows, span = window.rows, max(1, self._most_values // top_k)
        while len(rows):
            piece, rows = np.split(rows, [np.searchsorted(rows, rows[0] + span)])
            yield piece

    def _top(self, window: Window, rows: Array, top_k: int) -> PromptRows:
        start, tokens = int(rows[0]), window.tokens[: rows[-1] + 2]
        meta = self._generate(tokens, start, top_k)
        if meta.get("cached_tokens") and not self._must_flush:
            self._must_flush = True
            meta = self._generate(tokens, start, top_k)
        if cached := meta.get("cached_tokens"):
            raise MachineError(
                f"Window {window.id}: {cached} tokens came from the server's cache, so they were not computed."
            )
        try:
            top = read_prompt_rows(meta, tokens, start, top_k, self._vocab)
        except MachineError as error:
            raise MachineError(f"Window {window.id}: {error}") from error
        return PromptRows(top.ids[rows - start], top.logprobs[rows - start], top.next_token_logprob[rows - start])

    def _generate(self, tokens: Array, start: int, top_k: int) -> Json:
        if self._must_flush:
            self._flush_cache()
        body = {
            "input_ids": tokens.tolist(),
            "sampling_params": {"max_new_tokens": 0, "temperature": 0},
            "return_logprob": True,
            "logprob_start_len": start,
            "top_logprobs_num": top_k,
            "return_flat_raw_top_logprobs": True,
            "return_flat_raw_top_logprobs_b64": True,
            # A key of its own keeps the request out of the cache, and leaves that to the server's other users.
            "extra_key": uuid.uuid4().hex,
        }
        reply = call(self._endpoint, "/generate", body, _TIMEOUT_S)
        if not isinstance(reply, dict) or not isinstance(reply.get("meta_info"), dict):
            raise MachineError(f"{self._endpoint.url}/generate does not answer as SGLang does.")
        return dict(reply["meta_info"])

    def _flush_cache(self) -> None:
        """Just after a reply the server may still count its request as pending, and refuses unless it may wait."""
        reply = send(self._endpoint, f"/flush_cache?timeout={_FLUSH_WAIT_S}", {}, 2 * _FLUSH_WAIT_S)
        if reply.status_code != 200:
            raise MachineError(f"The cache cannot be emptied, perhaps because others use the server. {refusal(reply)}")
