"""Saving a record an item at a time, at a cost that does not grow with the record.

While a step works, each item is one more line of a journal beside the record, and whoever reads the record reads those
lines too. The journal goes when the record is next written whole.
"""

import json
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from enginecompare.base.files import append_durably, write_atomic
from enginecompare.base.hashing import sha256_file
from enginecompare.base.jsonio import MAX_JSON_BYTES, expecting_layout, json_bytes
from enginecompare.base.stored import Format, Stored
from enginecompare.base.text import read_bytes
from enginecompare.runs.artifacts import Artifact


class Growing(Artifact):
    """An artifact that gains items one at a time."""

    item_kind: ClassVar[type[Stored]]

    @abstractmethod
    def take_in(self, items: Sequence[Any]) -> None:
        """Add items of `item_kind`, in the order in which they were measured."""


class JournalHead(Format):
    """The first line of a journal. Each further line is one item of the record beside it."""

    format_name = "journal"

    follows: str
    """The hash of the record's file. If that has another, it was written later and holds these items already."""


def journal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.journal")


def append_item(path: Path, item: object) -> None:
    if not journal_of(path).exists():
        write_atomic(journal_of(path), json_bytes(JournalHead(follows=sha256_file(path)), indent=None))
    append_durably(journal_of(path), json_bytes(item, indent=None))


def whole_lines(path: Path) -> list[bytes]:
    """Without a last line that a crash or a full disk cut short."""
    return read_bytes(path, MAX_JSON_BYTES).split(b"\n")[:-1] if path.exists() else []


_RecordT = TypeVar("_RecordT", bound=Artifact)


def with_journal(record: _RecordT, path: Path) -> _RecordT:
    """The record that was read from `path`, with the items that have been saved since."""
    if isinstance(record, Growing):
        journal = journal_of(path)
        with expecting_layout(journal, "a journal"):
            lines = list(map(json.loads, whole_lines(journal)))
            if lines and JournalHead.parse(lines[0], journal).follows == sha256_file(path):
                record.take_in([record.item_kind.model_validate(line) for line in lines[1:]])
    return record
