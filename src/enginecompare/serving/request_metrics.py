"""What follows from the timestamps and counts of requests. The study's receipts and ours go through the same code."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import median

from enginecompare.base.jsonio import Json

UNDISTURBED_OVERLAP = 0.05


def usage_count(request: Json, name: str) -> int | None:
    value = (request.get("usage") or {}).get(name)
    # Some servers send zeros in place of counts that they do not keep.
    return value if isinstance(value, int) and (value > 0 or not request["chunks"]) else None


def request_metrics(request: Json) -> Json:
    """A count that nobody observed is None, and the rates that would rest on it are absent."""
    usage, counted = request.get("usage") or {}, request.get("counted") or {}
    prompt, completion = (
        usage_count(request, name) or counted.get(name) for name in ("prompt_tokens", "completion_tokens")
    )
    details = usage.get("prompt_tokens_details") or {}
    source = (
        "usage"
        if usage_count(request, "completion_tokens") is not None
        else counted and f"tokenizer:{counted['tokenizer']}"
    )
    metrics = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "cached_tokens": details.get("cached_tokens", usage.get("prompt_cache_hit_tokens")),
        "token_source": source or None,
    }
    sent, first, last = request["t_send"], request.get("t_first"), request["t_last"]
    if first is None:
        return metrics
    metrics |= {"ttft_s": first - sent, "latency_s": last - sent}
    if request.get("t_answer") is not None:
        metrics["time_to_answer_s"] = request["t_answer"] - sent
    if prompt and first > sent:
        metrics["prefill_tok_s"] = prompt / (first - sent)
    if completion and last > first:
        metrics["decode_tok_s"] = (completion - 1) / (last - first)
    if completion and completion > 1 and last > first:
        metrics["time_per_token_s"] = (last - first) / (completion - 1)
    return metrics


def is_ok(request: Json) -> bool:
    return not request["error"] and request.get("t_first") is not None


def median_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def most_at_once(requests: Sequence[Json], start: str, stop: str) -> int:
    edges = [edge for request in requests for edge in ((request[start], 0, 1), (request[stop], 1, -1))]
    return max(accumulate(step for _, _, step in sorted(edges)), default=0)


def _rate(group: Sequence[Json], count: str, until: str) -> float | None:
    seconds = max(request[until] for request in group) - min(request["t_send"] for request in group)
    return sum(request[count] for request in group) / seconds if seconds > 0 and all(r[count] for r in group) else None


def prefill_share(group: Sequence[Json]) -> float | None:
    """How much of a group's time passed before its last first token."""
    start, end = min(request["t_send"] for request in group), max(request["t_last"] for request in group)
    return (max(request["t_first"] for request in group) - start) / (end - start) if end > start else None


def undisturbed_decodes(group: Sequence[Json]) -> list[float]:
    """Decode rates of the streams that hardly overlapped another's prefill."""
    prefill_end = max(request["t_first"] for request in group)
    return [
        request["decode_tok_s"]
        for request in group
        if "decode_tok_s" in request
        and (min(prefill_end, request["t_last"]) - request["t_first"]) / (request["t_last"] - request["t_first"])
        < UNDISTURBED_OVERLAP
    ]


def batch_summary(groups: Sequence[Sequence[Json]]) -> Json:
    requests = [request for group in groups for request in group]
    ok = list(filter(is_ok, requests))
    summary: Json = {
        "requests": len(requests),
        "errors": len(requests) - len(ok),
        "finish_reasons": sorted({str(request["finish_reason"]) for request in requests}),
        "content_has_think_close": sum(bool(request.get("content_has_think_close")) for request in requests),
    }
    if not ok:
        return summary
    medians = {
        "ttft_median_s": "ttft_s",
        "prefill_tok_s_median": "prefill_tok_s",
        "decode_tok_s_per_stream_median": "decode_tok_s",
    }
    summary |= {name: median_of(request.get(metric) for request in ok) for name, metric in medians.items()}
    summary |= {
        "completion_tokens": [request["completion_tokens"] for request in ok],
        **{name: sorted({request[name] for request in ok} - {None}) for name in ("prompt_tokens", "cached_tokens")},
        "time_to_answer_median_s": median_of(request.get("time_to_answer_s") for request in ok),
        "streams_open_max": most_at_once(requests, "t_send", "t_end"),
        "streams_decoding_max": most_at_once(ok, "t_first", "t_last"),
    }
    if whole := [group for group in groups if all(map(is_ok, group))]:
        summary |= {
            "aggregate_tok_s": median_of(_rate(group, "completion_tokens", "t_last") for group in whole),
            "aggregate_prefill_tok_s": median_of(_rate(group, "prompt_tokens", "t_first") for group in whole),
            "aggregate_note": "one group" if len(whole) == 1 else f"median of {len(whole)} groups",
            "prefill_share": median_of(map(prefill_share, whole)),
        }
    return summary
