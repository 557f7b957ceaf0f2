"""Releasing timed requests: together, each at its time, or from a queue.

Waking a thread for each token would cost several times as much as reading the token, and the threads would then queue
for the interpreter while the clock runs.
"""

import gc
import queue
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeVar

from enginecompare.base.console import Advance
from enginecompare.base.errors import MachineError
from enginecompare.base.stored import Stored
from enginecompare.client.reply import Reply
from enginecompare.compare.bootstrap import quantile

if TYPE_CHECKING:
    from enginecompare.client.exchange import Exchange


_TICK_S = 0.02
_SPARE_FILES = 256
_MOST_CONNECTING = 64
_ACCEPT_S = 0.0005
# Some servers give each open connection a worker, so none is opened long before it is needed.
_LEAST_LEAD_S = 0.05
# The system rounds a wait up to whole milliseconds.
_SHORTEST_WAIT_S = 0.001


class ClientLoad(Stored):
    """How much the client itself got in the way of one group."""

    release_spread_s: float
    """From the first request's release to the last's; or where each has its time, the most that one was late."""
    lag_p99_s: float
    """How long what had arrived could wait until it was read."""
    lag_max_s: float | None = None
    cpu_s: float
    wall_s: float


class _Streams:
    """The requests that have been released and are not over."""

    def __init__(self) -> None:
        self._selector, self._next_check = selectors.DefaultSelector(), 0.0
        self._started, self._cpu_started = time.monotonic(), time.process_time()
        self._lags = [0.0]

    def __bool__(self) -> bool:
        return bool(self._selector.get_map())

    def close(self) -> None:
        self._selector.close()

    def release(self, exchanges: Sequence["Exchange"]) -> None:
        for exchange in exchanges:
            exchange.release()
        for exchange in exchanges:
            if not exchange.is_over:
                self._selector.register(exchange.socket, exchange.awaited, exchange)

    def read(self, wait_s: float = _TICK_S) -> None:
        """Take in whatever comes first."""
        due = time.monotonic() + wait_s
        ready = self._selector.select(wait_s)
        now = time.monotonic()
        for key, events in ready:
            if events & selectors.EVENT_WRITE:
                key.data.write()
            if events & selectors.EVENT_READ:
                key.data.read()
            self._attend_to(key)
        if now > self._next_check:
            self._next_check = now + _TICK_S
            for key in list(self._selector.get_map().values()):
                key.data.check_patience(now)
                self._attend_to(key)
        self._lags.append(time.monotonic() - min(now, due))

    def _attend_to(self, key: selectors.SelectorKey) -> None:
        exchange: Exchange = key.data
        if exchange.is_over:
            exchange.reply.t_end = time.monotonic()
            self._selector.unregister(exchange.socket)
            exchange.socket.close()
        elif exchange.awaited != key.events:
            self._selector.modify(exchange.socket, exchange.awaited, exchange)

    def load(self, release_spread_s: float) -> ClientLoad:
        lags = sorted(self._lags)
        return ClientLoad(
            release_spread_s=release_spread_s,
            lag_p99_s=quantile(lags, 0.99),
            lag_max_s=lags[-1],
            cpu_s=time.process_time() - self._cpu_started,
            wall_s=time.monotonic() - self._started,
        )


def read_to_the_end(exchanges: Sequence["Exchange"]) -> ClientLoad:
    """Release connected requests, and wait for all."""
    with closing(_Streams()) as streams:
        streams.release(exchanges)
        while streams:
            streams.read()
        return streams.load(exchanges[-1].reply.t_send - exchanges[0].reply.t_send)


def allow_connections(count: int) -> None:
    import resource  # which Windows lacks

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


def send_together(exchanges: Sequence["Exchange"]) -> ClientLoad:
    """Release requests together, and wait for all."""
    allow_connections(len(exchanges))
    with ThreadPoolExecutor(_MOST_CONNECTING) as pool:
        list(pool.map(lambda exchange: exchange.connect(), exchanges))
    # A connection is open before the server has taken it in. That work must not count towards a first token.
    time.sleep(_ACCEPT_S * len(exchanges))
    with _without_collection():
        return read_to_the_end(exchanges)


def send_on_schedule(exchanges: Sequence["Exchange"], offsets_s: Sequence[float]) -> tuple[float, ClientLoad]:
    """Release each request at its time, however many are in flight. Also returns the moment that offsets count from."""
    allow_connections(len(exchanges))
    with ThreadPoolExecutor(_MOST_CONNECTING) as pool, _without_collection(), closing(_Streams()) as streams:
        first = pool.submit(exchanges[0].connect)
        first.result()
        lead_s = max(_LEAST_LEAD_S, 3 * exchanges[0].reply.connect_s)
        start = time.monotonic() + lead_s - offsets_s[0]
        later = deque((start + offset, exchange) for offset, exchange in zip(offsets_s, exchanges, strict=True))
        near: list[tuple[float, Exchange, Future[None]]] = [(*later.popleft(), first)]
        while later or near or streams:
            now = time.monotonic()
            while later and later[0][0] - lead_s <= now:
                due, exchange = later.popleft()
                near.append((due, exchange, pool.submit(exchange.connect)))
            ready = [exchange for due, exchange, connecting in near if due <= now and connecting.done()]
            streams.release(ready)
            near = [entry for entry in near if entry[1] not in ready]
            streams.read(min([_TICK_S, *(max(due - now, _SHORTEST_WAIT_S) for due, _, _ in near)]))
        lateness = (one.reply.t_send - start - offset for one, offset in zip(exchanges, offsets_s, strict=True))
        return start, streams.load(max(lateness))


SlotT = TypeVar("SlotT")
_PROGRESS_INTERVAL_S = 1.0


class Sendable(Protocol):
    """An exchange, or several that end in one reply."""

    reply: Reply

    def send(self) -> Reply: ...


def run_queue(
    waiting: deque[SlotT], prepare: Callable[[SlotT], Sendable], workers: int, cap: int, advance: Advance
) -> Iterator[tuple[SlotT, Reply, Callable[[], bool]]]:
    """Each reply as it ends. A freed worker takes the next request; if `waiting` is cleared, those in flight finish.

    With each comes a test of whether any other has brought text since, and so whether the server is alive.

    Progress counts a reply as `cap` steps: one for each chunk, and the rest when it ends.
    """
    allow_connections(workers)
    running: dict[Sendable, SlotT] = {}
    shown: dict[Sendable, int] = {}
    ended: queue.SimpleQueue[Sendable] = queue.SimpleQueue()

    def work(exchange: Sendable) -> None:
        exchange.send()
        ended.put(exchange)

    while waiting or running:
        while waiting and len(running) < workers:
            slot = waiting.popleft()
            running[exchange := prepare(slot)] = slot
            threading.Thread(target=work, args=(exchange,), daemon=True).start()
        try:
            finished = ended.get(timeout=_PROGRESS_INTERVAL_S)
        except queue.Empty:
            finished = None
        done = finished if finished and not finished.reply.is_rate_limited else None
        now = {exchange: cap if exchange is done else min(cap, exchange.reply.chunks) for exchange in running}
        advance(sum(steps - shown.get(exchange, 0) for exchange, steps in now.items()))
        shown = now
        if finished:
            slot = running.pop(finished)
            yield slot, finished.reply, partial(_has_grown, {one: one.reply.chunks for one in running})


def _has_grown(chunks: Mapping[Sendable, int]) -> bool:
    return any(exchange.reply.chunks > before for exchange, before in chunks.items())
