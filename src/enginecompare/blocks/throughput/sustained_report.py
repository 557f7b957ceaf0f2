"""Sustained load in a summary: its tables and its findings."""

from collections.abc import Mapping, Sequence

from enginecompare.base import figures
from enginecompare.base.text import counted, listing
from enginecompare.blocks.throughput.receipt import GridReceipt
from enginecompare.blocks.throughput.sustained import RateSummary
from enginecompare.display.table import Table, count, figure
from enginecompare.protocol.grid import SustainedLoad
from enginecompare.stats.finding import Finding, Findings, Subject

ByArm = Mapping[str, Sequence[RateSummary]]

_TIMES = {"First token": "ttft_s", "Per token": "time_per_token_s", "Whole reply": "latency_s"}
_LATE_S, _LATE_SHARE_OF_LIMIT = 0.02, 0.05


def limits_in_words(load: SustainedLoad) -> str:
    limits = {"to the first token": load.ttft_limit_s, "for each later token": load.token_limit_s}
    return " and ".join(f"{seconds:g} s {what}" for what, seconds in limits.items() if seconds)


def sustained_tables(by_arm: ByArm, load: SustainedLoad) -> list[Table]:
    rows = [(arm, one) for arm, rates in by_arm.items() for one in rates]
    note = (
        f"Requests arrived at random for {load.seconds:g} s in each round. The limits are {limits_in_words(load)},"
        " from when a request was due. Goodput counts only requests within them."
    )
    columns = ["Arm", "Rate", "Offered", "Served", "Goodput", "Within the limits", "Requests", "Remark"]
    served = Table("t-sustained", "Sustained load, requests a second", columns, note)
    for arm, one in rows:
        rates = (figure(rate, figures.fixed(2)) for rate in (one.offered_per_s, one.served_per_s, one.goodput_per_s))
        share = figure(one.within_limits, figures.percent)
        served.add(arm, f"{one.rate:g}", *rates, share, count(one.requests), _remark(one))

    note = "From when a request was due. A percentile with fewer than ten requests beyond it is left out."
    cells = {
        f"{title} {level}": [getattr(getattr(one, time), level, None) for _, one in rows]
        for title, time in _TIMES.items()
        for level in ("p50", "p90", "p99")
    }
    cells = {column: values for column, values in cells.items() if any(values)}
    latency = Table("t-sustained-latency", "Latency under sustained load, s", ["Arm", "Rate", *cells], note)
    for place, (arm, one) in enumerate(rows if cells else ()):
        latency.add(arm, f"{one.rate:g}", *(figure(values[place], figures.fixed(4)) for values in cells.values()))
    return [table for table in (served, latency) if table.rows]


def _remark(one: RateSummary) -> str:
    remarks = {"falls behind": one.falls_behind, f"{one.failed} failed": one.failed}
    remarks[f"{one.turned_away} turned away"] = one.turned_away
    return ", ".join(remark for remark, applies in remarks.items() if applies)


def _at(rates: Sequence[RateSummary]) -> str:
    return f"at {listing(f'{one.rate:g}' for one in rates)} requests a second"


def sustained_findings(label: str, receipt: GridReceipt, rates: Sequence[RateSummary], load: SustainedLoad) -> Findings:
    if behind := [one for one in rates if one.falls_behind]:
        most = max(one.served_per_s for one in rates)
        text = (
            f"{label} fell ever further behind {_at(behind)}, and served at most {most:.2f}. Its figures there hold for"
            f" {load.seconds:g} s of load, and would be worse over a longer time."
        )
        yield Finding(
            "t-falls-behind",
            Subject.arm("t", label),
            "caveat",
            text,
            {"rates": len(behind), "served_per_s": most},
            metrics=("goodput",),
        )
    if lost := [one for one in rates if one.failed or one.turned_away]:
        failed, refused = sum(one.failed for one in lost), sum(one.turned_away for one in lost)
        text = (
            f"Under sustained load, {counted(failed, 'request')} to {label} failed and a rate limit turned"
            f" {refused:,} away ({_at(lost)}). They count as outside the limits, and are in no percentile."
        )
        yield Finding(
            "t-sustained-lost",
            Subject.arm("t", label),
            "caveat",
            text,
            {"failed": failed, "turned_away": refused},
            metrics=("goodput",),
        )
    if unknown := [one for one in rates if one.within_limits is None]:
        text = f"The time per token of {label} is not known {_at(unknown)}, so neither is its share within the limits."
        yield Finding(
            "t-sustained-unknown",
            Subject.arm("t", label),
            "caveat",
            text,
            {"rates": len(unknown)},
            metrics=("goodput",),
        )
    late_s = max((one.release_spread_s for batch in receipt.of_kind("sustained") for one in batch.client), default=0)
    if late_s > max(_LATE_S, _LATE_SHARE_OF_LIMIT * (load.ttft_limit_s or 0)):
        text = (
            f"Under sustained load, requests to {label} went out up to {1000 * late_s:.0f} ms after they were due,"
            " which counts against it. The client was busy, or the server was slow to accept connections."
        )
        yield Finding(
            "t-sustained-late", Subject.arm("t", label), "caveat", text, {"late_s": late_s}, metrics=("goodput",)
        )
