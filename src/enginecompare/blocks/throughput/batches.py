"""Sending one batch of Block T."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from enginecompare.blocks.throughput.batch_summary import BatchSummary
from enginecompare.blocks.throughput.grid import PlannedBatch, PlannedRequest
from enginecompare.blocks.throughput.plan import BatchPlan, nonce_of
from enginecompare.blocks.throughput.receipt import Arrivals, Batch, GridRequest
from enginecompare.client.connection import Connection
from enginecompare.client.exchange import Exchange
from enginecompare.client.reply import Reply
from enginecompare.client.streams import ClientLoad, send_on_schedule, send_together
from enginecompare.prompts.prompt_set import BlockPrompts


@dataclass
class _Sent:
    """A group that has gone out."""

    requests: tuple[PlannedRequest, ...]
    renewals: int = 0
    nonces: list[str] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    load: ClientLoad | None = None
    arrivals: Arrivals | None = None
    waited_s: float = 0


@dataclass
class BatchSender:
    """Sends the batches of one arm to one launch."""

    plan: BatchPlan
    connection: Connection
    prompts: BlockPrompts

    def tokens_at_once(self, planned: PlannedBatch) -> int:
        slot, prompts = planned.slot, self.prompts.of(planned.slot.content, planned.slot.length)
        sent = (prompts[request.prompt_index].entry for group in planned.groups for request in group)
        return slot.level * ((slot.length or max(entry.prompt_tokens or 0 for entry in sent)) + self.plan.max_tokens)

    def require_room(self, batches: Sequence[PlannedBatch]) -> None:
        largest = max(batches, key=self.tokens_at_once)
        self.connection.require_room(self.tokens_at_once(largest), largest.slot.cell.name)

    def send(self, planned: PlannedBatch, salt: str, build: str | None) -> tuple[Batch, list[Reply]]:
        """The batch, and the replies in it that failed."""
        with self.connection.telemetry.watching() as watch:
            sent = [self._send_group(planned, group, salt) for group in planned.groups]
        groups = [self._records(planned, group) for group in sent]
        primer = groups.pop(0) if planned.slot.kind == "cached" else None
        batch = Batch(
            **planned.slot.model_dump(exclude_defaults=True),
            summary=BatchSummary.of(groups),
            groups=groups,
            client=[group.load for group in sent if group.load],
            telemetry=watch,
            nonce_salt=salt,
            launch=self.connection.launch.state.record,
            build=build,
            fingerprint=self.plan.fingerprint(planned),
            settings_fingerprint=self.plan.settings_fingerprint,
        )
        if primer:
            batch.primer = primer
        if sent[0].arrivals:
            batch.arrivals = sent[0].arrivals
        if waited_s := sum(group.waited_s for group in sent):
            batch.waited_s = waited_s
        return batch, [reply for group in sent for reply in group.replies if reply.error or not reply.pieces]

    def _send_group(self, planned: PlannedBatch, requests: tuple[PlannedRequest, ...], salt: str) -> _Sent:
        sent = _Sent(requests)
        if planned.due_s:
            start, sent.load = send_on_schedule(self._exchanges(planned, sent, salt), planned.due_s)
            sent.arrivals = Arrivals(t_start=start, seconds=planned.seconds)
            # What was turned away stays so. The wait is for the sake of whatever is sent next.
            sent.waited_s = self.connection.wait_out(sent.replies) or 0
            self.connection.wait_out([])
            return sent
        while True:
            sent.load = send_together(self._exchanges(planned, sent, salt))
            if (waited_s := self.connection.wait_out(sent.replies)) is None:
                return sent
            sent.waited_s += waited_s
            # A prompt that got through may now be in a cache.
            sent.renewals += not all(reply.is_rate_limited for reply in sent.replies)

    def _exchanges(self, planned: PlannedBatch, sent: _Sent, salt: str) -> list[Exchange]:
        slot, nonces = planned.slot, self.prompts.nonces
        prompts = self.prompts.of(slot.content, slot.length)
        sent.nonces = [nonce_of(nonces, salt, slot.kind, request.seed, sent.renewals) for request in sent.requests]
        exchanges = [
            self.connection.conversation.exchange(
                prompts[request.prompt_index].with_nonce(nonces, nonce), self.plan.max_tokens, request.seed
            )
            for request, nonce in zip(sent.requests, sent.nonces, strict=True)
        ]
        sent.replies = [exchange.reply for exchange in exchanges]
        return exchanges

    def _records(self, planned: PlannedBatch, sent: _Sent) -> list[GridRequest]:
        prompts, records = self.prompts.of(planned.slot.content, planned.slot.length), []
        for request, nonce, reply in zip(sent.requests, sent.nonces, sent.replies, strict=True):
            prompt = prompts[request.prompt_index]
            record = self.connection.record(
                GridRequest, reply, prompt, seed=request.seed, nonce=nonce, stream=request.stream
            )
            if sent.arrivals:
                record.t_due = sent.arrivals.t_start + planned.due_s[request.stream]
            if sent.renewals:
                record.renewals = sent.renewals
            records.append(record)
        return records
