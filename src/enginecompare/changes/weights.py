"""Whether two checkpoints hold the same weights, but for their types."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from enginecompare.base.tensors import FLOAT_TYPES, STORAGE, read_header, widen
from enginecompare.base.text import counted, listing
from enginecompare.base.windows import Array
from enginecompare.changes.change import Change
from enginecompare.sources.gguf_header import GgufHeader

_SAMPLED_ROWS, _SAMPLED_WEIGHTS, _PART_BYTES = 4, 1024, 1 << 24
# A checkpoint may leave its output layer out, if that is its table of embeddings.
_TIED = {"output.weight": "token_embd.weight", "lm_head.weight": "model.embed_tokens.weight"}


class StoredTensor(NamedTuple):
    type_name: str
    shape: tuple[int, ...]
    """The length of a row comes last."""
    file: Path
    start: int
    size_bytes: int

    @property
    def bits(self) -> float:
        return 8 * self.size_bytes / max(1, math.prod(self.shape))

    def read(self, start: int, size: int) -> bytes:
        with self.file.open("rb") as file:
            file.seek(self.start + start)
            return file.read(min(size, self.size_bytes - start))

    def sample(self) -> Array | None:
        """The start of a few rows. None for a type that cannot be read here."""
        import gguf

        rows, width = math.prod(self.shape[:-1]), math.prod(self.shape[-1:])
        if not (rows and width):
            return None
        row_bytes = self.size_bytes // rows
        places = {(2 * n + 1) * rows // (2 * _SAMPLED_ROWS) for n in range(_SAMPLED_ROWS)}
        size = row_bytes * min(width, _SAMPLED_WEIGHTS) // width
        data = b"".join(self.read(place * row_bytes, size) for place in sorted(places))
        if self.type_name in FLOAT_TYPES:
            return widen(np.frombuffer(data, STORAGE[self.type_name]))
        try:
            with np.errstate(all="ignore"):
                return np.asarray(
                    gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType[self.type_name])
                )
        except (KeyError, NotImplementedError, ValueError):
            return None


Tensors = Mapping[str, StoredTensor]


def tensors_of_gguf(header: GgufHeader) -> Tensors:
    return {
        one.name: StoredTensor(one.type_name, one.shape[::-1], one.file, one.start, one.size_bytes)
        for one in header.tensors
    }


def tensors_of_folder(folder: Path) -> Tensors:
    return {
        name: StoredTensor(one.dtype, one.shape, header.path, one.offset, one.nbytes)
        for header in map(read_header, sorted(folder.glob("*.safetensors")))
        for name, one in header.tensors.items()
    }


def main_type(tensors: Tensors) -> str:
    weights: Counter[str] = Counter()
    for tensor in tensors.values():
        weights[tensor.type_name] += math.prod(tensor.shape)
    return "+".join(name for name, count in weights.most_common() if 10 * count > weights.total())


def is_beyond_rounding(first: StoredTensor, second: StoredTensor) -> bool:
    ours, theirs = first.sample(), second.sample()
    if ours is None or theirs is None:
        return False
    # Four times what rounding to so many bits does, since an importance matrix gives up on some columns.
    allowed = 0.02 + 4 * 2 ** (1 - min(first.bits, second.bits))
    with np.errstate(all="ignore"):
        return not np.linalg.norm(ours - theirs) <= allowed * np.linalg.norm(ours) + 1e-6


def is_identical(first: StoredTensor, second: StoredTensor) -> bool:
    starts = range(0, first.size_bytes, _PART_BYTES)
    return all(first.read(start, _PART_BYTES) == second.read(start, _PART_BYTES) for start in starts)


def weight_changes(first: Tensors, second: Tensors) -> Iterator[Change]:
    """Of one format. Every byte is read only where all types agree, and a few rows of each tensor otherwise."""
    pairs, amiss = {}, dict[str, list[str]]()
    for name in dict.fromkeys([*first, *second]):
        ours, theirs = (side.get(name) or side.get(_TIED.get(name, "")) for side in (first, second))
        if ours and theirs and ours.shape == theirs.shape:
            pairs[name] = ours, theirs
        else:
            amiss.setdefault("another shape of" if ours and theirs else "no" if ours else "an added", []).append(name)
    unlike = [name for name, pair in pairs.items() if is_beyond_rounding(*pair)]
    if any(ours.type_name != theirs.type_name for ours, theirs in pairs.values()):
        types = main_type(first), main_type(second)
        shown = {"first": types[0], "second": types[1]} if types[0] != types[1] else {}
        yield Change(kind="types", name="the weights' types", **shown)
    else:
        differing = [name for name, pair in pairs.items() if not is_identical(*pair)]
        if 4 * len(differing) > len(pairs) and all(pairs[name][0].bits < 16 for name in differing):
            yield Change(kind="types", name=f"the rounding of {counted(len(differing), 'tensor')}")
        else:
            unlike = differing
    for how, names in amiss.items():
        yield Change(kind="tensor", name=f"{how} {listing(names, 2)}")
    if 4 * len(unlike) > len(pairs):
        yield Change(kind="trained", name=f"other values in {counted(len(unlike), 'tensor')}")
    elif unlike:
        yield Change(kind="tensor", name=f"other values in {listing(unlike, 2)}")
