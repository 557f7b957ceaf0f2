"""What follows from sustained load. Every time counts from when a request was due, so a queue cannot hide."""

from collections.abc import Sequence
from statistics import fmean, median

from enginecompare.base.stored import Stored
from enginecompare.blocks.throughput.percentiles import Percentiles
from enginecompare.blocks.throughput.receipt import Batch, GridReceipt, GridRequest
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
    if request.failed:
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


def _seconds_to_serve(batch: Batch) -> float:
    """The time of the arrivals, and whatever more it took to work off a queue."""
    assert batch.arrivals
    if not (ok := [request for request in batch.requests if not request.failed]):
        return batch.arrivals.seconds
    last, quickest = max(request.span[1] for request in ok), min(_since_due(request)[1] for request in ok)
    return max(batch.arrivals.seconds, last - quickest - batch.arrivals.t_start)


def _lag_growth(batch: Batch) -> float | None:
    """From the first third of the requests to the last."""
    ok = [request for request in batch.requests if not request.failed]
    if len(ok) < _FEWEST_FOR_A_TREND:
        return None
    thirds = ok[: len(ok) // 3], ok[-(len(ok) // 3) :]
    early, late = (median(_since_due(request)[1] for request in third) for third in thirds)
    start, end = (median(request.t_due or 0 for request in third) for third in thirds)
    return (late - early) / (end - start) if end > start else None


def _rate_summary(rate: float, batches: Sequence[Batch], load: SustainedLoad) -> RateSummary:
    requests = [request for batch in batches for request in batch.requests]
    ok, share = [request for request in requests if not request.failed], share_within(requests, load)
    seconds = sum(map(_seconds_to_serve, batches))
    growths = [growth for growth in map(_lag_growth, batches) if growth is not None]
    return RateSummary(
        rate=rate,
        requests=len(requests),
        failed=sum(len(batch.failures) for batch in batches),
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
