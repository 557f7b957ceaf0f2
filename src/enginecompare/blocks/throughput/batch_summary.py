"""The rates and times of one batch, from its requests."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from enginecompare.base.stored import Stored
from enginecompare.client.request import Request
from enginecompare.stats.spread import median_of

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
