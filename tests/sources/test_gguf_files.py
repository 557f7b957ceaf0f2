"""A GGUF's header, held against the gguf package's own reader and writer."""

import json

import gguf
import numpy as np
import pytest
from gguf_support import write_gguf
from hypothesis import given
from hypothesis import strategies as st
from support import TOY_PANEL, edit, read, toy_study

from enginecompare.base.errors import InputError
from enginecompare.sources.fetching import describe_gguf
from enginecompare.sources.gguf_header import read_gguf


def write_mixed(path, **splitting):
    writer, values = gguf.GGUFWriter(path, "llama", **splitting), np.ones((4, 64), np.float32)
    writer.add_token_list(["é", "", "🌲"])
    writer.add_array("numbers", [1.5, 2.5])
    for kind in (gguf.GGMLQuantizationType[name] for name in ("F16", "Q8_0", "Q4_0")):
        writer.add_tensor(kind.name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_tensors_are_those_that_the_package_reads(tmp_path):
    header = read_gguf(write_mixed(tmp_path / "m.gguf"))
    theirs = gguf.GGUFReader(tmp_path / "m.gguf").tensors
    assert header.tensors == [
        (one.name, one.tensor_type, one.n_elements, one.n_bytes, tuple(one.shape), tmp_path / "m.gguf", one.data_offset)
        for one in theirs
    ]
    assert (header.vocab, describe_gguf(tmp_path / "m.gguf").bits_per_weight) == (3, (16 + 8.5 + 4.5) / 3)


def test_a_damaged_file_is_read_or_refused_in_words(tmp_path):
    whole = write_mixed(tmp_path / "m.gguf").read_bytes()

    @given(st.integers(0, 400), st.integers(0, 255), st.integers(0, len(whole) - 32))
    def check(place, byte, size):
        (tmp_path / "m.gguf").write_bytes(whole[:size])
        with pytest.raises(InputError):
            read_gguf(tmp_path / "m.gguf")
        (tmp_path / "m.gguf").write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
        try:
            assert read_gguf(tmp_path / "m.gguf").weights >= 0
        except InputError as error:
            assert "m.gguf" in str(error)

    check()


@pytest.mark.parametrize("named", ['path = "m-00001-of-00004.gguf"', 'path = ".", include = ["m-*.gguf"]'])
def test_a_split_file_is_one_checkpoint(ec, named):
    protocol = toy_study(ec, f'sources.split = {{ kind = "local", {named} }}', TOY_PANEL)
    write_mixed(protocol.with_name("m.gguf"), split_max_tensors=1, small_first_shard=True)
    ec("fetch", "--protocol", protocol, "--only", "split")
    record = read(ec.run / "sources/split.json")
    assert len(record["files"]) == 4 and record["facts"]["bits_per_weight"] == (16 + 8.5 + 4.5) / 3
    protocol.with_name("m-00003-of-00004.gguf").unlink()
    assert "m-00003-of-00004.gguf" in ec("fetch", "--only", "split", status=2).err


def test_a_pointer_of_git_lfs_is_named(tmp_path):
    write_gguf(tmp_path / "m.gguf").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="pointer of Git LFS"):
        read_gguf(tmp_path / "m.gguf")


def test_a_model_that_cannot_be_converted_is_refused_before_the_freeze(ec):
    protocol = toy_study(ec, 'sources.made = { kind = "gguf", of = "tokenizer", quantisation = "F16" }', TOY_PANEL)
    edit(protocol, 'arms.fine = { engine = "toy",', 'arms.fine = { engine = "toy", model = "made",')
    (protocol.parent / "tokenizer/config.json").write_text(json.dumps({"model_type": "qwen2"}))
    assert "its architecture is qwen2, not llama" in ec("run", "--protocol", protocol, status=2).err
    assert not protocol.with_name("FROZEN.json").exists() and not ec.run.exists()
