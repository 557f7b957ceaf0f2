"""What the method page says, all of it from the run's protocol and records."""

from collections.abc import Iterable, Mapping

from enginecompare.audit.records import Records
from enginecompare.base import figures
from enginecompare.base.jsonio import Json
from enginecompare.base.text import counted
from enginecompare.protocol.blocks import BlockL, BlockT, Cells
from enginecompare.protocol.freeze import Freeze
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.panels import Panel
from enginecompare.runs import layout
from enginecompare.runs.private import hide_private
from enginecompare.serving.grid import grid_cells

Facts = list[tuple[str, str]]
"""Terms, each with what there is to say about it."""

# Not `path` or `url`: the one belongs to a machine, and the other may hold a key.
_PINS = ("repo", "revision", "archive", "reference", "tag", "commit", "quantisation")


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _sentences(*parts: str) -> str:
    return " ".join(f"{part.rstrip('.')}." for part in parts if part)


def _settings(settings: Mapping[str, object]) -> str:
    return _listed(f"{name} = {value}" for name, value in settings.items())


def _arms(protocol: Protocol) -> Facts:
    return [
        (
            name,
            _sentences(
                f"Engine: {arm.engine}",
                f"A second launch of {arm.relaunch_of}" * bool(arm.relaunch_of),
                f"Sources: {_listed(arm.sources)}" * bool(arm.sources),
                f"Launch file: {arm.config}" * bool(arm.config),
                f"Settings: {_settings(arm.settings)}" * bool(arm.settings),
                f"When capturing: {_settings(arm.capture_settings)}" * bool(arm.capture_settings),
                "Rows are captured token by token" * (arm.shape == "decode"),
            ),
        )
        for name, arm in protocol.arms.items()
        if name in protocol.used_arms
    ]


def _panel(spec: Panel) -> str:
    origin = spec.teacher or f"the published rows in {spec.source}"
    against = {"teacher": f"the full rows of {origin}", "reference": f"a top-k reference from {origin}"}
    arms = (arm + f" ({spec.passes.get(arm)} passes)" * (spec.passes.get(arm, 1) > 1) for arm in spec.arms)
    lengths = " and ".join(f"{length:,}" for length in spec.lengths)
    return _sentences(
        spec.about,
        f"Scores {_listed(arms)} against {against.get(spec.kind, 'each other')}",
        f"Windows of {lengths} tokens from {_listed(spec.documents)}" * bool(spec.documents),
        f"Only the last {spec.scored_rows} rows of a window are scored" * bool(spec.scored_rows),
        f"The engine gives its top {spec.engine_top_k} log-probs" * bool(spec.engine_top_k),
    )


def _part_of_grid(cells: Cells) -> str:
    chosen = {"arms": cells.arms, "lengths": cells.lengths, "contents": cells.contents, "streams": cells.levels}
    return "; ".join(f"{name} {_listed(values)}" for name, values in chosen.items() if values) or "every cell"


def _grid(block: BlockT) -> Facts:
    return [
        ("Arms, in order", _listed(block.arms)),
        ("Prompt lengths", " / ".join(f"{length:,}" for length in block.lengths) + " tokens"),
        ("Contents", _listed(block.contents)),
        ("Streams", _listed(block.levels)),
        ("Size", f"{counted(len(list(grid_cells(block))), 'cell')}, {counted(block.replicates, 'replicate')} of each"),
        ("Replies", f"Up to {counted(block.max_tokens, 'token')}"),
        ("Added to requests", _settings(block.extra_body)),
        ("Measured again", f"For the noise band: {_part_of_grid(block.drift)}" if block.drift else ""),
        *(("Skipped", f"{_part_of_grid(skip)}. Reason: {skip.reason}") for skip in block.skips),
    ]


def _stages(block: BlockL) -> Facts:
    stages = [
        (
            f"Stage {name}",
            _sentences(
                f"Up to {counted(stage.cap, 'token')} a reply, {stage.workers} at a time,"
                f" {counted(stage.replicates, 'request')} a prompt",
                f"Only {counted(stage.prompts, 'prompt')} of each content" if stage.prompts else "",
                f"Only {_listed(stage.arms)}" * bool(stage.arms),
                f"Gates: {_listed(stage.gates)}" * bool(stage.gates),
            ),
        )
        for name, stage in block.stages.items()
    ]
    return [("Arms, in order", _listed(block.arms)), ("Contents", _listed(block.contents)), *stages]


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
    points = _listed(f"{name} {100 * share:g} points" for name, share in shares.items())
    speed = figures.whole_percent(margins.speed)
    return [
        ("Differs", "The 95% interval excludes zero, and the gap is above the noise floor."),
        ("No difference", "It does not differ, and both the interval and the noise floor lie within the margin."),
        ("Inconclusive", "Neither holds, or there are too few observations to say."),
        ("Noise floor", "The largest gap between repeats of one arm."),
        ("Margins", f"KL {margins.kl:g} nats, NLL {margins.nll:g} nats, speed {speed}, {points}."),
    ]


def _comparisons(protocol: Protocol) -> Facts:
    return [
        (f"{own.candidate} against {own.baseline}", f"{_listed(own.measures)}. Unit for precision: the {own.unit}.")
        for own in protocol.comparisons
    ]


def _sources(protocol: Protocol) -> Facts:
    facts = []
    for key in protocol.used_sources:
        source = protocol.sources[key].model_dump()
        pins = _listed([source["kind"], *(source[name] for name in _PINS if source.get(name))])
        facts.append((key, _sentences(source["about"], pins + f", made from {source.get('of')}" * ("of" in source))))
    return facts


def _freeze(records: Records) -> Facts:
    freeze = Freeze.read(records.folder / layout.PROTOCOL)
    if freeze is None:
        return []
    amendments = [(f"Amended {entry['amended_at']}", entry["reason"]) for entry in freeze.amendments]
    return [
        ("Protocol", freeze.name),
        ("Frozen", freeze.document.get("frozen_at", "")),
        ("Note", freeze.document.get("note", "")),
        *(amendments or [("Amendments", "None")]),
        ("SHA-256", freeze.history[-1]),
    ]


def method_facts(records: Records, run_record: Json) -> dict[str, Facts]:
    """By heading. What the protocol lacks is left out."""
    protocol = records.protocol
    sections = {
        "Arms": _arms(protocol),
        "Precision panels": [(name, _panel(spec)) for name, spec in protocol.panels.items()],
        "Throughput grid": _grid(protocol.block_t) if protocol.block_t else [],
        "Long-output stages": _stages(protocol.block_l) if protocol.block_l else [],
        "Sampling": _sampling(protocol) if protocol.block_t or protocol.block_l else [],
        "Declared comparisons": _comparisons(protocol),
        "Reading rule": _reading_rule(protocol),
        "Sources": _sources(protocol),
        "Hardware": [("Machine", run_record["hardware"]), ("GPUs required", str(protocol.gpus or ""))],
        "Freeze": _freeze(records),
    }
    return {
        heading: [(term, hide_private(str(text))) for term, text in facts if text]
        for heading, facts in sections.items()
        if facts
    }
