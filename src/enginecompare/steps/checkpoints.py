"""`ec checkpoints`: whether two safetensors checkpoints hold the same weights, byte for byte or as FP8."""

import hashlib
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from enginecompare.base.console import progress
from enginecompare.base.errors import InputError
from enginecompare.base.hashing import CHUNK_BYTES
from enginecompare.base.jsonio import Json, schema_label
from enginecompare.base.tensors import FLOAT_TYPES, Header, read_header, widen
from enginecompare.sources.fp8 import BLOCK, compare_fp8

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


def _compare(first: Checkpoint, second: Checkpoint, name: str) -> Json:
    if name not in first or name not in second:
        return {"result": f"only in the {'first' if name in first else 'second'}"}
    a, b = first[name].tensors[name], second[name].tensors[name]
    if a.shape == b.shape and (sides := _fp8_side(first, second, name)):
        wide, narrow = sides
        scales = widen(narrow[name + _SCALE].load(name + _SCALE))
        if len(a.shape) != 2 or scales.shape != tuple(math.ceil(size / BLOCK) for size in a.shape):
            return {"result": f"FP8, but not with a scale for each block of {BLOCK} x {BLOCK}"}
        found = compare_fp8(wide[name], narrow[name], scales, name)
        agrees = (
            found["equal_codes"] >= _MIN_EQUAL_CODES * found["codes"]
            and found["code_steps_max"] <= 1
            and found["scale_ulps_max"] <= _MAX_SCALE_ULPS
        )
        return {"result": "equal as FP8" if agrees else "different as FP8", **found}
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return {"result": "of another type or shape"}
    same = _tensor_sha256(first[name], name) == _tensor_sha256(second[name], name)
    return {"result": "identical" if same else "different bytes", "bytes": a.nbytes}


def compare_checkpoints(first_path: Path, second_path: Path, jobs: int) -> Json:
    first, second = read_checkpoint(first_path), read_checkpoint(second_path)
    # The scales of a tensor that is FP8 on one side only are checked with it.
    names = [
        name
        for name in sorted(first | second)
        if not (name.endswith(_SCALE) and _fp8_side(first, second, name.removesuffix(_SCALE)))
    ]
    tensors = {}
    with ThreadPoolExecutor(jobs) as pool, progress("Comparing tensors", len(names)) as advance:
        for name, found in zip(names, pool.map(partial(_compare, first, second), names), strict=True):
            tensors[name] = found
            advance(1)
    fp8 = {name: found for name, found in tensors.items() if "codes" in found}
    total = {
        key: sum(found[key] for found in fp8.values())
        for key in ("codes", "equal_codes", "scales", "equal_scales", "squared_error", "squared_value")
    }
    mismatches = {
        name: found["result"] for name, found in tensors.items() if found["result"] not in ("identical", "equal as FP8")
    }
    return {
        "schema": schema_label("checkpoints"),
        "ok": not mismatches,
        "tensors": dict(Counter(found["result"] for found in tensors.values())),
        "identical_bytes": sum(found["bytes"] for found in tensors.values() if found["result"] == "identical"),
        "fp8": {
            "relative_error": math.sqrt(total["squared_error"] / (total["squared_value"] or 1)),
            "equal_codes_share": total["equal_codes"] / total["codes"],
            "equal_scales_share": total["equal_scales"] / total["scales"],
            "scale_ulps_max": max(found["scale_ulps_max"] for found in fp8.values()),
            "tensors": fp8,
        }
        if fp8
        else None,
        "mismatches": mismatches,
    }
