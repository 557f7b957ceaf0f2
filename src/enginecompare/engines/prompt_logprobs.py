"""Top-k rows over plain HTTP, from any server with vLLM's `prompt_logprobs`."""

import json
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

import numpy as np

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import Json
from enginecompare.base.windows import Array, Window
from enginecompare.engines.adapter import ArmSetup, Endpoint, Engine, Scorer, TopRows
from enginecompare.engines.http import call, optional_text, served_model
from enginecompare.engines.llama_cpp.over_http import CompletionScorer, is_llama_server
from enginecompare.runs.redaction import as_name

_TIMEOUT_S = 3600.0
_MINUS_INFINITY = -9999.0  # how vLLM spells it in JSON
_ROUNDING = 1e-3


def server_version(endpoint: Endpoint) -> str | None:
    text = optional_text(endpoint, "/version")
    with suppress(ValueError, LookupError, TypeError):
        text = str(json.loads(text or "")["version"])
    return text and as_name(text.strip())


def complete_prompt(endpoint: Endpoint, window: Window, top_k: int) -> list[Json | None]:
    """Send a window as a raw prompt; entry p of the result holds the log-probs that predict token p."""
    body = {
        "model": served_model(endpoint),
        "prompt": window.tokens.tolist(),
        "max_tokens": 1,
        "temperature": 0,
        "prompt_logprobs": top_k,
    }
    reply = call(endpoint, "/v1/completions", body, _TIMEOUT_S)
    entries = (reply.get("choices") or [{}])[0].get("prompt_logprobs")
    if entries is None:
        raise MachineError(
            f"{endpoint.url} returns no prompt_logprobs, so it cannot be scored. Take it out of the panel."
        )
    usage = reply.get("usage") or {}
    if {len(entries), usage.get("prompt_tokens", len(entries))} != {len(window.tokens)}:
        counts = f"{usage.get('prompt_tokens')} prompt tokens and {len(entries)} entries"
        raise MachineError(f"Window {window.id} has {len(window.tokens)} tokens, but the server reports {counts}.")
    if cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens"):
        raise MachineError(
            f"Window {window.id}: {cached} tokens came from the server's cache, so they were not computed."
        )
    return list(entries)


def logprobs_at(entries: list[Json | None], window: Window, row: int) -> dict[int, float]:
    """The log-probs of one row by token id. The actual next token is always among them."""
    values = {int(token): float(entry["logprob"]) for token, entry in (entries[row + 1] or {}).items()}
    if int(window.tokens[row + 1]) not in values:
        raise MachineError(
            f"Window {window.id}, row {row}: the server scored another token than the one that was sent."
        )
    return {token: -math.inf if value <= _MINUS_INFINITY else value for token, value in values.items()}


@dataclass
class PromptLogprobsScorer(Scorer):
    endpoint: Endpoint

    def facts(self) -> Json:
        model = served_model(self.endpoint)
        return {"route": "prompt_logprobs", "model": as_name(model), "version": server_version(self.endpoint)}

    def rows(self, window: Window) -> Iterator[Array]:
        raise InputError("This server gives only its top log-probs: set engine_top_k on the panel.")

    def top_rows(self, window: Window, top_k: int, vocab: int) -> TopRows:
        entries = complete_prompt(self.endpoint, window, top_k)
        ids, logprobs, actual = [], [], []
        for row, token in zip(window.rows.tolist(), window.next_tokens.tolist(), strict=True):
            values = logprobs_at(entries, window, row)
            if len(values) < top_k:
                raise MachineError(f"Window {window.id}, row {row}: {len(values)} log-probs came back, not {top_k}.")
            if not np.logaddexp.reduce(list(values.values())) <= _ROUNDING:
                raise MachineError(
                    f"Window {window.id}, row {row}: the probabilities add up to more than 1, so these are no "
                    "log-probs. Is --logprobs-mode set to logits?"
                )
            best = sorted(values.items(), key=lambda item: (-item[1], item[0]))[:top_k]
            ids.append([token for token, _ in best])
            logprobs.append([value for _, value in best])
            actual.append(values[token])
        return TopRows(np.array(ids), np.array(logprobs), np.array(actual))


class PromptLogprobsEngine(Engine):
    """An engine that is known only by its HTTP interface."""

    captures_through_server = True

    def __init__(self, setup: ArmSetup) -> None:
        super().__init__(setup)
        self.has_capture_mode = bool(setup.arm.capture_settings)

    def cannot_capture(self, top_k: int | None) -> str | None:
        if self.setup.arm.shape == "decode":
            return "prompt log-probs are prefill-shaped"
        return None if top_k else "over HTTP a server gives at most its top log-probs, and this panel needs full rows"

    def scorer(self, endpoint: Endpoint | None) -> AbstractContextManager[Scorer]:
        assert endpoint
        is_llama = is_llama_server(endpoint)
        return nullcontext(CompletionScorer(endpoint, "prefill") if is_llama else PromptLogprobsScorer(endpoint))
