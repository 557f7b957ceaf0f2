"""Finding the fields of llama.cpp's structs, and holding what the library then says against what was asked."""

import shutil
import struct
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import needs_program

from enginecompare.base.errors import MachineError
from enginecompare.libllama.finding import find_library
from enginecompare.libllama.layout import set_context_params, set_model_params
from enginecompare.libllama.load_log import LoadLog
from enginecompare.libllama.process import LoadedModel
from enginecompare.libllama.settings import ContextSettings, confirmed

ASKED = ContextSettings(1024, 2, 2, 256, 128, cache_type_k="q4_0", cache_type_v="q8_0", flash_attention=True)
COUNTS = {"context": 1024, "batch": 256, "ubatch": 128, "threads": 2, "threads_batch": 2}
LOG = """
llama_context: flash_attn    = enabled
llama_kv_cache: size = 9.14 MiB (1024 cells, 30 layers, 1/1 seqs), K (q4_0): 3.16 MiB, V (q8_0): 5.98 MiB
"""


def defaults(more_words, has_flash_enum):
    """As `llama_context_default_params` returns them. Later versions have more fields after the first four."""
    counts = struct.pack(f"={6 + more_words}i", 512, 2048, 512, 1, *[0] * more_words, 4, 4)
    enums = struct.pack("=3i", -1, -1, -1) + (struct.pack("=i", -1) if has_flash_enum else b"")
    head = counts + enums + struct.pack("=6fIf", 0, 0, -1, -1, -1, -1, 0, -1)
    switches = bytes([0, 1, 1, 1, 1, 0] if has_flash_enum else [0, 1, 0, 1, 1, 1])
    return bytearray(
        (head.ljust(-(-len(head) // 8) * 8, b"\xaa") + struct.pack("=2Q2i2Q", 0, 0, 1, 1, 0, 0) + switches).ljust(
            1024, b"\xaa"
        )
    )


@pytest.mark.parametrize(
    ("more_words", "has_flash_enum", "type_k", "flash"),
    [(0, False, 88, 114), (0, True, 88, 36), (2, True, 96, 44), (4, True, 104, 52)],
    ids=["5649", "7880", "9222", "1.0"],
)
def test_fields_are_set_at_the_offsets_of_each_known_build(more_words, has_flash_enum, type_k, flash):
    params, expected = defaults(more_words, has_flash_enum), defaults(more_words, has_flash_enum)
    struct.pack_into("=3i", expected, 0, 1024, 256, 128)
    struct.pack_into("=2i", expected, type_k, 2, 8)
    struct.pack_into("=i" if has_flash_enum else "=?", expected, flash, 1)
    expected[type_k + (28 if has_flash_enum else 29)] = 0  # swa_full, which llama-server turns off
    set_context_params(params, ASKED, has_flash_enum=has_flash_enum)
    assert params == expected


@pytest.mark.parametrize("place", [0, 4, 8, 12, 36, 72, 88, 92, 112, 113])
def test_a_layout_with_any_other_default_is_refused(place):
    params = defaults(0, True)
    params[place] ^= 2
    with pytest.raises(MachineError, match="a layout that ec does not know"):
        set_context_params(params, ASKED, has_flash_enum=True)


@given(st.binary(max_size=200))
def test_nothing_is_guessed_from_other_bytes(start):
    params = bytearray(b"\1" + start).ljust(1024, b"\0")
    with pytest.raises(MachineError):
        set_context_params(params, ASKED, has_flash_enum=True)
    with pytest.raises(MachineError):
        set_model_params(params, gpu_layers=0, vocab_only=False)


def test_settings_that_are_read_back_as_asked_are_confirmed():
    assert confirmed(ASKED, COUNTS, LoadLog(LOG)) == ASKED._replace(gpu_layers=0)


@pytest.mark.parametrize(
    ("counts", "log", "words"),
    [
        ({"context": 512}, LOG, "context is 512, not 1024"),
        ({"ubatch": 256}, LOG, "ubatch is 256, not 128"),
        ({}, LOG.replace("q4_0", "f16"), "cache_type_k is f16, not q4_0"),
        ({}, LOG + "Flash Attention not supported, set to disabled", "flash_attention is False, not True"),
        ({}, "", "cache_type_v is not reported"),
    ],
)
def test_any_other_are_refused(counts, log, words):
    with pytest.raises(MachineError, match=words):
        confirmed(ASKED, COUNTS | counts, LoadLog(log))


def test_a_script_has_no_library(tmp_path):
    (tmp_path / "libllama.so").touch()
    (tmp_path / "script").write_text("#!/bin/sh\n")
    assert find_library(tmp_path / "script") is None


@needs_program("ldd", "the C library's tools")
def test_a_program_that_does_not_link_the_library_beside_it_has_none(tmp_path):
    (tmp_path / "libllama.so").touch()
    assert find_library(shutil.copy(shutil.which("ls"), tmp_path / "program")) is None


@needs_program("gcc", "a C compiler")
@pytest.mark.parametrize(
    ("body", "words"),
    [("return (P){{4096, 2048, 512, 1}};", "a layout that ec does not know"), ("abort();", r"crashed \(Aborted")],
)
def test_a_real_library_of_another_layout_is_refused_and_one_that_aborts_is_survived(tmp_path, body, words):
    source = f"""
        #include <stdlib.h>
        typedef struct {{ int words[40]; }} P;
        size_t ggml_backend_reg_count(void) {{ return 1; }}
        void llama_backend_init(void) {{}}
        const char *llama_print_system_info(void) {{ return ""; }}
        P llama_context_default_params(void) {{ {body} }}
    """
    library = tmp_path / "libllama.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source.encode(), check=True)
    with pytest.raises(MachineError, match=words):
        LoadedModel(library, library, tmp_path / "model.gguf", ASKED, {})
