"""The streaming client. All that can be done before a request is released is done before."""

import gc
import json
import resource
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import ReadTimeoutError

from enginecompare.base.errors import MachineError
from enginecompare.base.jsonio import Json
from enginecompare.base.secrets import authorization
from enginecompare.engines.adapter import Endpoint
from enginecompare.engines.http import root_cause, session_for
from enginecompare.serving.events import EventParser
from enginecompare.serving.held_requests import hold_requests
from enginecompare.serving.reply import Reply
from enginecompare.serving.shared_reader import READ_BYTES, SharedReader
from enginecompare.stats.bootstrap import quantile

CHAT_ROUTE = "/v1/chat/completions"

_CONNECT_TIMEOUT_S = 30.0
_LAG_TICK_S = 0.02
_SPARE_FILES = 256


class Exchange:
    """One request on a connection of its own, with no retry."""

    def __init__(
        self, endpoint: Endpoint, route: str, body: Json, idle_timeout_s: float, max_chunks: int | None = None
    ) -> None:
        self.reply = Reply()
        self._idle_s, self._max_chunks = idle_timeout_s, max_chunks
        headers = {"Content-Type": "application/json", "Accept": "text/event-stream", "Accept-Encoding": "identity"}
        url = endpoint.url + route
        self._request = requests.Request(
            "POST", url, headers | authorization(endpoint.key), data=json.dumps(body).encode()
        ).prepare()
        with session_for(url) as session:
            found = session.merge_environment_settings(url, {}, True, True, None)
        self._route: Json = {"verify": found["verify"], "proxies": found["proxies"]}
        self._adapter = HTTPAdapter(pool_connections=1, pool_maxsize=1)
        self._parser, self._opening, self._last_event = EventParser(), b"", 0.0
        self._release: Callable[[], object] | None = None

    def connect(self) -> None:
        """Open the connection that `send` will find waiting. If this fails, `send` tries once more and records why."""
        started = time.monotonic()
        with suppress(Exception):
            pool: Any = self._adapter.get_connection_with_tls_context(self._request, **self._route)
            hold_requests(pool, self._start_clock)
            self._adapter.cert_verify(pool, self._request.url, self._route["verify"], None)  # type: ignore[no-untyped-call]
            if pool.proxy is None:
                connection = pool._get_conn()  # neither library has a public way to connect early
                try:
                    connection.timeout = min(_CONNECT_TIMEOUT_S, self._idle_s)
                    connection.connect()
                finally:
                    pool._put_conn(connection)
        self.reply.connect_s = time.monotonic() - started

    def _start_clock(self) -> None:
        release, self._release = self._release, None
        if release:
            release()
        self.reply.wall_send, self.reply.t_send = time.time(), time.monotonic()

    def send(self, release: Callable[[], object] | None = None, reader: SharedReader | None = None) -> Reply:
        """After `connect`, the request is written, and its clock started, the moment that `release` returns."""
        reply = self.reply
        self._start_clock()
        self._release = release
        try:
            timeout = min(_CONNECT_TIMEOUT_S, self._idle_s), self._idle_s
            with self._adapter.send(self._request, stream=True, timeout=timeout, **self._route) as response:
                reply.http_status = response.status_code
                if response.status_code == 200:
                    self._read_body(response, reader)
                else:
                    reply.fail(
                        f"HTTP {response.status_code}",
                        response.raw.read(READ_BYTES, decode_content=True).decode(errors="replace"),
                    )
        except (TimeoutError, ReadTimeoutError, requests.ReadTimeout):
            reply.fail("timeout", f"no event for {self._idle_s:g} s")
        except Exception as error:
            reply.fail("failed", root_cause(error))
        finally:
            self._adapter.close()
            if self._release:  # it failed before the write, and the others of its group are waiting
                self._start_clock()
        reply.t_end = time.monotonic()
        return reply

    def _read_body(self, response: requests.Response, reader: SharedReader | None) -> None:
        self._last_event = time.monotonic()
        if reader and reader.can_read(response):
            reader.read(response, self._take, self._idle_s)
            return
        while not self._take(response.raw.read1(READ_BYTES, decode_content=True), time.monotonic()):
            pass

    def _take(self, received: bytes, now: float) -> bool:
        """Take in a part of the body, or nothing at its end. True when the reply is over."""
        reply = self.reply
        self._opening = self._opening or received
        for payload in self._parser.feed(received) if received else self._parser.finish():
            self._last_event = now
            reply.take(payload, now)
            if reply.done or reply.error or (self._max_chunks and reply.chunks >= self._max_chunks):
                return True
        if received and now - self._last_event > self._idle_s:  # comments keep a socket busy, but mean nothing
            raise TimeoutError
        if not (received or reply.finish_reason or reply.usage):
            opening = self._opening.decode(errors="replace")
            seen = f"after {reply.chunks} chunks" if reply.chunks else f"and began: {opening}"
            reply.fail("stream closed", f"it had no finish reason, usage or [DONE], {seen}")
        return not received


def allow_connections(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + _SPARE_FILES
    if soft != resource.RLIM_INFINITY and soft < needed:
        if hard != resource.RLIM_INFINITY and hard < needed:
            raise MachineError(
                f"{count} streams need {needed} open files, and the limit is {hard}. Raise it with `ulimit -n`."
            )
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


@contextmanager
def _without_collection() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def send_together(exchanges: Sequence[Exchange]) -> Json:
    """Release requests together and wait for all. Returns how much the client itself got in the way."""
    allow_connections(len(exchanges))
    release, reader = threading.Barrier(len(exchanges) + 1), SharedReader()

    def stream(exchange: Exchange) -> None:
        exchange.connect()
        exchange.send(release.wait, reader)

    threads = [threading.Thread(target=stream, args=(exchange,), daemon=True) for exchange in exchanges]
    lags = [0.0]
    with _without_collection(), closing(reader):
        for thread in threads:
            thread.start()
        release.wait()
        started, cpu_started = time.monotonic(), time.process_time()
        for thread in threads:
            # How late this thread wakes is how late the reading thread can be to read the clock.
            while thread.is_alive():
                before = time.monotonic()
                thread.join(_LAG_TICK_S)
                lags.append(max(0.0, time.monotonic() - before - _LAG_TICK_S))
    sends = [exchange.reply.t_send for exchange in exchanges]
    return {
        "release_spread_s": max(sends) - min(sends),
        "lag_p99_s": quantile(sorted(lags), 0.99),
        "lag_max_s": max(lags),
        "cpu_s": time.process_time() - cpu_started,
        "wall_s": time.monotonic() - started,
    }
