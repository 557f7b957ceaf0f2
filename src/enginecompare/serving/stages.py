"""Block L's plan, and the workers that carry out a stage."""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from enginecompare.base.console import Advance
from enginecompare.base.jsonio import Json
from enginecompare.protocol.blocks import BlockL
from enginecompare.serving.client import Exchange, allow_connections
from enginecompare.serving.reply import Reply

_PROGRESS_INTERVAL_S = 1.0


@dataclass(frozen=True)
class StageRequest:
    stage: str
    content: str
    prompt_index: int
    rep: int
    seed: int

    @property
    def head(self) -> Json:
        return {
            "stage": self.stage,
            "content": self.content,
            "prompt_index": self.prompt_index,
            "rep": self.rep,
            "seed": self.seed,
        }

    @property
    def key(self) -> str:
        return request_key(self.head)


def request_key(request: Json) -> str:
    return f"{request['stage']}-{request['content']}-p{request['prompt_index']}-r{request['rep']}"


def stages_of(block: BlockL, arm: str) -> list[str]:
    """An arm that the protocol does not know runs every stage."""
    return [name for name, stage in block.stages.items() if arm in (stage.arms or [arm]) or arm not in block.arms]


def plan_stage(block: BlockL, name: str, prompts: Mapping[str, int]) -> list[StageRequest]:
    stage, number = block.stages[name], list(block.stages).index(name)
    return [
        StageRequest(name, content, index, rep, block.seed + 10**6 * number + 10**5 * place + 1000 * index + rep)
        for rep in range(stage.first_replicate, stage.first_replicate + stage.replicates)
        for index in range(stage.prompts or max(prompts.values()))
        for place, content in enumerate(block.contents)
        if index < prompts[content]
    ]


def run_queue(
    requests: Sequence[StageRequest],
    prepare: Callable[[StageRequest], Exchange],
    workers: int,
    stop_on_error: bool,
    cap: int,
    advance: Advance,
) -> Iterator[tuple[StageRequest, Reply]]:
    """Each reply as it ends. A freed worker takes the next request; after an error, those in flight still finish.

    Progress counts a reply as `cap` steps: one for each chunk, and the rest when it ends.
    """
    allow_connections(workers)
    waiting = list(reversed(requests))
    running: dict[StageRequest, Exchange] = {}
    shown: dict[StageRequest, int] = {}
    ended: queue.SimpleQueue[StageRequest] = queue.SimpleQueue()

    def work(request: StageRequest, exchange: Exchange) -> None:
        exchange.connect()
        exchange.send()
        ended.put(request)

    while waiting or running:
        while waiting and len(running) < workers:
            request = waiting.pop()
            running[request] = prepare(request)
            threading.Thread(target=work, args=(request, running[request]), daemon=True).start()
        try:
            finished = ended.get(timeout=_PROGRESS_INTERVAL_S)
        except queue.Empty:
            finished = None
        now = {
            request: cap if request == finished else min(cap, exchange.reply.chunks)
            for request, exchange in running.items()
        }
        advance(sum(steps - shown.get(request, 0) for request, steps in now.items()))
        shown = now
        if finished:
            reply = running.pop(finished).reply
            if reply.error and stop_on_error:
                waiting.clear()
            yield finished, reply
