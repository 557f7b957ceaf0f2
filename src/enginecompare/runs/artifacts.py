"""The JSON files of a run, each of which says where it came from, and the journals by which they grow.

While a step works, each item is one more line of a journal beside the record, and whoever reads the record reads those
lines too. The journal goes when the record is next written whole.
"""

import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import Field

from enginecompare.base.earlier import upgraded
from enginecompare.base.files import append_durably, is_litter, write_atomic
from enginecompare.base.hashing import sha256_file
from enginecompare.base.jsonio import MAX_JSON_BYTES, expecting_layout, json_bytes
from enginecompare.base.stored import Format, Stored
from enginecompare.base.text import read_bytes
from enginecompare.base.version import ANALYSIS_VERSION, __version__

Inputs = Mapping[str, str]
"""The hash of each input: by its path in the run, or by a path that starts with a placeholder."""


class Input(Stored):
    """A file that an artifact was made from."""

    path: str
    sha256: str


class Deviation(Stored):
    """A frozen value that a flag overrode."""

    key: str
    frozen: object
    used: object


class Provenance(Stored):
    """Where an artifact came from."""

    ec_version: str = ""
    analysis_version: int = ANALYSIS_VERSION
    protocol_sha256: str | None = None
    inputs: list[Input] = []
    deviations: list[Deviation] = []

    @classmethod
    def of(cls, protocol_sha256: str | None, inputs: Inputs, deviations: Sequence[Deviation] = ()) -> "Provenance":
        return cls(
            ec_version=__version__,
            analysis_version=ANALYSIS_VERSION,
            protocol_sha256=protocol_sha256,
            inputs=[Input(path=path, sha256=value) for path, value in inputs.items()],
            deviations=list(deviations),
        )

    @property
    def hashes(self) -> dict[str, str]:
        return {entry.path: entry.sha256 for entry in self.inputs}


class Artifact(Format):
    written_last: ClassVar[tuple[str, ...]] = ("provenance",)

    provenance: Provenance = Field(default_factory=Provenance)

    @property
    def is_ours(self) -> bool:
        """The study's files have the same layouts, but no provenance."""
        return "provenance" in self.model_fields_set


ArtifactT = TypeVar("ArtifactT", bound=Artifact, covariant=True)


@dataclass(frozen=True)
class RecordPath(Generic[ArtifactT]):
    """Where in a run the artifacts of one format lie."""

    template: str
    """A path, with what varies in angle brackets."""
    kind: type[ArtifactT]

    def path(self, *names: object) -> str:
        """`names` fill in what varies, in order. What stands twice is given once."""
        path = self.template
        for variable, name in zip(dict.fromkeys(re.findall(r"<\w+>", self.template)), names, strict=False):
            path = path.replace(variable, str(name))
        return path

    def paths_in(self, folder: Path, *leading: str) -> list[str]:
        """The files that are there. `leading` fixes the first names."""
        pattern = re.sub(r"<\w+>", "*", self.path(*leading))
        return sorted(path.relative_to(folder).as_posix() for path in folder.glob(pattern) if not is_litter(path))


def same_but_for_versions(old: bytes, new: bytes) -> bool:
    """Whether two artifacts differ only in the ec and the amendment under which they were written."""

    def substance(data: bytes) -> Iterable[object]:
        document = upgraded(json.loads(data))
        origin = document.pop("provenance")
        return document, origin["inputs"], origin["deviations"]

    return substance(old) == substance(new)


class Appendable(Artifact):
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


_RecordT = TypeVar("_RecordT", bound=Artifact)


def with_journal(record: _RecordT, path: Path) -> _RecordT:
    """The record that was read from `path`, with the items that have been saved since."""
    if isinstance(record, Appendable) and (journal := journal_of(path)).exists():
        with expecting_layout(journal, "a journal"):
            # Without a last line that a crash or a full disk cut short.
            lines = list(map(json.loads, read_bytes(journal, MAX_JSON_BYTES).split(b"\n")[:-1]))
            if lines and JournalHead.parse(lines[0], journal).follows == sha256_file(path):
                record.take_in([record.item_kind.model_validate(line) for line in lines[1:]])
    return record
