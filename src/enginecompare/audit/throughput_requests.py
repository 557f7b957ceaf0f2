"""Checks of one arm's Block T requests: did they measure what their cell says?"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from enginecompare.audit.finding import Finding, NotRun
from enginecompare.base.figures import percent
from enginecompare.base.jsonio import Json
from enginecompare.base.text import counted, listing
from enginecompare.serving.receipts import Receipt, requests_of
from enginecompare.serving.request_metrics import is_ok
from enginecompare.serving.throughput import Cell, cell_name, cell_of

_PREFILL_SHARE = 0.5
_INTERLEAVING_FACTOR = 1.1
_EARLY_STOP_SHARE = 0.1
# Where the template is not known, neither is the length of its prefix.
_CACHED_SHARE_WITHOUT_TEMPLATE = 0.25
# No model decodes one stream this fast: the reply was held back somewhere and then delivered at once.
_BURST_TOK_S = 20_000
_BURST_CHUNKS = 8

Placed = list[tuple[Cell, Json]]


def named_cells(cells: Iterable[Cell]) -> str:
    return listing(map(cell_name, dict.fromkeys(cells)), 3)


def _succeeded(receipt: Receipt, wanted: Callable[[Json], object] = bool) -> Placed:
    return [(cell_of(b), r) for b in receipt.batches() for r in requests_of(b) if is_ok(r) and wanted(r)]


def _where(found: Placed) -> str:
    return named_cells(cell for cell, _ in found)


def request_findings(label: str, receipt: Receipt, run: Json) -> Iterator[Finding | NotRun]:
    for check in (failure_findings, _counts, _prompt_tokens, _cut_replies, _bursts, _content, _probe, cache_findings):
        yield from check(label, receipt)
    yield from _cached_cell(label, receipt)
    yield from _concurrency(label, run["cells"])
    yield from _prefill(label, run["cells"])


def failure_findings(label: str, receipt: Receipt) -> Iterator[Finding]:
    batches = receipt.batches() + receipt.batches("cached")
    requests = [request for batch in batches for request in requests_of(batch)]
    if reasons := Counter(request["error"] or "no text" for request in requests if not is_ok(request)):
        text = (
            f"{reasons.total():,} of {len(requests):,} requests to {label} failed, most often with "
            f"{reasons.most_common(1)[0][0][:120]!r}. The figures leave them out, which can flatter the arm. "
            "`ec block-t --redo failed` sends them again."
        )
        yield Finding(f"t-failures:{label}", "caveat", text, {"failed": reasons.total(), "requests": len(requests)})
    retried, abandoned = sum(bool(b.get("retried")) for b in batches), receipt.content.get("abandoned", [])
    if retried or abandoned:
        failed = sum(batch["summary"]["errors"] for batch in abandoned)
        text = f"{label} has {counted(retried, 'retried batch', 'retried batches')}, sent with new nonces." + (
            f" {counted(failed, 'request')} failed in earlier attempts that no table counts; the receipt keeps them "
            "under `abandoned`."
        ) * bool(abandoned)
        found = {"retried": float(retried), "abandoned": len(abandoned), "failed": failed}
        yield Finding(f"t-retries:{label}", "caveat" if abandoned else "note", text, found)
    if "finished" not in receipt.content:
        done = len(receipt.batches())
        text = f"Block T of {label} stopped after {counted(done, 'batch', 'batches')}. Run it again to resume."
        yield Finding(f"t-incomplete:{label}", "caveat", text, {"batches": done})


def _counts(label: str, receipt: Receipt) -> Iterator[Finding]:
    sources = Counter(request["token_source"] for _, request in _succeeded(receipt))
    if missing := sources.total() - sources["usage"]:
        outcome = (
            "Their token counts and rates are unknown; to have them counted, name a `tokenizer`, as"
            " `ec init --model` does."
            if sources[None]
            else "The protocol's tokenizer counted their prompts and text, which can differ from the server's count."
        )
        text = f"{label} reported no usage for {missing:,} of {sources.total():,} requests. {outcome}"
        yield Finding(f"t-token-counts:{label}", "caveat", text, {"requests": missing, "unknown": sources[None]})


def _prompt_tokens(label: str, receipt: Receipt) -> Iterator[Finding | NotRun]:
    known = _succeeded(receipt, lambda r: r.get("expected_prompt_tokens") and (r["usage"] or {}).get("prompt_tokens"))
    if not known:
        yield NotRun(f"t-prompt-tokens:{label}", "it needs the server's count of a prompt and the builder's")
    elif off := [(cell, r) for cell, r in known if r["prompt_tokens"] != r["expected_prompt_tokens"]]:
        worst = max((r for _, r in off), key=lambda r: abs(r["prompt_tokens"] - r["expected_prompt_tokens"]))
        seen, built = worst["prompt_tokens"], worst["expected_prompt_tokens"]
        text = (
            f"{label} counted another prompt length than was built in {len(off):,} of {len(known):,} requests, at "
            f"most {seen:,} tokens for {built:,} ({_where(off)}). Prefill rates use its count; check its chat template."
        )
        found = {"requests": len(off), "reported": seen, "expected": built}
        yield Finding(f"t-prompt-tokens:{label}", "caveat", text, found)


def _cut_replies(label: str, receipt: Receipt) -> Iterator[Finding]:
    cap = receipt.content.get("max_tokens") or 0
    # A count made from the text may fall short of the tokens generated, so only the server's own will do.
    short = _succeeded(
        receipt,
        lambda r: r["finish_reason"] == "length" and r["token_source"] == "usage" and r["completion_tokens"] < cap,
    )
    if short:
        longest = max(request["completion_tokens"] for _, request in short)
        text = (
            f"{label} cut {counted(len(short), 'reply', 'replies')} for length at {longest:,} tokens or fewer, though "
            f"{cap:,} were allowed ({_where(short)}). Raise the server's output limit or context size."
        )
        yield Finding(f"t-output-limit:{label}", "caveat", text, {"requests": len(short), "tokens": longest})
    if unfinished := _succeeded(receipt, lambda r: r["finish_reason"] is None):
        text = (
            f"{counted(len(unfinished), 'reply', 'replies')} of {label} ended with no finish reason "
            f"({_where(unfinished)}). Check whether the server breaks one request off for the next."
        )
        yield Finding(f"t-unfinished:{label}", "caveat", text, {"requests": len(unfinished)})


def _bursts(label: str, receipt: Receipt) -> Iterator[Finding]:
    def came_at_once(request: Json) -> bool:
        size = max(request["chunks"], request["completion_tokens"] or 0)
        return bool(size >= _BURST_CHUNKS and request["t_last"] - request["t_first"] < size / _BURST_TOK_S)

    if bursts := _succeeded(receipt, came_at_once):
        text = (
            f"{counted(len(bursts), 'reply', 'replies')} of {label} arrived all at once ({_where(bursts)}), so their "
            "first-token time and decode rate mean nothing. Look for a proxy that buffers the stream."
        )
        yield Finding(f"t-buffered:{label}", "caveat", text, {"requests": len(bursts)})


def _content(label: str, receipt: Receipt) -> Iterator[Finding]:
    requests = _succeeded(receipt)
    answered = {cell[1] for cell, r in requests if r["content_chars"] and r.get("t_answer", 0) is not None}
    if unanswered := sorted({cell[1] for cell, _ in requests} - answered):
        text = (
            f"No {' or '.join(unanswered)} request to {label} got past its reasoning. Read those cells as the speed of "
            "reasoning text, or allow more tokens."
        )
        yield Finding(f"t-no-answer:{label}", "caveat", text, {"contents": len(unanswered)})
    if early := _succeeded(receipt, lambda r: r["finish_reason"] not in ("length", None)):
        share = len(early) / len(requests)
        text = (
            f"{percent(share)} of the replies of {label} stopped before the limit ({_where(early)}), which lowers the "
            "load and the aggregate rate. Force the length with `extra_body` if the arms differ in this."
        )
        yield Finding(
            f"t-early-stops:{label}", "caveat" if share > _EARLY_STOP_SHARE else "note", text, {"share": share}
        )
    if tagged := _succeeded(receipt, lambda r: r.get("content_has_think_close")):
        text = (
            f"{counted(len(tagged), 'reply', 'replies')} of {label} had `</think>` in the content: reasoning arrives "
            "as answer text. Turn on the server's reasoning parser."
        )
        yield Finding(f"t-think-tags:{label}", "caveat", text, {"requests": len(tagged)})


def _probe(label: str, receipt: Receipt) -> Iterator[Finding | NotRun]:
    probe = receipt.content.get("probe")
    if not probe or probe["error"]:
        yield NotRun(
            f"t-probe:{label}", f"the probe failed: {probe['error']}" if probe else "the server was not probed"
        )
    # Missing usage has a check of its own, on the measured requests.
    elif lacks := [lack for lack in probe["lacks"] if not lack.startswith("usage")]:
        text = (
            f"{label} lacks {'; '.join(lacks)}. It may not be doing the same work as another arm; check its settings."
        )
        yield Finding(f"t-probe:{label}", "caveat", text, {"lacks": len(lacks)})


def _hit_cache(receipt: Receipt, request: Json) -> bool:
    """Whether more was cached than the template's own prefix."""
    allowed = receipt.content.get("cacheable_tokens", 0)
    if allowed is None:
        allowed = _CACHED_SHARE_WITHOUT_TEMPLATE * (request["prompt_tokens"] or 0)
    return bool((request["cached_tokens"] or 0) > allowed)


def cache_findings(label: str, receipt: Receipt) -> Iterator[Finding | NotRun]:
    reported = _succeeded(receipt, lambda r: r["cached_tokens"] is not None)
    if not reported:
        yield NotRun(f"t-cache:{label}", "the server reports no cached tokens")
    elif warm := [(cell, request) for cell, request in reported if _hit_cache(receipt, request)]:
        most = max(request["cached_tokens"] for _, request in warm)
        text = (
            f"{label} served up to {most:,} prompt tokens from its cache in {len(warm):,} of {len(reported):,} "
            f"requests that should be cold ({_where(warm)}), which flatters first token and prefill. Restart the "
            "server and measure again."
        )
        yield Finding(f"t-cache:{label}", "caveat", text, {"requests": len(warm), "cached_tokens": most})


def _cached_cell(label: str, receipt: Receipt) -> Iterator[Finding | NotRun]:
    repeats = [r for batch in receipt.batches("cached") for r in requests_of(batch) if is_ok(r)]
    if all(request["cached_tokens"] is None for request in repeats):
        reason = "the server reports no cached tokens" if repeats else "no cached cell was measured"
        yield NotRun(f"t-cached-cell:{label}", reason)
    elif not any(_hit_cache(receipt, request) for request in repeats):
        text = (
            f"{label} had no cache hit in {counted(len(repeats), 'repeat')} of one prompt, so its cached cell is a "
            "cold one. `ec block-t --cache-probe` finds the length from which its cache works."
        )
        yield Finding(f"t-cached-cell:{label}", "caveat", text, {"requests": len(repeats)})


def _concurrency(label: str, cells: list[Json]) -> Iterator[Finding]:
    opened = [cell for cell in cells if cell["streams_open_max"] is not None]
    if short := [cell for cell in opened if cell["streams_open_max"] < cell["level"]]:
        worst = min(short, key=lambda cell: cell["streams_open_max"] / cell["level"])
        text = (
            f"Only {worst['streams_open_max']} of {worst['level']} streams to {label} were open at once "
            f"({named_cells(map(cell_of, short))}). Those cells had less load than their label; allow longer replies."
        )
        yield Finding(
            f"t-concurrency:{label}", "caveat", text, {"open": worst["streams_open_max"], "level": worst["level"]}
        )
    served = [cell for cell in opened if cell not in short and not cell["errors"]]
    if queued := [cell for cell in served if cell["streams_decoding_max"] < cell["level"]]:
        worst = min(queued, key=lambda cell: cell["streams_decoding_max"] / cell["level"])
        most, level = worst["streams_decoding_max"], worst["level"]
        text = (
            f"{label} decoded at most {most} of {level} open streams at once ({named_cells(map(cell_of, queued))}). "
            "There, first-token time includes queueing and decode is that of a lighter load; compare aggregate rates."
        )
        yield Finding(f"t-queueing:{label}", "caveat", text, {"decoding": most, "level": level})


def _prefill(label: str, cells: list[Json]) -> Iterator[Finding]:
    def slowdown(cell: Json) -> float:
        decode = (cell["decode"] or {}).get("median")
        return (cell["undisturbed_decode"] or 0) / decode if decode and cell["streams_decoding_max"] > 1 else 0.0

    if slowed := [cell for cell in cells if slowdown(cell) > _INTERLEAVING_FACTOR]:
        worst = max(slowed, key=slowdown)
        found = {"decode": worst["decode"]["median"], "undisturbed": worst["undisturbed_decode"]}
        text = (
            f"Other streams' prefill slowed the decoding of {label} in {counted(len(slowed), 'cell')}: "
            f"{cell_name(cell_of(worst))} has {found['decode']:.1f} tokens/s, and its undisturbed streams "
            f"{found['undisturbed']:.1f}. Read decode there as a result of scheduling."
        )
        yield Finding(f"t-interleaving:{label}", "caveat", text, found | {"cells": len(slowed)})
    if heavy := [cell for cell in cells if (cell["prefill_share"] or 0) > _PREFILL_SHARE]:
        most = max(cell["prefill_share"] for cell in heavy)
        text = (
            f"Up to {percent(most)} of a batch's time on {label} passed before its last first token "
            f"({named_cells(map(cell_of, heavy))}). Read the aggregate rate there as mostly prefill and queueing."
        )
        yield Finding(f"t-prefill-share:{label}", "caveat", text, {"share": most, "cells": len(heavy)})
