"""Reading the prompt log-probs in a reply of SGLang's `/generate`."""

import base64
from dataclasses import dataclass

import numpy as np

from enginecompare.base.errors import MachineError
from enginecompare.base.jsonio import Json
from enginecompare.base.windows import Array

_ROUNDING = 1e-3


@dataclass(frozen=True)
class PromptRows:
    """The rows from a request's `logprob_start_len` up to the one that predicts its last token."""

    ids: Array
    """[rows, k], in the server's order."""
    logprobs: Array
    next_token_logprob: Array


def read_prompt_rows(meta: Json, tokens: Array, start: int, top_k: int, vocab: int) -> PromptRows:
    """`tokens` were sent. Each list opens with an empty entry for the token at `start`, which no row predicts."""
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
    rows = PromptRows(ids, logprobs, actual)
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


def _require_sound(rows: PromptRows, next_tokens: Array, start: int) -> None:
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
