"""A seeded recall task: facts are planted in a long context, and the one at a chosen depth is asked for."""

import random
import re
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from enginecompare.base.chats import Chat
from enginecompare.prompts.contexts import cut_context
from enginecompare.prompts.documents import Document
from enginecompare.protocol.tasks import Recall

_COLOURS = ("amber", "black", "blue", "brown", "golden", "grey", "orange", "pink", "purple", "red", "white", "violet")
_THINGS = ("chest", "door", "drawer", "gate", "locker", "safe", "suitcase", "vault")
_FACT = "The code of the {} is {}."
_QUESTION = "Read this text, and then answer the question.\n\n{}\n\nWhat is the code of the {}? Give only the code."
_SENTENCE_START = re.compile(r"(?<=[.!?]\s)|(?<=\n)")


class Planted(NamedTuple):
    chat: Chat
    answer: str
    depth: float


def _planted(context: str, facts: list[tuple[float, str]]) -> str:
    """Each fact goes before the sentence that begins nearest to its depth."""
    starts = [0, *(start.end() for start in _SENTENCE_START.finditer(context)), len(context)]
    text = context
    for depth, fact in sorted(facts, reverse=True):
        at = min(starts, key=lambda start: abs(start - depth * len(context)))
        text = f"{text[:at]} {fact}{text[at:]}" if at == len(context) else f"{text[:at]}{fact} {text[at:]}"
    return text


def _task(recall: Recall, depth: float, number: int, context: Document, count: Callable[[Chat], int]) -> Planted:
    generator = random.Random(f"{recall.seed}:{recall.length}:{depth}:{number}")
    things = generator.sample([" ".join(pair) for pair in product(_COLOURS, _THINGS)], recall.facts)
    codes = generator.sample(range(10_000, 100_000), recall.facts)
    depths = [depth, *(generator.random() for _ in things[1:])]
    facts = [(at, _FACT.format(thing, code)) for at, thing, code in zip(depths, things, codes, strict=True)]

    def chat(text: str) -> Chat:
        return Chat.of(_QUESTION.format(_planted(text, facts), things[0]))

    cut = cut_context(context, lambda text: count(chat(text)), recall.length, "A recall prompt")
    return Planted(chat(cut.text), str(codes[0]), depth)


def recall_tasks(recall: Recall, context: Document, count: Callable[[Chat], int]) -> Iterator[Planted]:
    """The depths take turns, so that any first few tasks cover them all."""
    for number, depth in product(range(recall.per_depth), recall.depths):
        yield _task(recall, depth, number, context, count)
