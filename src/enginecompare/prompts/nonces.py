"""Nonces: a first line that no server has seen, and that keeps the prompt's token count."""

import hashlib
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from enginecompare.base.chats import Chat
from enginecompare.base.errors import InputError
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.protocol.tasks import NoncePlace

_GROUPS = 4
_TRIALS = 500
# 32^4 is a million nonces; with fewer, two requests of one run could well share one.
_MIN_ALPHABET = 32


@dataclass(frozen=True)
class Nonces:
    line_format: str
    alphabet: Sequence[str]
    joiner: str = ""

    def nonce(self, salt: str, seed: int | str) -> str:
        digests = (hashlib.sha256(f"{salt}:{seed}:{k}".encode()).digest() for k in range(_GROUPS))
        return self.joiner.join(self.alphabet[int.from_bytes(digest, "big") % len(self.alphabet)] for digest in digests)

    @property
    def reference(self) -> str:
        """The nonce that prompts are counted with."""
        return self.joiner.join([self.alphabet[0]] * _GROUPS)

    def prepend(self, nonce: str, message: str) -> str:
        return f"{self.line_format.replace('{nonce}', nonce)}\n{message}"

    def placed(self, nonce: str, chat: Chat, place: NoncePlace) -> Chat:
        if place == "none":
            return chat
        return chat.around(0 if place == "start" else chat.last_of_user, self.prepend(nonce, ""))

    def keep_count(self, tokenizer: Tokenizer, frame: tuple[str, str], messages: Sequence[str], seed: int) -> bool:
        generator = random.Random(seed)
        for message in messages:
            drawn = [self.joiner.join(generator.choice(self.alphabet) for _ in range(_GROUPS)) for _ in range(_TRIALS)]
            texts = [frame[0] + self.prepend(nonce, message) + frame[1] for nonce in [self.reference, *drawn]]
            if len(set(tokenizer.counts(texts))) > 1:
                return False
        return True


def choose_nonces(tokenizer: Tokenizer, line_format: str, frame: tuple[str, str], seed: int) -> Nonces:
    """Three-digit groups of one token each, or else of the commonest count; set apart if they would merge."""
    groups = [f"{number:03d}" for number in range(1000)]
    counts = tokenizer.counts(groups)
    size = 1 if counts.count(1) >= _MIN_ALPHABET else Counter(counts).most_common(1)[0][0]
    alphabet = [group for group, count in zip(groups, counts, strict=True) if count == size]
    for joiner in ("", "-"):
        nonces = Nonces(line_format, alphabet, joiner)
        if nonces.keep_count(tokenizer, frame, ["Text"], seed):
            return nonces
    raise InputError(
        f"With this tokenizer, the nonce line {line_format!r} changes the token count. Try another nonce_line."
    )
