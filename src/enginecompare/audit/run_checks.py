"""Checks of a run as a whole: its scope, its launches, the number of its questions and its long replies."""

from collections.abc import Sequence

from enginecompare.audit.comparing import Side, difference_between
from enginecompare.audit.differences import Measure
from enginecompare.audit.finding import Finding, NotRun
from enginecompare.audit.records import Records
from enginecompare.audit.verdicts import Verdict
from enginecompare.audit.window_checks import Findings
from enginecompare.base.jsonio import Json
from enginecompare.base.text import counted, listing
from enginecompare.runs.private import hide_private
from enginecompare.serving.long_output import paired_replies, replies_of
from enginecompare.serving.receipts import requests_of

_LEVEL_SPENT = 0.05


def deviations(records: Records) -> Findings:
    changes = [
        f"{one['key']} is {one['used']}, not {one['frozen']}" for found in records.deviations.values() for one in found
    ]
    if changes:
        text = (
            f"This run is exploratory: {listing(dict.fromkeys(changes))}. Do not set it beside runs of the frozen"
            " protocol."
        )
        yield Finding("exploratory", "caveat", text, {"files": len(records.deviations)})
    for name, launch in records.launches.items():
        if launch["differences"]:
            each = listing(f"{one['key']} = {one['found']} for {one['declared']}" for one in launch["differences"])
            text = (
                f"Arm {launch['arm']} did not start as declared ({name}): {each}. Amend the protocol or launch it"
                " again."
            )
            yield Finding(f"launch-settings:{name}", "caveat", text, {"differences": len(launch["differences"])})


def multiplicity(records: Records, verdicts: Sequence[Verdict]) -> Findings:
    if len(verdicts) < 2:
        return
    level, weak = 1 - _LEVEL_SPENT / len(verdicts), []
    units = {(c.baseline, c.candidate, measure): c.unit for c in records.protocol.comparisons for measure in c.measures}
    for verdict in (verdict for verdict in verdicts if verdict.verdict == "differs"):
        measure, sides = (
            Measure.named(verdict.measure),
            (Side(records, verdict.baseline), Side(records, verdict.candidate)),
        )
        found = difference_between(*sides, measure, units[verdict.baseline, verdict.candidate, verdict.measure], level)
        if found and found.declared and not found.widest.excludes_zero:
            weak.append(
                f"{verdict.candidate} against {verdict.baseline} in {measure.title},"
                f" {measure.spell_interval(found.widest)}"
            )
    text = f"The protocol declares {len(verdicts)} comparisons, each judged at 95%; every other figure is descriptive. "
    text += f"At {level:.2%}, which allows for their number, "
    text += (
        f"these no longer exclude zero: {'; '.join(weak)}. Take them as leads."
        if weak
        else "every difference still stands."
    )
    yield Finding(
        "multiplicity", "caveat" if weak else "note", text, {"comparisons": len(verdicts), "weakened": len(weak)}
    )


def _arm_settings(records: Records, name: str) -> Json:
    """What an arm declares, and over that what its engine turned out to use."""
    arm = records.protocol.arms[name]
    declared = arm.declared("engine", "model", "drafter", "image", "config", "command", "shape", "served_model", "gpus")
    launched = [
        launch["observed"]
        for launch in records.launches.values()
        if launch["arm"] == name and launch["mode"] == "serve"
    ]
    captured = [
        capture["engine"] or {}
        for own in records.captures.values()
        for capture in own.values()
        if capture["arm"] == name
    ]
    observed = next(iter(captured + launched), {})
    return declared | arm.settings | arm.env | {key: observed[key] for key in ("version",) if key in observed}


def scope(records: Records) -> Findings:
    protocol = records.protocol
    for a, b in dict.fromkeys((comparison.baseline, comparison.candidate) for comparison in protocol.comparisons):
        first, second = _arm_settings(records, a), _arm_settings(records, b)
        # A version is known only of an arm that has run.
        keys = [
            key
            for key in first | second
            if first.get(key) != second.get(key) and (key != "version" or key in first.keys() & second)
        ]
        if len(keys) > 1:
            each = listing((f"{key} ({first.get(key, 'default')}, {second.get(key, 'default')})" for key in keys), 12)
            text = f"{a} and {b} differ in {len(keys)} things: {each}. A gap belongs to all of them together."
            yield Finding(f"several-factors:{a}-vs-{b}", "note", hide_private(text), {"factors": len(keys)})
    shapes = {capture["score_path"] for own in records.captures.values() for capture in own.values()}
    if shapes == {"prefill"}:
        text = (
            "Precision was scored only in prefill, not on the path that generated tokens take. An arm with shape ="
            ' "decode" scores that.'
        )
        yield Finding("prefill-only", "note", text)
    for name in (name for name in records.panels if protocol.panels[name].text_origin != "human"):
        origin = {
            "unknown": "is of unknown origin",
            "greedy": "was generated greedily by a model",
            "sampled": "was sampled from a model",
        }
        text = (
            f"The text of panel {name} {origin[protocol.panels[name].text_origin]}, and may favour the engine family"
            " that wrote it."
        )
        yield Finding(f"text-origin:{name}", "note", text)


def long_replies(records: Records) -> Findings:
    if not records.long_output:
        yield NotRun("long-output", "Block L has not been measured")
    replies = {
        label: replies_of(receipt, records.analyses.get(label)) for label, receipt in records.long_output.items()
    }
    for label, own in replies.items():
        grid = records.throughput[label].content["batches"] if label in records.throughput else []
        nonces = {request["nonce"] for batch in grid for request in requests_of(batch)}
        counts = {
            "restated": sum(bool(((r["analysis"] or {}).get("study_detector") or {}).get("restated")) for r in own),
            "output-limit": sum(
                r["finish_reason"] == "length" and r["token_source"] == "usage" and not r["hit_cap"] for r in own
            ),
            "think-tags": sum(r["content_has_think_close"] for r in own),
            "unchecked": sum(r["outcome"] == "unchecked" for r in own),
            "failed": sum(r["outcome"] == "failed" for r in own) + len(records.long_output[label].content["abandoned"]),
            "shared-nonces": sum(r["nonce"] in nonces for r in own),
        }
        for check, count in counts.items():
            if count:
                text = f"Block L, {label}: {counted(count, 'reply', 'replies')} of {len(own)} {_REPLY_TEXTS[check]}"
                yield Finding(f"l-{check}:{label}", "note" if check == "restated" else "caveat", text, {"count": count})
    for a, b in records.pairs("l", list(replies)):
        pairs = paired_replies(replies[a], replies[b])
        if unlike := sum(
            any(first[key] != second[key] for key in ("nonce", "prompt_sha256", "cap")) for first, second in pairs
        ):
            text = (
                f"Block L, {b} against {a}: {unlike} of {len(pairs)} paired requests differ in nonce, prompt or cap."
                " Compare rates, not single replies."
            )
            yield Finding(f"l-pairing:{a}-vs-{b}", "note", text, {"count": unlike})


_REPLY_TEXTS = {
    "restated": (
        "would be flagged by the study's loop detector, though the answer only restates the reasoning. None is counted"
        " as a loop."
    ),
    "output-limit": (
        "ended for length below the cap: the server has a lower limit or a short context. Raise it, and measure again."
    ),
    "think-tags": (
        "had the reasoning in the content. It was split at the closing tag; give the server its reasoning parser."
    ),
    "unchecked": "could not be judged. Provide what the analysis names, and run `ec block-l ARM --analyse`.",
    "failed": "failed, counting those that were sent again. The reasons are in the receipt.",
    "shared-nonces": "had a nonce that Block T had used, and may have met a warm cache.",
}
