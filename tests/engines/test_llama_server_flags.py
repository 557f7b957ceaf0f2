"""What llama-server's flags mean for its library, and what a build says of its processor."""

import pytest

from enginecompare.base.errors import InputError
from enginecompare.engines.llama_cpp.flags import Flags, with_bare_flash_attention


def flags(text, **env):
    return Flags.of(text.split(), env)


def test_the_last_spelling_of_a_setting_holds_and_flags_beat_variables():
    given = flags(
        "-ctk q8_0 --cache_type_k q4_0 -fa on -c 8192 -np 4 -t 3 -nkvo -ngl all", LLAMA_ARG_CACHE_TYPE_K="f32"
    )
    settings = given.context_settings(trained_context=100)
    assert (settings.cache_type_k, settings.cache_type_v, settings.flash_attention) == ("q4_0", "f16", True)
    assert (settings.context, settings.threads_batch, settings.kv_offload, settings.gpu_layers) == (2048, 3, False, 999)
    assert flags("-c 0", LLAMA_ARG_UBATCH="16").context_settings(100)[::4][:2] == (100, 16)


def test_a_flag_is_applied_or_known_to_be_harmless_or_named():
    given = flags("--temp 0 --no-mmap --jinja --lora x.gguf --new-flag --ctx-size 8", LLAMA_ARG_ROPE_SCALE="2")
    assert given.not_applied == ["LLAMA_ARG_ROPE_SCALE", "--lora", "--new-flag"]


@pytest.mark.parametrize(
    ("text", "words"),
    [("-ctk q4", "cache type"), ("-fa maybe", "on or off"), ("-ub 0", "from 1 up"), ("-c", "whole number")],
)
def test_a_wrong_value_is_named(text, words):
    with pytest.raises(InputError, match=words):
        flags(text).context_settings(100)


def test_an_old_build_takes_flash_attention_without_a_value():
    assert with_bare_flash_attention(["-fa", "on", "-c", "8"]) == ["-fa", "-c", "8"]
    assert with_bare_flash_attention(["--flash-attn", "off", "-c", "8"]) == ["-c", "8"]
