"""Block T's summary: each arm's cells, its drift, and the ratios between arms."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from enginecompare.base.stored import Stored
from enginecompare.blocks.throughput.ratios import (
    SPEEDS,
    Drifts,
    InCell,
    Replicates,
    Speed,
    SpeedComparison,
    batches_by_cell,
    by_replicate,
    compare_speeds,
    drifts_of,
)
from enginecompare.blocks.throughput.records import (
    Batch,
    GridCell,
    GridReceipt,
    distinct,
    undisturbed_decodes,
    whole_groups,
)
from enginecompare.blocks.throughput.sustained import RateSummary
from enginecompare.compare.spread import Percentiles, Spread, median_of
from enginecompare.protocol.model import Pair
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Artifact, RecordPath


class CellSummary(InCell):
    """One arm in one cell, over its replicates."""

    replicates: int
    requests: int
    errors: int
    decode: Spread | None = None
    aggregate: Spread | None = None
    ttft: Spread | None = None
    prefill: Spread | None = None
    ttft_s: Percentiles | None
    time_to_answer_s: Percentiles | None
    time_per_token_s: Percentiles | None
    latency_s: Percentiles | None
    undisturbed_decode: float | None
    """This is the decode rate of the streams that hardly overlapped another's prefill."""
    prefill_share: float | None
    streams_open_max: int | None
    streams_decoding_max: int
    prompt_tokens: list[int]
    cached_tokens_max: int | None
    answered_share: float | None
    early_stop_share: float | None
    characters_per_token: float | None

    def of(self, speed: Speed) -> Spread | None:
        return getattr(self, speed.metric, None)


class DraftAcceptance(Stored):
    """From the server's own counters."""

    accepted_per_step: float
    accepted_share: float


class CachedSummary(InCell):
    """The cached cell."""

    primer_ttft_s: float | None
    ttft_median_s: float | None
    cached_tokens: list[int]


class GridSummary(Stored):
    """One arm's measured batches."""

    model: str | None
    complete: bool
    batches: int
    retried_batches: int
    requests: int
    errors: int
    finish_reasons: list[str]
    content_has_think_close: int
    token_sources: list[str]
    draft: DraftAcceptance | None
    cached_cell: CachedSummary | None
    cells: list[CellSummary]


class ThroughputSummary(Artifact):
    """Cells, drift and ratios."""

    format_name = "throughput-summary"

    runs: dict[str, GridSummary]
    drift: dict[str, Drifts]
    comparisons: list[SpeedComparison]
    rounds: int | None = None
    """How many the figures rest on, if the arms were measured in rounds."""
    sustained: dict[str, list[RateSummary]] = {}
    """This gives each arm's figures at each rate of the sustained load."""

    @classmethod
    def of(
        cls,
        receipts: Mapping[str, GridReceipt],
        repeats: Mapping[str, Sequence[GridReceipt]],
        pairs: Iterable[Pair],
        least_band: float = 0,
    ) -> "ThroughputSummary":
        drift = {label: drifts_of(receipts[label], *later) for label, later in repeats.items() if label in receipts}
        comparisons = [
            compare_speeds(receipts[a], receipts[b], [drift[label] for label in (a, b) if label in drift], least_band)
            for a, b in pairs
        ]
        runs = {label: _grid_summary(receipt) for label, receipt in receipts.items()}
        summary = cls(runs=runs, drift=drift, comparisons=comparisons)
        if rounds := {batch.rep for receipt in receipts.values() if receipt.round_cap for batch in receipt.measured}:
            summary.rounds = len(rounds)
        return summary

    def cells(self) -> Iterator[tuple[str, CellSummary]]:
        return ((label, cell) for label, run in self.runs.items() for cell in run.cells)


THROUGHPUT_SUMMARY = RecordPath(layout.block_summary("t"), ThroughputSummary)


def _share(flags: Iterable[object]) -> float | None:
    listed = [bool(flag) for flag in flags]
    return fmean(listed) if listed else None


def _cell_summary(cell: GridCell, batches: Replicates) -> CellSummary:
    requests = [request for batch in batches.values() for request in batch.requests]
    ok = [request for request in requests if not request.failed]
    with_count = [request for request in ok if request.completion_tokens]
    characters = sum(request.content_chars + request.reasoning_chars for request in with_count)
    tokens = sum(request.completion_tokens or 0 for request in with_count)
    groups = whole_groups([group for batch in batches.values() for group in batch.groups])
    summaries = [batch.summary for batch in batches.values()]
    summary = CellSummary(
        **cell._asdict(),
        replicates=len(batches),
        requests=len(requests),
        errors=len(requests) - len(ok),
        ttft_s=Percentiles.of(request.ttft_s for request in ok),
        time_to_answer_s=Percentiles.of(request.time_to_answer_s for request in ok),
        time_per_token_s=Percentiles.of(request.time_per_token_s for request in ok),
        latency_s=Percentiles.of(request.latency_s for request in ok),
        undisturbed_decode=median_of(rate for group in groups for rate in undisturbed_decodes(group)),
        prefill_share=median_of(one.prefill_share for one in summaries),
        streams_open_max=min(distinct(one.streams_open_max for one in summaries), default=None),
        streams_decoding_max=max(distinct(one.streams_decoding_max for one in summaries), default=0),
        prompt_tokens=distinct(request.prompt_tokens for request in ok),
        cached_tokens_max=max(distinct(request.cached_tokens for request in ok), default=None),
        answered_share=_share(request.content_chars for request in ok),
        early_stop_share=_share(request.stopped_early for request in ok),
        characters_per_token=characters / tokens if tokens else None,
    )
    for speed in SPEEDS:
        setattr(summary, speed.metric, Spread.of(by_replicate(batches, speed).values()))
    return summary


def _draft_acceptance(batches: Sequence[Batch]) -> DraftAcceptance | None:
    counters = [counter for batch in batches if batch.telemetry for counter in batch.telemetry.counters.items()]
    accepted, steps, drafted = (
        sum(value for name, value in counters if name.endswith(f"spec_decode_num_{what}_total"))
        for what in ("accepted_tokens", "drafts", "draft_tokens")
    )
    if not (steps and drafted):
        return None
    return DraftAcceptance(accepted_per_step=accepted / steps, accepted_share=accepted / drafted)


def _cached_summary(batch: Batch) -> CachedSummary:
    return CachedSummary(
        **batch.cell._asdict(),
        primer_ttft_s=median_of(request.ttft_s for request in batch.primer if not request.failed),
        ttft_median_s=batch.summary.ttft_median_s,
        cached_tokens=batch.summary.cached_tokens or [],
    )


def _grid_summary(receipt: GridReceipt) -> GridSummary:
    batches = receipt.measured
    requests = [request for batch in batches for request in batch.requests]
    return GridSummary(
        model=receipt.model,
        complete=receipt.is_complete,
        batches=len(batches),
        retried_batches=sum(batch.retried for batch in batches),
        requests=len(requests),
        errors=sum(request.failed for request in requests),
        finish_reasons=sorted({str(request.finish_reason) for request in requests}),
        content_has_think_close=sum(request.content_has_think_close for request in requests),
        token_sources=sorted({request.token_source or "unknown" for request in requests if not request.failed}),
        draft=_draft_acceptance(batches),
        cached_cell=next(map(_cached_summary, receipt.of_kind("cached")), None),
        cells=[_cell_summary(cell, replicates) for cell, replicates in batches_by_cell(receipt).items()],
    )
