"""One thread that reads all of a group's streams.

Waking a thread for each token costs several times as much as reading the token, and the threads then queue for the
interpreter while the clock runs.
"""

import selectors
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import requests

from enginecompare.serving.chunks import ChunkDecoder

READ_BYTES = 65_536
_TICK_S = 0.05

Take = Callable[[bytes, float], bool]
"""Is given a part of a body, or nothing at its end, and the time of arrival. Says whether it has had enough."""


class _Stream:
    def __init__(self, sock: socket.socket, take: Take, idle_s: float) -> None:
        self.sock, self.outcome = sock, Future[None]()
        self.deadline = time.monotonic() + idle_s
        self._take, self._idle_s, self._chunks = take, idle_s, ChunkDecoder()

    def feed(self, received: bytes) -> bool:
        now = time.monotonic()
        self.deadline = now + self._idle_s
        if not received:
            raise ConnectionError("the connection closed before the end of the body")
        body = self._chunks.feed(received)
        return (bool(body) and self._take(body, now)) or (self._chunks.ended and self._take(b"", now))


class SharedReader:
    def __init__(self) -> None:
        self._selector, self._open = selectors.DefaultSelector(), True
        self._streams: set[_Stream] = set()
        threading.Thread(target=self._keep_reading, daemon=True).start()

    def close(self) -> None:
        self._open = False

    @staticmethod
    def can_read(response: requests.Response) -> bool:
        """TLS, compression and bodies that end with their connection are left to urllib3."""
        raw: Any = response.raw
        is_plain = type(getattr(raw.connection, "sock", None)) is socket.socket
        return is_plain and bool(raw.chunked) and "Content-Encoding" not in response.headers

    def read(self, response: requests.Response, take: Take, idle_s: float) -> None:
        """Wait until `take` has had enough. Raises what it raises, or TimeoutError after `idle_s` of silence."""
        raw: Any = response.raw
        stream = _Stream(raw.connection.sock, take, idle_s)
        stream.sock.setblocking(False)
        early = raw._fp.fp.read1(READ_BYTES)  # what came with the headers; there is no public way to it
        if not (early and stream.feed(early)):
            self._streams.add(stream)
            self._selector.register(stream.sock, selectors.EVENT_READ, stream)
            stream.outcome.result()

    def _keep_reading(self) -> None:
        next_check = 0.0
        with self._selector:
            while self._open:
                now = time.monotonic()
                for key, _ in self._selector.select(_TICK_S):
                    self._receive(key.data)
                if now > next_check:
                    next_check = now + _TICK_S
                    for stream in list(self._streams):
                        if stream.deadline < now and stream.sock in self._selector.get_map():
                            self._end(stream, TimeoutError())

    def _receive(self, stream: _Stream) -> None:
        try:
            if stream.feed(stream.sock.recv(READ_BYTES)):
                self._end(stream)
        except BlockingIOError:
            pass
        except Exception as error:
            self._end(stream, error)

    def _end(self, stream: _Stream, error: Exception | None = None) -> None:
        self._streams.remove(stream)
        self._selector.unregister(stream.sock)
        if error:
            stream.outcome.set_exception(error)
        else:
            stream.outcome.set_result(None)
