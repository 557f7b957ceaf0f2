"""Writing files so that a crash or a full disk loses nothing, and keeping paths inside their folder."""

import bz2
import errno
import gzip
import io
import lzma
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from enginecompare.base.errors import InputError, MachineError

PARTIAL_SUFFIX = ".partial"
_SPACE_MARGIN = 1.05
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")
_APPLE_DOUBLE = b"\x00\x05\x16\x07"


@contextmanager
def _explaining_a_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise MachineError(
                f"No space is left to write {path} ({error.strerror}). What was finished is intact: "
                "free some space and run the same command again."
            ) from error
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that becomes `path` when the block ends, and is removed if it fails."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with _explaining_a_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)
            yield partial
            partial.replace(path)
    finally:
        if os.path.lexists(partial):
            partial.unlink()


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    with replacing(path) as partial, partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_atomic(path: Path, data: bytes) -> None:
    with atomic_file(path) as file:
        file.write(data)


def write_unsynced(path: Path, data: bytes) -> None:
    """For very many small files that can be made again."""
    with _explaining_a_full_disk(path):
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True)
        path.write_bytes(data)


def append_durably(path: Path, data: bytes) -> None:
    with _explaining_a_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())


def link_or_copy(source: Path, target: Path) -> None:
    with replacing(target) as partial:
        try:
            os.link(source.resolve(), partial)
        except OSError:
            shutil.copyfile(source, partial)


def remove_partial_files(folder: Path) -> None:
    """Remove what a killed process was in the middle of writing."""
    for path in folder.rglob(f".*{PARTIAL_SUFFIX}"):
        path.unlink()


def is_litter(path: Path) -> bool:
    """Whether a file manager left this file behind, when the folder was looked at or copied."""
    if path.is_symlink() or not path.is_file():
        return False
    if path.name.startswith("._"):
        with path.open("rb") as file:
            return file.read(len(_APPLE_DOUBLE)) == _APPLE_DOUBLE
    return path.name in _LITTER


def is_plain_relative(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and not {"\\", "\0"} & set(name)


def inside(folder: Path, name: str) -> Path:
    """`folder/name`, for a name that comes from a file and so may not lead elsewhere."""
    if not isinstance(name, str) or not is_plain_relative(name):
        raise InputError(f"The path {name!r} is absolute or leads out of {folder}.")
    return folder / name


def free_bytes(path: Path) -> int:
    existing = next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())
    return shutil.disk_usage(existing).free


def require_space(folder: Path, needed_bytes: int, advice: str) -> None:
    free = free_bytes(folder)
    if needed_bytes * _SPACE_MARGIN > free:
        raise MachineError(
            f"{format_bytes(needed_bytes)} is needed in {folder}, which has {format_bytes(free)} free. {advice}"
        )


def folder_bytes(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file())


def format_bytes(count: float, digits: int = 3) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.{digits}g} {unit}"
        count /= 1000
    return f"{count:.{digits}g} TB"


def _zstandard(file: io.BytesIO) -> Any:
    import pyarrow

    return pyarrow.input_stream(file, compression="zstd")


_OPENERS: dict[str, Callable[[io.BytesIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstandard,
}


def is_compressed(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in _OPENERS


def plain_suffix(name: str) -> str:
    """The ending that says what a file holds, in lower case."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if is_compressed(name) else path).suffix


def unpacked(name: str, data: bytes, max_bytes: int) -> bytes:
    if not is_compressed(name):
        return data
    try:
        with _OPENERS[PurePosixPath(name).suffix.lower()](io.BytesIO(data)) as file:
            whole = bytearray()
            while len(whole) <= max_bytes and (piece := file.read(2**24)):
                whole += piece
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{name} cannot be unpacked, so it is damaged or wrongly named: {error}.") from error
    if len(whole) > max_bytes:
        raise InputError(f"{name} unpacks to more than {format_bytes(max_bytes)}. Take a part of it.")
    return bytes(whole)
