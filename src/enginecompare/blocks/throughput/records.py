"""Block T's records: the receipt of a grid with its batches and their rates, and the cache probe."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from pydantic import Field
from typing_extensions import Self

from enginecompare.base.stored import Number, Stored
from enginecompare.client.receipt import Receipt
from enginecompare.client.request import Request, disagreements
from enginecompare.client.streams import ClientLoad
from enginecompare.client.telemetry import Watch
from enginecompare.compare.spread import median_of
from enginecompare.engines.identity import Identity, Origin
from enginecompare.protocol.grid import OWN_LENGTH
from enginecompare.runs.artifacts import Artifact, RecordPath

_UNDISTURBED_OVERLAP = 0.05
_Group = Sequence[Request]


class BatchSummary(Stored):
    """What follows from a batch's requests. Those that failed count only in `errors`."""

    requests: int
    errors: int
    finish_reasons: list[str]
    content_has_think_close: int = 0
    ttft_median_s: float | None = None
    prefill_tok_s_median: float | None = None
    decode_tok_s_per_stream_median: float | None = None
    completion_tokens: list[int | None] | None = None
    prompt_tokens: list[int] | None = None
    cached_tokens: list[int] | None = None
    time_to_answer_median_s: float | None = None
    streams_open_max: int | None = None
    streams_decoding_max: int | None = None
    aggregate_tok_s: float | None = None
    """This and the rest are over the groups in which no request failed."""
    aggregate_prefill_tok_s: float | None = None
    aggregate_note: str | None = None
    prefill_share: float | None = None

    @classmethod
    def of(cls, groups: Sequence[_Group]) -> "BatchSummary":
        requests = [request for group in groups for request in group]
        ok = [request for request in requests if not request.failed]
        summary = cls(
            requests=len(requests),
            errors=len(requests) - len(ok),
            finish_reasons=sorted({str(request.finish_reason) for request in requests}),
            content_has_think_close=sum(request.content_has_think_close for request in requests),
        )
        if ok:
            summary.ttft_median_s = median_of(request.ttft_s for request in ok)
            summary.prefill_tok_s_median = median_of(request.prefill_tok_s for request in ok)
            summary.decode_tok_s_per_stream_median = median_of(request.decode_tok_s for request in ok)
            summary.completion_tokens = [request.completion_tokens for request in ok]
            summary.prompt_tokens = distinct(request.prompt_tokens for request in ok)
            summary.cached_tokens = distinct(request.cached_tokens for request in ok)
            summary.time_to_answer_median_s = median_of(request.time_to_answer_s for request in ok)
            summary.streams_open_max = _most_at_once((request.t_send, request.t_end) for request in requests)
            summary.streams_decoding_max = _most_at_once(request.span for request in ok)
        if whole := whole_groups(groups):
            summary.aggregate_tok_s = median_of(map(_output_rate, whole))
            summary.aggregate_prefill_tok_s = median_of(map(_prefill_rate, whole))
            summary.aggregate_note = "one group" if len(whole) == 1 else f"median of {len(whole)} groups"
            summary.prefill_share = median_of(map(_prefill_share, whole))
        return summary


def distinct(counts: Iterable[int | None]) -> list[int]:
    return sorted({count for count in counts if count is not None})


def whole_groups(groups: Sequence[_Group]) -> list[_Group]:
    return [group for group in groups if not any(request.failed for request in group)]


def _most_at_once(spans: Iterable[tuple[float, float]]) -> int:
    edges = [edge for start, stop in spans for edge in ((start, 0, 1), (stop, 1, -1))]
    return max(accumulate(step for _, _, step in sorted(edges)), default=0)


def _seconds(group: _Group) -> tuple[float, float]:
    """From a group's release to its last first token, and to its last token."""
    start = min(request.t_send for request in group)
    firsts, lasts = zip(*(request.span for request in group), strict=True)
    return max(firsts) - start, max(lasts) - start


def _rate(counts: list[int | None], seconds: float) -> float | None:
    return sum(filter(None, counts)) / seconds if seconds > 0 and all(counts) else None


def _output_rate(group: _Group) -> float | None:
    return _rate([request.completion_tokens for request in group], _seconds(group)[1])


def _prefill_rate(group: _Group) -> float | None:
    if not all(request.shows_prefill for request in group):
        return None
    return _rate([request.prompt_tokens for request in group], _seconds(group)[0])


def _prefill_share(group: _Group) -> float | None:
    prefill, whole = _seconds(group)
    return prefill / whole if whole > 0 and all(request.shows_prefill for request in group) else None


def undisturbed_decodes(group: _Group) -> Iterator[float]:
    """Decode rates of the streams that hardly overlapped another's prefill."""
    prefill_end = max(request.span[0] for request in group)
    for request in group:
        first, last = request.span
        if (
            request.decode_tok_s is not None
            and (min(prefill_end, last) - first) / (last - first) < _UNDISTURBED_OVERLAP
        ):
            yield request.decode_tok_s


def length_text(length: int) -> str:
    return "own" if length == OWN_LENGTH else f"{length:,}"


def at_length(length: int) -> str:
    return "as written" if length == OWN_LENGTH else f"at {length:,} tokens"


class GridCell(NamedTuple):
    length: int
    content: str
    level: int

    @property
    def name(self) -> str:
        return f"{self.content} {at_length(self.length)} x {self.level}"


class BatchSlot(Stored):
    """A batch's place in the grid."""

    kind: str
    """`warmup`, `measured`, `cached`, or `sustained` for requests that arrive at a rate."""
    rep: int
    """Its replicate or its round, from 0."""
    length: int
    content: str
    level: int
    """Streams at once; 0 under sustained load."""
    repeat: int = 0
    """Its pass over the grid within a round, from 0."""
    rate: float | None = None
    """Requests a second, under sustained load."""

    @property
    def key(self) -> str:
        key = f"{self.kind}/{self.rep}/{self.length}/{self.content}/{self.level}"
        return f"{key}/{self.rate:g}" if self.rate else f"{key}/{self.repeat}" if self.repeat else key

    @property
    def cell(self) -> GridCell:
        return GridCell(self.length, self.content, self.level)


class GridRequest(Request):
    """One request of a batch."""

    stream: int
    t_due: float | None = None
    """Under sustained load, when it was to be sent."""
    renewals: int = 0
    """How often its nonce was replaced, since a rate limit had let only a part of its group through."""

    @property
    def is_lost(self) -> bool:
        return self.failed or self.is_garbage

    @property
    def was_turned_away(self) -> bool:
        """Under sustained load, a rate limit's refusal is a result and no failure."""
        return self.t_due is not None and self.http_status == 429


class Arrivals(Stored):
    """The stretch of time in which the requests of a sustained load were due."""

    t_start: float
    seconds: float


class Batch(BatchSlot):
    """One replicate of one cell."""

    summary: BatchSummary
    primer: list[GridRequest] = []
    """In the cached cell, the request that fills the cache."""
    groups: list[list[GridRequest]]
    """The requests of a group were released together."""
    client: list[ClientLoad] = []
    telemetry: Watch | None = None
    nonce_salt: str = ""
    attempt: int = 1
    """How often its server had been sent this batch."""
    retried: bool = False
    passes: int = 1
    """How many passes over the grid its round has."""
    arrivals: Arrivals | None = None
    waited_s: float = 0
    """For a rate limit, between its groups. No figure includes it."""
    launch: str | None = None
    build: str | None = None
    """The digest of the receipt's identity."""
    fingerprint: str = ""
    settings_fingerprint: str = ""
    """This is a hash of the settings that all batches of a receipt must share."""

    @property
    def requests(self) -> list[GridRequest]:
        return [request for group in self.groups for request in group]

    @property
    def failed(self) -> bool:
        return bool(self.failures)

    @property
    def failures(self) -> list[GridRequest]:
        return [request for request in self.primer + self.requests if request.failed and not request.was_turned_away]

    def recompute(self, *, is_ours: bool) -> list[str]:
        problems = [
            f"{self.key}, seed {request.seed}: {problem}"
            for request in self.requests + self.primer
            for problem in request.recompute(is_ours=is_ours)
        ]
        stored, self.summary = self.summary, BatchSummary.of(self.groups)
        held = (stored.model_fields_set | (self.summary.model_fields_set if is_ours else set())) - {"aggregate_note"}
        computed = {name: value for name, value in self.summary if name in held}
        return problems + [f"{self.key}: {problem}" for problem in disagreements(stored, computed)]


class GridReceipt(Receipt):
    """Every request of one arm's grid, or of its drift repeat."""

    format_name = "block-t"
    item_kind = Batch
    written_last = (
        "started",
        "gpu_before",
        "abandoned",
        "batches",
        "errors_total",
        "finished",
        "gpu_after",
        "provenance",
    )

    index_sha256: str = Field("", alias="t_index_sha256")
    phase: str = "main"
    """`main`, `drift`, or `drift-at-once` for a repeat that followed the grid in its launch."""
    round_cap: int | None = None
    """The most rounds, if it was measured in rounds."""
    max_tokens: int | None = None
    cacheable_tokens: int | None = 0
    plan_requests: dict[str, int] | int | None = None
    abandoned: list[Batch] = []
    """Batches with failures that were measured again, or in which the server died."""
    batches: list[Batch]
    errors_total: int | None = None

    @property
    def requests(self) -> list[GridRequest]:
        return [request for batch in self.batches for request in batch.requests]

    @property
    def failures(self) -> list[GridRequest]:
        """Also in the warm-up, and of the request that primes the cache."""
        return [request for batch in self.batches for request in batch.failures]

    @property
    def origins(self) -> dict[str, list[Origin]]:
        return {
            batch.key: list(
                dict.fromkeys(one.origin(batch.launch, batch.build) for one in batch.primer + batch.requests)
            )
            for batch in self.batches
        }

    def is_cut_short(self, request: Request) -> bool:
        """A count made from the text may fall short of the tokens generated, so only the server's own will do."""
        is_short = (request.completion_tokens or 0) < (self.max_tokens or 0)
        return is_short and request.finish_reason == "length" and request.token_source == "usage"

    def without(self, keys: Collection[str]) -> Self:
        return self.model_copy(update={"batches": [batch for batch in self.batches if batch.key not in keys]})

    def in_rounds(self, numbers: Collection[int], sustained: Collection[int]) -> Self:
        """A copy with only some rounds, and with sustained load only in those of them that are `sustained`."""
        kept = [batch for batch in self.batches if batch.rep in numbers and (not batch.rate or batch.rep in sustained)]
        return self.model_copy(update={"batches": kept})

    def of_kind(self, kind: str) -> list[Batch]:
        return [batch for batch in self.batches if batch.kind == kind]

    @property
    def measured(self) -> list[Batch]:
        return self.of_kind("measured")

    def take_in(self, items: Sequence[Batch]) -> None:
        by_key = {batch.key: batch for batch in self.batches}
        for batch in items:
            # A failure is never lost, even when its batch is measured again.
            if (replaced := by_key.pop(batch.key, None)) and replaced.failed:
                self.abandoned.append(replaced)
            by_key[batch.key] = batch
        self.batches = sorted(by_key.values(), key=lambda batch: batch.kind != "warmup")
        self.errors_total = sum(request.failed for request in self.requests)

    def recompute(self) -> list[str]:
        problems = [problem for batch in self.batches for problem in batch.recompute(is_ours=self.is_ours)]
        times = Counter(batch.key for batch in self.batches)
        problems += [f"{key}: this batch is there twice" for key in sorted(times) if times[key] > 1]
        if self.errors_total is not None:
            failed = sum(request.failed for request in self.requests)
            problems += [f"the receipt: {problem}" for problem in disagreements(self, {"errors_total": failed})]
        return problems

    def paired_with(self, other: "GridReceipt") -> list[tuple[GridCell, GridRequest, GridRequest]]:
        return [(batch.cell, *pair) for batch, pairs in self.pairs_by_batch(other) for pair in pairs]

    def pairs_by_batch(
        self, other: "GridReceipt", kind: str = "measured"
    ) -> list[tuple[Batch, list[tuple[GridRequest, GridRequest]]]]:
        """Each of its batches that the other has too, with the requests of both."""
        theirs = {batch.key: {one.stream: one for one in batch.requests} for batch in other.of_kind(kind)}
        return [
            (batch, pairs)
            for batch in self.of_kind(kind)
            if (streams := theirs.get(batch.key))
            and (pairs := [(one, streams[one.stream]) for one in batch.requests if one.stream in streams])
        ]

    def unlike(self, later: Self) -> str | None:
        if reason := super().unlike(later):
            return reason
        if not (pairs := self.paired_with(later)):
            return "they have no cell in common"
        differing = sum(first.prompt_sha256 != second.prompt_sha256 for _, first, second in pairs)
        return f"the prompts of {differing} of {len(pairs)} requests differ" if differing else None


class ProbeSend(Request):
    """One sending of a probed prompt."""

    counters: dict[str, Number] = {}
    """How far the server's cache counters rose."""


class ProbedLength(Stored):
    """One raw prompt, sent several times."""

    length: int
    sent_as: str
    """`ids` or `text`."""
    sends: list[ProbeSend]


class CacheProbeRecord(Artifact):
    """From what length an arm's prefix cache works."""

    format_name = "cache-probe"

    label: str
    fingerprint: str
    finished: str
    launch: str | None = None
    identity: Identity | None = None
    lengths: list[ProbedLength]

    @property
    def requests(self) -> list[ProbeSend]:
        return [send for length in self.lengths for send in length.sends]


GRID_RECEIPT = RecordPath("t/<arm>-block-t.json", GridReceipt)
DRIFT_RECEIPT = RecordPath("t/drift/<arm>-block-t.json", GridReceipt)
EARLY_DRIFT_RECEIPT = RecordPath("t/drift-at-once/<arm>-block-t.json", GridReceipt)
PHASES = {"main": GRID_RECEIPT, "drift-at-once": EARLY_DRIFT_RECEIPT, "drift": DRIFT_RECEIPT}
"""A repeat's name is also its flag."""
CACHE_PROBE = RecordPath("t/<arm>-cache-probe.json", CacheProbeRecord)
