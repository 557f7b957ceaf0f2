"""A teacher's sketches where they are kept: in a folder of the cache, or in one ZIP file that is given away."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import Field

from enginecompare.base.errors import InputError
from enginecompare.base.files import atomic_file, link_or_copy, write_atomic
from enginecompare.base.hashing import fingerprint, sha256_bytes
from enginecompare.base.jsonio import Json, expecting_layout, json_bytes, parse_json
from enginecompare.base.stored import Format, Stored
from enginecompare.base.text import decode_text, read_bytes
from enginecompare.base.windows import Array, Draw, Window, tokens_sha256
from enginecompare.protocol.fields import Name, Sha256
from enginecompare.sources.record import SourceFacts

INDEX = "sketch.json"
_MAX_WINDOW_BYTES = 2_000_000_000


class ShelvedWindow(Stored):
    """One window of a sketch."""

    sha256: Sha256
    """The hash of its file."""
    window_id: str = ""
    doc_id: str = ""
    domain: str = ""


class SketchIndex(Format):
    """What a teacher's sketches are of. Each window is a file beside this one, which is named after its key."""

    format_name = "sketch"

    vocab: int = Field(ge=1)
    engine: Json
    """What the teacher's adapter said of its version, build and settings."""
    identity: Json
    windows: dict[Sha256, ShelvedWindow]
    """By a hash of their tokens and rows, in the order of the panel."""
    teacher: Name = "sketched"
    model: str = ""
    checkpoint: SourceFacts = Field(default_factory=SourceFacts)
    tokenizer: str = ""
    """A hash of the bytes that the windows' tokens stand for."""
    text: str = ""
    draw: Draw | None = None
    longest: int = 0
    """The tokens of its longest window."""


def window_key(window: Window) -> str:
    return fingerprint(window.sha256, tokens_sha256(window.rows))


def spelling_sha256(pieces: Sequence[bytes], windows: Sequence[Window]) -> str:
    """It is the same for a model's tokenizer.json and its GGUF, whatever padding they have."""
    tokens = np.unique(np.concatenate([window.tokens for window in windows])).tolist()
    return fingerprint([pieces[token].hex() if token < len(pieces) else None for token in tokens])


def is_sketch_file(path: Path) -> bool:
    if not (path.is_file() and path.suffix.lower() != ".gguf" and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return INDEX in archive.namelist()


@dataclass(frozen=True)
class Shelf:
    path: Path
    index: SketchIndex
    archive: zipfile.ZipFile | None = None

    @classmethod
    def of_file(cls, path: Path) -> "Shelf":
        if not is_sketch_file(path):
            raise InputError(f"{path} is not a sketch, or is cut short. `ec make-reference` writes one.")
        archive = zipfile.ZipFile(path)
        # Nothing in it is compressed, so nothing can unpack to more than the file.
        if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
            raise InputError(f"{path} is not a sketch as ec writes it: its parts are larger than the file.")
        with expecting_layout(path, "a sketch"):
            index = SketchIndex.parse(parse_json(decode_text(_member(archive, INDEX), path), path), path)
        return cls(path, index, archive)

    def data(self, key: str) -> bytes:
        name = f"{key}.safetensors"
        data = _member(self.archive, name) if self.archive else read_bytes(self.path / name, _MAX_WINDOW_BYTES)
        if sha256_bytes(data) != self.index.windows[key].sha256:
            raise InputError(f"{self.path} is damaged: {name} does not have the hash that its index gives.")
        return data

    def windows(self) -> list[Window]:
        windows = []
        for number, (key, one) in enumerate(self.index.windows.items()):
            tensors = tensors_in(self.data(key), self.path)
            labels: dict[str, str | int] = {"doc_id": one.doc_id[:100], "domain": one.domain[:40]}
            with expecting_layout(self.path, "a sketch"):
                tokens, rows = (tensors[name].astype(np.int64) for name in ("tokens", "rows"))
                windows.append(Window(one.window_id[:100] or f"w{number:04d}", tokens, rows, labels))
            if window_key(windows[-1]) != key:
                raise InputError(f"{self.path} is damaged: window {number} has other tokens than its index says.")
        if len({window.id for window in windows}) < max(1, len(windows)):
            raise InputError(f"{self.path} holds no window, or one twice.")
        return windows

    def copy(self, key: str, target: Path) -> None:
        data = self.data(key)
        write_atomic(target, data) if self.archive else link_or_copy(self.path / f"{key}.safetensors", target)


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    try:
        return archive.read(name)
    except (KeyError, zipfile.BadZipFile, EOFError, NotImplementedError, RuntimeError) as error:
        raise InputError(f"{archive.filename} is damaged: {error}.") from error


def tensors_in(data: bytes, where: object) -> dict[str, Array]:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    try:
        return dict(load(data))
    except (SafetensorError, KeyError) as error:
        raise InputError(f"{where} holds no sketch: {error}.") from error


def write_sketch_file(path: Path, index: SketchIndex, files: Mapping[str, Path]) -> None:
    """`files` are by key."""
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(INDEX), json_bytes(index))
        for key in index.windows:
            archive.writestr(zipfile.ZipInfo(f"{key}.safetensors"), files[key].read_bytes())
