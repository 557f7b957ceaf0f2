"""What a GGUF says of itself. The gguf package's own reader takes seconds for a vocabulary, which this one skips."""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from enginecompare.base.errors import InputError

_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.IGNORECASE)
_DEFAULT_ALIGNMENT = 32


class Tensor(NamedTuple):
    name: str
    type_id: int
    weights: int
    size_bytes: int
    """With the few bytes that pad it."""


@dataclass(frozen=True)
class GgufHeader:
    """Of a whole checkpoint, however many files it is split into."""

    files: list[Path]
    values: dict[str, int | float | str]
    """The metadata. An array stands for its length."""
    tensors: list[Tensor]

    def of_the_model(self, key: str) -> int | None:
        """A size that is stored under the architecture's name, such as `context_length`."""
        value = self.values.get(f"{self.values.get('general.architecture')}.{key}")
        return value if isinstance(value, int) else None

    @property
    def weights(self) -> int:
        return sum(tensor.weights for tensor in self.tensors)

    @property
    def vocab(self) -> int:
        return int(self.values.get("tokenizer.ggml.tokens", 0))

    @property
    def chat_template(self) -> str | None:
        template = self.values.get("tokenizer.chat_template")
        return template if isinstance(template, str) and template else None


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def shards_of(path: Path) -> list[Path]:
    """All the files of the checkpoint that this one belongs to, whether or not they are there."""
    if not (named := _SHARD.fullmatch(path.name)):
        return [path]
    return [path.with_name(f"{named[1]}-{n:05d}-of-{named[3]}{path.suffix}") for n in range(1, int(named[3]) + 1)]


def read_gguf(path: Path) -> GgufHeader:
    files = shards_of(path)
    if absent := [file for file in files if not file.is_file()]:
        raise InputError(f"{absent[0]} does not exist" + (f", and {path.name} is only a part." if files[1:] else "."))
    parts = list(map(_read_file, files))
    return GgufHeader(files, parts[0][0], [tensor for _, tensors in parts for tensor in tensors])


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.place = data, 0

    def numbers(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self.place)
        self.place += struct.calcsize(f"<{layout}")
        return values

    def text(self) -> str:
        (size,) = self.numbers("Q")
        self.place += size
        return self._data[self.place - size : self.place].decode(errors="replace")

    def value(self, kind: int) -> int | float | str:
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.numbers(_NUMBERS[kind])[0]
        kind, length = self.numbers("IQ")
        if kind in _NUMBERS:
            self.place += length * struct.calcsize(_NUMBERS[kind])
        elif kind == _STRING:
            size_at, data = struct.Struct("<Q").unpack_from, self._data
            for _ in range(length):
                self.place += 8 + size_at(data, self.place)[0]
        else:
            raise KeyError(kind)
        return length


def _read_file(path: Path) -> tuple[dict[str, int | float | str], list[Tensor]]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data[:4] != b"GGUF":
                raise InputError(f"{path} is not a GGUF file. If it is tiny, it may be a pointer of Git LFS.")
            return _parse(_Cursor(data), len(data), path)
    except (ValueError, KeyError, OverflowError, struct.error):
        raise InputError(f"{path} is not a whole GGUF file: its header cannot be read.") from None


def _parse(cursor: _Cursor, file_bytes: int, path: Path) -> tuple[dict[str, int | float | str], list[Tensor]]:
    _, version, tensor_count, value_count = cursor.numbers("IIQQ")
    if version not in (2, 3):
        raise InputError(f"{path} is of GGUF version {version}, or is big-endian. ec reads versions 2 and 3.")
    values = {cursor.text(): cursor.value(cursor.numbers("I")[0]) for _ in range(value_count)}
    listed = []
    for _ in range(tensor_count):
        name, shape = cursor.text(), cursor.numbers(f"{cursor.numbers('I')[0]}Q")
        type_id, offset = cursor.numbers("IQ")
        listed.append((offset, name, type_id, math.prod(shape)))
    listed.sort()
    alignment = int(values.get("general.alignment") or _DEFAULT_ALIGNMENT)
    data_bytes = file_bytes - alignment * math.ceil(cursor.place / alignment)
    if listed and listed[-1][0] >= data_bytes:
        raise InputError(f"{path} is not a whole GGUF file: it ends before its last tensor. Download it again.")
    ends = [*(offset for offset, *_ in listed[1:]), data_bytes]
    return values, [
        Tensor(name, type_id, weights, end - offset)
        for (offset, name, type_id, weights), end in zip(listed, ends, strict=False)
    ]
