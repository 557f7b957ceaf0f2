"""Top-k rows from a running llama-server. It scores no prompt, so each row is a completion of one token."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from enginecompare.base.console import note
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import Json
from enginecompare.base.windows import Array, Window
from enginecompare.engines.adapter import CaptureJob, Endpoint, Scorer, TopRows, forward_steps
from enginecompare.engines.http import call, optional_json, served_model
from enginecompare.runs.redaction import as_name

_TIMEOUT_S = 3600.0
_CERTAIN = 1000.0  # a bias that decides the token, and that the log-probs do not include
_MINUS_INFINITY = -1e38  # it sends the lowest float


def _properties(endpoint: Endpoint) -> Json:
    return properties if isinstance(properties := optional_json(endpoint, "/props"), dict) else {}


def is_llama_server(endpoint: Endpoint) -> bool:
    return {"default_generation_settings", "total_slots"} <= _properties(endpoint).keys()


def _logprob(entry: Json) -> float:
    value = entry["logprob"]
    return math.nan if value is None else -math.inf if value < _MINUS_INFINITY else float(value)


@dataclass
class CompletionScorer(Scorer):
    endpoint: Endpoint
    shape: str
    """In decode shape the server's cache is used, so that each row is a pass of one token. Otherwise it is not."""

    def facts(self) -> Json:
        version = _properties(self.endpoint).get("build_info")
        return {
            "route": "completion",
            "model": as_name(self._model),
            "version": version and f"llama-server {as_name(version)}",
        }

    @cached_property
    def _model(self) -> str:
        return served_model(self.endpoint)

    @cached_property
    def _plain_token(self) -> int:
        return int(call(self.endpoint, "/tokenize", {"content": "a", "model": self._model})["tokens"][-1])

    def begin(self, job: CaptureJob) -> None:
        if self.shape == "prefill":
            note(
                "Over HTTP, llama-server computes a whole prefix again for each row in prefill shape. An arm of"
                ' engine llama-server with shape = "decode" is far quicker.'
            )

    def rows(self, window: Window) -> Iterator[Array]:
        raise InputError("Over HTTP llama-server gives only its top log-probs: set engine_top_k on the panel.")

    def top_rows(self, window: Window, top_k: int, vocab: int) -> TopRows:
        ids, logprobs, actual = [], [], []
        for number, (length, is_scored) in enumerate(self._prefixes(window)):
            prefix, is_cached = window.tokens[:length].tolist(), self.shape == "decode" and number > 0
            if not is_scored:
                self._complete(prefix, self._plain_token, 0, is_cached)
                continue
            token, wanted = int(window.tokens[length]), min(top_k, vocab)
            values = self._complete(prefix, token, wanted, is_cached)
            if token not in values:  # half a character is held back with its row, so find it in the whole row
                values = self._complete(prefix, self._plain_token, vocab, is_cached)
            best = sorted((one for one in values if one < vocab), key=lambda one: (-values[one], one))[:wanted]
            if token not in values or len(best) < wanted or any(map(math.isnan, values.values())):
                raise MachineError(
                    f"Window {window.id}, row {length - 1}: the server did not give {wanted} log-probs and that of"
                    " the next token."
                )
            ids.append(best)
            logprobs.append([values[one] for one in best])
            actual.append(values[token])
        return TopRows(np.array(ids), np.array(logprobs), np.array(actual))

    def top_logprobs(self, window: Window, count: int) -> list[dict[int, float]]:
        """As the server gives them, in decode shape."""
        rows = [
            (is_scored, self._complete(window.tokens[:length].tolist(), self._plain_token, count, number > 0))
            for number, (length, is_scored) in enumerate(self._prefixes(window))
        ]
        return [values for is_scored, values in rows if is_scored]

    def _prefixes(self, window: Window) -> Iterator[tuple[int, bool]]:
        """The length of each that is sent, and whether the row after it is scored."""
        length = 0
        for tokens, scored in forward_steps(window, "decode", len(window.tokens)):
            length += len(tokens)
            if len(scored) or self.shape == "decode":
                yield length, bool(len(scored))

    def _complete(self, prefix: list[int], forced: int, count: int, is_cached: bool) -> dict[int, float]:
        """The log-probs of the likeliest tokens and of the forced one."""
        body = {
            "model": self._model,
            "prompt": prefix,
            "n_predict": 1,
            "n_probs": count,
            "post_sampling_probs": False,
            "logit_bias": [[forced, _CERTAIN]],
            "temperature": 0,
            "cache_prompt": is_cached,
            "id_slot": 0,
        }
        reply = call(self.endpoint, "/completion", body, _TIMEOUT_S)
        # `truncated` is also set when the token after the prompt fills the context.
        if (taken := reply.get("tokens_evaluated")) != len(prefix):
            raise MachineError(f"The server was sent {len(prefix)} tokens and took {taken}. Is its context too small?")
        try:
            entries = [one for row in reply.get("completion_probabilities", []) for one in (row, *row["top_logprobs"])]
            return {int(entry["id"]): _logprob(entry) for entry in entries}
        except (KeyError, TypeError):
            raise MachineError("This llama-server gives no log-probs with token ids. Use a newer one.") from None
