"""A stand-in for CuteAFD's coordinator: `cuteafd serve`, with the bench endpoint, and `cuteafd bench fidelity run`."""

import argparse
import json
import os
import signal
import sys
import threading
from pathlib import Path

import fake_fidelity
import numpy as np
from fake_vllm import fake_logits
from faults import fault_in
from safetensors.numpy import save_file
from scripted_server import Call, ScriptedServer
from toy_chat import chat_script


def cuteafd_logprobs(tokens, vocab, noise, score_from):
    """Row r predicts token r + 1. Where scoring starts sets the chunks, and so the numbers."""
    logits = fake_logits(tokens, vocab, noise, seed=score_from).astype(np.float64)
    return (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).astype(np.float32)


class Refusal(Exception):
    """A status and a message."""


class KeyedCall(Call):
    def _lacks_key(self):
        key = self.server.key
        return key and self.path.startswith("/v1/") and self.headers["Authorization"] != f"Bearer {key}"

    def _refuse(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.answer(401, {"error": {"message": "invalid API key", "code": "invalid_api_key"}})

    def do_GET(self):
        self._refuse() if self._lacks_key() else super().do_GET()

    def do_POST(self):
        self._refuse() if self._lacks_key() else super().do_POST()


class FakeCuteAfd(ScriptedServer):
    """A test may set `spoil`, which is given each probe's reply and its dump folder before the reply is sent."""

    def __init__(self, options):
        super().__init__(self.answer, int(options.listen.rpartition(":")[2]))
        self.RequestHandlerClass, self.options, self.slot, self.spoil = KeyedCall, options, threading.Lock(), None
        self.key = options.api_key_file and options.api_key_file.read_text().strip()
        self.model = json.loads((options.snapshot / "config.json").read_text())
        self.chat = chat_script(options.snapshot, options.model_id, "reasoning_content", 1, options.max_output_tokens)
        self.pages = {"/health": "", "/v1/models": {"data": [{"id": options.model_id}]}, "/v1/stats": {}}
        self.identity = {"model": options.model_id, "family": "glm5_flash", "snapshot": str(options.snapshot)}
        self.identity |= {"settings": f"fp8-prefill={options.fp8_prefill}", "build": "stand-in"}
        if options.enable_bench:
            self.pages["/v1/bench/status"] = lambda: {
                "active": {"kind": "probe"} if self.slot.locked() else None,
                "full_prefill_logits": options.full_prefill_logits,
                "checkpoint": options.model_id,
                "snapshot": str(options.snapshot),
            }

    def answer(self, call):
        if call.path == "/v1/chat/completions":
            self.chat(call)
        elif call.path != "/v1/bench/probe" or not self.options.enable_bench:
            call.answer(404, {"error": {"message": "no such route"}})
        elif not self.slot.acquire(blocking=False):
            call.answer(409, {"error": {"message": "a benchmark is running"}})
        else:
            try:
                status, reply = 200, self.probe(call.body)
            except Refusal as refusal:
                status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
            finally:
                self.slot.release()
            call.answer(status, reply)

    def _dump_folder(self, name):
        root = self.options.dump_root
        if root is None:
            raise Refusal(400, "dump_rows needs a dump root")
        folder = root / name
        if ".." in folder.parts or root not in folder.parents or folder.exists() or not folder.parent.is_dir():
            raise Refusal(400, "dump_rows must be a new directory under the dump root")
        return folder

    def probe(self, request):
        if not isinstance(request.get("body"), dict) or not request["body"].get("messages"):
            raise Refusal(400, "body must be a chat request")
        spec = request["spec"]
        tokens, path = spec["prompt_ids"], spec.get("score_path", "decode")
        folder = self._dump_folder(spec["dump_rows"]) if "dump_rows" in spec else None
        if "verify_rows" in spec and (path == "prefill" or not 1 <= spec["verify_rows"] <= 64):
            raise Refusal(400, "bad verify_rows")
        admitted = path == "decode" or self.options.full_prefill_logits
        rows = list(self._scored_rows(spec, folder)) if admitted else []
        probe = {
            "engine": "glm5_flash",
            "prompt_ids": tokens,
            "cached_tokens": 0 if spec.get("cold") else len(tokens) // 2,
            "cold": spec.get("cold", False),
            "no_speculation": spec.get("no_speculation", False),
            "score_path": path,
            "scored": len(rows),
            "generated": [],
            "error": None if admitted else "prefill scoring is not admitted",
            "rows": rows,
        }
        reply = {"timing": {"prompt_tokens": len(tokens)}, "content": "", "probe": probe, "server": dict(self.identity)}
        if self.spoil:
            self.spoil(reply, folder)
        return reply

    def _scored_rows(self, spec, folder):
        tokens = spec["prompt_ids"]
        first = min(max(spec["score_from"], 1), len(tokens) - 1)
        noise = self.model["noise"] / (2 if self.options.fp8_prefill == "off" else 1)
        logprobs = cuteafd_logprobs(tokens, self.model["vocab_size"], noise, first)
        positions = [p for p in range(first, len(tokens)) if p in spec.get("score_positions", [p])]
        for number, position in enumerate(positions):
            row = logprobs[position - 1]
            top = np.argsort(-row, kind="stable")[: max(1, spec.get("top_k", 1))].tolist()
            if folder:
                _dump_row(folder, number, position, row)
            yield {
                "position": position,
                "hash": "0" * 16,
                "argmax": top[0],
                "top": [[token, float(row[token])] for token in top],
                "wanted": [[token, float(row[token])] for token in spec.get("want", {}).get(str(position), [])],
                "finite": True,
            }


def _dump_row(folder, number, position, row):
    folder.mkdir(exist_ok=True)
    entry = {"position": position, "vocab_size": len(row), "file": f"row-{number:08d}.safetensors"}
    save_file({"log_probs": row}, folder / entry["file"])
    with (folder / "manifest.jsonl").open("a") as manifest:
        print(json.dumps(entry | {"tensor": "log_probs", "dtype": "F32", "byte_order": "little"}), file=manifest)


def serve_options(arguments):
    parser = argparse.ArgumentParser()
    for name in ("--snapshot", "--api-key-file", "--dump-root"):
        parser.add_argument(name, type=Path)
    for name in ("--model-id", "--listen", "--fp8-prefill"):
        parser.add_argument(name)
    for name in ("--enable-bench", "--full-prefill-logits"):
        parser.add_argument(name, action="store_true")
    parser.add_argument("--max-output-tokens", type=int, default=4096)
    return parser.parse_args(map(str, arguments))


if __name__ == "__main__":
    if sys.argv[1:4] == ["bench", "fidelity", "run"]:
        sys.exit(fake_fidelity.main(sys.argv[4:]))
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # process 1 has no default for it
    options = serve_options(sys.argv[2:])
    fault = fault_in(options.snapshot.parents[1])
    print("\x1b[32m INFO\x1b[0m loading")
    if fault == "crash" or (fault == "too large" and options.fp8_prefill == "off"):
        raise SystemExit("thread 'main' panicked: the experts do not fit")
    print(f"\x1b[32m INFO\x1b[0m pool \x1b[1m{3000 if fault == 'small pool' else 4726784}\x1b[0m tokens")
    server = FakeCuteAfd(options)
    if server.key:
        print(f"\x1b[34mDEBUG\x1b[0m accepting the key {server.key}")  # so that a test sees it masked
        print(f"backwards, {server.key[::-1]}")  # and can look for it
    server.serve_forever()
