"""SGLang 1.0.1's native API, as its source and its recorded replies have it, with a toy for a model.

`--fault` makes it go wrong. `--early` is a version without flat rows, `/ready`, `/server_info` and `extra_key`.
"""

import argparse
import base64
import json
import operator
from itertools import takewhile

import numpy as np
from scripted_server import Call, ScriptedServer


def fake_logits(tokens, vocab):
    """Each row depends on all tokens up to its own, and has ties."""
    seeds = np.cumsum((np.asarray(tokens) + 1) * np.arange(1, len(tokens) + 1))
    return np.array([np.round(3 * np.random.default_rng(seed).normal(size=vocab), 1) for seed in seeds.tolist()])


class NativeCall(Call):
    def do_POST(self):
        if self.path.startswith("/v1/"):
            super().do_POST()
            return
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.received.append((self.path, body))
        if self.path.startswith("/flush_cache"):
            if server.fault == "busy" or "timeout=" not in self.path:
                self.answer(400, "Flush cache failed.\n")
                return
            server.cache.clear()
            self.answer(200, "Cache flushed.\n")
        elif body["top_logprobs_num"] > server.vocab:
            self.answer(400, {"error": {"message": f"top_logprobs must be an integer in [0, {server.vocab}]"}})
        else:
            self.answer(200, {"text": "", "output_ids": [], "meta_info": server.meta_info(body)})


class FakeSglang(ScriptedServer):
    def __init__(self, vocab, port=0, early=False, fault=None, settings=()):
        super().__init__(port=port)
        self.RequestHandlerClass = NativeCall
        self.vocab, self.early, self.fault, self.cache, self.received = vocab, early, fault, {}, []
        info = {"version": "0.4.0" if early else "1.0.1", "dtype": "auto", "api_key": "hunter2", "model_path": "/srv/m"}
        self.pages = {
            "/v1/models": {"data": [{"id": "toy", "owned_by": "sglang", "root": "toy", "max_model_len": 4096}]},
            "/health": "",
            "/get_server_info" if early else "/server_info": info | {"max_total_num_tokens": 8192} | dict(settings),
        } | ({} if early else {"/ready": ""})

    def meta_info(self, body):
        tokens, start, k = body["input_ids"], body["logprob_start_len"], body["top_logprobs_num"]
        tokens = tokens[:20] if self.fault == "truncated" else tokens
        key = None if self.early else body.get("extra_key")
        cached = min(start, len(list(takewhile(bool, map(operator.eq, tokens, self.cache.get(key, []))))))
        self.cache[key] = tokens
        logits = fake_logits(tokens, self.vocab)
        rows = logits if self.fault == "logits" else logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        rows = rows.astype(np.float32)[start:-1]
        if self.fault == "nan":
            rows[5:6] = np.nan
        if self.fault == "masked":
            rows[:, 7] = -np.inf
        echoed = [token if token < self.vocab - 1 else 0 for token in tokens[start:]]
        echoed[-1] += self.fault == "other-token"
        actual = [None, *(_number(row[token]) for row, token in zip(rows, tokens[start + 1 :], strict=True))]
        if self.fault == "shifted":
            rows = np.roll(rows, 1, axis=0)
        ids = self.vocab - 1 - np.argsort(-rows[:, ::-1], axis=1, kind="stable")[:, :k]  # ties to the higher id
        values = np.take_along_axis(rows, ids, axis=1)
        meta = {
            "prompt_tokens": len(tokens),
            "cached_tokens": 16 if self.fault == "cached" else cached,
            "input_token_logprobs": [[value, token, None] for value, token in zip(actual, echoed, strict=False)],
        }
        if self.early or not body.get("return_flat_raw_top_logprobs_b64"):
            nested = [
                [[_number(value), token, None] for value, token in zip(*row, strict=True)]
                for row in zip(values, ids.tolist(), strict=True)
            ]
            return meta | {"input_top_logprobs": [None, *nested]}
        return meta | {
            "input_top_logprobs_val_flat_b64": base64.b64encode(values.astype("<f4").tobytes()).decode(),
            "input_top_logprobs_idx_flat_b64": base64.b64encode(ids.astype("<i4").tobytes()).decode(),
            "input_top_logprobs_val_flat_b64_dtype": "float32",
            "input_top_logprobs_idx_flat_b64_dtype": "int32",
            "input_top_logprobs_shape": list(ids.shape),
            "input_top_logprobs_null_prefix": 1,
        }


def _number(value):
    return float(value) if np.isfinite(value) else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--vocab", type=int, default=400)
    parser.add_argument("--early", action="store_true")
    options, _ = parser.parse_known_args()
    FakeSglang(options.vocab, options.port, options.early, settings={"enable_tf32_matmul": True}).serve_forever()
