"""How far Block T's receipts, ours or the study's, support their figures."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from enginecompare.audit.finding import Finding, NotRun
from enginecompare.audit.throughput_conditions import condition_findings
from enginecompare.audit.throughput_requests import cache_findings, failure_findings, named_cells, request_findings
from enginecompare.base import figures
from enginecompare.base.jsonio import Json
from enginecompare.base.text import listing
from enginecompare.serving.receipts import Receipt
from enginecompare.serving.throughput import METRICS, cell_of, paired_requests, throughput_summary

_DRAFT_SHARE_GAP = 0.05
_SENT_SETTINGS = ("max_tokens", "temperature", "top_p", "extra_body")


def throughput_findings(
    receipts: Mapping[str, Receipt], repeats: Mapping[str, Receipt], pairs: Iterable[tuple[str, str]]
) -> Iterator[Finding | NotRun]:
    """At most one entry for each check and arm (`t-cache:A`, `t-cache:A-drift`) or pair (`t-pairing:A-vs-B`)."""
    summary = throughput_summary(receipts, repeats, dict.fromkeys(pairs))
    for label, receipt in receipts.items():
        yield from request_findings(label, receipt, summary["runs"][label])
        yield from condition_findings(label, receipt)
        if label in repeats:  # a faulty repeat makes a faulty noise band
            yield from failure_findings(f"{label}-drift", repeats[label])
            yield from cache_findings(f"{label}-drift", repeats[label])
    for comparison in summary["comparisons"]:
        a, b = comparison["A"], comparison["B"]
        pair = f"{a}-vs-{b}"
        yield from _pairing(pair, comparison)
        yield from _settings(pair, receipts[a], receipts[b])
        yield from _prompt_tokens(pair, receipts[a], receipts[b])
        yield from _drift(a, b, [label for label in (a, b) if not any(summary["drift"].get(label, {}).values())])
        yield from _noise(pair, comparison)
        yield from _drafts(pair, {label: summary["runs"][label]["draft"] for label in (a, b)})


def _pairing(pair: str, comparison: Json) -> Iterator[Finding]:
    arms, total = f"{comparison['A']} and {comparison['B']}", comparison["pairing"]["requests"]
    counts = {name: comparison["pairing"]["differing"][name] for name in ("nonce", "seed", "prompt_sha256")}
    if not total:
        text = f"{arms} share no cell, so nothing compares them. Measure both on the same grid."
        yield Finding(f"t-pairing:{pair}", "caveat", text, {"requests": 0})
    elif any(counts.values()):
        text = (
            f"Of {total:,} paired requests of {arms}, {counts['nonce']:,} differ in nonce, {counts['seed']:,} in seed "
            f"and {counts['prompt_sha256']:,} in prompt. For identical requests, measure both in one run, each on a "
            "server that has not seen them."
        )
        yield Finding(f"t-pairing:{pair}", "caveat", text, {"requests": total, **counts})


def _settings(pair: str, first: Receipt, second: Receipt) -> Iterator[Finding]:
    values = {name: (first.content.get(name) or None, second.content.get(name) or None) for name in _SENT_SETTINGS}
    if differing := [f"{name} ({a} and {b})" for name, (a, b) in values.items() if a != b]:
        text = (
            f"{first.label} and {second.label} were sent different settings: {listing(differing)}. Their ratios "
            "compare different work; measure both with the same settings."
        )
        yield Finding(f"t-settings:{pair}", "caveat", text, {"settings": len(differing)})


def _prompt_tokens(pair: str, first: Receipt, second: Receipt) -> Iterator[Finding | NotRun]:
    counts = [(cell, a["prompt_tokens"], b["prompt_tokens"]) for cell, a, b in paired_requests(first, second)]
    known = [(cell, a, b) for cell, a, b in counts if a and b]
    if not known:
        yield NotRun(f"t-prompt-tokens:{pair}", "no paired request has a prompt length on both arms")
    elif differing := [(cell, a, b) for cell, a, b in known if a != b]:
        _, a, b = max(differing, key=lambda entry: abs(entry[1] - entry[2]))
        text = (
            f"The prompt lengths differ in {len(differing):,} of {len(known):,} paired requests, at most {a:,} tokens "
            f"on {first.label} against {b:,} on {second.label} ({named_cells(entry[0] for entry in differing)}). "
            "Prefill rates use each arm's own count; compare the servers' chat templates."
        )
        yield Finding(f"t-prompt-tokens:{pair}", "caveat", text, {"requests": len(differing), "A": a, "B": b})


def _drift(a: str, b: str, unrepeated: Sequence[str]) -> Iterator[Finding]:
    if unrepeated:
        text = (
            f"There is no drift repeat of {' or '.join(unrepeated)}, so a change in the machine could pass for a "
            f"difference in {b} against {a}. Measure one with `ec block-t ARM --drift`."
        )
        yield Finding(f"t-no-drift:{a}-vs-{b}", "caveat", text, {"arms": len(unrepeated)})


def _noise(pair: str, comparison: Json) -> Iterator[Finding | NotRun]:
    overall = comparison["overall"]
    bands = {metric: band for metric in METRICS if (band := (overall[metric] or {}).get("noise_band"))}
    if not bands:
        yield NotRun(f"t-noise:{pair}", "there is no drift repeat to give a noise band")
        return

    def inside(entry: Json) -> list[str]:
        return [name for name, band in bands.items() if entry[name] and 1 / band <= entry[name]["ratio"] <= band]

    arms = f"{comparison['B']} / {comparison['A']}"
    if metrics := inside(overall):
        shown = (f"{m} {figures.ratio(overall[m]['ratio'])} (band {1 / bands[m]:.2f}-{bands[m]:.2f})" for m in metrics)
        text = f"These ratios of {arms} cannot be told from the noise of the drift repeat: {listing(shown)}."
        yield Finding(f"t-noise:{pair}", "caveat", text, {metric: overall[metric]["ratio"] for metric in metrics})
    elif cells := [cell_of(cell) for cell in comparison["cells"] if inside(cell)]:
        text = f"Some ratios of {arms} cannot be told from the noise of the drift repeat: {named_cells(cells)}."
        yield Finding(f"t-noise:{pair}", "note", text, {"cells": len(cells)})


def _drafts(pair: str, drafts: Mapping[str, Json | None]) -> Iterator[Finding | NotRun]:
    shares = {label: draft["accepted_share"] for label, draft in drafts.items() if draft}
    if not shares:
        yield NotRun(f"t-drafts:{pair}", "draft acceptance is unknown: neither receipt has draft counters")
    elif len(shares) == 1 or max(shares.values()) - min(shares.values()) > _DRAFT_SHARE_GAP:
        shown = (f"{figures.percent(shares[arm]) if arm in shares else 'unknown'} on {arm}" for arm in drafts)
        text = (
            f"Draft acceptance is {' and '.join(shown)}. The decode ratio may come from the drafting rather than the "
            "engine; compare the draft settings."
        )
        yield Finding(f"t-drafts:{pair}", "caveat", text, shares)
