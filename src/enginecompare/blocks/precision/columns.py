"""Per-row results: named columns, kept at full precision."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.text import read_bytes
from enginecompare.base.windows import Array
from enginecompare.layouts.row_sources import RowSource
from enginecompare.stats.groups import Columns

MAX_COLUMN_FILE_BYTES = 2_000_000_000


@dataclass(frozen=True)
class WindowScores:
    """One arm's results for one window; in a pair panel, one pair's."""

    columns: Columns
    sources: list[RowSource]
    """What was read: the teacher or reference and the arm, or the two arms."""


def concatenated(parts: Sequence[Mapping[str, Array]]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def selected(columns: Columns, rows: Array) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def columns_bytes(columns: Columns) -> bytes:
    """An .npz file whose bytes depend on nothing but the columns."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, values in columns.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                np.lib.format.write_array(member, np.ascontiguousarray(values), allow_pickle=False)
    return buffer.getvalue()


def read_columns(path: Path) -> Columns:
    data = read_bytes(path, MAX_COLUMN_FILE_BYTES)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > len(data):
                raise ValueError("its columns are larger than the file")
            return {member.filename.removesuffix(".npy"): _column(archive.read(member)) for member in members}
    except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError, RuntimeError) as error:
        raise InputError(f"{path} is not a file of per-row results: {error}.") from error


def _column(data: bytes) -> Array:
    # Not numpy.load, which would set aside whatever size the header claims.
    stream = io.BytesIO(data)
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    if len(shape) != 1 or dtype.kind not in "biuf":
        raise ValueError("a column is not a list of numbers")
    return np.frombuffer(data, dtype, shape[0], stream.tell())
