"""The answer: what a run has found, on one screen."""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest

from enginecompare.base.files import format_bytes
from enginecompare.base.stored import Stored
from enginecompare.base.text import enumerated, listing, printable
from enginecompare.blocks.records import Records
from enginecompare.compare.decision import SIGNS, Audit, Decision, Outcome
from enginecompare.compare.finding import Finding
from enginecompare.compare.measure import PATH, Measure
from enginecompare.compare.pick import pick
from enginecompare.display.page import Card, sentences
from enginecompare.display.table import NOT_DECLARED, Cell, Table, figure
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Artifact, RecordPath


class Marked(Stored):
    """Where a candidate stands against its baseline in one measure."""

    baseline: str
    candidate: str
    measure: str
    mark: Outcome


class Answer(Artifact):
    """What a run has found, as its summary and its site open with it."""

    format_name = "answer"

    found: str
    """These sentences say what was found, and which arm the margins favour."""
    amended: str = ""
    """What was changed in the protocol after measuring had begun, and what the answer would be without that."""
    favoured: list[str]
    """The arms that the margins favour. It is empty while that is undecided, and if they favour none."""
    marks: list[Marked]
    """One for each declared verdict, and for each other measure in which `ec gate` would fail the same pair."""
    measured: dict[str, str]
    """This names the model, the text and the amount that was measured."""
    caveats: list[str]
    """At most five of those that bear on a verdict: as many as fit one screen, the gravest first."""
    more_caveats: int
    """This many more caveats bear on a verdict."""

    @property
    def remark_on_more(self) -> str:
        if not self.more_caveats:
            return ""
        return f"Not shown here: {self.more_caveats} more."


ANSWER = RecordPath(layout.ANSWER, Answer)


EXPLORATORY = "Exploratory: this run deviates from its frozen protocol."
WIDTH = 100
_GAP, _NARROWEST_COLUMN = "  ", 8
_STYLES: dict[Outcome | None, str] = {
    "worse": "bold red",
    "differs": "bold magenta",
    "better": "bold green",
    "not checked": "yellow",
    "undecided": "yellow",
    "within margin": "cyan",
}

Line = list[tuple[str, str]]
"""Pieces of text, each with its style."""


def wrapped(text: str, width: int = WIDTH, opening: str = "") -> list[str]:
    indent = " " * len(opening)
    return textwrap.wrap(
        printable(text), width, initial_indent=opening, subsequent_indent=indent, break_on_hyphens=False
    )


@dataclass(frozen=True)
class Screen:
    title: str
    is_exploratory: bool
    answer: Answer
    table: Table

    def lines(self, width: int = WIDTH, *, with_caveats: bool = True) -> Iterator[Line]:
        def paragraph(text: str, style: str = "", opening: str = "") -> Iterator[Line]:
            return ([(line, style)] for line in wrapped(text, width, opening))

        yield from paragraph(self.title, "bold underline")
        if self.is_exploratory:
            yield from paragraph(EXPLORATORY, "bold red")
        yield from paragraph(self.answer.found, "bold")
        yield from paragraph(self.answer.amended, "bold yellow")
        if self.table.rows:
            yield []
            yield from _table_lines(self.table, width)
            yield from paragraph(self.table.note, "dim")
        if self.answer.measured:
            yield []
        for term, text in self.answer.measured.items():
            yield from paragraph(text, opening=f"{term:8}")
        if with_caveats and self.answer.caveats:
            yield []
            yield [("Caveats. " if self.answer.more_caveats else "Caveats", "bold"), (self.answer.remark_on_more, "")]
            for text in self.answer.caveats:
                yield from paragraph(text, opening="- ")

    def plain_lines(self) -> list[str]:
        return ["".join(text for text, _ in line).rstrip() for line in self.lines()]


def _table_lines(table: Table, width: int) -> Iterator[Line]:
    headings = [column.replace(": ", "\n", 1) for column in table.columns]
    rows = [headings, *([cell.text for cell in row] for row in table.rows)]
    widths = _widths(rows, width - len(_GAP) * (len(headings) - 1))
    yield from _row_lines(headings, ["bold"] * len(headings), widths)
    yield [(_GAP.join("─" * one for one in widths), "dim")]
    for row, texts in zip(table.rows, rows[1:], strict=True):
        yield from _row_lines(texts, ["bold", *(_STYLES.get(cell.mark, "") for cell in row[1:])], widths)


def _in_lines(text: str, width: int) -> list[str]:
    """An interval moves to the next line whole, if it has to move."""
    lines = []
    for line in text.split("\n"):
        parts = line.replace(" [", "\n[").split("\n") if len(line) > width else [line]
        lines += [piece for part in parts for piece in wrapped(part, width)]
    return lines


def _widths(rows: Sequence[Sequence[str]], room: int) -> list[int]:
    """Columns are narrowed a character at a time, wherever that adds the fewest lines."""

    def height(widths: Sequence[int]) -> int:
        return sum(max(map(len, map(_in_lines, row, widths))) for row in rows)

    columns = zip(*rows, strict=True)
    widths = [min(room, max(1, *(len(line) for text in column for line in text.split("\n")))) for column in columns]
    while sum(widths) > room and max(widths) > _NARROWEST_COLUMN:
        places = sorted((at for at, one in enumerate(widths) if one > _NARROWEST_COLUMN), key=lambda at: -widths[at])
        widths = min(([*widths[:at], widths[at] - 1, *widths[at + 1 :]] for at in places), key=height)
    return widths


def _row_lines(texts: Sequence[str], styles: Sequence[str], widths: Sequence[int]) -> Iterator[Line]:
    """Only a cell's first line has its style."""
    for number, pieces in enumerate(zip_longest(*map(_in_lines, texts, widths), fillvalue="")):
        yield [
            (piece.ljust(width) + _GAP, "" if number else style)
            for piece, width, style in zip(pieces, widths, styles, strict=True)
        ]


ANSWER_TABLE = "answer"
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
    table = Table(ANSWER_TABLE, "The answer", ["Arm", *described, *headings, *["Otherwise"] * bool(on_paths)], note)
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
        further = list(
            dict.fromkeys(one.measure.name for one in whole if (one.measure.name, one.pair) in records.declared)
        )[1:]
        apart = further[: max(0, _COLUMNS_THAT_FIT - len(columns))]
        rest = [one for one in whole if one.measure.name not in apart]
        columns[place : place + 1] = [rest, *([one for one in whole if one.measure.name == name] for name in apart)]
    return columns


def _with_unit(measure: Measure) -> str:
    return f"{measure.label},{measure.scale.suffix}" if measure.scale.suffix else measure.label


def _note(columns: Sequence[Column]) -> str:
    by_margin: dict[str, list[str]] = {}
    shown = (_most_telling(column, one.candidate).measure for column in columns for one in column)
    for measure in {one.label: one for one in (*(column[0].measure for column in columns), *shown)}.values():
        by_margin.setdefault(measure.spelt_tolerance, []).append(measure.label)
    margins = "; ".join(f"{margin} in {enumerated(labels)}" for margin, labels in by_margin.items())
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


_NOTHING_COMPARED = "The protocol declares no comparison."
_BUILT_IN_TASKS = "stage0/"
_MOST_CAVEATS = 5
# With six arms it has 40 lines, less six: the heading of the caveats, two that say where the rest is, and blank ones.
_LINES, _ARMS, _LINES_AN_ARM = 34, 6, 2
# Three lines, less room for an opening and for lines that end short.
_CHARACTERS_A_LINE = WIDTH - 18


def answer_of(records: Records, audit: Audit, headline: Table, card: Card | None, amended: str) -> Screen:
    """Where nothing is compared, it is made of the `headline` figures and of what the card concludes."""
    decisions = records.decisions
    answer = Answer(
        found=_found(records, card),
        amended=amended,
        favoured=pick(decisions, records.sizes, records.ladder).arms,
        marks=[
            Marked(baseline=one.baseline, candidate=one.candidate, measure=one.measure.name, mark=one.outcome)
            for one in decisions
        ],
        measured=_measured(records),
        caveats=[],
        more_caveats=0,
    )
    table = answer_table(records, decisions, card) if decisions or records.ladder else headline
    screen = Screen(records.protocol.title, bool(records.deviations), answer, table)
    room = _LINES + _LINES_AN_ARM * max(0, len(table.rows) - _ARMS) - len(screen.plain_lines())
    caveats = _caveats(records, audit)
    answer.caveats = _fitted(caveats, room)
    answer.more_caveats = len(caveats) - len(answer.caveats)
    return screen


def _found(records: Records, card: Card | None) -> str:
    if records.ladder and not pick(records.decisions, records.sizes, records.ladder).sentence:
        return f"{records.conclusion} None is picked, since neither --max-size nor a --margin of precision was given."
    return records.conclusion or " ".join([_NOTHING_COMPARED, *(card.conclusions[:1] if card else ())])


def _caveats(records: Records, audit: Audit) -> list[str]:
    """Those that bear on a decision, the gravest first, and one for each check. Where nothing is compared, all."""
    decisions, by_check = records.decisions, dict[str, list[Finding]]()
    for finding in audit.caveats:
        is_on_ladder = records.ladder and finding.subject.part in ("", records.ladder.part)
        if (
            not decisions
            or is_on_ladder
            or finding.check.startswith(PATH)
            or any(finding.bears_on(one.measure, one.pair) for one in decisions)
        ):
            # Each arm that differs does so in its own way.
            key = finding.text if finding.check == f"{PATH}-differs" else finding.check
            by_check.setdefault(key, []).append(finding)
    texts = []
    for first, *others in by_check.values():
        # Only the check is the same. What it found there may be something else.
        subjects = [
            " with ".join(one.subject.arms) for one in others if one.subject.arms not in ((), first.subject.arms)
        ]
        more = f" This check also has a finding on {enumerated(dict.fromkeys(subjects))}." if subjects else ""
        texts.append(first.text + more)
    incomparable = (
        f"There is no decision on {one.measure.label}, since {one.reason}."
        for one in decisions
        if one.reason == one.measure.why_no_difference
    )
    objections = sum(first.severity == "objection" for first, *_ in by_check.values())
    return [*texts[:objections], *dict.fromkeys(incomparable), *texts[objections:], *records.protocol.notes]


def _fitted(caveats: Sequence[str], room: int) -> list[str]:
    """Each whole or not at all, and the gravest in any case."""
    shown: list[str] = []
    for text in caveats[:_MOST_CAVEATS]:
        room -= len(wrapped(text, opening="- "))
        if room < 0 and shown:
            break
        shown.append(text)
    return shown


def _measured(records: Records) -> dict[str, str]:
    amounts = (
        f"{one.topic.capitalize()}: {amount}" for one in records.results if one.parts and (amount := one.amount())
    )
    facts = {"Model": _model(records), "Text": _text(records), "Amount": sentences(*amounts)}
    facts |= {"Changes": records.changes_in_words(), "Covers": records.reach_in_words()}
    facts["Ran on"] = records.devices(records.protocol.used_arms)
    return {term: _abridged(text, 2 if term == "Changes" else 3) for term, text in facts.items() if text}


def _abridged(text: str, lines: int) -> str:
    """To the whole clauses that fit. What a pass does not cover stays with what it does."""
    room, text = lines * _CHARACTERS_A_LINE, " ".join(text.split())
    if len(text) <= room:
        return text
    ends = [end.start() for end in re.finditer(r"[.;] (?!not )", text) if end.start() <= room]
    return f"{text[: ends[-1]]}. Not all is shown here." if ends else textwrap.shorten(text, room, placeholder=" ...")


def _model(records: Records) -> str:
    """What the arms' weights were made from, or else what their servers call the model."""
    protocol = records.protocol
    arms = (
        [records.ladder.teacher] if records.ladder and records.ladder.teacher in protocol.arms else protocol.used_arms
    )
    origins = (records.origin_of(protocol.arms[name].model or "") for name in arms)
    if described := dict.fromkeys(origin.description for origin in origins if origin):
        return listing(described, 2)
    return listing(dict.fromkeys(filter(None, map(records.served_models, records.labels))), 3)


def _text(records: Records) -> str:
    protocol = records.protocol
    named = {part: text for results in records.results for part, text in results.texts().items()}
    known = [protocol.tokenizer, protocol.llama_cpp, *(key for part in named for key in protocol.text_sources(part))]
    keys = [key for key in protocol.prompt_sources if key not in (*known, *protocol.seen_sources)]
    texts = [*named.values(), *(records.sources[key].description for key in keys if key in records.sources)]
    for tasks in (protocol.tasks[name] for name in protocol.used_tasks):
        if tasks.recall:
            texts.append("made-up facts to recall")
        elif not tasks.source:
            texts.append("the model-written prompts of ec" if tasks.file.startswith(_BUILT_IN_TASKS) else tasks.file)
    return "; ".join(dict.fromkeys(texts))
