"""What a run records of a source."""

from pydantic import JsonValue

from enginecompare.base.stored import Stored
from enginecompare.base.text import counted
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Artifact, RecordPath

_HASH_DIGITS = 12


class SourceFile(Stored):
    """One file of a source."""

    sha256: str
    bytes: int


class SourceFacts(Stored):
    """What a source turned out to be. The first five are of a checkpoint."""

    weights: int | None = None
    """The checkpoint has this many weights. Safetensors that pack their weights into integers lack this and the next
    field."""
    bits_per_weight: float | None = None
    tensor_types: dict[str, int] | None = None
    checkpoint_bytes: int | None = None
    """The files that hold the weights are this large."""
    made_with: str | None = None
    commit: str | None = None
    """A checkout is at this commit."""
    reference: str | None = None
    """An image has this reference."""
    build: str | None = None
    """For an engine from conda-forge, this names the platform and the package's archive."""
    lock: list[str] | None = None
    """The archives of a build that the protocol has no lock of for this platform."""


class SourceRecord(Artifact):
    """A source's pins, and the hash of each of its files."""

    format_name = "source"

    key: str
    about: str
    source: dict[str, JsonValue]
    """This is the source as the protocol declares it."""
    identity: str
    """One hash of its whole content."""
    facts: SourceFacts
    files: dict[str, SourceFile]

    @property
    def hashes(self) -> dict[str, str]:
        return {name: file.sha256 for name, file in self.files.items()}

    @property
    def description(self) -> str:
        """What a stranger would know it by."""
        if repo := self.source.get("repo"):
            return f"{repo} at {self.source.get('revision')!s:.{_HASH_DIGITS}}"
        if len(self.files) != 1:
            files, archive = counted(len(self.files), "file"), self.source.get("archive")
            return f"{files} of {archive}" if archive else f"{files} (hash {self.identity:.{_HASH_DIGITS}})"
        [(name, file)] = self.files.items()
        return f"{name} (sha256 {file.sha256:.{_HASH_DIGITS}})"

    @property
    def size_bytes(self) -> int:
        return sum(file.bytes for file in self.files.values())


SOURCE = RecordPath(f"{layout.SOURCES}/<key>.json", SourceRecord)
