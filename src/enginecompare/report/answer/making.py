"""Putting the answer together, so that it fits one screen."""

import textwrap
from collections.abc import Sequence

from enginecompare.base.text import enumerated, listing
from enginecompare.blocks.records import Records
from enginecompare.display.card import Card
from enginecompare.display.page import sentences
from enginecompare.display.table import Table
from enginecompare.report.answer.grid import answer_table
from enginecompare.report.answer.record import Answer, Marked
from enginecompare.report.answer.screen import WIDTH, Screen, wrapped
from enginecompare.stats.decision import Audit
from enginecompare.stats.finding import Finding
from enginecompare.stats.pick import conclusion, pick

_NOTHING_COMPARED = "The protocol declares no comparison."
_BUILT_IN_TASKS = "stage0/"
_MOST_CAVEATS = 5
# With six arms it has 40 lines, less six: the heading of the caveats, two that say where the rest is, and blank ones.
_LINES, _ARMS, _LINES_AN_ARM = 34, 6, 2
# Three lines, less room for an opening and for lines that end short.
_CHARACTERS_A_FACT = 3 * (WIDTH - 12)


def answer_of(records: Records, audit: Audit, headline: Table, card: Card | None, amended: str) -> Screen:
    """Where nothing is compared, it is made of the `headline` figures and of what the card concludes."""
    decisions = records.decisions
    answer = Answer(
        found=conclusion(decisions, records.sizes)
        or " ".join([_NOTHING_COMPARED, *(card.conclusions[:1] if card else ())]),
        amended=amended,
        favoured=pick(decisions, records.sizes).arms,
        marks=[
            Marked(baseline=one.baseline, candidate=one.candidate, measure=one.measure.name, mark=one.outcome)
            for one in decisions
        ],
        measured={
            term: textwrap.shorten(text, _CHARACTERS_A_FACT, placeholder=" ...")
            for term, text in _measured(records).items()
        },
        caveats=[],
        more_caveats=0,
    )
    table = answer_table(records, decisions) if decisions else headline
    screen = Screen(records.protocol.title, bool(records.deviations), answer, table)
    room = _LINES + _LINES_AN_ARM * max(0, len(table.rows) - _ARMS) - len(screen.plain_lines())
    caveats = _caveats(records, audit)
    answer.caveats = _fitted(caveats, room)
    answer.more_caveats = len(caveats) - len(answer.caveats)
    return screen


def _caveats(records: Records, audit: Audit) -> list[str]:
    """Those that bear on a decision, the gravest first, and one for each check. Where nothing is compared, all."""
    decisions, by_check = records.decisions, dict[str, list[Finding]]()
    for finding in audit.caveats:
        if not decisions or any(finding.bears_on(one.measure, one.pair) for one in decisions):
            by_check.setdefault(finding.check, []).append(finding)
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
    return {term: text for term, text in facts.items() if text}


def _model(records: Records) -> str:
    """What the arms' weights were made from, or else what their servers call the model."""
    protocol = records.protocol
    origins = (records.origin_of(protocol.arms[name].model or "") for name in protocol.used_arms)
    if described := dict.fromkeys(origin.description for origin in origins if origin):
        return listing(described, 2)
    return listing(dict.fromkeys(filter(None, map(records.served_models, records.labels))), 3)


def _text(records: Records) -> str:
    protocol = records.protocol
    keys = [key for key in protocol.prompt_sources if key not in (protocol.tokenizer, protocol.llama_cpp)]
    texts = [records.sources[key].description for key in keys if key in records.sources]
    for tasks in (protocol.tasks[name] for name in protocol.used_tasks):
        if tasks.recall:
            texts.append("made-up facts to recall")
        elif not tasks.source:
            texts.append("the model-written prompts of ec" if tasks.file.startswith(_BUILT_IN_TASKS) else tasks.file)
    return "; ".join(dict.fromkeys(texts))
