"""Splicing, held against the gguf package, and the choice of a mix, held against trying every one."""

import random
import re
from itertools import product

import gguf
import numpy as np
import pytest

from enginecompare.search.mixing import Weights, best_types
from enginecompare.search.records import GroupCost
from enginecompare.search.splicing import Splice
from enginecompare.sources.gguf_header import packed_value, packed_values, read_gguf

SHAPES = {"token_embd": (40, 256), "output": (40, 256), "output_norm": (256,)}
for layer in range(12):
    own = {"attn_output": (2, 256), "ffn_down_exps": (2, 3, 96), "ffn_gate_inp": (2, 256), "odd": (2, 7)}
    SHAPES |= {f"blk.{layer}.{kind}": shape for kind, shape in own.items()}


def write_model(path, seed):
    writer, generator = gguf.GGUFWriter(path, "llama"), np.random.default_rng(seed)
    writer.add_custom_alignment(64)
    writer.add_token_list(["a", "é"])
    for name, shape in SHAPES.items():
        writer.add_tensor(f"{name}.weight", generator.normal(size=shape).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def contents(*files):
    return {one.name: one.data.tobytes() for file in files for one in gguf.GGUFReader(file).tensors}


def test_a_splice_has_each_tensor_of_the_chosen_file_and_rewrites_only_what_changed(tmp_path):
    files = [write_model(tmp_path / f"{seed}.gguf", seed) for seed in range(2)]
    headers, wanted = list(map(read_gguf, files)), [contents(file) for file in files]
    sides = [{one.name: one for one in header.tensors} for header in headers]
    values = packed_values(headers[0]) | {"llama.rope.freq_base": packed_value(5e5, "f")}
    splice, chance = Splice(tmp_path / "trial", sides[0]), random.Random(0)
    for _ in range(3):
        choice = {name: chance.randrange(2) for name in sides[0]}
        made = read_gguf(splice.assemble(values, {name: sides[side][name] for name, side in choice.items()}))
        assert contents(*made.files) == {name: wanted[side][name] for name, side in choice.items()}
    fields = gguf.GGUFReader(made.files[0]).fields
    assert fields["tokenizer.ggml.tokens"].contents() == ["a", "é"] and fields["llama.rope.freq_base"].contents() == 5e5
    before = [file.stat().st_ino for file in made.files]
    choice["blk.3.odd.weight"] ^= 1
    splice.assemble(values, {name: sides[side][name] for name, side in choice.items()})
    assert sum(file.stat().st_ino != inode for file, inode in zip(made.files, before, strict=True)) == 1


def test_each_tensor_gets_a_type_that_fits_its_rows_by_the_first_pattern_that_matches(tmp_path):
    weights, chance = Weights(write_model(tmp_path / "F16.gguf", 0)), random.Random(0)
    ladders = weights.ladders
    assert "Q4_K" in ladders["output.weight"] and "Q4_K" not in ladders["blk.0.ffn_down_exps.weight"]
    assert not [name for name in ladders if re.search("norm|gate_inp|odd", name)]
    assert weights.bytes_of({"output.weight": "Q4_K"}) == 40 * 144
    for _ in range(20):
        mix = {name: chance.choice(types[:3]) for name, types in ladders.items()}
        patterns = [flag.rpartition("=") for flag in weights.arguments(mix)[1][1::2]]
        assert mix == {name: next(one for own, _, one in patterns if re.search(own, name)).upper() for name in mix}


@pytest.mark.parametrize("seed", range(5))
def test_the_mix_is_the_best_of_all(seed):
    chance, types = random.Random(seed), ["Q8_0", "Q5_0", "Q4_0"]
    groups = [
        GroupCost(
            kind="any",
            layers=None,
            tensors=[],
            sizes=dict(zip(types, sorted(chance.sample(range(10**6, 10**9), 3), reverse=True), strict=True)),
            costs=dict(zip(types, sorted(chance.random() / 100 for _ in types), strict=True)),
            probed="Q4_0",
        )
        for _ in range(6)
    ]

    def total(mix, what):
        return sum(getattr(group, what)[one] for group, one in zip(groups, mix, strict=True))

    mixes = list(product(types, repeat=6))
    size, kl = (total(["Q5_0"] * 6, what) for what in ("sizes", "costs"))
    least = min(total(mix, "costs") for mix in mixes if total(mix, "sizes") <= size)
    found = best_types(groups, most_bytes=size)
    assert total(found, "sizes") <= size and total(found, "costs") == pytest.approx(least, rel=1e-3)
    fewest = min(total(mix, "sizes") for mix in mixes if total(mix, "costs") <= kl)
    assert total(best_types(groups, most_kl=kl), "sizes") == pytest.approx(fewest, rel=1e-3)
    assert best_types(groups, most_bytes=total(["Q4_0"] * 6, "sizes") - 1) is None


def test_a_size_that_nothing_fits_is_refused_with_the_smallest(ec):
    write_model(ec.folder / "F16.gguf", 0)
    recipe = "recipe", "--model", "F16.gguf", "--out", "best.gguf"
    assert re.search(r"The smallest has 0\.0\d+MB", ec(*recipe, "--max-size", "1kB", status=2).err)
    assert "Give either a size" in ec(*recipe, status=2).err
    (ec.folder / "best.gguf").write_text("mine")
    assert "exists already" in ec(*recipe, "--max-size", "1GB", status=2).err
    assert (ec.folder / "best.gguf").read_text() == "mine"
