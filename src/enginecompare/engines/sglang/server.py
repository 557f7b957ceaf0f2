"""SGLang as a container, a local process or a URL, and its rows over HTTP.

A full row is the top k at the size of the vocabulary.
"""

import base64
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from enginecompare.base.errors import MachineError
from enginecompare.base.jsonio import Json
from enginecompare.base.windows import Array, Window
from enginecompare.engines.adapter import LOOPBACK, ArmSetup, CaptureJob, Endpoint, HostNeed, Scorer, Server, TopRows
from enginecompare.engines.containers import ContainerServer, docker_needs, places_of
from enginecompare.engines.external import OF_A_LAUNCH, given_url, server_at_url
from enginecompare.engines.http import call, refusal, send, served_model
from enginecompare.engines.options import as_flags, filled
from enginecompare.engines.processes import ProcessServer, program_need
from enginecompare.engines.prompt_logprobs import PromptLogprobsEngine
from enginecompare.engines.sglang.info import describe
from enginecompare.runs.redaction import as_name

_ROUNDING = 1e-3


def read_prompt_rows(meta: Json, tokens: Array, start: int, top_k: int, vocab: int) -> TopRows:
    """The rows from `start` to the one that predicts the last of the `tokens` sent, each in the server's order.

    Each list opens with an empty entry for the token at `start`, which no row predicts.
    """
    try:
        echoed = np.array([entry[1] for entry in meta["input_token_logprobs"]])
        actual = _numbers([entry[0] for entry in meta["input_token_logprobs"][1:]])
        ids, logprobs = _flat(meta) if "input_top_logprobs_val_flat_b64" in meta else _nested(meta)
    except (LookupError, TypeError, ValueError) as error:
        raise MachineError(f"the reply has no prompt log-probs in a known form ({type(error).__name__}).") from error
    sent = tokens[start:]
    if meta.get("prompt_tokens") != len(tokens) or len(echoed) != len(sent):
        raise MachineError(
            f"{len(tokens)} tokens were sent and {len(sent)} entries are due, but the server reports"
            f" {meta.get('prompt_tokens')} and has {len(echoed)}. Is its context too short?"
        )
    # It takes the vocabulary's last id for the place of an image, and echoes 0.
    if ((echoed != sent) & ~((echoed == 0) & (sent >= vocab - 1))).any():
        raise MachineError("the server scored other tokens than those that were sent.")
    if ids.shape != (len(sent) - 1, top_k):
        raise MachineError(f"log-probs of shape {list(ids.shape)} came back, not {[len(sent) - 1, top_k]}.")
    rows = TopRows(ids, logprobs, actual)
    _require_sound(rows, sent[1:], start)
    return rows


def _numbers(values: list[float | None]) -> Array:
    """JSON has no -inf, and null stands for it. It stands for NaN too, but then for a whole row, which is refused."""
    return np.nan_to_num(np.array(values, np.float32), nan=-np.inf, neginf=-np.inf, posinf=np.inf)


def _flat(meta: Json) -> tuple[Array, Array]:
    def decoded(field: str) -> Array:
        stored = np.dtype(meta[f"{field}_dtype"]).newbyteorder("<")
        return np.frombuffer(base64.b64decode(meta[field]), stored).reshape(meta["input_top_logprobs_shape"])

    if meta["input_top_logprobs_null_prefix"] != 1:
        raise ValueError("the rows begin elsewhere")
    return decoded("input_top_logprobs_idx_flat_b64"), decoded("input_top_logprobs_val_flat_b64")


def _nested(meta: Json) -> tuple[Array, Array]:
    """A version that lacks the flat form ignores the request for it."""
    rows = meta["input_top_logprobs"][1:]
    ids = np.array([[entry[1] for entry in row] for row in rows], np.int32)
    return ids, np.array([_numbers([entry[0] for entry in row]) for row in rows])


def _require_sound(rows: TopRows, next_tokens: Array, start: int) -> None:
    """The next token's log-prob comes twice, alone and in its row, which shows whether the rows are in place."""
    for offset, (ids, logprobs, alone) in enumerate(zip(rows.ids, rows.logprobs, rows.next_token_logprob, strict=True)):
        where = f"row {start + offset}"
        if not np.isfinite(logprobs.max()):
            raise MachineError(f"{where} holds NaN, +inf or nothing but -inf.")
        if logprobs.max() > _ROUNDING or np.exp(logprobs).sum(dtype=np.float64) > 1 + _ROUNDING:
            raise MachineError(f"the probabilities of {where} add up to more than 1, so these are no log-probs.")
        listed = logprobs[ids == next_tokens[offset]]
        fits = (
            np.isclose(listed[0], alone, rtol=0, atol=_ROUNDING) if len(listed) else alone <= logprobs.min() + _ROUNDING
        )
        if not fits:
            raise MachineError(f"{where} disagrees with the log-prob that the reply gives the next token.")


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

    def _covering(self, window: Window, rows: Array) -> TopRows:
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

    def _top(self, window: Window, rows: Array, top_k: int) -> TopRows:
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
        return TopRows(top.ids[rows - start], top.logprobs[rows - start], top.next_token_logprob[rows - start])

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


_SERVE = ("sglang", "serve")
# The images of every version have this, and start a shell unless they are given a command.
_SERVE_IN_IMAGE = ("python3", "-m", "sglang.launch_server")
_ADVICE = "Install SGLang in an environment of its own."
_READY = "/ready"


class SglangEngine(PromptLogprobsEngine):
    """Its settings are the long flags of `sglang serve`. In them, `{drafter}` stands for the draft model's folder."""

    model_format = "safetensors"

    def __init__(self, setup: ArmSetup) -> None:
        super().__init__(setup)
        self.ignored_keys = OF_A_LAUNCH if given_url(setup) else ()

    def host_needs(self) -> list[HostNeed]:
        arm = self.setup.arm
        if given_url(self.setup):
            return []
        if arm.image:
            return docker_needs(arm.gpus != "none")
        return [program_need(self.setup, (arm.command or _SERVE)[0], _ADVICE)]

    def cannot_capture(self, top_k: int | None) -> str | None:
        return "prompt log-probs are prefill-shaped" if self.setup.arm.shape == "decode" else None

    def scorer(self, endpoint: Endpoint | None) -> AbstractContextManager[Scorer]:
        assert endpoint
        return nullcontext(SglangScorer(endpoint))

    def server(self, capture: bool) -> Server:
        setup = self.setup
        if given_url(setup):
            return server_at_url(setup)
        # Few of its flags have a negative form. So one that is false is left out, and its value is read back.
        switches = {name: value for name, value in setup.settings(capture).items() if isinstance(value, bool)}
        described = partial(describe, switches=switches)
        if setup.arm.image:
            arguments = self._arguments(_SERVE_IN_IMAGE, capture)
            return ContainerServer(setup=setup, arguments=arguments, ready_route=_READY, describe=described)
        return ProcessServer(
            setup=setup,
            command=self._arguments(_SERVE, capture),
            # Its workers would otherwise look for the machine's outer address, and meet there.
            env={"SGLANG_HOST_IP": LOOPBACK},
            cleared_prefixes=("SGLANG_", "SGL_"),
            ready_route=_READY,
            advice=_ADVICE,
            describe=described,
        )

    def _arguments(self, program: tuple[str, ...], capture: bool) -> list[str]:
        setup, places = self.setup, places_of(self.setup)
        # Without the report, a reply does not say whether its prompt came from the cache.
        defaults = {"served-model-name": setup.arm.served_model or setup.name, "enable-cache-report": True}
        own = {name.replace("_", "-"): value for name, value in setup.settings(capture).items()}
        fixed: Json = {"model-path": places.get("model") or setup.model, "host": "{host}", "port": "{port}"}
        flags = as_flags({**defaults, **own, **fixed})
        return filled([*(setup.arm.command or program), *flags], places)
