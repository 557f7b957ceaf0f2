"""A GGUF put together from the keys and tensors of others.

It is split into parts by kind and depth, and a trial rewrites only those that differ from the last trial's. Keys are
copied as bytes, since the gguf package takes seconds to read and write a vocabulary.
"""

import shutil
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from enginecompare.base.files import replacing, require_space
from enginecompare.search.records import kind_and_layer
from enginecompare.sources.gguf_header import ALIGNMENT, Tensor, packed_text, packed_value

_PIECE_BYTES = 1 << 24
_DEPTHS = 3


def by_kind(tensors: Iterable[str]) -> list[str]:
    def place(name: str) -> tuple[str, int]:
        kind, layer = kind_and_layer(name)
        return kind, layer or 0

    return sorted(tensors, key=place)


def in_groups(tensors: Iterable[str], depths: int = _DEPTHS) -> list[list[str]]:
    """Each kind, in so many equal stretches of the layers."""
    places = {name: kind_and_layer(name) for name in by_kind(tensors)}
    layers = 1 + max((layer or 0 for _, layer in places.values()), default=0)
    groups: dict[tuple[str, int | None], list[str]] = {}
    for name, (kind, layer) in places.items():
        groups.setdefault((kind, None if layer is None else layer * depths // layers), []).append(name)
    return list(groups.values())


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def write_gguf(path: Path, values: Mapping[str, bytes], tensors: Sequence[Tensor]) -> None:
    """`values` are packed, each after its type."""
    values = {key: value for key, value in values.items() if key != "general.alignment"}
    head, offset = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(values))], 0
    head += [packed_text(key) + value for key, value in values.items()]
    for one in tensors:
        sizes = struct.pack(f"<I{len(one.shape)}QIQ", len(one.shape), *one.shape, one.type_id, offset)
        head.append(packed_text(one.name) + sizes)
        offset += padded(one.size_bytes)
    with replacing(path) as partial, partial.open("wb") as target:
        target.writelines(head)
        target.write(bytes(-target.tell() % ALIGNMENT))
        for one in tensors:
            with one.file.open("rb") as source:
                source.seek(one.start)
                for left in range(one.size_bytes, 0, -_PIECE_BYTES):
                    target.write(source.read(min(left, _PIECE_BYTES)))
            target.write(bytes(-one.size_bytes % ALIGNMENT))


class Splice:
    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        """`names` are of every tensor that it may ever hold."""
        self._folder, self._groups = folder, [[], *in_groups(names)]
        self._written: dict[int, object] = {}

    def assemble(self, values: Mapping[str, bytes], tensors: Mapping[str, Tensor]) -> Path:
        """Gives the first part, which has the keys. The last trial's file is gone."""
        count = len(self._groups)
        paths = [self._folder / f"trial-{number:05d}-of-{count:05d}.gguf" for number in range(1, count + 1)]
        whole = {**values, "split.tensors.count": packed_value(len(tensors), "i")}
        for number, names in enumerate(self._groups):
            split = {"split.no": packed_value(number, "H"), "split.count": packed_value(count, "H")}
            content = (split if number else whole | split), [tensors[name] for name in names if name in tensors]
            if self._written.get(number) != content:
                write_gguf(paths[number], *content)
                self._written[number] = content
        return paths[0]


@contextmanager
def scratch(folder: Path, needed_bytes: int) -> Iterator[Path]:
    """A folder for files that only trials need."""
    shutil.rmtree(folder, ignore_errors=True)  # of a search that was killed
    require_space(folder, needed_bytes, "Free some, or point EC_DATA_DIR at another disk.")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
