"""One step of either of vLLM's model runners, in the same terms."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .exchange import Array

Arguments = dict[str, Any]
"""Those of the hooked method, by name."""
LogitsFunction = Callable[..., Any]
Tap = Callable[[LogitsFunction], LogitsFunction]


@dataclass(frozen=True)
class Chunk:
    """The part of a prompt that a step computes, for a request that wants prompt log-probs."""

    request: str
    prompt_length: int
    start: int
    length: int
    offset: int
    """Where its first row lies among all the rows of logits that the step asks for."""
    read_prompt: Callable[[], Array]

    @property
    def is_final(self) -> bool:
        return self.start + self.length >= self.prompt_length

    @property
    def stop(self) -> int:
        """The end of its rows. The row of a prompt's last token predicts an output token, and is none of them."""
        return min(self.start + self.length, self.prompt_length - 1)


@dataclass(frozen=True)
class RunnerStep:
    chunks: list[Chunk]
    requests: list[str]
    """All that are in the batch."""
    logits_rows: int
    """How many rows the runner's calls for logits have to total."""


def to_host(values: Any) -> Array:
    """A tensor as an array of the same type, with bfloat16 as uint16."""
    if isinstance(values, np.ndarray | list):
        return np.asarray(values)
    import torch

    on_host = values.detach().cpu()
    if on_host.dtype == torch.bfloat16:
        return np.asarray(on_host.view(torch.int16).numpy()).view(np.uint16)
    return np.asarray(on_host.numpy())


def v2_step(arguments: Arguments) -> RunnerStep:
    """The newer runner takes logits for the whole batch, in consecutive slices."""
    batch, chunks = arguments["input_batch"], []
    for index, request in enumerate(batch.req_ids):
        slot = int(batch.idx_mapping_np[index])
        prompt_length = int(arguments["prompt_lens"][slot])
        start = int(batch.num_computed_prefill_tokens_np[index])
        resumed_after_prompt = prompt_length < batch.prefill_len_np[index]
        if arguments["self"].uses_prompt_logprobs[slot] and start < prompt_length and not resumed_after_prompt:
            length, offset = int(batch.num_scheduled_tokens[index]), int(batch.query_start_loc_np[index])
            read_prompt = partial(to_host, arguments["all_token_ids"][slot, :prompt_length])
            chunks.append(Chunk(request, prompt_length, start, length, offset, read_prompt))
    return RunnerStep(chunks, list(batch.req_ids), int(batch.num_tokens))


@contextmanager
def v2_tapped(arguments: Arguments, tap: Tap) -> Iterator[None]:
    arguments["logits_fn"] = tap(arguments["logits_fn"])
    yield


def v1_step(arguments: Arguments) -> RunnerStep:
    """The older runner takes logits request by request, and only for the rows of prompts."""
    runner, scheduled = arguments["self"], arguments["num_scheduled_tokens"]
    chunks, offset = [], 0
    for request in runner.num_prompt_logprobs:
        state = runner.requests[request] if request in scheduled else None
        if state and state.prompt_token_ids is not None and state.num_computed_tokens < len(state.prompt_token_ids):
            prompt, start = state.prompt_token_ids, int(state.num_computed_tokens)
            chunk = Chunk(request, len(prompt), start, int(scheduled[request]), offset, partial(to_host, prompt))
            chunks.append(chunk)
            offset += chunk.stop - chunk.start
    return RunnerStep(chunks, list(scheduled), offset)


class _TappedModel:
    def __init__(self, model: Any, tap: Tap) -> None:
        self._model, self._tap = model, tap

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._model, name)
        return self._tap(attribute) if name == "compute_logits" else attribute


@contextmanager
def v1_tapped(arguments: Arguments, tap: Tap) -> Iterator[None]:
    runner = arguments["self"]
    model = runner.model
    runner.model = _TappedModel(model, tap)
    try:
        yield
    finally:
        runner.model = model
