"""The answer's table: a row for each arm, and a column for each block or measure."""

import math
from collections.abc import Sequence
from itertools import islice

from enginecompare.base.files import format_bytes
from enginecompare.base.text import listing
from enginecompare.blocks.records import Records
from enginecompare.compare.decision import SIGNS, Decision
from enginecompare.compare.measure import PATH, Measure, margins_in_words
from enginecompare.display.page import Card
from enginecompare.display.table import NOT_DECLARED, Cell, Table, figure

_COLUMNS_THAT_FIT = 3

Column = list[Decision]
"""Its first decision gives it its measure and its baseline."""


def answer_table(records: Records, decisions: Sequence[Decision], card: Card | None) -> Table:
    columns, protocol, sizes = _columns(records, decisions), records.protocol, records.sizes
    described = dict(islice(card.by_arm.items(), max(1, _COLUMNS_THAT_FIT - len(columns)))) if card else {}
    headings = list(map(_heading, columns))
    note = (
        _note(columns) if columns else "With 95% intervals. The last column holds a file against the next smaller one."
    )
    on_paths = [one for one in decisions if one.measure.part == PATH]
    table = Table("answer", "The answer", ["Arm", *described, *headings, *["Otherwise"] * bool(on_paths)], note)
    compared = [*(one.baseline for one in decisions), *(one.candidate for one in decisions)]
    others = [arm for part in protocol.parts.values() for arm in part.arms if not protocol.arms[arm].relaunch_of]
    arms = list(dict.fromkeys([*compared, *others]))
    differ_in_size = len({sizes[arm] for arm in arms if arm in sizes}) > 1
    for arm in arms:
        name = f"{arm}\n{format_bytes(sizes[arm])}" if differ_in_size and arm in sizes else arm
        cells = [own.get(arm, NOT_DECLARED) for own in described.values()]
        cells += [_cell(records, column, arm) for column in columns]
        cells += [_on_paths([one for one in on_paths if one.candidate == arm])] * bool(on_paths)
        if any(cell is not NOT_DECLARED for cell in cells):
            table.add(name, *cells)
    return table


def _heading(column: Column) -> str:
    lead = column[0]
    return (
        "Against itself" if lead.is_against_itself else f"{lead.measure.topic.capitalize()}: {_with_unit(lead.measure)}"
    )


def _on_paths(decisions: Sequence[Decision]) -> Cell:
    if not decisions:
        return NOT_DECLARED
    outcome = min((one.outcome for one in decisions), key=list(SIGNS).index)
    where = dict.fromkeys(one.measure.label for one in decisions if one.outcome == outcome)
    return Cell(f"{SIGNS[outcome]} {outcome}\n{listing(where, 2)}", {}, outcome)


def _columns(records: Records, decisions: Sequence[Decision]) -> list[Column]:
    """Where there is room, a block's further measures get columns too. The last block is served first."""
    blocks = [results for results in records.results if results.parts]
    columns = [
        column
        for results in blocks
        for is_own in (False, True)
        if (
            column := [
                one for one in decisions if one.measure.part in results.parts and one.is_against_itself == is_own
            ]
        )
    ]
    for place in reversed([place for place, column in enumerate(columns) if not column[0].is_against_itself]):
        whole = columns[place]
        further = list(dict.fromkeys(one.measure.name for one in whole))[1:]
        apart = further[: max(0, _COLUMNS_THAT_FIT - len(columns))]
        rest = [one for one in whole if one.measure.name not in apart]
        columns[place : place + 1] = [rest, *([one for one in whole if one.measure.name == name] for name in apart)]
    return columns


def _with_unit(measure: Measure) -> str:
    return f"{measure.label},{measure.scale.suffix}" if measure.scale.suffix else measure.label


def _note(columns: Sequence[Column]) -> str:
    shown = (_most_telling(column, one.candidate).measure for column in columns for one in column)
    margins = margins_in_words([*(column[0].measure for column in columns), *shown])
    return f"Changes against the baseline, with 95% intervals. Margins: {margins}."


def _most_telling(column: Column, arm: str) -> Decision:
    own = (decision for decision in column if decision.candidate == arm)
    return min(own, key=lambda decision: list(SIGNS).index(decision.outcome))


def _cell(records: Records, column: Column, arm: str) -> Cell:
    lead = column[0]
    if any(decision.candidate == arm for decision in column):
        return _marked(records, _most_telling(column, arm), lead)
    measure = next((one.measure for one in column if one.baseline == arm), None)
    if measure is None and (lead.is_against_itself or records.absence(lead.measure.part, arm)):
        return NOT_DECLARED
    role, measure = "baseline" if measure else "not compared", measure or lead.measure
    if records.hindrance(measure.part, arm):
        return Cell(f"{role}\n{_lack(records, measure.part, arm)}")
    if records.is_void(measure, arm):
        return Cell(role)
    is_teacher = arm not in records.protocol.parts[measure.part].arms
    value = "the teacher" if is_teacher else measure.figure and measure.figure(records.side(measure, arm))
    return Cell(f"{role}\n{value}" if value else role)


def _marked(records: Records, decision: Decision, lead: Decision) -> Cell:
    measure, heading = decision.measure, f"{SIGNS[decision.outcome]} {decision.outcome}"
    if measure.name != lead.measure.name or decision.is_against_itself:
        heading += f" in {_with_unit(measure)}"
    if decision.baseline != lead.baseline and not decision.is_against_itself:
        heading += f" against {decision.baseline}"
    change = _change(records, decision)
    return Cell(f"{heading}\n{change.text}", change.figures, decision.outcome)


def _change(records: Records, decision: Decision) -> Cell:
    measure, part = decision.measure, decision.measure.part
    if decision.difference is None:
        hindered = [arm for arm in (decision.candidate, decision.baseline) if records.hindrance(part, arm)]
        if not hindered:
            is_void = any(records.is_void(measure, arm) for arm in decision.pair)
            return Cell("see the caveats" if is_void else "nothing to compare")
        return Cell(_lack(records, part, hindered[0]) if hindered[0] == decision.candidate else "no baseline")
    difference = decision.difference.for_quoting
    if math.isinf(difference.estimate):
        return figure(measure.shown(difference.estimate), lambda _: "infinite")
    bounds = list(map(measure.shown, difference.declared.bounds)) if difference.declared else None
    cell = figure(measure.shown(difference.estimate), measure.scale.spell, bounds)
    return cell if bounds else Cell(f"{cell.text}, too few to go by", cell.figures)


def _lack(records: Records, part: str, arm: str) -> str:
    is_absent = records.absence(part, arm) or arm in records.failed_arms
    return records.state_of_absent(part, arm)[0] if is_absent else "unfinished"
