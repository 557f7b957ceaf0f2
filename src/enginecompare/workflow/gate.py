"""`ec gate`: the protocol's margins, applied to a candidate against a baseline arm or an earlier run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.text import resolve_name
from enginecompare.blocks.block import Results
from enginecompare.blocks.records import Records
from enginecompare.blocks.registry import records_of
from enginecompare.compare.measure import Measure, Side
from enginecompare.protocol.generated import GENERATED
from enginecompare.protocol.model import Pair
from enginecompare.report.amendment import amendment_of
from enginecompare.report.gate import GateCheck, Gated, GatedArm
from enginecompare.study.against import measured_once, not_measured_again
from enginecompare.workflow.opening import RunChoice, unchanged_run


@dataclass(frozen=True, kw_only=True)
class GateChoice:
    baseline: str | None = None
    candidate: str | None = None
    against: Path | None = None
    """An earlier run that holds the baseline."""
    measures: Sequence[str] = ()
    """Whole measures, or parts of them such as `t` or `kl`."""


def _pairs(records: Records, earlier: Records, choice: GateChoice) -> list[Pair]:
    baseline = choice.baseline and resolve_name("baseline arm", choice.baseline, earlier.labels)
    candidate = choice.candidate and resolve_name("candidate arm", choice.candidate, records.labels)
    if baseline and candidate:
        if baseline == candidate and earlier is records:
            raise InputError("An arm cannot be its own baseline, except in another run: see --against.")
        return [(baseline, candidate)]
    if earlier is records:
        pairs = [comparison.pair for comparison in records.protocol.comparisons]
    else:
        pairs = [(arm, arm) for arm in records.labels if arm in earlier.labels]
    return [pair for pair in dict.fromkeys(pairs) if baseline in (None, pair[0]) and candidate in (None, pair[1])]


def _names_of(records: Records, measure: Measure) -> set[str]:
    """What selects a measure in `--measures`."""
    if measure.gating == "by name":
        return {measure.name}
    return {measure.name, measure.part, measure.metric, records.results_of(measure.part).block.letter}


def _own_questions(records: Records, choice: GateChoice) -> list[tuple[Pair, Measure]]:
    """Each arm under a condition, against itself."""
    candidate = choice.candidate and resolve_name("candidate arm", choice.candidate, records.labels)
    wanted = {name.casefold() for name in choice.measures}
    return [
        (question.pair, measure)
        for question in records.protocol.own_questions
        for measure in map(records.measures.__getitem__, question.measures)
        if candidate in (None, question.candidate) and (not wanted or wanted & _names_of(records, measure))
    ]


def _parts(records: Records, arm: str) -> set[str]:
    """The panels and blocks that an arm has, or should have."""
    parts = records.protocol.parts
    planned = {
        name for name, part in parts.items() if arm in part.measured_arms and arm not in records.unable.get(name, {})
    }
    return planned | {name for name in parts if not records.absence(name, arm)}


def _possible(earlier: Records, records: Records, pair: Pair) -> list[Measure]:
    """What was asked for, or what the arm could do earlier, is not dropped because an arm cannot do it now."""
    parts, shared = records.protocol.parts, _parts(earlier, pair[0]) & _parts(records, pair[1])
    if earlier is records:
        shared |= {name for name in parts if records.protocol.declared_pairs(name, pair)}
    elif pair[0] == pair[1]:
        shared |= {name for name in _parts(earlier, pair[0]) if pair[1] in records.unable.get(name, {})}
        # A teacher is no distance from itself in either run.
        shared -= {name for name, part in parts.items() if pair[1] in set(part.measured_arms) - set(part.arms)}
    return [
        measure
        for name, measure in records.measures.items()
        if measure.part in shared
        and measure.gating != "never"
        and name in earlier.measures
        and earlier.measures[name].gating != "never"
    ]


def _chosen(earlier: Records, records: Records, pair: Pair, words: set[str]) -> list[Measure]:
    possible = _possible(earlier, records, pair)
    block_of = {measure.part: records.results_of(measure.part).block.name for measure in possible}
    if not words:
        named = {name for one in records.protocol.comparisons if pair[1] in one.pair for name in one.measures}
        first_parts = {block: part for part, block in reversed(block_of.items())}.values()
        defaults = [m for m in possible if m.is_gated_by_default and m.part in first_parts]
        chosen = [measure for measure in possible if measure.name in named or measure in defaults]
    else:
        named = {measure.name for measure in possible if words & {measure.name, measure.metric}}
        chosen = [measure for measure in possible if words & _names_of(records, measure)]
    return [
        measure
        for measure in chosen
        if measure.gating != "where measured"
        or measure.name in named
        or _check(earlier, records, pair, measure).decision.difference
    ]


def _own_figure(measure: Measure, side: Side[Results]) -> str:
    records = side.results.records
    if measure.figure is None or not side.results.has(measure.part, side.arm) or records.is_void(measure, side.arm):
        return ""
    figure = measure.figure(side) or ""
    return f"{figure} (unfinished)" if figure and records.hindrance(measure.part, side.arm) else figure


def _names(earlier: Records, records: Records, pair: Pair) -> Pair:
    return pair if earlier is records else (f"{pair[0]} in {earlier.folder.name}", pair[1])


def _check(earlier: Records, records: Records, pair: Pair, measure: Measure) -> GateCheck:
    decision = (
        records.decision(measure, pair) if earlier is records else records.decision_against(earlier, measure, pair)
    )
    at_baseline = replace(measure, figure=measure.baseline_figure or measure.figure)
    sides = earlier.side(measure, pair[0]), records.side(measure, pair[1])
    return GateCheck(decision, _own_figure(at_baseline, sides[0]), _own_figure(measure, sides[1]))


def gate(run: RunChoice, choice: GateChoice) -> Gated:
    records = records_of(unchanged_run(run))
    if choice.against is None:
        return gate_records(records, records, choice)
    earlier = records_of(unchanged_run(RunChoice(choice.against, settings=run.settings)))
    gated, same = gate_records(earlier, records, choice), set(measured_once(records.run, earlier.folder))
    if arms := [
        one.candidate
        for one in (check.decision for check in gated.checks)
        if (one.measure.part, one.candidate) in same and one.pair == _names(earlier, records, (one.candidate,) * 2)
    ]:
        raise not_measured_again(arms, earlier.folder)
    return gated


def gate_records(earlier: Records, records: Records, choice: GateChoice) -> Gated:
    """`earlier` holds the baselines, and is `records` itself unless they are of another run."""
    pairs, own = _pairs(records, earlier, choice), _own_questions(records, choice)
    if not pairs and (not own or choice.baseline or earlier is not records):
        advice = ", or give `ec init` a margin, such as --margin kl=0.05" if records.ladder else ""
        raise InputError(f"No comparison fits. Name the arms with --baseline and --candidate{advice}.")
    only_own = {name for _, measure in own for name in (measure.name, measure.metric)}
    known = {name for pair in pairs for one in _possible(earlier, records, pair) for name in _names_of(records, one)}
    asked = [name for name in choice.measures if pairs and name.casefold() not in only_own]
    wanted = {resolve_name("measure", name, sorted(known)) for name in asked}
    checks: list[GateCheck] = []
    beside: list[GateCheck] = []
    for pair in pairs if wanted or not choice.measures else ():
        for measure in _chosen(earlier, records, pair, wanted):
            kept = beside if earlier is not records and measure.belongs_to_its_run else checks
            kept.append(_check(earlier, records, pair, measure))
        # To name whole measures is to ask for no more than they cover.
        is_narrowed = wanted and not {"q", *records.protocol.panels, GENERATED} & set(map(str.casefold, wanted))
        on_paths = records.proof(pair, earlier).decisions
        checks += [GateCheck(one) for one in on_paths if one.outcome == "differs" or not is_narrowed]
    of_itself = (_check(records, records, pair, measure) for pair, measure in own)
    checks += [one for one in of_itself if not one.decision.is_moot or one.decision.measure.name in choice.measures]
    if not checks:  # then nothing else can give an answer, and so the answer is that there is none
        checks, beside = beside, []
    if not checks:
        raise InputError(
            "The two arms share no panel with a teacher or a reference, and no block, so there is nothing to gate."
        )
    compared = [(earlier, pair) for pair in pairs] + [(records, pair) for pair, _ in own]
    gaps = [
        gap.text
        for first, pair in compared
        for source, arm in zip((first, records), pair, strict=True)
        for gap in source.gaps
        if gap.arm == arm
    ]
    arms = {
        name: GatedArm.of(name, source, arm)
        for first, pair in compared
        for name, source, arm in zip(_names(first, records, pair), (first, records), pair, strict=True)
    }
    is_exploratory, amendment = bool(records.deviations or earlier.deviations), amendment_of(records)
    amended = [amendment.text] if amendment else []
    return Gated(checks, beside, list(arms.values()), is_exploratory, list(dict.fromkeys(gaps)), amended)
