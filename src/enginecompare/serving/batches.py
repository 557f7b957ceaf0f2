"""Sending one batch of Block T."""

from enginecompare.base.jsonio import Json
from enginecompare.prompts.prompt_set import BlockPrompts
from enginecompare.serving.client import send_together
from enginecompare.serving.conversation import Conversation
from enginecompare.serving.grid import Batch
from enginecompare.serving.request_metrics import batch_summary
from enginecompare.serving.telemetry import Telemetry


def send_batch(
    batch: Batch, conversation: Conversation, prompts: BlockPrompts, max_tokens: int, salt: str, telemetry: Telemetry
) -> Json:
    own = prompts.of(batch.content, batch.length)
    nonces = {
        r: prompts.nonces.nonce(salt, "cached-cell" if batch.kind == "cached" else r.seed) for r in batch.requests
    }
    exchanges = {
        r: conversation.exchange(prompts.nonces.prepend(nonce, own[r.prompt_index].message), max_tokens, r.seed)
        for r, nonce in nonces.items()
    }
    with telemetry.watching() as watched:
        client = [send_together([exchanges[request] for request in group]) for group in batch.groups]
    groups = [
        [
            conversation.record(exchanges[r].reply, own[r.prompt_index], r.seed, nonces[r]) | {"stream": r.stream}
            for r in group
        ]
        for group in batch.groups
    ]
    primer = {"primer": groups.pop(0)} if batch.kind == "cached" else {}
    return batch.head | {
        "summary": batch_summary(groups),
        **primer,
        "groups": groups,
        "client": client,
        "telemetry": watched,
    }
