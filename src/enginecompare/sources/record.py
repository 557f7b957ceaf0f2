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
    """What a source turned out to be. The first five are of a checkpoint."""

    weights: int | None = None
    """Not of safetensors that pack their weights into integers; nor is the next."""
    bits_per_weight: float | None = None
    tensor_types: dict[str, int] | None = None
    checkpoint_bytes: int | None = None
    """Of the files that hold its weights."""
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

    @property
    def checkpoint_bytes(self) -> int | None:
        """Earlier releases described only a GGUF, which was the source's one file."""
        return self.facts.checkpoint_bytes or (self.size_bytes if self.facts.weights else None)


SOURCE = Place(f"{layout.SOURCES}/<key>.json", SourceRecord)
