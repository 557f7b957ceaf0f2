"""A part of a protocol: a panel or a block, which some arms are measured in and which measures are named after."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import Field

from enginecompare.base.text import unknown_name
from enginecompare.protocol.fields import Name, Record, Scalar
from enginecompare.protocol.toml_file import Key, Problem


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a part uses of the rest of its protocol."""

    documents: Sequence[str] = ()
    tasks: Sequence[str] = ()
    frames_tasks: bool = False
    """Whether its tasks follow a context, in the protocol's frame."""
    prompt_sources: Sequence[str] = ()
    other_sources: Sequence[str] = ()


class Load(NamedTuple):
    """What a part asks of an arm's engine."""

    tokens: int = 0
    """The longest sequence."""
    streams: int = 1
    full_rows: bool = False
    reply_tokens: int = 0
    """The longest reply to a prompt of its own length."""


@dataclass(frozen=True, kw_only=True)
class Names:
    """What a protocol defines, and so what a part may refer to."""

    arms: Collection[str]
    sources: Collection[str]
    images: Collection[str]
    documents: Collection[str]
    chats: Collection[str]
    """The documents that are conversations."""
    tasks: Collection[str]
    has_tokenizer: bool


def unknown_names(key: Key, what: str, used: Iterable[object], valid: Collection[object]) -> Iterator[Problem]:
    for name, times in Counter(iter(used)).items():
        if name is not None and name not in valid:
            yield key, unknown_name(what, str(name), map(str, valid))
        elif times > 1:
            yield key, f"The {what} {name!r} is listed twice."


class Part(Record):
    arms: tuple[Name, ...] = Field(min_length=1)
    """These arms are measured, in this order."""

    @property
    def measured_arms(self) -> list[str]:
        return list(self.arms)

    @property
    def needs(self) -> Needs:
        return Needs()

    def labels(self, arm: str) -> list[str]:
        """The names under which an arm's measurements are stored."""
        return [arm]

    def load(self, arm: str) -> Load:
        return Load()

    def can_do_with(self, arms: Sequence[str]) -> bool:
        """Whether anything is measured if only these of its arms are able."""
        return bool(arms)

    def title(self, name: str) -> str:
        return f"Block {name.upper()}"

    def own_measures(self, name: str) -> list[str]:
        """Those in which each of its arms is held against itself. They need no declared comparison."""
        return []

    def problems(self, name: str, names: Names) -> Iterator[Problem]:
        """What it refers to that is not there."""
        raise NotImplementedError


class AddedBlock(Part):
    """A block that another package adds."""

    settings: dict[str, Scalar] = {}
    """These are the block's own settings."""

    def problems(self, name: str, names: Names) -> Iterator[Problem]:
        yield from unknown_names(("blocks", name, "arms"), "arm", self.arms, names.arms)
