"""Workers that take requests from a queue, so that a certain number is always in flight."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Protocol, TypeVar

from enginecompare.base.console import Advance
from enginecompare.client.reply import Reply
from enginecompare.client.streams import allow_connections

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
