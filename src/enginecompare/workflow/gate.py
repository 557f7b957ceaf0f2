"""`ec gate`: the protocol's margins, applied to a candidate against a baseline arm or an earlier run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.text import resolve_name
from enginecompare.blocks.records import Records
from enginecompare.blocks.registry import records_of
from enginecompare.blocks.results import Results
from enginecompare.protocol.model import Pair
from enginecompare.stats.gate import GateCheck, apply_margin
from enginecompare.stats.measure import Measure, Question, Side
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
    pairs = [pair for pair in dict.fromkeys(pairs) if baseline in (None, pair[0]) and candidate in (None, pair[1])]
    if not pairs:
        raise InputError("No comparison fits. Name the arms with --baseline and --candidate.")
    return pairs


def _parts(records: Records, arm: str) -> set[str]:
    """The panels and blocks that an arm has, or should have."""
    parts = records.protocol.parts
    planned = {
        name for name, part in parts.items() if arm in part.measured_arms and arm not in records.unable.get(name, {})
    }
    return planned | {name for name in parts if not records.absence(name, arm)}


def _measures(earlier: Records, records: Records, pair: Pair, wanted: Sequence[str]) -> list[Measure]:
    shared = _parts(earlier, pair[0]) & _parts(records, pair[1])
    possible = [
        measure
        for name, measure in records.measures.items()
        if measure.part in shared
        and measure.gating != "never"
        and name in earlier.measures
        and earlier.measures[name].gating != "never"
    ]
    block_of = {measure.part: records.results_of(measure.part).block.name for measure in possible}
    if not wanted:
        declared = {name for one in records.protocol.comparisons if pair[1] in one.pair for name in one.measures}
        first_parts = {block: part for part, block in reversed(block_of.items())}.values()
        return [m for m in possible if m.name in declared or (m.gating == "by default" and m.part in first_parts)]
    names = {measure.name: {measure.name, measure.part, measure.metric, block_of[measure.part]} for measure in possible}
    chosen = {resolve_name("measure", name, sorted(set().union(*names.values()))) for name in wanted}
    return [measure for measure in possible if chosen & names[measure.name]]


def _hindrance(part: str, baseline: Side[Results], candidate: Side[Results]) -> str:
    """Why the two cannot be compared in a panel or block, if they cannot."""
    reasons = list(filter(None, (side.results.records.hindrance(part, side.arm) for side in (baseline, candidate))))
    if not reasons and (unlike := baseline.results.unlike(part, baseline.arm, candidate)):
        return f"not comparable, since {unlike}"
    return " and ".join(reasons)


def _checks(earlier: Records, records: Records, pair: Pair, wanted: Sequence[str]) -> Iterator[GateCheck]:
    names = pair if earlier is records else (f"{pair[0]} in {earlier.folder.name}", pair[1])
    for measure in _measures(earlier, records, pair, wanted):
        sides = earlier.side(measure, pair[0]), records.side(measure, pair[1])
        hindrance, question = _hindrance(measure.part, *sides), Question(records.protocol.unit_of(measure.part, pair))
        yield apply_margin(names, measure, None if hindrance else measure.compare(*sides, question), hindrance)


@dataclass(frozen=True)
class Gated:
    checks: list[GateCheck]
    exploratory: bool
    """Whether either run is."""
    gaps: list[str]
    """How the records of the gated arms differ from the plan, also where no check rests on them."""


def gate(run: RunChoice, choice: GateChoice) -> Gated:
    records = records_of(unchanged_run(run))
    earlier = records_of(unchanged_run(RunChoice(choice.against, settings=run.settings))) if choice.against else records
    pairs = _pairs(records, earlier, choice)
    checks = [check for pair in pairs for check in _checks(earlier, records, pair, choice.measures)]
    if not checks:
        raise InputError(
            "The two arms share no panel with a teacher or a reference, and no block, so there is nothing to gate."
        )
    gaps = [
        gap.text
        for side, source in enumerate((earlier, records))
        for gap in source.gaps
        if any(pair[side] == gap.arm for pair in pairs)
    ]
    return Gated(checks, bool(records.deviations or earlier.deviations), list(dict.fromkeys(gaps)))
