"""Putting the answer together, so that it fits one screen."""

import textwrap
from collections.abc import Sequence

from enginecompare.blocks.records import Records
from enginecompare.display.card import Card
from enginecompare.display.table import Table
from enginecompare.report.answer.caveats import Caveat, caveats_of
from enginecompare.report.answer.facts import measured_facts
from enginecompare.report.answer.grid import answer_table
from enginecompare.report.answer.readings import readings_of
from enginecompare.report.answer.record import Answer, Marked
from enginecompare.report.answer.screen import WIDTH, Screen, wrapped
from enginecompare.report.answer.sentences import favour, what_was_found
from enginecompare.stats.finding import Audit

_NOTHING_COMPARED = "The protocol declares no comparison."
_MOST_CAVEATS = 5
# With six arms it has 40 lines, less six: the heading of the caveats, two that say where the rest is, and blank ones.
_LINES, _ARMS, _LINES_AN_ARM = 34, 6, 2
_LINES_A_FACT = _LINES_A_CAVEAT = 3


def answer_of(records: Records, audit: Audit, headline: Table, card: Card | None) -> Screen:
    """Where nothing is compared, it is made of the `headline` figures and of what the card concludes."""
    readings, sizes = readings_of(records), _sizes(records)
    favoured = favour(readings, sizes)
    found = f"{what_was_found(readings)} {favoured.sentence}".strip()
    answer = Answer(
        found=found or " ".join([_NOTHING_COMPARED, *(card.conclusions[:2] if card else ())]),
        favoured=favoured.arms,
        marks=[
            Marked(baseline=one.baseline, candidate=one.candidate, measure=one.measure.name, mark=one.mark)
            for one in readings
        ],
        measured={term: _cut(text, _LINES_A_FACT) for term, text in measured_facts(records).items()},
        caveats=[],
        more_caveats=0,
    )
    table = answer_table(records, readings, sizes) if readings else headline
    screen = Screen(records.protocol.title, bool(records.deviations), answer, table)
    room = _LINES + _LINES_AN_ARM * max(0, len(table.rows) - _ARMS) - len(screen.plain_lines())
    caveats = caveats_of(records, audit.findings, readings)
    answer.caveats = _fitted(caveats, room)
    answer.more_caveats = len(caveats) - len(answer.caveats)
    return screen


def _sizes(records: Records) -> dict[str, int]:
    checkpoints = {name: records.sources.get(arm.model or "") for name, arm in records.protocol.arms.items()}
    return {
        name: size for name, checkpoint in checkpoints.items() if checkpoint and (size := checkpoint.checkpoint_bytes)
    }


def _cut(text: str, lines: int) -> str:
    """Leaves room for an opening, and for lines that end short."""
    return textwrap.shorten(text, lines * (WIDTH - 12), placeholder=" ...")


def _height(texts: Sequence[str]) -> int:
    return sum(len(wrapped(text, opening="- ")) for text in texts)


def _fitted(caveats: Sequence[Caveat], room: int) -> list[str]:
    """As many as there is room for, and one in any case. What room is left goes to their later sentences."""
    wordings = [caveat.wordings() for caveat in caveats[:_MOST_CAVEATS]]
    texts = [_cut(own[0], _LINES_A_CAVEAT) for own in wordings]
    while len(texts) > 1 and _height(texts) > room:
        texts.pop()
    for place in range(len(texts)):
        for longer in wordings[place][1:]:
            trial = [*texts[:place], longer, *texts[place + 1 :]]
            if _height([longer]) <= _LINES_A_CAVEAT and _height(trial) <= max(room, _height(texts)):
                texts = trial
    return texts
