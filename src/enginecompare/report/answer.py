"""The answer: what a run has found, on one screen."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from enginecompare.base.stored import Stored
from enginecompare.base.text import enumerated, listing
from enginecompare.blocks.records import Records
from enginecompare.compare.decision import Audit, Outcome
from enginecompare.compare.finding import Finding
from enginecompare.compare.measure import PATH
from enginecompare.compare.pick import pick
from enginecompare.display.page import Card, sentences
from enginecompare.display.screen import WIDTH, Line, table_lines, wrapped
from enginecompare.display.table import Table
from enginecompare.report.answer_table import answer_table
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
        return f"Not shown here: {self.more_caveats} more." if self.more_caveats else ""


ANSWER = RecordPath(layout.ANSWER, Answer)


EXPLORATORY = "Exploratory: this run deviates from its frozen protocol."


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
            yield from table_lines(self.table, width)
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
