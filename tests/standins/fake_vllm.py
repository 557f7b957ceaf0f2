"""A stand-in for vLLM: its batching, the methods that the capture plugin wraps, its plugin loading and its routes.

It runs as a program, ignores the flags that it does not know, and needs only numpy (and torch for --dtype bfloat16).
Its modules exist only once `vllm_modules` is on sys.meta_path, and are then imported as late as the real ones.
"""

import argparse
import hashlib
import importlib
import os
import sys
import threading
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from importlib.metadata import entry_points
from types import SimpleNamespace

import numpy as np
from scripted_server import ScriptedServer, steady

VERSION = "0.0.fake"
V1_MODULE, V2_MODULE = "vllm.v1.worker.gpu_model_runner", "vllm.v1.worker.gpu.sample.prompt_logprob"
LOGITS_SLICE = 1024
SLOTS = 16
FAULTS = {
    "no-plugins": "loads no plugin",
    "bypass": "computes prompt log-probs somewhere that is not hooked",
    "new-parameter": "its V2 method takes one more parameter",
    "new-batch": "its V2 batch lacks a field",
    "shifted": "reports a batch offset that is one row too small",
    "cache-hit": "skips the first 16 tokens of a longer prompt, and says so",
    "silent-cache-hit": "does the same without saying so",
    "logits-mode": "returns logits where log-probs belong",
    "nan": "row 5 of a prompt holds NaN",
}
process = SimpleNamespace(rank=0, fault=None)


def fake_logits(tokens, vocab, noise=0.0, seed=0):
    """All rows of a prompt. They equal toy_engine.toy_rows for a window that scores every row."""
    tokens = np.asarray(tokens)
    key = int(hashlib.sha256(tokens.astype("<u4").tobytes()).hexdigest()[:8], 16)
    shared = np.random.default_rng(key)
    rows = shared.normal(size=(len(tokens) - 1, vocab))
    rows[np.arange(len(rows)), tokens[1:]] += shared.uniform(2, 9, len(rows))
    return (rows + noise * np.random.default_rng([key, seed]).normal(size=rows.shape)).astype(np.float32)


@dataclass
class Request:
    id: str
    prompt_token_ids: list
    rows: np.ndarray | None = None
    """Those of its prompt, if it wants prompt log-probs."""
    num_computed_tokens: int = 0
    prefill_len: int = 0
    scored: dict = field(default_factory=dict)
    """By row, the logits from which the engine takes its own log-probs."""


class Model:
    """Its hidden states are already logits, which it only gives their type."""

    def __init__(self, dtype):
        self.dtype = dtype

    def compute_logits(self, hidden_states):
        if self.dtype != "bfloat16":
            return hidden_states.astype(self.dtype)
        import torch

        return torch.from_numpy(hidden_states).to(torch.bfloat16)


def as_float32(logits):
    return logits.astype(np.float32) if isinstance(logits, np.ndarray) else logits.float().numpy()


def slice_by_slice(logits_fn, hidden_states):
    starts = range(0, len(hidden_states), LOGITS_SLICE)
    return np.concatenate([as_float32(logits_fn(hidden_states[start : start + LOGITS_SLICE])) for start in starts])


def request_by_request(runner, hidden_states, scheduled):
    logits = np.zeros_like(hidden_states)
    for request_id in runner.num_prompt_logprobs:
        request, offset = runner.requests[request_id], runner.offsets[request_id]
        count = min(scheduled[request_id], len(request.prompt_token_ids) - 1 - request.num_computed_tokens)
        if count > 0:
            span = slice(offset, offset + count)
            logits[span] = as_float32(runner.model.compute_logits(hidden_states[span]))
    return logits


class VllmModules:
    """Finds and loads `vllm.*`. Each import makes new classes, so that one test's patches do not reach another."""

    def find_spec(self, name, path, target=None):
        if any(f"{known}.".startswith(f"{name}.") for known in (V1_MODULE, V2_MODULE, "vllm.distributed")):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        class GPUModelRunner:
            def _get_prompt_logprobs_dict(self, hidden_states, num_scheduled_tokens):
                return request_by_request(self, hidden_states, num_scheduled_tokens)

        class PromptLogprobsWorker:
            def compute_prompt_logprobs(
                self, logits_fn, hidden_states, input_batch, all_token_ids, num_computed_tokens, prompt_lens
            ):
                return slice_by_slice(logits_fn, hidden_states)

        class LaterWorker:
            def compute_prompt_logprobs(self, logits_fn, hidden_states, input_batch, ids, computed, lengths, more=None):
                return slice_by_slice(logits_fn, hidden_states)

        if module.__name__ == V1_MODULE:
            module.GPUModelRunner = GPUModelRunner
        elif module.__name__ == V2_MODULE:
            module.PromptLogprobsWorker = LaterWorker if process.fault == "new-parameter" else PromptLogprobsWorker
        elif module.__name__ == "vllm.distributed":
            module.get_tensor_model_parallel_rank = lambda: process.rank


vllm_modules = VllmModules()


class Worker:
    def __init__(self, runner, vocab, dtype="float32", ranks=1):
        self.vocab, self.model, self.ranks = vocab, Model(dtype), ranks
        if runner == "v1":
            self.hooked, self._call = importlib.import_module(V1_MODULE).GPUModelRunner(), self._call_v1
        else:
            self.hooked, self._call = importlib.import_module(V2_MODULE).PromptLogprobsWorker(), self._call_v2

    def step(self, batch):
        """Computes `count` more tokens of each (request, count), in that order."""
        bounds = np.cumsum([0, *(count for _, count in batch)])
        hidden = np.random.default_rng(0).normal(size=(bounds[-1], self.vocab)).astype(np.float32)
        spans = []
        for (request, count), offset in zip(batch, bounds, strict=False):
            if request.rows is not None:
                rows = request.rows[request.num_computed_tokens : request.num_computed_tokens + count]
                hidden[offset : offset + len(rows)] = rows
                spans.append((request, offset, len(rows)))
        if process.fault == "bypass":
            logits = slice_by_slice(self.model.compute_logits, hidden)
        else:
            for process.rank in reversed(range(self.ranks)):
                logits = self._call(batch, bounds, -hidden if process.rank else hidden)
        for request, offset, count in spans:
            request.scored.update(enumerate(logits[offset : offset + count], request.num_computed_tokens))
        for request, count in batch:
            request.num_computed_tokens += count

    def _call_v1(self, batch, bounds, hidden):
        runner = self.hooked
        runner.model, runner.requests = self.model, {request.id: request for request, _ in batch}
        runner.offsets = dict(zip(runner.requests, bounds, strict=False))
        # In the order of arrival, which is not that of the batch.
        runner.num_prompt_logprobs = {request.id: 0 for request, _ in reversed(batch) if request.rows is not None}
        return runner._get_prompt_logprobs_dict(hidden, {request.id: count for request, count in batch})

    def _call_v2(self, batch, bounds, hidden):
        requests = [request for request, _ in batch]
        slots = SLOTS - 1 - np.arange(len(batch))
        lengths, computed, wanting = np.zeros(SLOTS, int), np.zeros(SLOTS, int), np.zeros(SLOTS, bool)
        token_ids = np.zeros((SLOTS, max(len(request.prompt_token_ids) for request in requests) + 8), np.int32)
        for slot, request in zip(slots, requests, strict=True):
            lengths[slot], computed[slot] = len(request.prompt_token_ids), request.num_computed_tokens
            wanting[slot], token_ids[slot, : lengths[slot]] = request.rows is not None, request.prompt_token_ids
        prefill = np.maximum(lengths[slots], [request.prefill_len for request in requests])
        input_batch = SimpleNamespace(
            req_ids=[request.id for request in requests],
            idx_mapping_np=slots,
            query_start_loc_np=bounds - (process.fault == "shifted"),
            num_scheduled_tokens=np.diff(bounds),
            num_computed_prefill_tokens_np=np.minimum(computed[slots], prefill),
            prefill_len_np=prefill,
            num_tokens=int(bounds[-1]),
        )
        if process.fault == "new-batch":
            del input_batch.prefill_len_np
        self.hooked.uses_prompt_logprobs = wanting
        return self.hooked.compute_prompt_logprobs(
            self.model.compute_logits, hidden, input_batch, token_ids, computed, lengths
        )


def decoding(name):
    return Request(name, [1, 2, 3], num_computed_tokens=5)


def load_plugins():
    allowed = os.environ.get("VLLM_PLUGINS")
    for entry in entry_points(group="vllm.general_plugins"):
        if allowed is None or entry.name in allowed.split(","):
            entry.load()()


def prompt_entry(logits, token, top_k):
    values = logits if process.fault == "logits-mode" else logits - np.logaddexp.reduce(logits.astype(np.float64))
    chosen = [token, *np.argsort(-values, kind="stable")[:top_k]]
    # vLLM clamps minus infinity, which JSON cannot hold.
    return {
        str(index): {"logprob": float(np.fmax(np.float32(values[index]), -9999.0)), "decoded_token": "?"}
        for index in chosen
    }


class FakeVllm(ScriptedServer):
    def __init__(self, options):
        super().__init__(self.answer, options.port, host=options.host)
        self.options, self.chat, self.engine = options, steady(options.first_s, options.gap_s), threading.Lock()
        self.worker = Worker(options.runner, options.vocab, options.dtype, options.tensor_parallel_size)
        self.busy_polls = options.busy_polls
        self.pages = {
            "/v1/models": {"data": [{"id": options.served_model_name, "max_model_len": options.max_model_len}]},
            "/health": "",
            "/version": {"version": VERSION},
            "/metrics": self.metrics,
        }

    def metrics(self):
        running, self.busy_polls = self.busy_polls > 0, self.busy_polls - 1
        labels = f'{{engine="0",model_name="{self.options.served_model_name}"}}'
        return (
            "# TYPE vllm:num_requests_running gauge\n"
            f"vllm:num_requests_running{labels} {running:.1f}\nvllm:num_requests_waiting{labels} 0.0\n"
        )

    def answer(self, call):
        top_k = call.body.get("prompt_logprobs")
        if top_k is None:
            self.chat(call)
        elif top_k > self.options.max_logprobs:
            call.answer(
                400, {"error": {"message": f"Requested prompt logprobs of {top_k}, which is above the maximum"}}
            )
        else:
            with self.engine:
                call.answer(200, self.score(f"cmpl-{call.number}-0", call.body["prompt"], top_k))

    def score(self, request_id, tokens, top_k):
        options, fault = self.options, process.fault or ""
        rows = fake_logits(tokens, options.vocab, options.noise, options.seed)
        if fault == "nan":
            rows[5:6, 0] = np.nan
        cached = 16 if fault.endswith("cache-hit") and len(tokens) > 16 else 0
        request = Request(request_id, tokens, rows, cached, scored=dict(enumerate(rows[:cached])))
        others = [(decoding(f"other-{index}"), 4) for index in range(options.decodes + (self.busy_polls >= 0))]
        while (left := len(tokens) - request.num_computed_tokens) > 0:
            self.worker.step([*others, (request, min(left, options.max_num_batched_tokens - 4 * len(others)))])
        entries = [prompt_entry(request.scored[row], token, top_k) for row, token in enumerate(tokens[1:])]
        details = {"cached_tokens": cached if fault == "cache-hit" else 0}
        return {
            "choices": [{"index": 0, "text": "?", "finish_reason": "length", "prompt_logprobs": [None, *entries]}],
            "usage": {"prompt_tokens": len(tokens), "completion_tokens": 1, "prompt_tokens_details": details},
        }


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--vocab", type=int, default=400)
    parser.add_argument("--noise", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--runner", choices=["v1", "v2"], default="v2")
    parser.add_argument("--served-model-name", default="fake")
    parser.add_argument("--max-model-len", type=int, default=1048576)
    parser.add_argument("--max-num-batched-tokens", type=int, default=2045)
    parser.add_argument("--max-logprobs", type=int, default=20)
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--decodes", type=int, default=0, help="requests of 4 rows ahead of the prompt in each batch")
    parser.add_argument("--busy-polls", type=int, default=-1, help="one more runs for so many reads of /metrics")
    parser.add_argument("--first_s", type=float, default=0.01)
    parser.add_argument("--gap_s", type=float, default=0.001)
    parser.add_argument("--fault", choices=FAULTS)
    options, _ = parser.parse_known_args()
    process.fault = options.fault
    sys.meta_path.insert(0, vllm_modules)
    for _ in range(0 if options.fault == "no-plugins" else 2):  # as the engine core and its worker both do
        load_plugins()
    FakeVllm(options).serve_forever()


if __name__ == "__main__":
    main()
