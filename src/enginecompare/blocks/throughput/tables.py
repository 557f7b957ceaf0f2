"""Block T's tables."""

from collections.abc import Callable, Iterable, Sequence

from enginecompare.base import figures
from enginecompare.blocks.throughput.ratios import SPEEDS, Ratio, Speed, SpeedComparison
from enginecompare.blocks.throughput.records import CacheProbeRecord, GridCell, length_text
from enginecompare.blocks.throughput.summary import ThroughputSummary
from enginecompare.display.table import NOT_AVAILABLE, Cell, Table, count, figure, median_and_range

_CELL_COLUMNS = ["Length", "Content", "Streams"]
_SPEED_COLUMNS = [speed.column for speed in SPEEDS]
Absence = Callable[[str, GridCell], str]
"""Why an arm has no figure in a cell."""


def _cell_labels(cell: GridCell) -> list[str]:
    return [length_text(cell.length), cell.content, str(cell.level)]


def throughput_tables(
    summary: ThroughputSummary, labels: Sequence[str], planned: Sequence[GridCell], absence: Absence
) -> list[Table]:
    measured = {(label, entry.cell): entry for label, entry in summary.cells()}

    def shown(label: str, cell: GridCell, speed: Speed) -> Cell | str:
        if (entry := measured.get((label, cell))) is None:
            return absence(label, cell)
        plain = median_and_range(entry.of(speed), speed.spell)
        return (
            Cell(f"{plain.text}, {entry.errors} of {entry.requests} failed", plain.figures) if entry.errors else plain
        )

    tables = []
    for speed in SPEEDS:
        note = f"Median (min-max) over {'rounds' if summary.rounds else 'replicates'}.{speed.note}"
        table = Table(f"t-{speed.metric}", speed.heading, [*_CELL_COLUMNS, *labels], note, detail=not speed.is_main)
        for cell in sorted({*planned, *(cell for _, cell in measured)}):
            table.add(*_cell_labels(cell), *(shown(label, cell, speed) for label in labels))
        tables.append(table)
    tables += [_ratios(comparison, bool(summary.rounds)) for comparison in summary.comparisons]
    tables += [build(summary) for build in (_latency, _behaviour, _runs, _drift, _cached)]
    return [table for table in tables if table.rows]


def ratio_cell(ratio: Ratio | None) -> Cell:
    return figure(ratio.ratio, figures.ratio, ratio.ci95) if ratio else NOT_AVAILABLE


def _after_the_medians(ratio: Ratio | None) -> Cell:
    """The study gave the ratio of medians, which has no interval."""
    mean = ratio_cell(ratio)
    if ratio is None or ratio.of_medians is None:
        return mean
    return Cell(f"{figures.ratio(ratio.of_medians)} (mean {mean.text})", mean.figures)


def _ratios_note(in_rounds: bool) -> str:
    if in_rounds:
        return (
            "Geometric means of the rounds' ratios; the row `all` is over the cells too. The intervals allow for the"
            " planned looks, and hold at 95%."
        )
    shown = (
        "A cell shows the ratio of medians, and then the geometric mean of the replicates' ratios with its 95%"
        " t-interval; the row `all` is that mean over the cells."
    )
    return f"{shown} A ratio within the noise band, the largest drift of a repeat, cannot be told from noise."


def _ratios(comparison: SpeedComparison, in_rounds: bool) -> Table:
    a, b, overall = comparison.A, comparison.B, comparison.overall.values()
    note = _ratios_note(in_rounds)
    if differing := comparison.pairing.differing["prompt_tokens"]:
        note += f" The prompt lengths differ between the arms in {differing:,} paired requests."
    table = Table(f"t-ratio-{a}-vs-{b}", f"Speed ratios, {b} / {a}", _CELL_COLUMNS + _SPEED_COLUMNS, note, detail=True)
    cell_of = ratio_cell if in_rounds else _after_the_medians
    for entry in comparison.cells:
        table.add(*_cell_labels(entry.cell), *(cell_of(entry.of(speed)) for speed in SPEEDS))
    table.add("all", "", "", *map(ratio_cell, overall))
    if in_rounds:
        return table
    bands = (ratio.noise_band if ratio else None for ratio in overall)
    cells = (Cell(f"{1 / band:.2f}-{band:.2f}", {"value": band}) if band else "unknown" for band in bands)
    table.add("noise band", "", "", *cells)
    return table


def _latency(summary: ThroughputSummary) -> Table:
    shown = {
        "First token p50": ("ttft_s", "p50"),
        "First token p99": ("ttft_s", "p99"),
        "Answer p50": ("time_to_answer_s", "p50"),
        "Whole reply p50": ("latency_s", "p50"),
        "Whole reply p90": ("latency_s", "p90"),
        "Whole reply p99": ("latency_s", "p99"),
    }
    note = "Over the requests that succeeded. A percentile with fewer than ten requests beyond it is left out."
    shown = {
        column: (time, level)
        for column, (time, level) in shown.items()
        if any(getattr(getattr(entry, time), level, None) for _, entry in summary.cells())
    }
    table = Table("t-latency", "Latency, s", ["Arm", *_CELL_COLUMNS, "Requests", *shown], note, detail=True)
    for label, entry in summary.cells() if shown else ():
        seconds = (getattr(getattr(entry, time), level, None) for time, level in shown.values())
        cells = (figure(value, figures.fixed(2)) for value in seconds)
        table.add(label, *_cell_labels(entry.cell), count(entry.requests - entry.errors), *cells)
    return table


def _behaviour(summary: ThroughputSummary) -> Table:
    shown = {
        "Undisturbed decode": ("undisturbed_decode", figures.fixed(1)),
        "Prefill share": ("prefill_share", figures.percent),
        "Decoding at once": ("streams_decoding_max", figures.fixed(0)),
        "Reached an answer": ("answered_share", figures.percent),
        "Stopped early": ("early_stop_share", figures.percent),
        "Characters a token": ("characters_per_token", figures.fixed(2)),
        "Most cached tokens": ("cached_tokens_max", figures.fixed(0)),
    }
    note = "Undisturbed streams overlap other streams' prefill for under 5% of their time."
    table = Table("t-behaviour", "What the cells measured", ["Arm", *_CELL_COLUMNS, *shown], note, detail=True)
    for label, entry in summary.cells():
        cells = (figure(getattr(entry, name), spell) for name, spell in shown.values())
        table.add(label, *_cell_labels(entry.cell), *cells)
    return table


def _runs(summary: ThroughputSummary) -> Table:
    counts = ["Batches", "Retried", "Requests", "Failed"]
    others = ["Finish reasons", "Think tag in content", "Tokens from", "Drafts accepted", "State"]
    table = Table("t-runs", "Requests", ["Arm", *counts, *others], detail=True)
    for label, run in summary.runs.items():
        table.add(
            label,
            *map(count, (run.batches, run.retried_batches, run.requests, run.errors)),
            ", ".join(run.finish_reasons),
            count(run.content_has_think_close),
            ", ".join(run.token_sources),
            figure(run.draft.accepted_share if run.draft else None, figures.percent),
            "complete" if run.complete else "incomplete",
        )
    return table


def _drift(summary: ThroughputSummary) -> Table:
    note = "Each repeated batch over its first measurement: median (min-max)."
    table = Table("t-drift", "Drift", ["Arm", *_SPEED_COLUMNS], note, detail=True)
    for label, drifts in summary.drift.items():
        table.add(label, *(median_and_range(spread, figures.fixed(3)) for spread in drifts.values()))
    return table


def _cached(summary: ThroughputSummary) -> Table:
    columns = ["Arm", "Length", "First token, primer", "First token, repeats", "Cached tokens"]
    table = Table("t-cached", "The cached cell", columns, detail=True)
    for label, run in summary.runs.items():
        if cached := run.cached_cell:
            times = (figure(seconds, figures.fixed(3)) for seconds in (cached.primer_ttft_s, cached.ttft_median_s))
            tokens = count(max(cached.cached_tokens)) if cached.cached_tokens else "not reported"
            table.add(label, length_text(cached.length), *times, tokens)
    return table


def cache_probe_table(probes: Iterable[CacheProbeRecord]) -> Table:
    columns = ["Arm", "Length", "Send", "First token, s", "Cached tokens", "Counters"]
    table = Table("t-cache-probe", "Prefix-cache probe", columns, detail=True)
    for probe in probes:
        for probed in probe.lengths:
            for number, send in enumerate(probed.sends, 1):
                counters = ", ".join(f"{name} +{value:g}" for name, value in send.counters.items() if value)
                cached = "not reported" if send.cached_tokens is None else count(send.cached_tokens)
                first = f"failed: {send.error}" if send.error else figure(send.ttft_s, figures.fixed(3))
                table.add(probe.label, f"{probed.length:,}", str(number), first, cached, counters)
    return table
