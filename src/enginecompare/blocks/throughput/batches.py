"""Sending one batch of Block T."""

from itertools import chain

from enginecompare.blocks.throughput.batch_summary import BatchSummary
from enginecompare.blocks.throughput.grid import PlannedBatch, PlannedRequest
from enginecompare.blocks.throughput.plan import nonce_of
from enginecompare.blocks.throughput.receipt import Batch, GridRequest
from enginecompare.client.connection import Connection
from enginecompare.client.reply import Reply
from enginecompare.client.streams import send_together
from enginecompare.prompts.prompt_set import BlockPrompts


def send_batch(
    planned: PlannedBatch, connection: Connection, prompts: BlockPrompts, max_tokens: int, salt: str
) -> tuple[Batch, list[Reply]]:
    """The batch, and the replies in it that failed."""
    slot, conversation = planned.slot, connection.conversation
    cell_prompts = prompts.of(slot.content, slot.length)
    nonces, exchanges = {}, {}
    for request in chain.from_iterable(planned.groups):
        nonces[request] = nonce_of(prompts.nonces, salt, slot.kind, request.seed)
        message = prompts.nonces.prepend(nonces[request], cell_prompts[request.prompt_index].message)
        exchanges[request] = conversation.exchange(message, max_tokens, request.seed)

    with connection.telemetry.watching() as watch:
        loads = [send_together([exchanges[request] for request in group]) for group in planned.groups]

    def record(request: PlannedRequest) -> GridRequest:
        reply, prompt = exchanges[request].reply, cell_prompts[request.prompt_index]
        return connection.record(
            GridRequest, reply, prompt, seed=request.seed, nonce=nonces[request], stream=request.stream
        )

    groups = [list(map(record, group)) for group in planned.groups]
    primer = groups.pop(0) if slot.kind == "cached" else None
    batch = Batch(
        **dict(slot), summary=BatchSummary.of(groups), groups=groups, client=loads, telemetry=watch, nonce_salt=salt
    )
    if primer:
        batch.primer = primer
    return batch, [one.reply for one in exchanges.values() if one.reply.error or not one.reply.pieces]
