"""What a GGUF says of itself. The gguf package's own reader takes seconds for a vocabulary, which this one skips."""

import math
import mmap
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import sha256_bytes

_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.ASCII)
ALIGNMENT = 32


class Tensor(NamedTuple):
    name: str
    type_id: int
    weights: int
    size_bytes: int
    """With the few bytes that pad it only if its type is unknown."""
    shape: tuple[int, ...]
    """The length of a row comes first."""
    file: Path
    start: int

    @property
    def type_name(self) -> str:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        return GGMLQuantizationType(self.type_id).name if self.type_id in GGML_QUANT_SIZES else f"type {self.type_id}"


@dataclass(frozen=True)
class GgufHeader:
    """Of a whole checkpoint, however many files it is split into."""

    files: list[Path]
    values: dict[str, int | float | str]
    """The metadata. An array stands for its length."""
    tensors: list[Tensor]
    arrays: dict[str, str]
    """The hash of each array's content."""
    spans: dict[str, slice]
    """Where each value lies in the first file, with its type."""

    def of_the_model(self, key: str) -> int | None:
        """A size that is stored under the architecture's name, such as `context_length`."""
        value = self.values.get(f"{self.values.get('general.architecture')}.{key}")
        return value if isinstance(value, int) else None

    @property
    def weights(self) -> int:
        return sum(tensor.weights for tensor in self.tensors)

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def is_quantised(self) -> bool:
        return any(8 * tensor.size_bytes < 16 * tensor.weights for tensor in self.tensors)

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
    return [path.parent / name for name in _shard_names(path.name)]


def _shard_names(name: str) -> list[str]:
    named = _SHARD.fullmatch(name)
    if not (named and 1 <= int(named[2]) <= int(named[3])):
        return [name]
    return [f"{named[1]}-{number:05d}-of-{named[3]}{named[4]}" for number in range(1, int(named[3]) + 1)]


def with_shards(names: Iterable[str]) -> list[str]:
    """These names of files, and those of the other parts of any split GGUF among them."""
    return list(dict.fromkeys(shard for name in names for shard in _shard_names(name)))


def checkpoints_among(names: Iterable[str]) -> list[str]:
    """The first file of each GGUF. A projector of images goes with a model, and is none."""
    ggufs = {_shard_names(name)[0] for name in names if is_gguf(Path(name))}
    return sorted(name for name in ggufs if "mmproj" not in Path(name).name.lower()) or sorted(ggufs)


def read_gguf(path: Path) -> GgufHeader:
    files = shards_of(path)
    if absent := [file for file in files if not file.is_file()]:
        raise InputError(f"{absent[0]} does not exist" + (f", and {path.name} is only a part." if files[1:] else "."))
    parts = list(map(_read_file, files))
    header = replace(parts[0], files=files, tensors=[tensor for part in parts for tensor in part.tensors])
    for number, (file, values) in enumerate((part.files[0], part.values) for part in parts):
        if (count := values.get("split.count") or 1) != len(files) or values.get("split.no", 0) != number:
            raise InputError(
                f"{file} is not the part that its name says: the checkpoint has {count} in all. llama.cpp finds them by"
                " their names, such as model-00001-of-00003.gguf; give each its own again."
            )
    if header.values.get("split.tensors.count", len(header.tensors)) != len(header.tensors):
        raise InputError(f"The parts of {files[0]} are not of one checkpoint: their tensors do not add up.")
    return header


def special_token_texts(header: GgufHeader) -> dict[str, str]:
    """By the names that a chat template has for them, such as `bos_token`."""
    ids = {f"{role}_token": header.values.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")}
    if "tokenizer.ggml.tokens" not in header.arrays:
        return {}
    cursor = _Cursor(packed_values(header)["tokenizer.ggml.tokens"])
    texts = [cursor.text() for _ in range(cursor.numbers("IIQ")[-1])]
    return {name: texts[id_] for name, id_ in ids.items() if isinstance(id_, int) and 0 <= id_ < len(texts)}


def packed_text(text: str) -> bytes:
    return struct.pack("<Q", len(data := text.encode())) + data


def packed_value(value: float, code: str) -> bytes:
    """A number after its type, which is given by its `code` in struct."""
    return struct.pack(f"<I{code}", next(kind for kind, own in _NUMBERS.items() if own == code), value)


def packed_values(header: GgufHeader) -> dict[str, bytes]:
    """The metadata as it is stored, each value after its type. That of splitting is left out."""
    with header.files[0].open("rb") as file:
        data = file.read(max((span.stop for span in header.spans.values()), default=0))
    return {key: data[span] for key, span in header.spans.items() if not key.startswith("split.")}


class _Cursor:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self._data, self.place = data, 0

    def numbers(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self.place)
        self.place += struct.calcsize(f"<{layout}")
        return values

    def text(self) -> str:
        (size,) = self.numbers("Q")
        self.place += size
        return self._data[self.place - size : self.place].decode()

    def hash_since(self, start: int) -> str:
        return sha256_bytes(self._data[start : self.place])[:12]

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


def _read_file(path: Path) -> GgufHeader:
    status = path.stat()
    return _read_once(path.absolute(), path, status.st_size, status.st_ctime_ns)


@lru_cache(64)  # to pass over a vocabulary takes a while
def _read_once(_place: Path, path: Path, _size: int, _changed: int) -> GgufHeader:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data[:4] != b"GGUF":
                raise InputError(f"{path} is not a GGUF file. If it is tiny, it may be a pointer of Git LFS.")
            return _parse(_Cursor(data), len(data), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is damaged: its header holds text that is not UTF-8.") from None
    except (ValueError, KeyError, OverflowError, struct.error):
        raise InputError(f"{path} is not a whole GGUF file: its header cannot be read.") from None


def _parse(cursor: _Cursor, file_bytes: int, path: Path) -> GgufHeader:
    _, version, tensor_count, value_count = cursor.numbers("IIQQ")
    if version not in (2, 3):
        raise InputError(f"{path} is of GGUF version {version}, or is big-endian. ec reads versions 2 and 3.")
    values, arrays, spans = {}, {}, {}
    for _ in range(value_count):
        key, (kind,), start = cursor.text(), cursor.numbers("I"), cursor.place
        values[key] = cursor.value(kind)
        spans[key] = slice(start - 4, cursor.place)
        if kind == _ARRAY:
            arrays[key] = cursor.hash_since(start)
    listed = []
    for _ in range(tensor_count):
        name, shape = cursor.text(), cursor.numbers(f"{cursor.numbers('I')[0]}Q")
        type_id, offset = cursor.numbers("IQ")
        listed.append((offset, name, type_id, shape))
    if cursor.place > file_bytes:
        raise ValueError("an array runs past the end")
    listed.sort()
    alignment = int(values.get("general.alignment") or ALIGNMENT)
    data_bytes = file_bytes - alignment * math.ceil(cursor.place / alignment)
    ends, tensors = [*(offset for offset, *_ in listed[1:]), data_bytes], []
    for (offset, name, type_id, shape), end in zip(listed, ends, strict=False):
        size = _stored_bytes(type_id, weights := math.prod(shape))
        if offset + (1 if size is None else size) > data_bytes:
            raise InputError(f"{path} is not a whole GGUF file: it ends before its last tensor. Download it again.")
        size = end - offset if size is None else min(size, end - offset)
        tensors.append(Tensor(name, type_id, weights, size, shape, path, file_bytes - data_bytes + offset))
    return GgufHeader([path], values, tensors, arrays, spans)


def _stored_bytes(type_id: int, weights: int) -> int | None:
    """None for a type of a fork, or of a llama.cpp that is newer than the gguf package."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    if type_id not in GGML_QUANT_SIZES:
        return None
    block_weights, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(type_id)]
    return int(weights * block_bytes // block_weights)
