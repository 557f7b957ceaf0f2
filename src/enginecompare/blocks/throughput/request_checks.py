"""Checks of one arm's Block T requests: did they measure what their cell says?"""

from collections import Counter
from collections.abc import Callable, Iterable

from enginecompare.base.figures import percent
from enginecompare.base.text import counted, listing
from enginecompare.blocks.throughput.plan import Phase
from enginecompare.blocks.throughput.records import GridCell, GridReceipt, GridRequest
from enginecompare.blocks.throughput.summary import CellSummary, GridSummary
from enginecompare.client.delivery import BURST_TOK_S, BURST_TOKENS
from enginecompare.client.findings import TIMED, reply_server_findings
from enginecompare.compare.finding import Finding, Findings, NotRun, Subject, objection_if

_PREFILL_SHARE = 0.5
_INTERLEAVING_FACTOR = 1.1
_MATERIAL_SHARE = 0.1
# Where the template is not known, neither is the length of its prefix.
_CACHED_SHARE_WITHOUT_TEMPLATE = 0.25

Placed = list[tuple[GridCell, GridRequest]]


def named_cells(cells: Iterable[GridCell]) -> str:
    return listing((cell.name for cell in dict.fromkeys(cells)), 3)


def _succeeded(receipt: GridReceipt, wanted: Callable[[GridRequest], object] = bool) -> Placed:
    return [(batch.cell, r) for batch in receipt.measured for r in batch.requests if not r.failed and wanted(r)]


def _where(requests: Placed) -> str:
    return named_cells(cell for cell, _ in requests)


def request_findings(label: str, receipt: GridReceipt, run: GridSummary) -> Findings:
    for check in (failure_findings, _counts, _prompt_tokens, _cut_replies, _bursts, _content, _probe, cache_findings):
        yield from check(label, receipt)
    yield from _cached_cell(label, receipt)
    yield from _concurrency(label, run.cells)
    yield from _prefill(label, run.cells)


def failure_findings(label: str, receipt: GridReceipt) -> Findings:
    command = Phase(receipt.label, receipt.phase).command
    batches = receipt.measured + receipt.of_kind("cached")
    requests = [request for batch in batches for request in batch.requests]
    if reasons := Counter(request.failure for request in requests if request.failure):
        text = (
            f"{reasons.total():,} of {len(requests):,} requests to {label} failed, most often with "
            f"{reasons.most_common(1)[0][0][:120]!r}. The figures leave them out, which can flatter the arm. "
            f"`ec {command} --redo failed` sends them again."
        )
        yield Finding(
            "t-failures",
            Subject.arm("t", label),
            objection_if(reasons.total() > _MATERIAL_SHARE * len(requests)),
            text,
            {"failed": reasons.total(), "requests": len(requests)},
            metrics=TIMED,
        )
    if garbage := _succeeded(receipt, lambda request: request.is_garbage):
        text = (
            f"{len(garbage):,} of {len(requests):,} replies from {label} are garbage, such as one character over and"
            f" over, in {_where(garbage)}. They count as failed, and their speeds mean nothing."
        )
        severity = objection_if(len(garbage) > _MATERIAL_SHARE * len(requests))
        yield Finding("t-garbage", Subject.arm("t", label), severity, text, {"replies": len(garbage)}, metrics=TIMED)
    retried, abandoned = sum(batch.retried for batch in batches), receipt.abandoned
    if retried or abandoned:
        failed = sum(batch.summary.errors for batch in abandoned)
        text = f"{label} has {counted(retried, 'retried batch', 'retried batches')}, sent with new nonces."
        if abandoned:
            text += (
                f" {counted(failed, 'request')} failed in earlier attempts that no table counts; the receipt keeps them"
                " under `abandoned`."
            )
        numbers = {"retried": float(retried), "abandoned": len(abandoned), "failed": failed}
        yield Finding(
            "t-retries", Subject.arm("t", label), objection_if(failed > 0), text, numbers, metrics=("errors",)
        )
    if not receipt.is_complete:
        done = len(receipt.measured)
        text = f"Block T of {label} stopped after {counted(done, 'batch', 'batches')}. Run it again to resume."
        yield Finding("t-incomplete", Subject.arm("t", label), "notice", text, {"batches": done})


def _counts(label: str, receipt: GridReceipt) -> Findings:
    sources = Counter(request.token_source for _, request in _succeeded(receipt))
    if missing := sources.total() - sources["usage"]:
        outcome = (
            "Their token counts and rates are unknown; to have them counted, name a `tokenizer`, as"
            " `ec init --model` does."
            if sources[None]
            else "The protocol's tokenizer counted their prompts and text, which can differ from the server's count."
        )
        text = f"{label} reported no usage for {missing:,} of {sources.total():,} requests. {outcome}"
        yield Finding(
            "t-token-counts", Subject.arm("t", label), "note", text, {"requests": missing, "unknown": sources[None]}
        )


def _prompt_tokens(label: str, receipt: GridReceipt) -> Findings:
    known = _succeeded(receipt, lambda r: r.expected_prompt_tokens and r.reported("prompt_tokens"))
    if not known:
        yield NotRun(
            "t-prompt-tokens", Subject.arm("t", label), "it needs the server's count of a prompt and the builder's"
        )
    elif off := [(cell, r) for cell, r in known if r.prompt_tokens != r.expected_prompt_tokens]:
        counts = [(r.prompt_tokens or 0, r.expected_prompt_tokens or 0) for _, r in off]
        seen, built = max(counts, key=lambda both: abs(both[0] - both[1]))
        text = (
            f"{label} counted another prompt length than was built in {len(off):,} of {len(known):,} requests, at "
            f"most {seen:,} tokens for {built:,} ({_where(off)}). Prefill rates use its count; check its chat template."
        )
        numbers: dict[str, float] = {"requests": len(off), "reported": seen, "expected": built}
        yield Finding("t-prompt-tokens", Subject.arm("t", label), "note", text, numbers)


def _cut_replies(label: str, receipt: GridReceipt) -> Findings:
    if short := _succeeded(receipt, receipt.is_cut_short):
        longest = max(request.completion_tokens or 0 for _, request in short)
        text = (
            f"{label} cut {counted(len(short), 'reply', 'replies')} for length at {longest:,} tokens or fewer, though "
            f"{receipt.max_tokens:,} were allowed ({_where(short)}). Raise the server's output limit or context size."
        )
        yield Finding(
            "t-output-limit",
            Subject.arm("t", label),
            "objection",
            text,
            {"requests": len(short), "tokens": longest},
            metrics=("aggregate", "goodput"),
        )
    if unfinished := _succeeded(receipt, lambda r: r.finish_reason is None):
        text = (
            f"{counted(len(unfinished), 'reply', 'replies')} of {label} ended with no finish reason "
            f"({_where(unfinished)}). Check whether the server breaks one request off for the next."
        )
        yield Finding(
            "t-unfinished",
            Subject.arm("t", label),
            objection_if(len(unfinished) > _MATERIAL_SHARE * len(_succeeded(receipt))),
            text,
            {"requests": len(unfinished)},
            metrics=TIMED,
        )


def _bursts(label: str, receipt: GridReceipt) -> Findings:
    def came_at_once(request: GridRequest) -> bool:
        size = max(request.chunks, request.completion_tokens or 0)
        first, last = request.span
        return size >= BURST_TOKENS and last - first < size / BURST_TOK_S

    if bursts := _succeeded(receipt, came_at_once):
        text = (
            f"{counted(len(bursts), 'reply', 'replies')} of {label} arrived all at once ({_where(bursts)}), so their "
            "first-token time and decode rate mean nothing. Look for a proxy that buffers the stream."
        )
        yield Finding(
            "t-buffered",
            Subject.arm("t", label),
            "objection",
            text,
            {"requests": len(bursts)},
            metrics=("decode", "ttft", "prefill"),
            voids=True,
        )


def _content(label: str, receipt: GridReceipt) -> Findings:
    requests = _succeeded(receipt)
    answered = {cell.content for cell, r in requests if r.reached_answer}
    if unanswered := sorted({cell.content for cell, _ in requests} - answered):
        text = (
            f"No {' or '.join(unanswered)} request to {label} got past its reasoning. Read those cells as the speed of "
            "reasoning text, or allow more tokens."
        )
        yield Finding("t-no-answer", Subject.arm("t", label), "note", text, {"contents": len(unanswered)})
    if early := _succeeded(receipt, lambda r: r.stopped_early):
        share = len(early) / len(requests)
        text = (
            f"{percent(share)} of the replies of {label} stopped before the limit ({_where(early)}), which lowers the "
            "load and the aggregate rate. Force the length with `extra_body` if the arms differ in this."
        )
        yield Finding(
            "t-early-stops",
            Subject.arm("t", label),
            objection_if(share > _MATERIAL_SHARE),
            text,
            {"share": share},
            metrics=("aggregate", "goodput"),
            cuts_both_ways=True,
        )
    if tagged := _succeeded(receipt, lambda r: r.content_has_think_close):
        text = (
            f"{counted(len(tagged), 'reply', 'replies')} of {label} had `</think>` in the content: reasoning arrives "
            "as answer text. Turn on the server's reasoning parser."
        )
        yield Finding("t-think-tags", Subject.arm("t", label), "note", text, {"requests": len(tagged)})


def _probe(label: str, receipt: GridReceipt) -> Findings:
    probe = receipt.probe
    if not probe or probe.error:
        yield NotRun(
            "t-probe",
            Subject.arm("t", label),
            f"the probe failed: {probe.error}" if probe else "the server was not probed",
        )
    # Missing usage has a check of its own, on the measured requests.
    elif lacks := [lack for lack in probe.lacks if not lack.startswith("usage")]:
        text = (
            f"{label} lacks {'; '.join(lacks)}. It may not be doing the same work as another arm; check its settings."
        )
        yield Finding("t-probe", Subject.arm("t", label), "note", text, {"lacks": len(lacks)})


def _hit_cache(receipt: GridReceipt, request: GridRequest) -> bool:
    """Whether more was cached than the template's own prefix."""
    allowed: float | None = receipt.cacheable_tokens
    if allowed is None:
        allowed = _CACHED_SHARE_WITHOUT_TEMPLATE * (request.prompt_tokens or 0)
    return (request.cached_tokens or 0) > allowed


def cache_findings(label: str, receipt: GridReceipt) -> Findings:
    reported = _succeeded(receipt, lambda r: r.cached_tokens is not None)
    if not reported:
        yield NotRun("t-cache", Subject.arm("t", label), "the server reports no cached tokens")
    elif warm := [(cell, request) for cell, request in reported if _hit_cache(receipt, request)]:
        most = max(request.cached_tokens or 0 for _, request in warm)
        text = (
            f"{label} served up to {most:,} prompt tokens from its cache in {len(warm):,} of {len(reported):,} "
            f"requests that should be cold ({_where(warm)}), which flatters first token and prefill. Restart the "
            "server and measure again."
        )
        yield Finding(
            "t-cache",
            Subject.arm("t", label),
            "objection",
            text,
            {"requests": len(warm), "cached_tokens": most},
            metrics=("ttft", "prefill", "aggregate", "goodput"),
        )


def _cached_cell(label: str, receipt: GridReceipt) -> Findings:
    repeats = [r for batch in receipt.of_kind("cached") for r in batch.requests if not r.failed]
    if all(request.cached_tokens is None for request in repeats):
        reason = "the server reports no cached tokens" if repeats else "no cached cell was measured"
        yield NotRun("t-cached-cell", Subject.arm("t", label), reason)
    elif not any(_hit_cache(receipt, request) for request in repeats):
        text = (
            f"{label} had no cache hit in {counted(len(repeats), 'repeat')} of one prompt, so its cached cell is a "
            "cold one. A cache probe (`block_t.cache_probe`) finds the length from which its cache works."
        )
        yield Finding("t-cached-cell", Subject.arm("t", label), "note", text, {"requests": len(repeats)})


def _concurrency(label: str, cells: list[CellSummary]) -> Findings:
    opened = [(cell, cell.streams_open_max) for cell in cells if cell.streams_open_max is not None]
    if short := [(cell, streams) for cell, streams in opened if streams < cell.level]:
        worst, streams = min(short, key=lambda entry: entry[1] / entry[0].level)
        text = (
            f"Only {streams} of {worst.level} streams to {label} were open at once "
            f"({named_cells(cell.cell for cell, _ in short)}). Those cells had less load than their label; allow "
            "longer replies."
        )
        yield Finding("t-concurrency", Subject.arm("t", label), "note", text, {"open": streams, "level": worst.level})
    served = [cell for cell, streams in opened if streams >= cell.level and not cell.errors]
    if queued := [cell for cell in served if cell.streams_decoding_max < cell.level]:
        worst = min(queued, key=lambda cell: cell.streams_decoding_max / cell.level)
        most, level = worst.streams_decoding_max, worst.level
        text = (
            f"{label} decoded at most {most} of {level} open streams at once ({named_cells(c.cell for c in queued)}). "
            "There, first-token time includes queueing and decode is that of a lighter load; compare aggregate rates."
        )
        yield Finding("t-queueing", Subject.arm("t", label), "note", text, {"decoding": most, "level": level})


def _prefill(label: str, cells: list[CellSummary]) -> Findings:
    def rates(cell: CellSummary) -> tuple[float, float]:
        return cell.decode.median if cell.decode else 0.0, cell.undisturbed_decode or 0.0

    def slowdown(cell: CellSummary) -> float:
        decode, undisturbed = rates(cell)
        return undisturbed / decode if decode and cell.streams_decoding_max > 1 else 0.0

    if slowed := [cell for cell in cells if slowdown(cell) > _INTERLEAVING_FACTOR]:
        worst = max(slowed, key=slowdown)
        decode, undisturbed = rates(worst)
        text = (
            f"Other streams' prefill slowed the decoding of {label} in {counted(len(slowed), 'cell')}: "
            f"{worst.cell.name} has {decode:.1f} tokens/s, and its undisturbed streams "
            f"{undisturbed:.1f}. Read decode there as a result of scheduling."
        )
        yield Finding(
            "t-interleaving",
            Subject.arm("t", label),
            "note",
            text,
            {"decode": decode, "undisturbed": undisturbed, "cells": len(slowed)},
        )
    if heavy := [cell for cell in cells if (cell.prefill_share or 0) > _PREFILL_SHARE]:
        most = max(cell.prefill_share or 0 for cell in heavy)
        text = (
            f"Up to {percent(most)} of a batch's time on {label} passed before its last first token "
            f"({named_cells(c.cell for c in heavy)}). Read the aggregate rate there as mostly prefill and queueing."
        )
        yield Finding(
            "t-prefill-share",
            Subject.arm("t", label),
            "note",
            text,
            {"share": most, "cells": len(heavy)},
        )


# Another tokenizer or template changes a count too, but not by as much. Without a tokenizer, a length is rough.
_CUT_SHARE = 0.8
_CUT_SHARE_OF_ROUGH = 0.5
_SAME_COUNT = 0.02
_LONGER = 1.2


def server_findings(label: str, receipt: GridReceipt) -> Findings:
    yield from reply_server_findings(label, receipt, [request for _, request in _succeeded(receipt)])
    yield from _cut_prompts(label, receipt)


def _cut_prompts(label: str, receipt: GridReceipt) -> Findings:
    counts = [(cell, one, count) for cell, one in _succeeded(receipt) if (count := one.reported("prompt_tokens"))]
    longest: dict[int, int] = {}
    for cell, _, count in counts:
        longest[cell.length] = max(count, longest.get(cell.length, 0))

    def is_cut(length: int, request: GridRequest, count: int) -> bool:
        if request.expected_prompt_tokens:
            return count < _CUT_SHARE * request.expected_prompt_tokens
        stopped_growing = any(
            length > _LONGER * shorter and abs(count - its) <= _SAME_COUNT * its for shorter, its in longest.items()
        )
        return stopped_growing or count < _CUT_SHARE_OF_ROUGH * length

    if cut := [(cell, request, count) for cell, request, count in counts if is_cut(cell.length, request, count)]:
        length, count = max((cell.length or one.expected_prompt_tokens or 0, count) for cell, one, count in cut)
        text = (
            f"{label} counted {count:,} tokens in a prompt of {length:,}, so it seems to cut long prompts"
            f" ({named_cells(cell for cell, *_ in cut)}). Those rows show shorter prompts than their labels say. Raise"
            " the server's context size, and measure again."
        )
        numbers: dict[str, float] = {"requests": len(cut), "reported": count, "length": length}
        yield Finding("t-cut-prompts", Subject.arm("t", label), "objection", text, numbers, metrics=TIMED)
