"""Checks of the conditions that one arm's Block T ran under: the machine, and the client itself."""

from itertools import pairwise

from enginecompare.base.figures import percent
from enginecompare.base.text import counted, listing
from enginecompare.blocks.throughput.receipt import Batch, GridReceipt
from enginecompare.blocks.throughput.request_checks import named_cells
from enginecompare.client.streams import ClientLoad
from enginecompare.client.telemetry import Sample, Watch
from enginecompare.stats.finding import Finding, Findings, NotRun, Subject

_GAP_INTERVALS = 3
_FOREIGN_CPU_SHARE = 0.15
# The system counts CPU time in ticks of 10 ms, so shorter stretches say nothing.
_MIN_CPU_SECONDS = 0.5
_CLIENT_CORE_SHARE = 0.8
_CLIENT_DELAY_S = 0.01
_CLIENT_DELAY_SHARE = 0.1


def condition_findings(label: str, receipt: GridReceipt) -> Findings:
    batches = receipt.measured
    watched = [batch.telemetry for batch in batches if batch.telemetry and batch.telemetry.samples]
    yield from _coverage(label, len(batches), watched)
    yield from _gpus(label, [sample for watch in watched for sample in watch.samples])
    yield from _cpu(label, watched)
    yield from _client(label, batches)


def _coverage(label: str, batches: int, watched: list[Watch]) -> Findings:
    if missing := batches - len(watched):
        text = (
            f"{missing:,} of {batches:,} batches of {label} have no telemetry, so throttling or another load cannot be "
            "ruled out. `ec block-t` records it throughout."
        )
        yield Finding("t-telemetry", Subject.arm("t", label), "caveat", text, {"batches": missing})
    gaps = [
        later.t - earlier.t
        for record in watched
        for earlier, later in pairwise(record.samples)
        if later.t - earlier.t > _GAP_INTERVALS * record.interval_s
    ]
    if gaps:
        text = (
            f"The telemetry of {label} has {counted(len(gaps), 'gap')} of up to {max(gaps):.0f} s. The client or the "
            "driver stalled; measure again."
        )
        yield Finding(
            "t-telemetry-gaps", Subject.arm("t", label), "caveat", text, {"gaps": len(gaps), "longest_s": max(gaps)}
        )


def _gpus(label: str, samples: list[Sample]) -> Findings:
    seen = [sample.gpus for sample in samples if sample.gpus]
    if not seen:
        yield from (
            NotRun(f"{check}", Subject.arm("t", label), "no GPU was sampled")
            for check in ("t-throttling", "t-foreign-gpu")
        )
        return
    reasons = [[reason for gpu in gpus for reason in gpu.throttled] for gpus in seen]
    if share := sum(map(bool, reasons)) / len(seen):
        text = (
            f"A GPU was throttled in {percent(share)} of the samples of {label} "
            f"({listing(sorted(set().union(*reasons)))}). Its speed holds for this power limit and cooling only."
        )
        yield Finding("t-throttling", Subject.arm("t", label), "caveat", text, {"share": share})
    foreign = [[process for gpu in gpus for process in gpu.foreign] for gpus in seen]
    if share := sum(map(bool, foreign)) / len(seen):
        kinds = sorted({process.kind for processes in foreign for process in processes})
        most = max(sum(process.used_mib for process in processes) for processes in foreign)
        text = (
            f"Other {' and '.join(kinds)} processes held up to {most:,} MiB of the GPUs in {percent(share)} of the "
            f"samples of {label}. End them and measure again."
        )
        yield Finding("t-foreign-gpu", Subject.arm("t", label), "caveat", text, {"share": share, "used_mib": most})


def _cpu(label: str, watched: list[Watch]) -> Findings:
    known = [watch for watch in watched if watch.foreign_cores is not None]
    timed = [(watch.foreign_cores or 0, watch.cores or 1) for watch in known if watch.seconds >= _MIN_CPU_SECONDS]
    if not timed:
        reason = "the batches were too short" if known else "the server's own CPU time is not known"
        yield NotRun("t-foreign-cpu", Subject.arm("t", label), reason)
    elif busy := [(foreign, cores) for foreign, cores in timed if foreign > _FOREIGN_CPU_SHARE * cores]:
        most = max(foreign for foreign, _ in busy)
        text = (
            f"Other programs used up to {most:.1f} of {busy[0][1]} cores during {len(busy):,} of "
            f"{len(timed):,} batches of {label}. Measure again on a quiet machine."
        )
        yield Finding("t-foreign-cpu", Subject.arm("t", label), "caveat", text, {"cores": most, "batches": len(busy)})


def _delay_s(group: ClientLoad) -> float:
    return max(group.lag_p99_s, group.release_spread_s)


def _core_share(group: ClientLoad) -> float:
    return group.cpu_s / group.wall_s if group.wall_s >= _MIN_CPU_SECONDS else 0.0


def _client(label: str, batches: list[Batch]) -> Findings:
    groups = [(batch, group) for batch in batches for group in batch.client]
    limited = [
        (batch, group)
        for batch, group in groups
        if _core_share(group) > _CLIENT_CORE_SHARE
        or _delay_s(group) > max(_CLIENT_DELAY_S, _CLIENT_DELAY_SHARE * (batch.summary.ttft_median_s or 0))
    ]
    if not groups:
        yield NotRun("t-client", Subject.arm("t", label), "the receipt does not record the client's lag")
    elif limited:
        delay, share = (max(measure(group) for _, group in limited) for measure in (_delay_s, _core_share))
        text = (
            f"The client may have been the limit for {label} ({named_cells(batch.cell for batch, _ in limited)}): "
            f"it ran up to {1000 * delay:.0f} ms late and used up to {percent(share)} of a core. Give it a free core."
        )
        yield Finding("t-client", Subject.arm("t", label), "caveat", text, {"delay_s": delay, "core_share": share})
