"""Cutting a context so that the whole prompt has an exact number of tokens."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from enginecompare.base.errors import InputError
from enginecompare.prompts.documents import Document
from enginecompare.prompts.records import Text
from enginecompare.prompts.tokenizer import Tokenizer

Total = Callable[[str], int]

_SEARCH_TOKENS = 64
# Tokens this far before a cut are taken as settled, and are not tokenized again for every probe.
_SETTLED_TOKENS = 1024
_FILLER_WORDS = """
    about after again along answer around autumn before behind below between bridge bring broad build carry change city
    clear close cold corner country cross deep distant early earth evening every field final follow forest friend garden
    gather green ground grow harbour heavy hill house island journey kitchen large later letter light little market
    measure middle morning mountain narrow near night number ocean often open order other paper people place plain quiet
    reach record river road round season second shore short silver simple slow small sound spring station steady stone
    story street summer table through together town travel under valley village walk warm watch water weather window
    winter wood work yellow young the a of and to in with from on
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Cut:
    text: str
    tokens: int
    """Of the whole prompt."""
    trimmed: bool


def cut_context(document: Document, total: Total, target: int, what: str) -> Cut:
    """The start of the document that brings `total` to the target, or as near below it as merges allow."""
    empty = total("")
    if empty > target:
        raise InputError(f"{what} has {empty:,} tokens without any context, more than its length of {target:,}.")
    ends = [0, *document.opening(target + _SEARCH_TOKENS + 1).ends.tolist()]
    text = document.text.head(ends[-1])
    if len(ends) - 1 < target - empty:
        raise InputError(f"{what} needs {target - empty:,} tokens of context, and {document.id} has {len(ends) - 1:,}.")
    if target - empty > 2 * _SETTLED_TOKENS:
        cut = _search(text, ends, _counting_the_end(text, ends, total, target - empty), target)
        if total(cut.text) == cut.tokens:
            return cut
    return _search(text, ends, total, target)


def _counting_the_end(text: str, ends: list[int], total: Total, near: int) -> Total:
    """A quick `total`: right for cuts near token `near`, and on the right side of the target for the others."""
    anchor, guess = ends[near - _SETTLED_TOKENS], text[: ends[near]]
    settled = total(guess) - total(guess[anchor:])
    return lambda context: settled + total(context[anchor:])


def _search(text: str, ends: list[int], total: Total, target: int) -> Cut:
    def cut_at(offset: int, trimmed: bool = True) -> Cut:
        context = text[:offset].rstrip() if trimmed else text[:offset]
        return Cut(context, total(context), trimmed)

    low, high = 0, min(len(ends) - 1, target)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if cut_at(ends[middle]).tokens <= target else (low, middle - 1)
    best = cut_at(ends[low])
    if best.tokens == target:
        return best
    first, last = ends[max(0, low - _SEARCH_TOKENS)], ends[min(len(ends) - 1, low + _SEARCH_TOKENS + 1)]
    nearby = (cut_at(offset, trimmed) for offset, trimmed in _offsets_around(ends[low], max(1, first), last))
    return next((cut for cut in nearby if cut.tokens == target), best)


def _offsets_around(centre: int, first: int, last: int) -> Iterator[tuple[int, bool]]:
    for distance in range(max(centre - first, last - centre) + 1):
        for trimmed in (True, False):
            for offset in dict.fromkeys((centre + distance, centre - distance)):
                if first <= offset <= last:
                    yield offset, trimmed


def filler_document(tokenizer: Tokenizer, tokens: int) -> Document:
    """Seeded words for a content that names no context."""
    generator = random.Random(0)
    sentences = (" ".join(generator.choices(_FILLER_WORDS, k=12)).capitalize() + "." for _ in range(tokens // 10 + 20))
    return Document("filler", "filler", Text.of(" ".join(sentences)), {}, tokenizer)
