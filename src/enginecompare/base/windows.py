"""A window of token ids, and the rows of it that are scored."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.stored import Stored

Array = NDArray[Any]


def tokens_sha256(tokens: Array) -> str:
    return sha256_bytes(np.asarray(tokens).astype("<u4").tobytes())


@dataclass(frozen=True, eq=False)
class Window:
    """Row r is the distribution after `tokens[0..r]`, and predicts `tokens[r + 1]`."""

    id: str
    tokens: Array
    rows: Array
    labels: dict[str, str | int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.id or not all(char.isalnum() or char in "._+-" for char in self.id) or self.id[0] == ".":
            raise InputError(f"The window id {self.id!r} may hold only letters, digits and . _ + -")
        if len(self.rows) == 0:
            raise InputError(f"Window {self.id} has no row to score.")
        if self.tokens.ndim != 1 or self.tokens.dtype.kind not in "iu" or (self.tokens < 0).any():
            raise InputError(f"The tokens of window {self.id} must be a list of non-negative integers.")
        if self.rows.dtype.kind not in "iu" or (np.diff(self.rows) <= 0).any():
            raise InputError(f"The rows of window {self.id} must be strictly increasing integers.")
        if self.rows[0] < 0 or self.rows[-1] > len(self.tokens) - 2:
            raise InputError(
                f"Window {self.id} has {len(self.tokens)} tokens, so its rows lie in 0..{len(self.tokens) - 2}."
            )

    @cached_property
    def sha256(self) -> str:
        return tokens_sha256(self.tokens)

    @property
    def next_tokens(self) -> Array:
        return np.asarray(self.tokens[self.rows + 1])

    def require_vocabulary(self, vocab: int) -> None:
        if self.tokens.max() >= vocab:
            raise InputError(f"Window {self.id} holds token id {self.tokens.max()}, outside a vocabulary of {vocab}.")

    def describe(self) -> dict[str, str | int]:
        """The window without its tokens, which are somebody's text and stay out of published files."""
        return {
            "window_id": self.id,
            **self.labels,
            "n_tokens": len(self.tokens),
            "tokens_sha256": self.sha256,
            "first_row": int(self.rows[0]),
            "last_row": int(self.rows[-1]),
            "n_rows": len(self.rows),
        }


def last_rows(n_tokens: int, count: int | None = None) -> Array:
    """The last `count` rows of a window, or all of them."""
    return np.arange(0 if count is None else max(0, n_tokens - 1 - count), n_tokens - 1)


class Draw(Stored):
    """Windows that are a random sample of all those of a text."""

    documents: int
    characters: int
    is_whole: bool
    """Whether the text has no other windows."""
