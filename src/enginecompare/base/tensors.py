"""Safetensors files, read and written in pieces: one file can be larger than the memory allowed."""

import json
import math
import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import expecting_layout, parse_json
from enginecompare.base.windows import Array

MAX_HEADER_BYTES = 100 * 2**20

# Adapters need no package beyond numpy, so bfloat16 and float8 travel as unsigned integers of the same width.
STORAGE = {
    name: np.dtype(code)
    for name, code in {
        "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E4M3": "u1", "F8_E5M2": "u1", "F8_E8M0": "u1",
        "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
        "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1", "BOOL": "?",
    }.items()
}  # fmt: skip
FLOAT_TYPES = ("F32", "F16", "BF16", "F64")


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    offset: int
    """From the start of the file."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * STORAGE[self.dtype].itemsize


@dataclass(frozen=True)
class Header:
    path: Path
    tensors: dict[str, Tensor]
    metadata: dict[str, str]

    def load(self, name: str, rows: slice | None = None) -> Array:
        """A tensor, or some of its rows, in its storage type."""
        tensor = self.tensors[name]
        shape = (rows.stop - rows.start, *tensor.shape[1:]) if rows else tensor.shape
        skipped = rows.start * tensor.nbytes // tensor.shape[0] if rows else 0
        return np.fromfile(self.path, STORAGE[tensor.dtype], math.prod(shape), offset=tensor.offset + skipped).reshape(
            shape
        )


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            length = int.from_bytes(file.read(8), "little")
            if size < 8 or length > min(MAX_HEADER_BYTES, size - 8):
                raise InputError(f"{path} is not a safetensors file, or is cut short inside its header.")
            text = file.read(length).decode()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not a safetensors file: its header is not UTF-8 text.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    entries = parse_json(text, f"The header of {path}")
    with expecting_layout(path, "a safetensors file"):
        metadata = dict(entries.pop("__metadata__", None) or {})
        tensors = {name: _tensor(path, name, entry, 8 + length) for name, entry in entries.items()}
    end = 8 + length
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset != end:
            raise InputError(f"{path}: tensor {name} overlaps another or follows a gap.")
        end += tensor.nbytes
    if end != size:
        subject = f"{path} is truncated: it" if size < end else path
        raise InputError(f"{subject} has {size:,} bytes where its header describes {end:,}.")
    return Header(path, tensors, metadata)


def _tensor(path: Path, name: str, entry: Mapping[str, list[int]], data_start: int) -> Tensor:
    dtype, shape, (start, stop) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
    if dtype not in STORAGE:
        raise InputError(f"{path}: tensor {name} has the unknown dtype {dtype}.")
    tensor = Tensor(dtype, shape, data_start + start)
    if any(not isinstance(size, int) or size < 0 for size in shape) or stop - start != tensor.nbytes:
        raise InputError(f"{path}: tensor {name} is labelled {dtype} {list(shape)} but takes {stop - start:,} bytes.")
    return tensor


def header_bytes(tensors: Mapping[str, tuple[str, tuple[int, ...]]], metadata: Mapping[str, str]) -> bytes:
    """The start of a file whose tensors, each a dtype and a shape, follow in the order given."""
    entries: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        stop = offset + Tensor(dtype, shape, 0).nbytes
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, stop]}
        offset = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def float_type(values: Array) -> str:
    """The safetensors name of an array's type, where uint16 stands for bfloat16."""
    for name in FLOAT_TYPES:
        if values.dtype == STORAGE[name]:
            return name
    raise InputError(f"Rows must be floating-point numbers, not {values.dtype}.")


def widen(stored: Array) -> Array:
    """Values of any of the float types as float32, or as float64 if they are that."""
    if stored.dtype in (np.float32, np.float64):
        return stored
    out = np.empty(stored.shape, np.float32)
    widen_into(out, stored)
    return out


def widen_into(out: Array, stored: Array) -> None:
    """Copy values of any of the float types into a float32 or float64 array, exactly."""
    if stored.dtype == STORAGE["BF16"]:
        from ml_dtypes import bfloat16  # takes a second to load

        stored = stored.view(bfloat16)
    np.copyto(out, stored)
