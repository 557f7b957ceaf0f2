"""Block T's summary: cells, ratios between arms, and the noise band from the drift repeat."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median

from enginecompare.base.jsonio import Json
from enginecompare.serving.receipts import Receipt, requests_of
from enginecompare.serving.request_metrics import is_ok, median_of, undisturbed_decodes
from enginecompare.stats.bootstrap import quantile
from enginecompare.stats.intervals import t_interval

METRICS = {
    "decode": "decode_tok_s_per_stream_median",
    "aggregate": "aggregate_tok_s",
    "ttft": "ttft_median_s",
    "prefill": "aggregate_prefill_tok_s",
}

Cell = tuple[int, str, int]
Replicates = dict[int, Json]


def cell_of(entry: Json) -> Cell:
    return entry["length"], entry["content"], entry["level"]


def cell_name(cell: Cell) -> str:
    return f"{cell[1]} at {cell[0]:,} tokens x {cell[2]}"


def batches_by_cell(receipt: Receipt) -> dict[Cell, Replicates]:
    cells: dict[Cell, Replicates] = {}
    for batch in sorted(receipt.batches(), key=lambda batch: (cell_of(batch), batch["rep"])):
        cells.setdefault(cell_of(batch), {})[batch["rep"]] = batch
    return cells


def _head(cell: Cell) -> Json:
    return dict(zip(("length", "content", "level"), cell, strict=True))


def _values(batches: Replicates, metric: str) -> dict[int, float]:
    return {
        rep: value for rep, batch in batches.items() if (value := batch["summary"].get(METRICS[metric])) is not None
    }


def spread(values: Iterable[float]) -> Json | None:
    ordered = sorted(values)
    return {"median": median(ordered), "min": ordered[0], "max": ordered[-1], "n": len(ordered)} if ordered else None


def _percentiles(requests: Sequence[Json], name: str) -> Json | None:
    ordered = sorted(request[name] for request in requests if name in request)
    return (
        {f"p{level}": quantile(ordered, level / 100) for level in (50, 90, 99)} | {"n": len(ordered)}
        if ordered
        else None
    )


def _share(flags: Iterable[object]) -> float | None:
    listed = [bool(flag) for flag in flags]
    return fmean(listed) if listed else None


def _cell_summary(cell: Cell, batches: Replicates) -> Json:
    requests = [request for batch in batches.values() for request in requests_of(batch)]
    ok = list(filter(is_ok, requests))
    counted = [request for request in ok if request["completion_tokens"]]
    whole_groups = [group for batch in batches.values() for group in batch["groups"] if all(map(is_ok, group))]
    characters = sum(request["content_chars"] + request["reasoning_chars"] for request in counted)
    summaries = [batch["summary"] for batch in batches.values()]
    return {
        **_head(cell),
        "replicates": len(batches),
        "requests": len(requests),
        "errors": len(requests) - len(ok),
        **{metric: spread(_values(batches, metric).values()) for metric in METRICS},
        **{name: _percentiles(ok, name) for name in ("ttft_s", "time_to_answer_s", "time_per_token_s", "latency_s")},
        "undisturbed_decode": median_of(rate for group in whole_groups for rate in undisturbed_decodes(group)),
        "prefill_share": median_of(summary.get("prefill_share") for summary in summaries),
        "streams_open_max": min((s["streams_open_max"] for s in summaries if "streams_open_max" in s), default=None),
        "streams_decoding_max": max((s.get("streams_decoding_max", 0) for s in summaries), default=0),
        "prompt_tokens": sorted({request["prompt_tokens"] for request in ok} - {None}),
        "cached_tokens_max": max((r["cached_tokens"] for r in ok if r["cached_tokens"] is not None), default=None),
        "answered_share": _share(request["content_chars"] for request in ok),
        "early_stop_share": _share(request["finish_reason"] not in ("length", None) for request in ok),
        "characters_per_token": characters / sum(r["completion_tokens"] for r in counted) if counted else None,
    }


def _draft_acceptance(batches: Sequence[Json]) -> Json | None:
    def total(ending: str) -> float:
        counters = (batch.get("telemetry", {}).get("counters", {}) for batch in batches)
        return float(sum(value for own in counters for name, value in own.items() if name.endswith(ending)))

    accepted, steps, drafted = (
        total(f"spec_decode_num_{name}_total") for name in ("accepted_tokens", "drafts", "draft_tokens")
    )
    return {"accepted_per_step": accepted / steps, "accepted_share": accepted / drafted} if steps and drafted else None


def _cached_cell(batch: Json) -> Json:
    return {
        **_head(cell_of(batch)),
        "primer_ttft_s": median_of(request.get("ttft_s") for request in filter(is_ok, batch.get("primer", []))),
        "ttft_median_s": batch["summary"].get("ttft_median_s"),
        "cached_tokens": batch["summary"].get("cached_tokens", []),
    }


def run_summary(receipt: Receipt) -> Json:
    batches = receipt.batches()
    requests = [request for batch in batches for request in requests_of(batch)]
    return {
        "model": receipt.content.get("model"),
        "complete": "finished" in receipt.content,
        "batches": len(batches),
        "retried_batches": sum(bool(batch.get("retried")) for batch in batches),
        "requests": len(requests),
        "errors": sum(not is_ok(request) for request in requests),
        "finish_reasons": sorted({str(request["finish_reason"]) for request in requests}),
        "content_has_think_close": sum(batch["summary"]["content_has_think_close"] for batch in batches),
        "token_sources": sorted({request["token_source"] or "unknown" for request in filter(is_ok, requests)}),
        "draft": _draft_acceptance(batches),
        "cached_cell": next(map(_cached_cell, receipt.batches("cached")), None),
        "cells": [_cell_summary(cell, own) for cell, own in batches_by_cell(receipt).items()],
    }


def log_ratios(first: Receipt, second: Receipt, metric: str) -> dict[Cell, dict[int, float]]:
    """ln(second / first) for each cell and replicate that both measured."""
    first_cells, second_cells = batches_by_cell(first), batches_by_cell(second)
    ratios = {}
    for cell in sorted(first_cells.keys() & second_cells.keys()):
        a, b = _values(first_cells[cell], metric), _values(second_cells[cell], metric)
        if own := {rep: math.log(b[rep] / a[rep]) for rep in a if a[rep] > 0 and b.get(rep, 0) > 0}:
            ratios[cell] = own
    return ratios


def replicate_log_ratios(first: Receipt, second: Receipt, metric: str) -> list[float]:
    """Each replicate's mean log ratio, over the cells that have all replicates: a missing cell must not shift one."""
    cells = list(log_ratios(first, second, metric).values())
    reps = max(cells, key=len, default={}).keys()
    return [fmean(own[rep] for own in cells if own.keys() == reps) for rep in reps]


def drift_summary(main: Receipt, repeat: Receipt) -> Json:
    """For each metric, the ratios of the repeated batches to their first measurement."""
    ratios = {metric: log_ratios(main, repeat, metric).values() for metric in METRICS}
    return {
        metric: spread(math.exp(value) for own in cells for value in own.values()) for metric, cells in ratios.items()
    }


def noise_band(drifts: Iterable[Json], metric: str) -> float | None:
    """The largest factor by which a repeat differed from the first measurement, either way."""
    return max((max(d[metric]["max"], 1 / d[metric]["min"]) for d in drifts if d[metric]), default=None)


def paired_requests(first: Receipt, second: Receipt) -> list[tuple[Cell, Json, Json]]:
    def keyed(receipt: Receipt) -> dict[tuple[Cell, int, int], Json]:
        return {
            (cell_of(b), b["rep"], request["stream"]): request for b in receipt.batches() for request in requests_of(b)
        }

    others = keyed(second)
    return [(key[0], request, others[key]) for key, request in keyed(first).items() if key in others]


def _ratio_interval(values: Sequence[float]) -> list[float] | None:
    interval = t_interval(values)
    return interval.exp().bounds if interval else None


def compare(first: Receipt, second: Receipt, drifts: Sequence[Json]) -> Json:
    """Ratios are second over first."""
    first_cells, second_cells = batches_by_cell(first), batches_by_cell(second)
    cells = {cell: _head(cell) for cell in sorted(first_cells.keys() | second_cells.keys())}
    overall = {}
    for metric in METRICS:
        ratios = log_ratios(first, second, metric)
        for cell, entry in cells.items():
            a, b = (median_of(_values(side.get(cell, {}), metric).values()) for side in (first_cells, second_cells))
            entry[metric] = (
                {"ratio": b / a, "ci95": _ratio_interval(list(ratios.get(cell, {}).values()))} if a and b else None
            )
        means = replicate_log_ratios(first, second, metric)
        figures = (
            {"ratio": math.exp(fmean(means)), "ci95": _ratio_interval(means), "replicates": len(means)}
            if means
            else None
        )
        overall[metric] = figures and figures | {"noise_band": noise_band(drifts, metric)}
    pairs = paired_requests(first, second)
    differing = {
        name: sum(a.get(name) != b.get(name) and None not in (a.get(name), b.get(name)) for _, a, b in pairs)
        for name in ("nonce", "seed", "prompt_sha256", "prompt_tokens")
    }
    pairing = {"requests": len(pairs), "differing": differing}
    return {"A": first.label, "B": second.label, "pairing": pairing, "overall": overall, "cells": list(cells.values())}


def throughput_summary(
    receipts: Mapping[str, Receipt], repeats: Mapping[str, Receipt], pairs: Iterable[tuple[str, str]]
) -> Json:
    drifts = {label: drift_summary(receipts[label], repeat) for label, repeat in repeats.items() if label in receipts}
    return {
        "runs": {label: run_summary(receipt) for label, receipt in receipts.items()},
        "drift": drifts,
        "comparisons": [
            compare(receipts[a], receipts[b], [drifts[label] for label in (a, b) if label in drifts])
            for a, b in pairs
            if a in receipts and b in receipts
        ],
    }
