"""Block L's plan, and the workers that carry out a stage."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from enginecompare.base.console import Advance
from enginecompare.base.errors import InputError
from enginecompare.blocks.long_output.receipt import StageSlot
from enginecompare.client.exchange import Exchange
from enginecompare.client.reply import Reply
from enginecompare.client.streams import allow_connections
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.stages import BlockL

_PROGRESS_INTERVAL_S = 1.0


def declared_stages(protocol: Protocol) -> BlockL:
    if protocol.block_l is None:
        raise InputError("This protocol has no Block L.")
    return protocol.block_l


def stages_of(block: BlockL, arm: str) -> list[str]:
    """An arm that the protocol does not know runs every stage."""
    return [name for name, stage in block.stages.items() if arm in (stage.arms or [arm]) or arm not in block.arms]


def plan_stage(block: BlockL, name: str, prompts: Mapping[str, int]) -> list[StageSlot]:
    stage, seed = block.stages[name], block.seed + 10**6 * list(block.stages).index(name)
    return [
        StageSlot(
            stage=name, content=content, prompt_index=index, rep=rep, seed=seed + 10**5 * place + 1000 * index + rep
        )
        for rep in range(stage.first_replicate, stage.first_replicate + stage.replicates)
        for index in range(stage.prompts or max(prompts.values()))
        for place, content in enumerate(block.contents)
        if index < prompts[content]
    ]


def run_queue(
    waiting: deque[StageSlot], prepare: Callable[[StageSlot], Exchange], workers: int, cap: int, advance: Advance
) -> Iterator[tuple[StageSlot, Reply, Callable[[], bool]]]:
    """Each reply as it ends. A freed worker takes the next request; if `waiting` is cleared, those in flight finish.

    With each comes a test of whether any other has brought text since, and so whether the server is alive.

    Progress counts a reply as `cap` steps: one for each chunk, and the rest when it ends.
    """
    allow_connections(workers)
    running: dict[Exchange, StageSlot] = {}
    shown: dict[Exchange, int] = {}
    ended: queue.SimpleQueue[Exchange] = queue.SimpleQueue()

    def work(exchange: Exchange) -> None:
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


def _has_grown(chunks: Mapping[Exchange, int]) -> bool:
    return any(exchange.reply.chunks > before for exchange, before in chunks.items())
