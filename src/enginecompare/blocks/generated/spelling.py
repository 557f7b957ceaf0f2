"""Which tokens a reply was made of.

A model does not always split its text as the tokenizer would, and the wrong split of a right text looks like a large
error. So the server's own word for its tokens is taken wherever there is one.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile

from enginecompare.base.reasoning import THINK_CLOSE, THINK_OPEN
from enginecompare.blocks.generated.records import Evidence
from enginecompare.blocks.generated.saved import Candidate, SavedReply
from enginecompare.prompts.tokenizer import Tokenizer


class Speller:
    """Turns tokens into bytes, and bytes into tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.pieces = tokenizer, tokenizer.pieces()
        # Tokens that stand for single bytes come first in a vocabulary, so an ordinary one with the same bytes wins.
        self._ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        self._longest = max(map(len, self._ids))
        self._controls = {text.encode() for text in (*tokenizer.control_strings, THINK_OPEN, THINK_CLOSE)}

    def spell(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self.pieces[token] for token in tokens)

    def text(self, tokens: Sequence[int]) -> str:
        return self.spell(tokens).decode(errors="replace")

    def token_of(self, candidate: Candidate) -> int | None:
        return self._ids.get(candidate.piece) if candidate.id is None else candidate.id

    def known_tokens(self, reply: SavedReply, count: int | None) -> tuple[Evidence, list[int]] | None:
        """By the best evidence that spells the reply's text, and agrees with the server's `count` of its tokens."""
        for evidence, found in self._evidence(reply, count):
            tokens = [token for token in found if token is not None and 0 <= token < len(self.pieces)]
            # The count may hold a token that ended the reply, and that was never sent.
            if not tokens or len(tokens) < len(found) or count not in (None, len(tokens), len(tokens) + 1):
                continue
            if self.pieces[tokens[-1]] in self._controls:
                tokens.pop()
            if tokens and (reply.has_tool_call or self._bare(self.spell(tokens)) == self._bare(_utf8(reply.text))):
                return evidence, tokens
        return None

    def _evidence(self, reply: SavedReply, count: int | None) -> Iterator[tuple[Evidence, Sequence[int | None]]]:
        yield "ids", reply.token_ids
        if reply.has_tool_call or (reply.reasoning and count is None):  # the tokens around these are not streamed
            return
        yield "ids", [entry.id for entry in reply.logprobs]
        yield "log-probs", [self._ids.get(entry.piece) for entry in reply.logprobs if entry.piece]
        if count is not None and not reply.reasoning:
            yield "chunks", [self._ids.get(_utf8(chunk)) for chunk in reply.chunks]

    def _bare(self, text: bytes) -> bytes:
        """Without what servers leave out of a reply: control tokens, and the white space around them."""
        for control in self._controls:
            text = text.replace(control, b"")
        return b"".join(text.split())

    def split(self, text: str) -> list[int]:
        """As the tokenizer would, and only as far as no character was damaged."""
        text = text.partition("\ufffd")[0]
        tokens: list[int] = self.tokenizer.encode(text).ids.tolist()
        return tokens if self.spell(tokens) in (_utf8(text), b" " + _utf8(text)) else self._longest_first(_utf8(text))

    def _longest_first(self, text: bytes) -> list[int]:
        tokens = []
        while text:
            heads = (text[:size] for size in range(min(len(text), self._longest), 0, -1))
            if (head := next((head for head in heads if head in self._ids), None)) is None:
                break
            tokens.append(self._ids[head])
            text = text[len(head) :]
        return tokens

    def with_token(self, tokens: Sequence[int], place: int, token: int) -> list[int] | None:
        """Another split of the same text that has this token in this place, if it fits there."""
        piece, rest = self.pieces[token], self.spell(tokens[place:])
        if place == 0:  # some tokenizers put a space before any text, and some servers take it away
            rest = b" " + rest.removeprefix(b" ") if piece.startswith(b" ") else rest.removeprefix(b" ")
        if not piece or not rest.startswith(piece):
            return None
        rest = rest.removeprefix(piece)
        sizes = accumulate(len(self.pieces[later]) for later in reversed(tokens[place + 1 :]))
        ending = tokens[len(tokens) - sum(size <= len(rest) for size in sizes) :]
        between = rest[: len(rest) - len(self.spell(ending))]
        filling = self._longest_first(between)
        return [*tokens[:place], token, *filling, *ending] if self.spell(filling) == between else None


def shared_tokens(tokenizer: Tokenizer, first: str, second: str) -> int:
    """How many tokens two texts begin with alike."""
    pairs = zip(tokenizer.encode(first).ids, tokenizer.encode(second).ids, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")
