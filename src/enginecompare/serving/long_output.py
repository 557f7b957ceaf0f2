"""Block L's summary: one outcome for each reply, rates with intervals, and arms paired by prompt and seed."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean

from enginecompare.base.jsonio import Json
from enginecompare.serving.receipts import Receipt
from enginecompare.serving.request_metrics import median_of
from enginecompare.serving.stages import request_key
from enginecompare.serving.throughput import spread
from enginecompare.stats.intervals import LEVEL, Interval, paired_rate_interval, t_interval, wilson_interval

OUTCOMES = ("failed", "looped", "truncated", "unchecked", "correct", "wrong", "finished")


def was_cut(request: Json) -> bool:
    return bool(request["hit_cap"] or request["finish_reason"] == "length")


def outcome_of(request: Json, analysis: Json | None) -> str:
    """The first that applies. A reply that has not been analysed is at best unchecked."""
    if request["error"] or request["t_first"] is None:
        return "failed"
    if analysis and analysis["loop"]:
        return "looped"
    if was_cut(request):
        return "truncated"
    if not analysis or analysis["check"]["status"] == "unchecked":
        return "unchecked"
    return {True: "correct", False: "wrong", None: "finished"}[analysis["check"]["passed"]]


def replies_of(receipt: Receipt, analysis: Json | None) -> list[Json]:
    """Each request with its `analysis`, if that is of the very text which the receipt names, and its `outcome`."""
    by_text = {
        (result["request_id"], result["text_file_sha256"]): result for result in (analysis or {}).get("results", [])
    }
    replies = []
    for request in (request for stage in receipt.content["stages"] for request in stage["requests"]):
        own = by_text.get((request["request_id"], request.get("text_file_sha256")))
        replies.append(request | {"analysis": own, "outcome": outcome_of(request, own)})
    return replies


def _passed(reply: Json) -> bool | None:
    """A reply that was cut or looped has not passed; one whose task has no pass mark does not count."""
    check = (reply["analysis"] or {}).get("check")
    return (
        None
        if not check or check["kind"] == "prose" or check["status"] == "unchecked"
        else reply["outcome"] == "correct"
    )


RATES: dict[str, Callable[[Json], bool | None]] = {
    "errors": lambda reply: reply["outcome"] == "failed",
    "loops": lambda reply: reply["outcome"] == "looped" if reply["analysis"] and reply["outcome"] != "failed" else None,
    "passed": _passed,
}


def _rate(flags: Iterable[bool | None]) -> Json | None:
    known = [flag for flag in flags if flag is not None]
    if not known:
        return None
    interval = wilson_interval(sum(known), len(known))
    return {"count": sum(known), "n": len(known), "value": interval.estimate, "ci95": interval.bounds}


def _group(replies: Sequence[Json]) -> Json:
    counts = Counter(reply["outcome"] for reply in replies)
    good = [reply for reply in replies if reply["outcome"] != "failed"]
    analyses = [reply["analysis"] for reply in good if reply["analysis"]]
    tokens = sum(analysis["retokenized_tokens"] for analysis in analyses)
    flagged = [found for analysis in analyses if (found := analysis["study_detector"]) and found["onset"] is not None]
    return {
        "n": len(replies),
        "outcomes": {outcome: counts[outcome] for outcome in OUTCOMES},
        "rates": {name: _rate(map(flag, replies)) for name, flag in RATES.items()},
        "completion_tokens": spread(reply["completion_tokens"] for reply in good if reply["completion_tokens"]),
        "decode_tok_s_median": median_of(reply.get("decode_tok_s") for reply in good),
        "reasoning_share": sum(analysis["reasoning_tokens"] for analysis in analyses) / tokens if tokens else None,
        "checker_passed": sum(analysis["check"]["passed"] is True for analysis in analyses),
        "words_ratio_median": median_of(analysis["check"].get("ratio") for analysis in analyses),
        "terminal_loops": len(flagged),
        "restated": sum(found["restated"] for found in flagged),
        "content_has_think_close": sum(bool(reply.get("content_has_think_close")) for reply in replies),
    }


def _by_position(replies: Sequence[Json]) -> list[Json]:
    rates: dict[int, list[float]] = {}
    for reply in replies:
        for bucket in ((reply["analysis"] or reply).get("position_rates") or {"buckets": []})["buckets"]:
            if bucket["tok_s"] is not None and reply["outcome"] != "failed":
                rates.setdefault(bucket["start"], []).append(bucket["tok_s"])
    return [{"start": start, "tok_s": spread(rates[start])} for start in sorted(rates)]


def _stage_summary(stage: Json, replies: Sequence[Json]) -> Json:
    own = [reply for reply in replies if reply["stage"] == stage["stage"]]
    contents = sorted({reply["content"] for reply in own})
    return {
        "stage": stage["stage"],
        "cap": stage["cap"],
        "workers": stage["concurrency"],
        "gate": stage.get("gate"),
        "gate_reasons": stage.get("gate_reasons", []),
        "not_started": len(stage.get("not_started", [])),
        **_group(own),
        "contents": {content: _group([reply for reply in own if reply["content"] == content]) for content in contents},
        "by_position": _by_position(own),
    }


def paired_replies(first: Sequence[Json], second: Sequence[Json]) -> list[tuple[Json, Json]]:
    others = {(request_key(reply), reply["seed"]): reply for reply in second}
    pairs = [(reply, others[key]) for reply in first if (key := (request_key(reply), reply["seed"])) in others]
    return sorted(pairs, key=lambda pair: request_key(pair[0]))


def rate_difference(pairs: Sequence[tuple[Json, Json]], rate: str, level: float = LEVEL) -> tuple[Interval, int] | None:
    """Second minus first, and the pairs that count. Replies to one prompt are not independent, so the interval
    for independent pairs is widened to cover that of the prompts' means."""
    differences: dict[tuple[str, int], list[int]] = {}
    for a, b in pairs:
        first, second = RATES[rate](a), RATES[rate](b)
        if first is not None and second is not None:
            differences.setdefault((a["content"], a["prompt_index"]), []).append(second - first)
    flat = [value for values in differences.values() for value in values]
    if not flat:
        return None
    plain = paired_rate_interval(flat.count(-1), flat.count(1), len(flat), level)
    careful = t_interval([fmean(values) for values in differences.values()], level) or Interval(0, -1, 1)
    return Interval(plain.estimate, max(-1, min(plain.low, careful.low)), min(1, max(plain.high, careful.high))), len(
        flat
    )


def _comparison(a: str, b: str, pairs: Sequence[tuple[Json, Json]]) -> Json:
    differences = {name: rate_difference(pairs, name) for name in RATES}
    return {
        "A": a,
        "B": b,
        "rates": {
            name: found and {"B_minus_A": found[0].estimate, "ci95": found[0].bounds, "n": found[1]}
            for name, found in differences.items()
        },
        "pairs": [
            {"request": request_key(first), "seed": first["seed"], "A": first["outcome"], "B": second["outcome"]}
            for first, second in pairs
        ],
    }


def long_output_summary(
    receipts: Mapping[str, Receipt], analyses: Mapping[str, Json], pairs: Iterable[tuple[str, str]]
) -> Json:
    replies = {label: replies_of(receipt, analyses.get(label)) for label, receipt in receipts.items()}
    return {
        "outcomes": _group([reply for own in replies.values() for reply in own])["outcomes"],
        "runs": {
            label: (
                _group(replies[label])
                | {"stages": [_stage_summary(stage, replies[label]) for stage in receipt.content["stages"]]}
            )
            for label, receipt in receipts.items()
        },
        "comparisons": [_comparison(a, b, paired_replies(replies[a], replies[b])) for a, b in pairs],
    }
