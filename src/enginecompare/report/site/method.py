"""What the method page says, all of it from the run's protocol and records."""

from enginecompare.base import figures
from enginecompare.blocks.records import Records
from enginecompare.display.page import Facts, listed, listed_settings, sentences
from enginecompare.protocol.freeze import Freeze
from enginecompare.protocol.model import Arm, Protocol
from enginecompare.runs import layout
from enginecompare.runs.private import hide_private
from enginecompare.runs.run_record import RunRecord


def _arm(arm: Arm) -> str:
    return sentences(
        f"Engine: {arm.engine}",
        f"A second launch of {arm.relaunch_of}" if arm.relaunch_of else "",
        f"Sources: {listed(arm.sources)}" if arm.sources else "",
        f"Launch file: {arm.config}" if arm.config else "",
        f"Settings: {listed_settings(arm.settings)}" if arm.settings else "",
        f"When capturing: {listed_settings(arm.capture_settings)}" if arm.capture_settings else "",
        "Rows are captured token by token" if arm.shape == "decode" else "",
    )


def _sampling(protocol: Protocol) -> Facts:
    sampling = protocol.sampling
    thinking = {True: "On", False: "Off", None: "As the server decides"}[sampling.thinking]
    return [("Temperature", f"{sampling.temperature:g}"), ("Top-p", f"{sampling.top_p:g}"), ("Thinking", thinking)]


def _reading_rule(protocol: Protocol) -> Facts:
    margins = protocol.margins
    shares = {
        "top-1 agreement": margins.top1,
        "failed requests": margins.errors,
        "loops": margins.loops,
        "passed tasks": margins.passed,
    }
    points = listed(f"{name} {100 * share:g} points" for name, share in shares.items())
    speed = figures.whole_percent(margins.speed)
    return [
        ("Worse", "The whole 95% interval lies beyond the margin, on the side of a loss."),
        ("Differs", "The same, where there is no teacher to say which arm is right."),
        ("Better", "The interval excludes zero on the side of a gain, and reaches beyond the margin."),
        ("Within margin", "Otherwise, the interval rules out a loss beyond the margin."),
        ("Undecided", "None of these holds, or there is too little to go by."),
        ("Not checked", "An arm has not been measured whole, or a finding objects to the decision."),
        ("Noise floor", "The largest gap between repeats of one arm."),
        ("Margins", f"KL {margins.kl:g} nats, NLL {margins.nll:g} nats, speed {speed}, {points}."),
    ]


def _comparisons(protocol: Protocol) -> Facts:
    return [
        (f"{one.candidate} against {one.baseline}", f"{listed(one.measures)}. Unit for precision: the {one.unit}.")
        for one in protocol.comparisons
    ]


def _sources(protocol: Protocol) -> Facts:
    facts = []
    for key in protocol.used_sources:
        source = protocol.sources[key]
        made_from = [f"made from {origin}"] if (origin := source.pins().get("of")) else []
        # Not the URL, which may hold a key.
        shown = (value for name, value in source.pins().items() if name not in ("url", "of"))
        facts.append((key, sentences(source.about, listed([source.kind, *shown, *made_from]))))
    return facts


def _freeze(records: Records) -> Facts:
    freeze = Freeze.in_folder(records.folder / layout.PROTOCOL)
    if freeze is None:
        return []
    amendments = [(f"Amended {amendment.amended_at}", amendment.reason) for amendment in freeze.amendments]
    return [
        ("Protocol", freeze.name),
        ("Frozen", freeze.frozen_at),
        ("Note", freeze.note),
        *(amendments or [("Amendments", "None")]),
        ("SHA-256", freeze.history[-1]),
    ]


def method_facts(records: Records, run_record: RunRecord) -> dict[str, Facts]:
    """By heading. What the protocol lacks is left out."""
    protocol = records.protocol
    sections = {"Arms": [(name, _arm(protocol.arms[name])) for name in protocol.used_arms]}
    for results in records.results:
        sections |= results.method() if results.parts else {}
    sections |= {
        "Sampling": _sampling(protocol) if protocol.used_tasks else [],
        "Declared comparisons": _comparisons(protocol),
        "Reading rule": _reading_rule(protocol),
        "Sources": _sources(protocol),
        "Hardware": [("Machine", run_record.hardware), ("GPUs required", str(protocol.gpus or ""))],
        "Freeze": _freeze(records),
    }
    return {
        heading: [(term, hide_private(str(text))) for term, text in facts if text]
        for heading, facts in sections.items()
        if facts
    }
