"""What a run records of a source."""

from pydantic import JsonValue

from enginecompare.base.stored import Stored
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Artifact, Place


class SourceFile(Stored):
    """One file of a source."""

    sha256: str
    bytes: int


class SourceFacts(Stored):
    """What a source turned out to be. The first four are of a GGUF."""

    weights: int | None = None
    bits_per_weight: float | None = None
    tensor_types: dict[str, int] | None = None
    made_with: str | None = None
    commit: str | None = None
    """Of a checkout."""
    reference: str | None = None
    """Of an image."""
    build: str | None = None
    """Of an engine from conda-forge: the platform, and the package's archive for it."""


class SourceRecord(Artifact):
    """A source's pins, and the hash of each of its files."""

    format_name = "source"

    key: str
    about: str
    source: dict[str, JsonValue]
    """As the protocol declares it."""
    identity: str
    """One hash of its whole content."""
    facts: SourceFacts
    files: dict[str, SourceFile]

    @property
    def hashes(self) -> dict[str, str]:
        return {name: file.sha256 for name, file in self.files.items()}

    @property
    def size_bytes(self) -> int:
        return sum(file.bytes for file in self.files.values())


SOURCE = Place(f"{layout.SOURCES}/<key>.json", SourceRecord)
