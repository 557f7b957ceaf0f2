"""`ec checkpoints`, against an E4M3 oracle that shares nothing with it."""

import json
import struct
from importlib.util import find_spec

import numpy as np
import pytest
from support import needs, read

from enginecompare.sources.fp8 import E4M3, to_e4m3
from enginecompare.workflow.checkpoints import compare_checkpoints

# By the format's definition: a sign, four exponent bits with bias 7, three mantissa bits, and no infinity.
SIZES = np.array([(m / 8 * 2.0**-6 if e == 0 else (1 + m / 8) * 2.0 ** (e - 7)) for e in range(16) for m in range(8)])
SIZES = SIZES[:-1]


def searched_codes(values):
    distance = np.abs(np.abs(values.astype(np.float64))[..., None] - SIZES)
    nearest = distance == distance.min(axis=-1, keepdims=True)
    even_first = nearest * np.where(np.arange(len(SIZES)) % 2, 1, 2)
    return (even_first.argmax(axis=-1) + 128 * np.signbit(values)).astype(np.uint8)


def hard_values():
    middles = ((SIZES[1:] + SIZES[:-1]) / 2).astype(np.float32)
    near = [np.nextafter(middles, np.float32(side)) for side in (0, 999)]
    sizes = np.concatenate([SIZES, middles, *near, 2 ** np.random.default_rng(0).uniform(-14, 8.8, 5000)])
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def bf16(values):
    bits = values.astype("<f4").view("<u4")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")


def widened(bits):
    return (bits.astype("<u4") << 16).view("<f4")


def save(path, tensors):
    header, data = {}, b""
    for name, (dtype, values) in tensors.items():
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + values.nbytes]}
        data += values.tobytes()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(struct.pack("<Q", len(text := json.dumps(header).encode())) + text + data)


def quantised(weights):
    """Codes, scales, and the weights that they stand for."""
    codes, values = np.zeros(weights.shape, np.uint8), np.zeros(weights.shape, np.float32)
    scales = np.zeros([-(-size // 128) for size in weights.shape], np.float32)
    for i, j in np.ndindex(scales.shape):
        block = np.s_[128 * i : 128 * i + 128, 128 * j : 128 * j + 128]
        scales[i, j] = max(np.abs(weights[block]).max(), np.float32(1e-12)) / np.float32(448)
        codes[block] = own = searched_codes(weights[block] / scales[i, j])
        values[block] = (np.where(own > 127, -1, 1) * SIZES[own % 128]).astype(np.float32) * scales[i, j]
    return codes, scales, values


class Pair:
    """As in the study: the BF16 weights are the FP8 ones, dequantised. Edge blocks are partial, and one is all zero."""

    def __init__(self, folder):
        original = widened(bf16(np.random.default_rng(1).normal(size=(200, 300))))
        original[128:, 256:] = 0
        self.codes, self.scales, self.values = quantised(original)
        self.folder, self.wide, self.expert = folder, bf16(self.values), np.arange(999, dtype="<i2")
        self.narrow = {"expert": ("I16", self.expert.copy()), "proj.weight": ("F8_E4M3", self.codes)}

    def write(self):
        wide, narrow = self.folder / "wide", self.folder / "narrow"
        save(wide / "all.safetensors", {"proj.weight": ("BF16", self.wide), "expert": ("I16", self.expert)})
        save(narrow / "1.safetensors", self.narrow)
        save(narrow / "2.safetensors", {"proj.weight_scale_inv": ("F32", self.scales)})
        return wide, narrow


@pytest.fixture
def pair(tmp_path):
    return Pair(tmp_path)


def test_codes_are_those_of_a_table_search():
    assert np.array_equal(E4M3[:127], SIZES) and np.array_equal(E4M3[128:255], -SIZES)
    assert np.array_equal(to_e4m3(hard_values()), searched_codes(hard_values()))


@needs(find_spec("torch"), "needs torch")
def test_codes_are_those_of_torch():
    import torch

    expected = torch.from_numpy(hard_values()).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    assert np.array_equal(to_e4m3(hard_values()), expected)


@pytest.mark.thorough
def test_related_checkpoints_pass_without_torch(ec, pair):
    ec.starts_afresh = True
    result = ec("checkpoints", *pair.write(), "--out", "report.json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert "numpy" in imported and "torch" not in imported
    report, wide = read(ec.folder / "report.json"), widened(pair.wide).astype(np.float64)
    assert report["tensors"] == {"identical": 1, "equal as FP8": 1} and report["identical_bytes"] == 1998
    codes, scales, _ = quantised(widened(pair.wide))
    assert report["fp8"]["relative_error"] == pytest.approx(np.linalg.norm(pair.values - wide) / np.linalg.norm(wide))
    assert report["fp8"]["equal_codes_share"] == np.mean(codes == pair.codes)
    assert report["fp8"]["equal_scales_share"] == np.mean(scales == pair.scales)


def test_the_order_of_the_two_does_not_matter(pair):
    wide, narrow = pair.write()
    assert compare_checkpoints(wide, narrow, 1) == compare_checkpoints(narrow, wide, 2)


def test_one_changed_byte_exits_1(ec, pair):
    pair.narrow["expert"][1][-1] ^= 1
    assert "expert: different bytes" in ec("checkpoints", *pair.write(), status=1).out


def test_a_nan_code_is_a_mismatch_in_a_valid_report(ec, pair):
    pair.codes[5, 5] = 127
    ec("checkpoints", *pair.write(), "--out", "report.json", status=1)
    assert read(ec.folder / "report.json")["mismatches"] == {"proj.weight": "different as FP8"}


@pytest.mark.parametrize(
    ("spoil", "result"),
    [
        (lambda pair: np.bitwise_xor.at(pair.codes, (199, 0), 0x20), "different as FP8"),
        (lambda pair: np.bitwise_xor.at(pair.codes, np.s_[:20], 1), "different as FP8"),
        (lambda pair: np.multiply.at(pair.scales, (0, 2), 1.02), "different as FP8"),
        (lambda pair: setattr(pair, "scales", pair.scales.T.copy()), "FP8, but not with a scale for each block"),
        (lambda pair: pair.narrow.pop("expert"), "only in the first"),
        (lambda pair: pair.narrow.update(expert=("U16", pair.expert)), "of another type or shape"),
    ],
    ids=["one far code", "many near codes", "a scale", "scales' shape", "a missing tensor", "a type"],
)
def test_each_kind_of_mismatch_is_named(pair, spoil, result):
    spoil(pair)
    [found] = compare_checkpoints(*pair.write(), 1).mismatches.values()
    assert found.startswith(result)


def test_a_folder_without_tensors_is_refused(ec, pair):
    assert "holds no tensor" in ec("checkpoints", pair.write()[0], ec.folder, status=2).err
