"""How much time and CPU the client adds: `ec block-t` beside aiperf, against a server whose timing is known.

python tools/bench_client.py [--aiperf PATH --tokenizer FOLDER] [--streams 16 128]
"""

import argparse
import asyncio
import json
import math
import multiprocessing
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

FIRST_S, GAP_S, TOKENS, GROUPS = 0.1, 0.01, 512, 2
PROTOCOL = """
format = 1
title = "Client benchmark"
arms.scripted = {{ engine = "url", url = "{url}" }}
tasks.short = {{ file = "stage0/small/throughput.toml", take = 4 }}
[block_t]
arms = ["scripted"]
lengths = [256]
levels = [{streams}]
replicates = {groups}
max_tokens = {tokens}
contents.prose = {{ tasks = ["short"] }}
"""


def http_chunk(payload: str) -> bytes:
    data = f"data: {payload}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


def event(choices: list[dict[str, object]], **more: object) -> bytes:
    head = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 0, "model": "scripted"}
    return http_chunk(json.dumps(head | {"choices": choices} | more))


TOKEN = event([{"index": 0, "delta": {"content": " oak"}, "finish_reason": None}])
ENDING = (
    event([{"index": 0, "delta": {}, "finish_reason": "length"}])
    + event([], usage={"prompt_tokens": 256, "completion_tokens": TOKENS, "total_tokens": 256 + TOKENS})
    + http_chunk("[DONE]")
    + b"0\r\n\r\n"
)


class Scripted(asyncio.Protocol):
    """Its clock starts when a request's last byte is read."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.transport, self.received, self.loop = transport, b"", asyncio.get_running_loop()

    def data_received(self, data: bytes) -> None:
        self.received += data
        head, complete, body = self.received.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: *(\d+)", head)
        if not complete or (length and len(body) < int(length[1])):
            return
        self.received, self.read_at = b"", self.loop.time()
        first = self.read_at + FIRST_S
        if head.startswith(b"POST"):
            self.transport.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
            )
            self.loop.call_at(first, self.write_token, first, 1)
        else:
            self.transport.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")

    def write_token(self, due: float, number: int) -> None:
        if number == TOKENS:
            self.transport.write(TOKEN + event([], timings={"read_at": self.read_at}) + ENDING)
        elif not self.transport.is_closing():
            self.transport.write(TOKEN)
            self.loop.call_at(due + GAP_S, self.write_token, due + GAP_S, number + 1)


def serve(listener: socket.socket) -> None:
    loop = asyncio.new_event_loop()
    loop.run_until_complete(loop.create_server(Scripted, sock=listener, backlog=1024))
    loop.run_forever()


class Measured(NamedTuple):
    first_s: float
    decode: float
    cpu_s: float
    queue_s: float = math.nan
    """From a request's write until the server got round to reading it. It is part of `first_s`."""
    spread_s: float = math.nan
    """From the release of a group's first request to that of its last."""


def cpu_seconds_of(command: list[str], folder: Path) -> float:
    """Of the whole command, with its start-up and the processes that it waited for."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("EC_")}
    environment |= {"EC_RUN": "run", "EC_DATA_DIR": str(folder / "data")}
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return float(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)


def measure_ec(url: str, streams: int, folder: Path) -> Measured:
    (folder / "study").mkdir()
    (folder / "study/protocol.toml").write_text(PROTOCOL.format(url=url, streams=streams, groups=GROUPS, tokens=TOKENS))
    ec = [sys.executable, "-m", "enginecompare"]
    cpu = cpu_seconds_of([*ec, "build-prompts", "--protocol", "./study"], folder)
    cpu += cpu_seconds_of([*ec, "block-t", "scripted", "--model", "scripted", "--no-probe"], folder)
    batches = json.loads((folder / "run/t/scripted-block-t.json").read_text())["batches"]
    requests = [request for batch in batches for request in batch["groups"][0]]
    return Measured(
        first_s=median(request["ttft_s"] for request in requests),
        decode=median(request["decode_tok_s"] for request in requests),
        cpu_s=cpu,
        queue_s=median(request["server_timings"]["read_at"] - request["t_send"] for request in requests),
        spread_s=median(batch["client"][0]["release_spread_s"] for batch in batches),
    )


def measure_aiperf(program: str, tokenizer: str, url: str, streams: int, folder: Path) -> Measured:
    flags = (
        f"--model scripted --url {url} --endpoint-type chat --streaming --concurrency {streams} "
        f"--request-count {GROUPS * streams} --isl 256 --osl {TOKENS} --use-server-token-count --ui-type none "
        "--no-gpu-telemetry --no-server-metrics --artifact-dir aiperf"
    )
    cpu = cpu_seconds_of([program, "profile", *flags.split(), "--tokenizer", tokenizer], folder)
    export = json.loads((folder / "aiperf/profile_export_aiperf.json").read_text())
    return Measured(export["time_to_first_token"]["p50"] / 1000, 1000 / export["inter_token_latency"]["p50"], cpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aiperf", type=Path, help="The aiperf program, in an environment of its own.")
    parser.add_argument("--tokenizer", type=Path, help="A folder with any tokenizer, for aiperf's prompts.")
    parser.add_argument("--streams", type=int, nargs="+", default=[16, 128])
    options = parser.parse_args()
    if options.aiperf and not options.tokenizer:
        parser.error("--aiperf needs --tokenizer")

    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    multiprocessing.Process(target=serve, args=(listener,), daemon=True).start()
    print("client  streams  added first token, ms  of it in queue  release, ms  decode error  CPU, s  load before")
    for streams in options.streams:
        for client in ("ec", "aiperf") if options.aiperf else ("ec",):
            load = os.getloadavg()[0]
            with tempfile.TemporaryDirectory() as folder:
                if client == "ec":
                    measured = measure_ec(url, streams, Path(folder))
                else:
                    paths = str(options.aiperf.absolute()), str(options.tokenizer.absolute())
                    measured = measure_aiperf(*paths, url, streams, Path(folder))
            print(
                f"{client:6} {streams:8} {1000 * (measured.first_s - FIRST_S):22.1f} {1000 * measured.queue_s:15.1f}"
                f" {1000 * measured.spread_s:12.1f} {measured.decode * GAP_S - 1:+13.2%}"
                f" {measured.cpu_s:7.1f} {load:12.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
