"""Files that are compressed, as the ending of their name says."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from enginecompare.base.errors import InputError
from enginecompare.base.files import format_bytes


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
