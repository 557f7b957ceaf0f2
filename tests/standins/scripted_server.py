"""An OpenAI-compatible server that does what a test scripts. It also runs as a program, for tests of launching."""

import argparse
import json
import math
import os
import random
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORDS = "ash birch cedar elm fir hazel larch maple oak pine rowan spruce willow yew".split()  # noqa: SIM905


class Call(BaseHTTPRequestHandler):
    """One request, with the means to answer it piece by piece."""

    protocol_version = "HTTP/1.1"
    streaming = False

    def log_message(self, *arguments):
        pass

    def setup(self):
        super().setup()
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        route = self.path.removeprefix(self.server.prefix)
        if route in self.server.pages and self.path.startswith(self.server.prefix):
            page = self.server.pages[route]
            self.answer(200, page() if callable(page) else page)
        else:
            self.answer(404, {"detail": "no such route"})

    def do_POST(self):
        self.started = time.monotonic()
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.startswith(f"{self.server.prefix}/v1/"):
            self.answer(404, {"detail": "no such route"})
            return
        with self.server.lock:
            self.number = len(self.server.calls)
            self.server.calls.append(self)
        self.server.script(self)
        if self.streaming:
            self.wfile.write(b"0\r\n\r\n")
            self.streaming = False

    @property
    def message(self):
        return self.body["messages"][0]["content"]

    def answer(self, status, content, headers=()):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def at(self, seconds):
        """Wait until so long after the request arrived."""
        time.sleep(max(0, self.started + seconds - time.monotonic()))

    def raw(self, data):
        if not self.streaming:
            self.streaming = True
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
        if data:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def event(self, content):
        self.raw(b"data: %s\n\n" % json.dumps(content | self.server.in_every_event).encode())

    def delta(self, **fields):
        self.event({"choices": [{"index": 0, "delta": fields}]})

    def finish_reply(self, reason="stop", **usage):
        """Finish reason, usage if any is given, and [DONE]."""
        self.event({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
        if usage:
            self.event({"choices": [], "usage": usage})
        self.raw(b"data: [DONE]\n\n")


def steady(first_s=0.01, gap_s=0.001):
    """A script: seeded words up to max_tokens, the first after `first_s` and then one every `gap_s`."""

    def script(call):
        words, tokens = random.Random(call.body.get("seed")), call.body["max_tokens"]
        for index in range(tokens):
            call.at(first_s + index * gap_s)
            call.delta(content=f" {words.choice(WORDS)}")
        prompt = call.body.get("prompt") or call.message.split()
        call.finish_reply("length", prompt_tokens=len(prompt), completion_tokens=tokens)

    return script


class ScriptedServer(ThreadingHTTPServer):
    daemon_threads = True
    block_on_close = False
    request_queue_size = 1024

    def __init__(self, script=None, port=0, prefix="", host="127.0.0.1"):
        super().__init__((host, port), Call)
        self.script, self.prefix = script or steady(), prefix
        self.pages = {"/v1/models": {"data": [{"id": "scripted"}]}}
        self.in_every_event = {}
        self.calls, self.lock = [], threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


def rate_limited(script, requests, window_s):
    """A script that takes so many requests in any window, and refuses the rest with 429 and Retry-After."""
    taken, lock = [], threading.Lock()

    def limited(call):
        with lock:
            now = time.monotonic()
            recent = [when for when in taken if when > now - window_s]
            if len(recent) < requests:
                taken.append(now)
        if len(recent) < requests:
            script(call)
        else:
            call.answer(429, {"error": "slow down"}, {"Retry-After": str(math.ceil(recent[0] + window_s - now))})

    return limited


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--first_s", type=float, default=0.01)
    parser.add_argument("--gap_s", type=float, default=0.001)
    parser.add_argument("--loading_s", type=float, default=0)
    parser.add_argument("--die_after_s", type=float)
    parser.add_argument("--die_at_request", action="store_true")
    options = parser.parse_args()
    print("loading the toy model", flush=True)
    if options.die_after_s is not None:
        time.sleep(options.die_after_s)
        raise SystemExit("the toy model does not fit")
    time.sleep(options.loading_s)
    script = (lambda call: os._exit(1)) if options.die_at_request else steady(options.first_s, options.gap_s)
    server = ScriptedServer(script, options.port)
    server.in_every_event = {"system_fingerprint": os.environ.get("TOY_VERSION", "toy 1").replace(" ", "-")}
    server.serve_forever()
