"""A timed request. All that can be done before it is released is done before."""

import json
import selectors
import ssl
import time

from enginecompare.base.jsonio import Json
from enginecompare.base.version import __version__
from enginecompare.client.reply import Reply
from enginecompare.client.streams import read_to_the_end
from enginecompare.client.wire import EventParser, ResponseReader, Route
from enginecompare.engines.adapter import Endpoint
from enginecompare.engines.http import retry_after_s, root_cause, url_of

CHAT_ROUTE = "/v1/chat/completions"
_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "text/event-stream",
    "Accept-Encoding": "identity",
    "User-Agent": f"enginecompare/{__version__}",
}
_READ_BYTES = 65_536
_CONNECT_TIMEOUT_S = 30.0
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Exchange:
    """One request on a connection of its own, with no retry. Errors are recorded in its reply, never raised."""

    def __init__(
        self, endpoint: Endpoint, route: str, body: Json, idle_timeout_s: float, max_chunks: int | None = None
    ) -> None:
        self.reply, self.is_over = Reply(), False
        self._route = Route.to(url_of(endpoint, route, with_query=True))
        self._idle_s, self._max_chunks = idle_timeout_s, max_chunks
        self._unsent = memoryview(self._route.post(_HEADERS | endpoint.credentials, json.dumps(body).encode()))
        self._response, self._events = ResponseReader(), EventParser()
        self._opening, self._last_event = b"", 0.0

    def send(self) -> Reply:
        self.connect()
        read_to_the_end([self])
        return self.reply

    def connect(self) -> None:
        started = time.monotonic()
        try:
            self.socket = self._route.connect(min(_CONNECT_TIMEOUT_S, self._idle_s))
        except Exception as error:  # each library on the way has errors of its own
            self._fail(f"failed: {root_cause(error)}")
        self.reply.connect_s = time.monotonic() - started

    def release(self) -> None:
        reply = self.reply
        reply.wall_send = time.time()
        reply.t_send = reply.t_end = self._last_event = time.monotonic()
        if not self.is_over:
            self.write()

    @property
    def awaited(self) -> int:
        return selectors.EVENT_READ | selectors.EVENT_WRITE if self._unsent else selectors.EVENT_READ

    def write(self) -> None:
        try:
            self._unsent = self._unsent[self.socket.send(self._unsent) :]
        except _NOT_YET:
            pass
        except OSError:  # reading will tell why, perhaps with a refusal that came before the server hung up
            self._unsent = memoryview(b"")

    def read(self) -> None:
        try:
            received = self.socket.recv(_READ_BYTES)
            now = time.monotonic()
            self._take(self._response.feed(received), now)
        except _NOT_YET:
            pass
        except Exception as error:  # whatever a server sends, it is this request's result
            self._fail(f"failed: {_in_our_words(error)}", f"{root_cause(error)}\nThe reply began: {self._begun}")

    def check_patience(self, now: float) -> None:
        # Only events count: comments keep a socket busy, but mean nothing.
        if now - self._last_event > self._idle_s:
            self._fail(f"timeout: no event for {self._idle_s:g} s")

    @property
    def _begun(self) -> str:
        return self._opening.decode(errors="replace")

    def _fail(self, kind: str, text: str = "") -> None:
        self.reply.fail(kind, text)
        self.is_over = True

    def _take(self, body: bytes, now: float) -> None:
        reply, status, ended = self.reply, self._response.status, self._response.ended
        reply.http_status = status
        if status != 200:
            headers = self._response.headers
            reply.retry_after_s, reply.location = retry_after_s(headers), headers.get("location")
            self._opening += body
            if ended or len(self._opening) >= _READ_BYTES:
                self._fail(f"HTTP {status}", self._begun)
            return
        self._opening = self._opening or body
        payloads = self._events.feed(body)
        for payload in [*payloads, *self._events.finish()] if ended else payloads:
            self._last_event = now
            reply.take(payload, now)
            if reply.done or reply.error or (self._max_chunks and reply.chunks >= self._max_chunks):
                self.is_over = True
                return
        self.is_over = ended
        if ended:
            reply.note_end()
        if ended and not (reply.finish_reason or reply.has_closing_usage):
            kind = f"stream closed: it had no finish reason, closing usage or [DONE], after {reply.chunks} chunks"
            self._fail(kind, "" if reply.chunks else self._begun)


def _in_our_words(error: Exception) -> str:
    """The system's messages quote nothing. A parser's may."""
    return root_cause(error) if isinstance(error, OSError) else f"the reply cannot be read ({type(error).__name__})"
