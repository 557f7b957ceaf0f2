"""How much time and CPU the client adds: `ec block-t` beside aiperf, against a server whose timing is known.

python tools/bench_client.py [--aiperf PATH --tokenizer FOLDER]
    [--streams 16 128] [--schemes http https] [--repeats 3]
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
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

FIRST_S, GAP_S, TOKENS, GROUPS = 0.1, 0.01, 512, 2
TARGET_RATIO = 1 / 3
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
        if number == TOKENS:  # ec keeps only the timings that it knows, so the moment of reading travels as one
            self.transport.write(TOKEN + event([], timings={"prompt_ms": 1000 * self.read_at}) + ENDING)
        elif not self.transport.is_closing():
            self.transport.write(TOKEN)
            self.loop.call_at(due + GAP_S, self.write_token, due + GAP_S, number + 1)


def serve(listener: socket.socket, certificate: Path | None) -> None:
    context = None
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(loop.create_server(Scripted, sock=listener, backlog=1024, ssl=context))
    loop.run_forever()


def start_server(scheme: str, folder: Path) -> str:
    """Its URL. For https, the clients that are started from now on trust its certificate, and check it."""
    certificate = folder / "certificate.pem" if scheme == "https" else None
    if certificate:
        request = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=benchmark"
            " -addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
        )
        certificate.write_bytes(subprocess.run(request.split(), check=True, capture_output=True).stdout)
        os.environ.update(REQUESTS_CA_BUNDLE=str(certificate), SSL_CERT_FILE=str(certificate))
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    multiprocessing.Process(target=serve, args=(listener, certificate), daemon=True).start()
    return f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"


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
        queue_s=median(request["server_timings"]["prompt_ms"] / 1000 - request["t_send"] for request in requests),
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


def compare(url: str, streams: int, options: argparse.Namespace) -> str | None:
    """Print a line for each measurement, with the clients taking turns. Gives their ratio in words."""
    scheme, added = url.partition(":")[0], dict[str, list[float]]()
    for client in (["ec", "aiperf"] if options.aiperf else ["ec"]) * options.repeats:
        load = os.getloadavg()[0]
        with tempfile.TemporaryDirectory() as folder:
            if client == "ec":
                measured = measure_ec(url, streams, Path(folder))
            else:
                paths = str(options.aiperf.absolute()), str(options.tokenizer.absolute())
                measured = measure_aiperf(*paths, url, streams, Path(folder))
        added.setdefault(client, []).append(1000 * (measured.first_s - FIRST_S))
        print(
            f"{client:6} {scheme:>7} {streams:8} {added[client][-1]:22.1f} {1000 * measured.queue_s:15.1f}"
            f" {1000 * measured.spread_s:12.1f} {measured.decode * GAP_S - 1:+13.2%}"
            f" {measured.cpu_s:7.1f} {load:12.1f}",
            flush=True,
        )
    if not options.aiperf:
        return None
    ours, theirs = median(added["ec"]), median(added["aiperf"])
    outcome = "within" if ours <= TARGET_RATIO * theirs else "OVER"
    return (
        f"{scheme}, {streams} streams: ec adds {ours:.1f} ms and aiperf {theirs:.1f} ms, a ratio of"
        f" {ours / theirs:.2f}, {outcome} the target of {TARGET_RATIO:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aiperf", type=Path, help="The aiperf program, in an environment of its own.")
    parser.add_argument("--tokenizer", type=Path, help="A folder with any tokenizer, for aiperf's prompts.")
    parser.add_argument("--streams", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--schemes", nargs="+", choices=["http", "https"], default=["http", "https"])
    parser.add_argument("--repeats", type=int, default=3, help="The ratio is of the medians.")
    options = parser.parse_args()
    if options.aiperf and not options.tokenizer:
        parser.error("--aiperf needs --tokenizer")

    print(
        "client  scheme  streams  added first token, ms  of it in queue  release, ms  decode error  CPU, s  load before"
    )
    with tempfile.TemporaryDirectory() as folder:
        urls = [start_server(scheme, Path(folder)) for scheme in options.schemes]
        ratios = [compare(url, streams, options) for url in urls for streams in options.streams]
    print(*filter(None, ratios), sep="\n")


if __name__ == "__main__":
    main()
