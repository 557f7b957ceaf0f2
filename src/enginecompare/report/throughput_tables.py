"""Block T's tables."""

from collections.abc import Callable, Mapping, Sequence

from enginecompare.base import figures
from enginecompare.base.jsonio import Json
from enginecompare.report.table import NOT_AVAILABLE, Cell, Table, count, figure, median_and_range
from enginecompare.serving import throughput

METRIC_TITLES = {
    "decode": "Decode, tokens/s a stream",
    "aggregate": "Aggregate, tokens/s",
    "ttft": "First token, s",
    "prefill": "Prefill, tokens/s",
}
SPELLINGS = {
    "decode": figures.fixed(1),
    "aggregate": figures.fixed(1),
    "ttft": figures.fixed(2),
    "prefill": figures.fixed(0),
}

_CELL_COLUMNS = ["Length", "Content", "Streams"]

Absence = Callable[[str, throughput.Cell], str]
"""Why an arm has no figure in a cell."""


def _cell_labels(cell: throughput.Cell) -> list[str]:
    return [f"{cell[0]:,}", cell[1], str(cell[2])]


def throughput_tables(
    summary: Json, labels: Sequence[str], planned: Sequence[throughput.Cell], absence: Absence
) -> list[Table]:
    measured = {
        label: {throughput.cell_of(cell): cell for cell in run["cells"]} for label, run in summary["runs"].items()
    }
    cells = sorted({*planned, *(cell for own in measured.values() for cell in own)})
    tables = []
    for metric, title in METRIC_TITLES.items():
        note = "Median (min-max) over replicates." + " Includes queueing and prefill." * (metric == "aggregate")
        table = Table(f"t-{metric}", title, [*_CELL_COLUMNS, *labels], note, detail=metric in ("aggregate", "prefill"))
        for cell in cells:
            found = {label: measured.get(label, {}).get(cell) for label in labels}
            table.add(
                *_cell_labels(cell),
                *(_with_failures(own, metric) if own else absence(label, cell) for label, own in found.items()),
            )
        tables.append(table)
    tables += [
        *map(_ratios, summary["comparisons"]),
        _latency(summary),
        _behaviour(summary),
        _runs(summary),
        _drift(summary),
        _cached(summary),
    ]
    return [table for table in tables if table.rows]


def _with_failures(cell: Json, metric: str) -> Cell:
    shown = median_and_range(cell[metric], SPELLINGS[metric])
    return (
        Cell(f"{shown.text}, {cell['errors']} of {cell['requests']} failed", shown.figures) if cell["errors"] else shown
    )


def _ratio(entry: Json | None) -> Cell:
    return figure(entry["ratio"], figures.ratio, entry["ci95"]) if entry else NOT_AVAILABLE


def _ratios(comparison: Json) -> Table:
    a, b, overall = comparison["A"], comparison["B"], comparison["overall"]
    note = (
        "A cell shows the ratio of medians, with a 95% t-interval on the replicates' log ratios; the row `all` is "
        "their geometric mean. A ratio within the noise band, the largest drift of a repeat, cannot be told from noise."
    )
    if differing := comparison["pairing"]["differing"]["prompt_tokens"]:
        note += f" The prompt lengths differ between the arms in {differing:,} paired requests."
    table = Table(
        f"t-ratio-{a}-vs-{b}",
        f"Speed ratios, {b} / {a}",
        [*_CELL_COLUMNS, "Decode", "Aggregate", "First token", "Prefill"],
        note,
        detail=True,
    )
    for cell in comparison["cells"]:
        table.add(*_cell_labels(throughput.cell_of(cell)), *(_ratio(cell[metric]) for metric in METRIC_TITLES))
    table.add("all", "", "", *(_ratio(overall[metric]) for metric in METRIC_TITLES))
    bands = [(overall[metric] or {}).get("noise_band") for metric in METRIC_TITLES]
    table.add(
        "noise band",
        "",
        "",
        *(Cell(f"{1 / band:.2f}-{band:.2f}", {"value": band}) if band else "unknown" for band in bands),
    )
    return table


def _latency(summary: Json) -> Table:
    shown = [
        ("ttft_s", "p50"),
        ("ttft_s", "p99"),
        ("time_to_answer_s", "p50"),
        ("latency_s", "p50"),
        ("latency_s", "p90"),
        ("latency_s", "p99"),
    ]
    columns = [
        "First token p50",
        "First token p99",
        "Answer p50",
        "Whole reply p50",
        "Whole reply p90",
        "Whole reply p99",
    ]
    table = Table(
        "t-latency",
        "Latency, s",
        ["Arm", *_CELL_COLUMNS, "Requests", *columns],
        "Over the requests that succeeded.",
        detail=True,
    )
    for label, run in summary["runs"].items():
        for cell in run["cells"]:
            values = (figure((cell[name] or {}).get(level), figures.fixed(2)) for name, level in shown)
            table.add(label, *_cell_labels(throughput.cell_of(cell)), count(cell["requests"] - cell["errors"]), *values)
    return table


def _behaviour(summary: Json) -> Table:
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
    for label, run in summary["runs"].items():
        for cell in run["cells"]:
            table.add(
                label,
                *_cell_labels(throughput.cell_of(cell)),
                *(figure(cell[key], spell) for key, spell in shown.values()),
            )
    return table


def _runs(summary: Json) -> Table:
    columns = [
        "Arm",
        "Batches",
        "Retried",
        "Requests",
        "Failed",
        "Finish reasons",
        "Think tag in content",
        "Tokens from",
        "Drafts accepted",
        "State",
    ]
    table = Table("t-runs", "Requests", columns, detail=True)
    for label, run in summary["runs"].items():
        table.add(
            label,
            *(count(run[key]) for key in ("batches", "retried_batches", "requests", "errors")),
            ", ".join(run["finish_reasons"]),
            count(run["content_has_think_close"]),
            ", ".join(run["token_sources"]),
            figure((run["draft"] or {}).get("accepted_share"), figures.percent),
            "complete" if run["complete"] else "incomplete",
        )
    return table


def _drift(summary: Json) -> Table:
    note = "Each repeated batch over its first measurement: median (min-max)."
    table = Table("t-drift", "Drift", ["Arm", "Decode", "Aggregate", "First token", "Prefill"], note, detail=True)
    for label, drift in summary["drift"].items():
        table.add(label, *(median_and_range(drift[metric], figures.fixed(3)) for metric in METRIC_TITLES))
    return table


def _cached(summary: Json) -> Table:
    table = Table(
        "t-cached",
        "The cached cell",
        ["Arm", "Length", "First token, primer", "First token, repeats", "Cached tokens"],
        detail=True,
    )
    for label, run in summary["runs"].items():
        if cell := run["cached_cell"]:
            times = (figure(cell[key], figures.fixed(3)) for key in ("primer_ttft_s", "ttft_median_s"))
            table.add(
                label,
                f"{cell['length']:,}",
                *times,
                count(max(cell["cached_tokens"])) if cell["cached_tokens"] else "not reported",
            )
    return table


def cache_probe_table(probes: Mapping[str, Json]) -> Table:
    table = Table(
        "t-cache-probe",
        "Prefix-cache probe",
        ["Arm", "Length", "Send", "First token, s", "Cached tokens", "Counters"],
        detail=True,
    )
    for label, probe in probes.items():
        for entry in probe["lengths"]:
            for number, send in enumerate(entry["sends"], 1):
                counters = ", ".join(f"{name} +{value:g}" for name, value in send["counters"].items() if value)
                cached = "not reported" if send["cached_tokens"] is None else count(send["cached_tokens"])
                first = f"failed: {send['error']}" if send["error"] else figure(send.get("ttft_s"), figures.fixed(3))
                table.add(label, f"{entry['length']:,}", str(number), first, cached, counters)
    return table
