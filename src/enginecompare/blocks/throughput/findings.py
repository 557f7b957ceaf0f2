"""How far Block T's receipts support their figures: the machine, the client, and what differs within a pair."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, permutations

from enginecompare.base import figures
from enginecompare.base.figures import percent
from enginecompare.base.text import counted, listing
from enginecompare.blocks.throughput.ratios import SPEEDS, Ratio, Speed, SpeedComparison
from enginecompare.blocks.throughput.records import Batch, GridReceipt
from enginecompare.blocks.throughput.request_checks import (
    cache_findings,
    failure_findings,
    named_cells,
    request_findings,
)
from enginecompare.blocks.throughput.summary import DraftAcceptance, GridSummary, ThroughputSummary
from enginecompare.client.findings import TIMED
from enginecompare.client.streams import ClientLoad
from enginecompare.client.telemetry import Sample, Watch
from enginecompare.compare.finding import Finding, Findings, NotRun, Subject, objection_if

_GAP_INTERVALS = 3
_MATERIAL_SHARE = 1 / 3
_OTHER_LENGTH, _LIGHTER_LOAD = 0.05, 0.75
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


def _disturbance(check: str, label: str, share: float, text: str, numbers: Mapping[str, float]) -> Finding:
    """`share` is how much of the time it lasted. A short one only widens an interval."""
    severity = objection_if(share > _MATERIAL_SHARE)
    return Finding(check, Subject.arm("t", label), severity, text, numbers, metrics=TIMED, cuts_both_ways=True)


def _coverage(label: str, batches: int, watched: list[Watch]) -> Findings:
    if missing := batches - len(watched):
        text = (
            f"{missing:,} of {batches:,} batches of {label} have no telemetry, so throttling or another load cannot be "
            "ruled out. `ec block-t` records it throughout."
        )
        yield Finding("t-telemetry", Subject.arm("t", label), "note", text, {"batches": missing})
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
            "t-telemetry-gaps", Subject.arm("t", label), "note", text, {"gaps": len(gaps), "longest_s": max(gaps)}
        )


def _gpus(label: str, samples: list[Sample]) -> Findings:
    seen = [sample.gpus for sample in samples if sample.gpus]
    if not seen:
        for check in ("t-throttling", "t-foreign-gpu"):
            yield NotRun(check, Subject.arm("t", label), "no GPU was sampled")
        return
    reasons = [[reason for gpu in gpus for reason in gpu.throttled] for gpus in seen]
    if share := sum(map(bool, reasons)) / len(seen):
        text = (
            f"A GPU was throttled in {percent(share)} of the samples of {label} "
            f"({listing(sorted(set().union(*reasons)))}). Its speed holds for this power limit and cooling only."
        )
        # A busy GPU lies at its power cap by design.
        faulty = sum(bool(set(own) - {"power cap"}) for own in reasons) / len(seen)
        yield _disturbance("t-throttling", label, faulty, text, {"share": share})
    foreign = [[process for gpu in gpus for process in gpu.foreign] for gpus in seen]
    if share := sum(map(bool, foreign)) / len(seen):
        kinds = sorted({process.kind for processes in foreign for process in processes})
        most = max(sum(process.used_mib for process in processes) for processes in foreign)
        text = (
            f"Other {' and '.join(kinds)} processes held up to {most:,} MiB of the GPUs in {percent(share)} of the "
            f"samples of {label}. End them and measure again."
        )
        computing = sum(any(one.kind == "compute" for one in processes) for processes in foreign) / len(seen)
        yield _disturbance("t-foreign-gpu", label, computing, text, {"share": share, "used_mib": most})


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
        yield _disturbance("t-foreign-cpu", label, len(busy) / len(timed), text, {"cores": most, "batches": len(busy)})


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
        found = _disturbance(
            "t-client", label, len(limited) / len(groups), text, {"delay_s": delay, "core_share": share}
        )
        yield found if share > _CLIENT_CORE_SHARE else replace(found, metrics=("ttft", "prefill", "goodput"))


_DRAFT_SHARE_GAP = 0.05


def throughput_findings(
    receipts: Mapping[str, GridReceipt], repeats: Mapping[str, Sequence[GridReceipt]], summary: ThroughputSummary
) -> Findings:
    """At most one entry for each check and arm (`t-cache:A`, `t-cache:A-drift`) or pair (`t-pairing:A-vs-B`)."""
    for label, receipt in receipts.items():
        yield from request_findings(label, receipt, summary.runs[label])
        yield from condition_findings(label, receipt)
        yield from _waits(label, receipt)
        for number, repeat in enumerate(repeats.get(label, []), 1):  # a faulty repeat makes a faulty noise band
            name = f"{label}-drift" if number == 1 else f"{label}-drift-{number}"
            for found in (*failure_findings(name, repeat), *cache_findings(name, repeat)):
                yield replace(found, subject=replace(found.subject, arms=(label,)))
    for comparison in summary.comparisons:
        a, b = comparison.A, comparison.B
        pair = Subject.pair("t", a, b)
        yield from _pairing(pair, comparison)
        yield from _settings(pair, receipts[a], receipts[b])
        yield from _prompt_tokens(pair, receipts[a], receipts[b])
        if not (receipts[a].round_cap and receipts[b].round_cap):
            yield from _drift(a, b, [label for label in (a, b) if not any(summary.drift.get(label, {}).values())])
            yield from _noise(pair, comparison)
        yield from _lighter_load({label: summary.runs[label] for label in (a, b)})
        yield from _drafts(pair, {label: summary.runs[label].draft for label in (a, b)})


def _waits(label: str, receipt: GridReceipt) -> Findings:
    if waits := [batch.waited_s for batch in receipt.batches if batch.waited_s]:
        text = (
            f"A rate limit held up {counted(len(waits), 'batch', 'batches')} of {label}, for {sum(waits):.0f} s in"
            " all. The waits lie between measurements and are in no figure, but they left the server idle."
        )
        yield Finding(
            "t-rate-limit", Subject.arm("t", label), "note", text, {"batches": len(waits), "waited_s": sum(waits)}
        )


def _pairing(pair: Subject, comparison: SpeedComparison) -> Findings:
    arms, total = f"{comparison.A} and {comparison.B}", comparison.pairing.requests
    counts = {name: comparison.pairing.differing[name] for name in ("nonce", "seed", "prompt_sha256")}
    if not total:
        text = f"{arms} share no cell, so nothing compares them. Measure both on the same grid."
        yield Finding("t-pairing", pair, "note", text, {"requests": 0})
    elif any(counts.values()):
        text = (
            f"Of {total:,} paired requests of {arms}, {counts['nonce']:,} differ in nonce, {counts['seed']:,} in seed "
            f"and {counts['prompt_sha256']:,} in prompt. For identical requests, measure both in one run, each on a "
            "server that has not seen them."
        )
        yield Finding("t-pairing", pair, "note", text, {"requests": total, **counts})


def _settings(pair: Subject, first: GridReceipt, second: GridReceipt) -> Findings:
    changes = first.other_settings(second)
    if differing := [f"{name} ({a or None} and {b or None})" for name, (a, b) in changes.items()]:
        text = (
            f"{first.label} and {second.label} were sent different settings: {listing(differing)}. Their ratios "
            "compare different work; measure both with the same settings."
        )
        yield Finding("t-settings", pair, "objection", text, {"settings": len(differing)})


def _prompt_tokens(pair: Subject, first: GridReceipt, second: GridReceipt) -> Findings:
    counts = [(cell, a.prompt_tokens, b.prompt_tokens) for cell, a, b in first.paired_with(second)]
    known = [(cell, a, b) for cell, a, b in counts if a and b]
    if not known:
        yield NotRun("t-prompt-tokens", pair, "no paired request has a prompt length on both arms")
    elif differing := [(cell, a, b) for cell, a, b in known if a != b]:
        _, a, b = max(differing, key=lambda entry: abs(entry[1] - entry[2]))
        text = (
            f"The prompt lengths differ in {len(differing):,} of {len(known):,} paired requests, at most {a:,} tokens "
            f"on {first.label} against {b:,} on {second.label} ({named_cells(entry[0] for entry in differing)}). "
            "Prefill rates use each arm's own count; compare the servers' chat templates."
        )
        first_sum, second_sum = sum(a for _, a, _ in known), sum(b for _, _, b in known)
        severity = objection_if(abs(second_sum / first_sum - 1) > _OTHER_LENGTH)
        numbers = {"requests": len(differing), "A": a, "B": b}
        yield Finding("t-prompt-tokens", pair, severity, text, numbers, metrics=("ttft", "aggregate", "goodput"))


def _lighter_load(runs: Mapping[str, GridSummary]) -> Findings:
    """A server that queues requests decodes each of them faster."""
    for label, other in permutations(runs):
        theirs = {cell.cell: cell.streams_decoding_max for cell in runs[other].cells}
        if light := [
            one for one in runs[label].cells if 0 < one.streams_decoding_max < _LIGHTER_LOAD * theirs.get(one.cell, 0)
        ]:
            text = (
                f"{label} decoded {light[0].streams_decoding_max} streams at once where {other} decoded"
                f" {theirs[light[0].cell]} ({named_cells(one.cell for one in light)}), so its decode rate is that of a"
                " lighter load. Compare the aggregate rate, or give it more slots."
            )
            yield Finding("t-lighter-load", Subject.arm("t", label), "objection", text, metrics=("decode",))


def _drift(a: str, b: str, unrepeated: Sequence[str]) -> Findings:
    if unrepeated:
        text = (
            f"There is no drift repeat of {' or '.join(unrepeated)}, so a change in the machine could pass for a "
            f"difference in {b} against {a}. Measure one, as `block_t.drift` declares it."
        )
        yield Finding("t-no-drift", Subject.pair("t", a, b), "note", text, {"arms": len(unrepeated)})


def _noise(pair: Subject, comparison: SpeedComparison) -> Findings:
    overall = {speed: ratio for speed in SPEEDS if (ratio := comparison.overall[speed.metric])}
    bands = {speed: ratio.noise_band for speed, ratio in overall.items() if ratio.noise_band}
    if not bands:
        yield NotRun("t-noise", pair, "there is no drift repeat to give a noise band")
        return

    def is_noise(ratio: Ratio | None, speed: Speed) -> bool:
        return ratio is not None and 1 / bands[speed] <= ratio.ratio <= bands[speed]

    arms = f"{comparison.B} / {comparison.A}"
    if hidden := {speed: overall[speed].ratio for speed in bands if is_noise(overall[speed], speed)}:
        shown = (
            f"{speed.metric} {figures.ratio(ratio)} (band {1 / bands[speed]:.2f}-{bands[speed]:.2f})"
            for speed, ratio in hidden.items()
        )
        text = f"These ratios of {arms} cannot be told from the noise of the drift repeat: {listing(shown)}."
        yield Finding("t-noise", pair, "note", text, {speed.metric: ratio for speed, ratio in hidden.items()})
    elif cells := [
        entry.cell for entry in comparison.cells if any(is_noise(entry.of(speed), speed) for speed in bands)
    ]:
        text = f"Some ratios of {arms} cannot be told from the noise of the drift repeat: {named_cells(cells)}."
        yield Finding("t-noise", pair, "note", text, {"cells": len(cells)})


def _drafts(pair: Subject, drafts: Mapping[str, DraftAcceptance | None]) -> Findings:
    shares = {label: draft.accepted_share for label, draft in drafts.items() if draft}
    if not shares:
        yield NotRun("t-drafts", pair, "draft acceptance is unknown: neither receipt has draft counters")
    elif len(shares) == 1 or max(shares.values()) - min(shares.values()) > _DRAFT_SHARE_GAP:
        shown = (f"{figures.percent(shares[arm]) if arm in shares else 'unknown'} on {arm}" for arm in drafts)
        text = (
            f"Draft acceptance is {' and '.join(shown)}. The decode ratio may come from the drafting rather than the "
            "engine; compare the draft settings."
        )
        yield Finding("t-drafts", pair, "note", text, shares)
