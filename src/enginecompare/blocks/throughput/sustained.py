"""What follows from sustained load. Every time counts from when a request was due, so a queue cannot hide."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median

from enginecompare.base import figures
from enginecompare.base.stored import Stored
from enginecompare.base.text import counted, listing
from enginecompare.blocks.throughput.records import Batch, GridReceipt, GridRequest
from enginecompare.compare.finding import Finding, Findings, Subject
from enginecompare.compare.spread import Percentiles
from enginecompare.display.table import Table, count, figure
from enginecompare.protocol.grid import SustainedLoad

# Beyond this share of requests of which it cannot be said, no share is given.
_MOST_UNKNOWN = 0.05
# A server that is a tenth short of the rate falls behind by this many seconds a second.
_FALLING_BEHIND = 0.1
_FEWEST_FOR_A_TREND = 6


class RateSummary(Stored):
    """One arm at one rate of arrivals, over all rounds."""

    rate: float
    """This is the declared rate, in requests a second."""
    requests: int
    failed: int
    turned_away: int
    """A rate limit turned this many requests away. These and the failed ones count as outside the limits."""
    offered_per_s: float
    """The rate that the random times came to."""
    served_per_s: float
    within_limits: float | None
    """A share of the requests. It is null if there is a limit on time per token, and that time is not known."""
    goodput_per_s: float | None
    """Requests a second that were within the limits."""
    ttft_s: Percentiles | None
    time_per_token_s: Percentiles | None
    latency_s: Percentiles | None
    lag_growth: float | None
    """The seconds by which the time to a reply's end grew in each second of load."""

    @property
    def falls_behind(self) -> bool:
        return (self.lag_growth or 0) > _FALLING_BEHIND


def _since_due(request: GridRequest) -> tuple[float, float]:
    """To the first and to the last text."""
    due = request.t_send if request.t_due is None else request.t_due
    return request.span[0] - due, request.span[1] - due


def is_within(request: GridRequest, load: SustainedLoad) -> bool | None:
    if request.is_lost:
        return False
    first_s, last_s = _since_due(request)
    if load.ttft_limit_s and first_s > load.ttft_limit_s:
        return False
    if load.token_limit_s is None or request.completion_tokens == 1:
        return True
    if request.time_per_token_s is not None:
        return request.time_per_token_s <= load.token_limit_s
    # However they were delivered, the tokens cannot have taken longer than the whole reply.
    return True if last_s <= load.token_limit_s * (request.completion_tokens or 0) else None


def share_within(requests: Sequence[GridRequest], load: SustainedLoad) -> float | None:
    known = [within for request in requests if (within := is_within(request, load)) is not None]
    return fmean(known) if known and len(known) >= (1 - _MOST_UNKNOWN) * len(requests) else None


def _served(*batches: Batch) -> list[GridRequest]:
    return [request for batch in batches for request in batch.requests if not request.is_lost]


def _seconds_to_serve(batch: Batch) -> float:
    """The time of the arrivals, and whatever more it took to work off a queue."""
    assert batch.arrivals
    if not (ok := _served(batch)):
        return batch.arrivals.seconds
    last, quickest = max(request.span[1] for request in ok), min(_since_due(request)[1] for request in ok)
    return max(batch.arrivals.seconds, last - quickest - batch.arrivals.t_start)


def _lag_growth(batch: Batch) -> float | None:
    """From the first third of the requests to the last."""
    if len(ok := _served(batch)) < _FEWEST_FOR_A_TREND:
        return None
    thirds = ok[: len(ok) // 3], ok[-(len(ok) // 3) :]
    early, late = (median(_since_due(request)[1] for request in third) for third in thirds)
    start, end = (median(request.t_due or 0 for request in third) for third in thirds)
    return (late - early) / (end - start) if end > start else None


def _rate_summary(rate: float, batches: Sequence[Batch], load: SustainedLoad) -> RateSummary:
    requests = [request for batch in batches for request in batch.requests]
    ok, share = _served(*batches), share_within(requests, load)
    seconds = sum(map(_seconds_to_serve, batches))
    growths = [growth for growth in map(_lag_growth, batches) if growth is not None]
    return RateSummary(
        rate=rate,
        requests=len(requests),
        failed=sum(request.is_lost and not request.was_turned_away for request in requests),
        turned_away=sum(request.was_turned_away for request in requests),
        offered_per_s=len(requests) / sum(batch.arrivals.seconds for batch in batches if batch.arrivals),
        served_per_s=len(ok) / seconds,
        within_limits=share,
        goodput_per_s=None if share is None else share * len(requests) / seconds,
        ttft_s=Percentiles.of(_since_due(request)[0] for request in ok),
        time_per_token_s=Percentiles.of(request.time_per_token_s for request in ok),
        latency_s=Percentiles.of(_since_due(request)[1] for request in ok),
        lag_growth=fmean(growths) if growths else None,
    )


def rate_summaries(receipt: GridReceipt, load: SustainedLoad) -> list[RateSummary]:
    by_rate: dict[float, list[Batch]] = {}
    for batch in receipt.of_kind("sustained"):
        if batch.rate and batch.arrivals:
            by_rate.setdefault(batch.rate, []).append(batch)
    return [_rate_summary(rate, by_rate[rate], load) for rate in sorted(by_rate)]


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
            "objection",
            text,
            {"rates": len(behind), "served_per_s": most},
            metrics=("goodput",),
        )
    if lost := [one for one in rates if one.failed or one.turned_away]:
        failed, refused = sum(one.failed for one in lost), sum(one.turned_away for one in lost)
        text = (
            f"Under sustained load, {counted(failed, 'request')} to {label} failed or brought garbage, and a rate limit"
            f" turned {refused:,} away ({_at(lost)}). They count as outside the limits, and are in no percentile."
        )
        yield Finding(
            "t-sustained-lost",
            Subject.arm("t", label),
            "note",
            text,
            {"failed": failed, "turned_away": refused},
        )
    served = _served(*receipt.of_kind("sustained"))
    if cut := sum(request.finish_reason is None or receipt.is_cut_short(request) for request in served):
        text = (
            f"Under sustained load, {label} broke off {cut:,} of {counted(len(served), 'reply', 'replies')} before the"
            " output limit or with no finish reason, so it did less work than was asked. Check its context size."
        )
        subject = Subject.arm("t", label)
        yield Finding("t-sustained-cut", subject, "objection", text, {"requests": cut}, metrics=("goodput",))
    if unknown := [one for one in rates if one.within_limits is None]:
        text = f"The time per token of {label} is not known {_at(unknown)}, so neither is its share within the limits."
        yield Finding(
            "t-sustained-unknown",
            Subject.arm("t", label),
            "note",
            text,
            {"rates": len(unknown)},
        )
    late_s = max((one.release_spread_s for batch in receipt.of_kind("sustained") for one in batch.client), default=0)
    if late_s > max(_LATE_S, _LATE_SHARE_OF_LIMIT * (load.ttft_limit_s or 0)):
        text = (
            f"Under sustained load, requests to {label} went out up to {1000 * late_s:.0f} ms after they were due,"
            " which counts against it. The client was busy, or the server was slow to accept connections."
        )
        yield Finding(
            "t-sustained-late",
            Subject.arm("t", label),
            "objection",
            text,
            {"late_s": late_s},
            metrics=("goodput",),
            cuts_both_ways=True,
        )
