"""`ec checkpoints`: whether two safetensors checkpoints hold the same weights, byte for byte or as FP8."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from enginecompare.base.console import progress
from enginecompare.base.errors import InputError
from enginecompare.base.hashing import CHUNK_BYTES
from enginecompare.base.stored import Format, Number, Stored
from enginecompare.base.tensors import FLOAT_TYPES, Header, read_header, widen
from enginecompare.sources.fp8 import BLOCK, Fp8Match, compare_fp8

_SCALE = "_scale_inv"
# Weights that were rounded to BF16 after dequantising may cross a rounding boundary now and then,
# and move a block's scale by BF16's own step.
_MIN_EQUAL_CODES = 0.999
_MAX_SCALE_ULPS = 2**16

Checkpoint = dict[str, Header]
"""The shard of each tensor."""


def read_checkpoint(path: Path) -> Checkpoint:
    tensors: Checkpoint = {}
    for header in map(read_header, sorted(path.glob("*.safetensors")) if path.is_dir() else [path]):
        if twice := tensors.keys() & header.tensors.keys():
            raise InputError(f"The tensor {min(twice)} is in both {tensors[min(twice)].path} and {header.path}.")
        tensors |= dict.fromkeys(header.tensors, header)
    if not tensors:
        raise InputError(f"{path} holds no tensor in a .safetensors file.")
    return tensors


def _tensor_sha256(header: Header, name: str) -> str:
    digest, left = hashlib.sha256(), header.tensors[name].nbytes
    with header.path.open("rb") as file:
        file.seek(header.tensors[name].offset)
        while left and (chunk := file.read(min(left, CHUNK_BYTES))):
            digest.update(chunk)
            left -= len(chunk)
    return digest.hexdigest()


def _fp8_side(first: Checkpoint, second: Checkpoint, name: str) -> tuple[Checkpoint, Checkpoint] | None:
    """The wide checkpoint and the narrow one, if this tensor is FP8 with scales in just one of them."""
    for wide, narrow in ((first, second), (second, first)):
        in_both = name in wide and name in narrow and name + _SCALE in narrow
        if in_both and wide[name].tensors[name].dtype in FLOAT_TYPES and narrow[name].tensors[name].dtype == "F8_E4M3":
            return wide, narrow
    return None


@dataclass(frozen=True)
class _Compared:
    result: str
    bytes: int = 0
    fp8: Fp8Match | None = None


class Fp8Report(Stored):
    """The tensors that are FP8 in one checkpoint and wider in the other."""

    relative_error: float
    equal_codes_share: float
    equal_scales_share: float
    scale_ulps_max: int
    tensors: dict[str, dict[str, Number | str]]


class CheckpointReport(Format):
    """What `ec checkpoints` found."""

    format_name = "checkpoints"

    ok: bool
    tensors: dict[str, int]
    """This counts the tensors that had each result."""
    identical_bytes: int
    fp8: Fp8Report | None
    mismatches: dict[str, str]


def _compare(first: Checkpoint, second: Checkpoint, name: str) -> _Compared:
    if name not in first or name not in second:
        return _Compared(f"only in the {'first' if name in first else 'second'}")
    a, b = first[name].tensors[name], second[name].tensors[name]
    if a.shape == b.shape and (sides := _fp8_side(first, second, name)):
        wide, narrow = sides
        scales = widen(narrow[name + _SCALE].load(name + _SCALE))
        if len(a.shape) != 2 or scales.shape != tuple(math.ceil(size / BLOCK) for size in a.shape):
            return _Compared(f"FP8, but not with a scale for each block of {BLOCK} x {BLOCK}")
        match = compare_fp8(wide[name], narrow[name], scales, name)
        is_near = match.code_steps_max <= 1 and match.scale_ulps_max <= _MAX_SCALE_ULPS
        agrees = is_near and match.equal_codes >= _MIN_EQUAL_CODES * match.codes
        return _Compared("equal as FP8" if agrees else "different as FP8", fp8=match)
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return _Compared("of another type or shape")
    same = _tensor_sha256(first[name], name) == _tensor_sha256(second[name], name)
    return _Compared("identical" if same else "different bytes", a.nbytes)


def _fp8_report(tensors: Mapping[str, _Compared]) -> Fp8Report | None:
    if not (matches := [one.fp8 for one in tensors.values() if one.fp8]):
        return None
    return Fp8Report(
        relative_error=math.sqrt(sum(m.squared_error for m in matches) / (sum(m.squared_value for m in matches) or 1)),
        equal_codes_share=sum(m.equal_codes for m in matches) / sum(m.codes for m in matches),
        equal_scales_share=sum(m.equal_scales for m in matches) / sum(m.scales for m in matches),
        scale_ulps_max=max(m.scale_ulps_max for m in matches),
        tensors={name: {"result": one.result, **vars(one.fp8)} for name, one in tensors.items() if one.fp8},
    )


def compare_checkpoints(first_path: Path, second_path: Path, jobs: int) -> CheckpointReport:
    first, second = read_checkpoint(first_path), read_checkpoint(second_path)
    # The scales of a tensor that is FP8 on one side only are checked with it.
    names = [
        name
        for name in sorted(first | second)
        if not (name.endswith(_SCALE) and _fp8_side(first, second, name.removesuffix(_SCALE)))
    ]
    tensors = {}
    with ThreadPoolExecutor(jobs) as pool, progress("Comparing tensors", len(names)) as advance:
        for name, compared in zip(names, pool.map(partial(_compare, first, second), names), strict=True):
            tensors[name] = compared
            advance(1)
    mismatches = {name: one.result for name, one in tensors.items() if one.result not in ("identical", "equal as FP8")}
    return CheckpointReport(
        ok=not mismatches,
        tensors=Counter(one.result for one in tensors.values()),
        identical_bytes=sum(one.bytes for one in tensors.values() if one.result == "identical"),
        fp8=_fp8_report(tensors),
        mismatches=mismatches,
    )
