"""Sending one batch of Block T, or one length of the prefix-cache probe."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from enginecompare.base.errors import InputError
from enginecompare.blocks.throughput.grid import PlannedBatch, PlannedRequest
from enginecompare.blocks.throughput.plan import BatchPlan, nonce_of
from enginecompare.blocks.throughput.records import Arrivals, Batch, BatchSummary, GridRequest, ProbedLength, ProbeSend
from enginecompare.client.connection import Connection
from enginecompare.client.exchange import Exchange
from enginecompare.client.reply import Reply
from enginecompare.client.streams import ClientLoad, send_on_schedule, send_together
from enginecompare.client.telemetry import rise
from enginecompare.prompts.prompt_set import BlockPrompts
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.protocol.grid import CacheProbe


@dataclass
class _SentGroup:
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

    def _send_group(self, planned: PlannedBatch, requests: tuple[PlannedRequest, ...], salt: str) -> _SentGroup:
        sent = _SentGroup(requests)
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

    def _exchanges(self, planned: PlannedBatch, sent: _SentGroup, salt: str) -> list[Exchange]:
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

    def _records(self, planned: PlannedBatch, sent: _SentGroup) -> list[GridRequest]:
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


_ROUTE = "/v1/completions"
_TRIAL_S = 120.0


def probe_length(connection: Connection, spec: CacheProbe, text: str, length: int) -> ProbedLength:
    """`text` opens with a nonce of its own, so that no other length can have warmed the cache for it."""
    conversation, endpoint, telemetry = connection.conversation, connection.conversation.endpoint, connection.telemetry
    ids, as_text = _first_tokens(conversation.tokenizer, text, length)
    body = {"model": conversation.model, "max_tokens": spec.max_tokens, "temperature": 0}
    # Ids leave no doubt about the length, but not every server takes them.
    trial = body | {"prompt": ids[-2:], "max_tokens": 1}
    takes_ids = connection.patiently(lambda: Exchange(endpoint, _ROUTE, trial, _TRIAL_S)).http_status == 200
    body |= {"prompt": ids if takes_ids else as_text, "stream": True, "stream_options": {"include_usage": True}}
    sends: list[ProbeSend] = []
    while len(sends) < spec.sends:
        before = telemetry.counters()
        exchange = Exchange(endpoint, _ROUTE, conversation.dialect.spell(body), conversation.sampling.idle_timeout_s)
        if connection.wait_out([exchange.send()]) is not None:  # a refused prompt has warmed no cache
            continue
        request = exchange.reply.record(ProbeSend, connection.run)
        if outage := connection.outage([exchange.reply] if request.failed else []):
            raise outage
        connection.hear(request)
        request.derive()
        request.counters = {
            name: value for name, value in rise(before, telemetry.counters()).items() if "cache" in name
        }
        sends.append(request)
    return ProbedLength(length=length, sent_as="ids" if takes_ids else "text", sends=sends)


def _first_tokens(tokenizer: Tokenizer, text: str, length: int) -> tuple[list[int], str]:
    encoding = tokenizer.encode(text)
    if len(encoding.ids) < length:
        raise InputError(f"The cache probe needs {length:,} tokens, and its document has {len(encoding.ids):,}.")
    return encoding.ids[:length].tolist(), text[: encoding.ends[length - 1]]
