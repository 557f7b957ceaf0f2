"""Tokenizers, templates and end tokens are judged by what they do: two that are written otherwise may be alike."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from enginecompare.base.chats import Chat
from enginecompare.base.errors import InputError
from enginecompare.base.repeats import shared_length
from enginecompare.changes.change import Change
from enginecompare.prompts.probes import AWKWARD_CHATS, AWKWARD_TEXTS
from enginecompare.prompts.tokenizer import Tokenizer

# Converters name control tokens, padding and runs of white space each in their own way.
_NOT_ORDINARY = re.compile(rb"\s*|\s*[<\[].+[>\]]|(\xe2\x96\x81)+", re.DOTALL)
_WORD = re.compile(rb" ?[A-Za-z]+")
_SHOWN_TOKENS, _SHOWN_CHARACTERS = 3, 20


class Behaviour:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.pieces = tokenizer, tokenizer.pieces()

    def spelt(self, tokens: Sequence[int]) -> str:
        texts = (self.pieces[token].decode(errors="replace") for token in tokens[:_SHOWN_TOKENS])
        return " ".join(map(repr, texts)) or "none"

    @cached_property
    def words(self) -> str:
        """All that its table holds, which takes every merge of them."""
        return " ".join(piece.decode().strip() for piece in self.pieces if _WORD.fullmatch(piece))

    def rendered(self, chat: Chat, thinking: bool | None) -> str | None:
        """Less the token that opens every text, which either the template or the engine puts there."""
        opening = self.tokenizer.opening_text
        with suppress(InputError):
            return self.tokenizer.render(chat, thinking).removeprefix(opening) if self.tokenizer.has_template else None
        return None


def behaviour_changes(first: Behaviour, second: Behaviour) -> list[Change]:
    """The first that is found on each path."""
    found = (next(check(first, second), None) for check in (_tokenising, _rendering, _stopping))
    return list(filter(None, found))


def _chats() -> Iterator[tuple[str, Chat, bool | None]]:
    for case, content in AWKWARD_CHATS.items():
        yield case, Chat.model_validate(content), None
    yield "thinking off", Chat.of("Hello."), False


def _tokenising(first: Behaviour, second: Behaviour) -> Iterator[Change]:
    for token, (ours, theirs) in enumerate(zip(first.pieces, second.pieces, strict=False)):
        if ours != theirs and not (_NOT_ORDINARY.fullmatch(ours) and _NOT_ORDINARY.fullmatch(theirs)):
            name = f"token {token} of the table"
            yield Change(kind="tokenising", name=name, first=first.spelt([token]), second=second.spelt([token]))
    for name, end in (("the token that opens a text", "opening"), ("the token that closes a text", "closing")):
        before, after = (getattr(one.tokenizer, end) for one in (first, second))
        if before != after:
            yield Change(kind="tokenising", name=name, first=first.spelt(before), second=second.spelt(after))
    chats = "".join(first.rendered(chat, thinking) or "" for _, chat, thinking in _chats())
    for kind, text in (AWKWARD_TEXTS | {"words": first.words, "a chat": chats}).items():
        before, after = (one.tokenizer.ids(text).tolist() for one in (first, second))
        if before != after:
            at, name = shared_length(before, after), f"the tokens of {kind}"
            yield Change(kind="tokenising", name=name, first=first.spelt(before[at:]), second=second.spelt(after[at:]))


def _rendering(first: Behaviour, second: Behaviour) -> Iterator[Change]:
    for case, chat, thinking in _chats():
        texts = [one.rendered(chat, thinking) for one in (first, second)]
        if texts[0] != texts[1]:
            at = shared_length(texts[0] or "", texts[1] or "")
            before, after = ("nothing" if one is None else repr(one[at : at + _SHOWN_CHARACTERS]) for one in texts)
            name = f"the chat template, with {case}, at character {at + 1}"
            yield Change(kind="rendering", name=name, first=before, second=after)


def _stopping(first: Behaviour, second: Behaviour) -> Iterator[Change]:
    """llama.cpp also ends at some control tokens by their text, so those that a checkpoint names are what counts."""
    ends = [one.tokenizer.ends for one in (first, second)]
    for own, other, side in zip(ends, reversed(ends), (first, second), strict=True):
        named = {*own[:1], *side.tokenizer.reply_ends[:1]} & set(own)
        named |= {token for token in own if not _NOT_ORDINARY.fullmatch(side.pieces[token])}
        if named - set(other):
            before, after = (sorted(one, key=lambda token: token not in named - set(other))[:1] for one in ends)
            yield Change(kind="stopping", name="the end token", first=first.spelt(before), second=second.spelt(after))
