"""What `ec show` puts before its reader. It is text of users and models, so none of it may enter a run."""

import codecs
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["flipped", "looped", "failed", "wrong", "tokens"]
HEADINGS: dict[Kind, str] = {
    "flipped": "Answers that flipped",
    "looped": "Replies that looped",
    "failed": "Requests that failed",
    "wrong": "Answers that no arm got right",
    "tokens": "The worst tokens",
}


@dataclass(frozen=True)
class Choice:
    """What the reader has asked to see."""

    kinds: Collection[Kind]
    arms: Collection[str]
    limit: int
    """Of each kind; for tokens, of each arm."""


@dataclass(frozen=True)
class ShownReply:
    arm: str
    outcome: str
    text: str
    is_good: bool


@dataclass(frozen=True)
class Case:
    """One prompt, with the arms' replies side by side."""

    kind: Kind
    title: str
    prompt: str
    wanted: str
    replies: list[ShownReply]


@dataclass(frozen=True)
class Token:
    text: str
    value: float | None = None
    """In nats. It is absent where the token was not scored."""
    teachers: str = ""
    arms: str = ""
    """This and the one before are the tokens that the teacher and the arm would have put here."""


@dataclass(frozen=True)
class Passage:
    """A stretch of text, with a figure for each of its tokens."""

    arm: str
    teacher: str
    measure: Literal["KL", "regret"]
    place: str
    tokens: list[Token]

    @property
    def worst(self) -> int:
        return max(range(len(self.tokens)), key=lambda index: self.tokens[index].value or 0)


@dataclass
class Exhibits:
    cases: list[Case] = field(default_factory=list)
    totals: dict[Kind, int] = field(default_factory=dict)
    """How many cases there are of each kind, shown or not."""
    passages: list[Passage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What could not be shown, and why."""

    def add(self, other: "Exhibits") -> None:
        self.cases += other.cases
        self.passages += other.passages
        self.notes += other.notes
        self.totals |= {kind: self.totals.get(kind, 0) + count for kind, count in other.totals.items()}


def token_texts(pieces: Iterable[bytes]) -> list[str]:
    """A character that is split over tokens goes with the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    return [decoder.decode(piece) for piece in pieces]
