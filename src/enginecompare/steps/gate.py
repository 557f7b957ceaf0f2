"""`ec gate`: the protocol's margins, applied to a candidate against a baseline arm or an earlier run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from enginecompare.audit.against import receipts_differ, teachers_differ
from enginecompare.audit.comparing import Side, difference_between
from enginecompare.audit.differences import Measure
from enginecompare.audit.gate import GateCheck, apply_margin
from enginecompare.audit.records import Records
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.text import listing, resolve_name
from enginecompare.precision.row_faults import window_spans
from enginecompare.precision.scored_panel import TEACHER, ScoredPanel
from enginecompare.protocol.model import LONG_METRICS, PANEL_METRICS, SPEED_METRICS
from enginecompare.runs.opening import RunChoice, refuse_changed_measurements, stored_run


@dataclass(frozen=True, kw_only=True)
class GateChoice:
    baseline: str | None = None
    candidate: str | None = None
    against: Path | None = None
    """An earlier run that holds the baseline."""
    measures: Sequence[str] = ()
    """Whole measures, or parts of them such as `t` or `kl`."""


def _records(choice: RunChoice) -> Records:
    run = stored_run(choice)
    refuse_changed_measurements(run)
    return Records(run.folder, run.protocol)


def _labels(records: Records) -> list[str]:
    return list(dict.fromkeys([*records.protocol.used_arms, *records.throughput, *records.long_output]))


def _pairs(records: Records, earlier: Records, choice: GateChoice) -> list[tuple[str, str]]:
    baseline = choice.baseline and resolve_name("baseline arm", choice.baseline, _labels(earlier))
    candidate = choice.candidate and resolve_name("candidate arm", choice.candidate, _labels(records))
    if baseline and candidate:
        if baseline == candidate and earlier is records:
            raise InputError("An arm cannot be its own baseline, except in another run: see --against.")
        return [(baseline, candidate)]
    if earlier is records:
        pairs = [(comparison.baseline, comparison.candidate) for comparison in records.protocol.comparisons]
    else:
        pairs = [(arm, arm) for arm in _labels(records) if arm in _labels(earlier)]
    pairs = [pair for pair in dict.fromkeys(pairs) if baseline in (None, pair[0]) and candidate in (None, pair[1])]
    if not pairs:
        raise InputError("No comparison fits. Name the arms with --baseline and --candidate.")
    return pairs


def _parts(side: Side) -> set[str]:
    """The panels and blocks that an arm should have, whether or not it has them yet."""
    records = side.records
    blocks = {"t": records.protocol.block_t, "l": records.protocol.block_l}
    parts = {
        name
        for name, panel in records.protocol.panels.items()
        if side.arm in panel.captured_arms and panel.kind != "pair"
    }
    parts |= {name for name, block in blocks.items() if block and side.arm in block.arms}
    able = {part for part in parts if side.arm not in records.unable.get(part, {})}
    return able | {part for part in blocks if not side.absence(part)}


def _measures(baseline: Side, candidate: Side, wanted: Sequence[str]) -> list[Measure]:
    protocol, shared = candidate.records.protocol, _parts(baseline) & _parts(candidate)
    metrics = dict.fromkeys(protocol.panels, PANEL_METRICS) | {"t": SPEED_METRICS, "l": LONG_METRICS}
    possible = [Measure(part, metric) for part, own in metrics.items() if part in shared for metric in own]
    if not wanted:
        declared = [
            name for c in protocol.comparisons if candidate.arm in (c.baseline, c.candidate) for name in c.measures
        ]
        panel = next((measure.part for measure in possible if measure.part in protocol.panels), None)
        usual = [f"{panel}.kl", f"{panel}.top1", "t.decode", "t.ttft", "t.errors", "l.loops", "l.errors"]
        return [measure for measure in possible if str(measure) in (*usual, *declared)]
    names = {name for measure in possible for name in (str(measure), measure.part, measure.metric)} | {"q"}
    chosen = {resolve_name("measure", name, sorted(names)) for name in wanted}
    return [m for m in possible if chosen & {str(m), m.part, m.metric} or ("q" in chosen and m.part in protocol.panels)]


def _what_differs(baseline: Side, candidate: Side, part: str) -> str | None:
    """Why the two may not be compared, if they may not."""
    old, new = baseline.records, candidate.records
    if part in ("t", "l"):
        before, after = (
            (side.records.throughput if part == "t" else side.records.long_output)[side.arm]
            for side in (baseline, candidate)
        )
        return receipts_differ(before, after)
    if old is new:
        return None
    panels = old.panels[part], new.panels[part]
    if panels[0].kl_kind != panels[1].kl_kind:
        return f"the kind of KL was {panels[0].kl_kind} and is {panels[1].kl_kind}"
    keys = "window_id", "tokens_sha256", "first_row", "last_row"
    first, second = ([tuple(window[key] for key in keys) for window in panel.windows] for panel in panels)
    if first != second:
        return (
            f"window {listing(sorted({window[0] for window in set(first) ^ set(second)}), 3)} has other tokens or rows"
        )
    reason = teachers_differ(*map(_teacher_of, panels))
    return reason and f"{reason}; start the run with --reuse-teacher to take over the earlier ones"


def _teacher_of(panel: ScoredPanel) -> dict[str, Json]:
    table = panel.table(panel.arms[0])
    return {
        window["window_id"]: {
            "teacher_sha256": panel.sources[TEACHER][window["window_id"]]["sha256"],
            "teacher_nll": float(table["ref_nll"][span].mean()),
        }
        for window, span in window_spans(panel, table)
    }


def _checks(baseline: Side, candidate: Side, wanted: Sequence[str]) -> Iterator[GateCheck]:
    protocol = candidate.records.protocol
    units = [c.unit for c in protocol.comparisons if {c.baseline, c.candidate} == {baseline.arm, candidate.arm}]
    name = (
        baseline.arm if baseline.records is candidate.records else f"{baseline.arm} in {baseline.records.folder.name}"
    )
    for measure in _measures(baseline, candidate, wanted):
        absence = " and ".join(
            filter(
                None,
                (side.absence(measure.part) or side.incompleteness(measure.part) for side in (baseline, candidate)),
            )
        )
        if not absence and (reason := _what_differs(baseline, candidate, measure.part)):
            absence = f"not comparable, since {reason}"
        difference = (
            None if absence else difference_between(baseline, candidate, measure, next(iter(units), "document"))
        )
        yield apply_margin(name, candidate.arm, measure, difference, measure.margin(protocol.margins), absence)


def gate(run: RunChoice, choice: GateChoice) -> tuple[list[GateCheck], bool]:
    """Every check, and whether either run is exploratory."""
    records = _records(run)
    earlier = _records(RunChoice(choice.against, settings=run.settings)) if choice.against else records
    checks = [
        check
        for a, b in _pairs(records, earlier, choice)
        for check in _checks(Side(earlier, a), Side(records, b), choice.measures)
    ]
    if not checks:
        raise InputError(
            "The two arms share no panel with a teacher or a reference, and no block, so there is nothing to gate."
        )
    return checks, bool(records.deviations or earlier.deviations)
