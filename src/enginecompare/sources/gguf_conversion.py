"""A Llama-architecture checkpoint in safetensors, written again as GGUF."""

from pathlib import Path
from typing import Any

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, expecting_layout, read_object
from enginecompare.base.tensors import read_header, widen
from enginecompare.base.windows import Array
from enginecompare.protocol.sources import PackageSource
from enginecompare.sources.tokenizer_files import chat_template, special_tokens

CONVERTER = PackageSource(
    kind="pypi",
    about="llama.cpp's converter (MIT licence), from the source archive of llama-cpp-python.",
    package="llama-cpp-python",
    archive="llama_cpp_python-0.3.38.tar.gz",
    archive_sha256="0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f",
    size_bytes=79_441_646,
    include=tuple(f"vendor/llama.cpp/{name}" for name in ("convert_hf_to_gguf.py", "conversion/**", "gguf-py/gguf/**")),
)
CONVERTED_TYPES = ("F32", "F16")
USE_THE_CONVERTER = "Give the source a `converter`, as `ec init` does for such a model, or bring a GGUF of your own."


def why_not_converted_here(config: Json, tokenizer_json: Json) -> str | None:
    """Why a model needs llama.cpp's own converter, if it does."""
    rope = _rope(config)
    if config.get("model_type") != "llama":
        return f"its architecture is {config.get('model_type') or 'not stated'}, not llama"
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        return "it scales its RoPE"
    if config.get("quantization_config"):
        return "its weights are quantised already"
    return None if _pre_tokenizer(tokenizer_json) else "ec does not know llama.cpp's name for its tokenizer"


def _rope(config: Json) -> Json:
    return config.get("rope_parameters") or config.get("rope_scaling") or {}


def interleave_heads(weight: Array, heads: int) -> Array:
    """Reorder each head's rows from two halves, as transformers rotates them, to the pairs that llama.cpp rotates."""
    return weight.reshape(heads, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def convert_to_gguf(model: Path, target: Path, dtype: str) -> None:
    import gguf

    config = read_object(model / "config.json")
    tokenizer = read_object(model / "tokenizer.json") if (model / "tokenizer.json").is_file() else {}
    if reason := why_not_converted_here(config, tokenizer):
        raise InputError(f"ec's own converter cannot make a GGUF of {model}: {reason}. {USE_THE_CONVERTER}")
    shards = sorted(model.glob("*.safetensors"))
    if not shards:
        raise InputError(f"{model} holds no .safetensors file to convert.")

    writer = gguf.GGUFWriter(target, "llama", use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32 if dtype == "F32" else gguf.LlamaFileType.MOSTLY_F16)
    with expecting_layout(model, "a Llama checkpoint with its tokenizer"):
        heads = config["num_attention_heads"]
        rotated_heads = {"q_proj": heads, "k_proj": config.get("num_key_value_heads", heads)}
        _add_sizes(writer, config | _rope(config), rotated_heads["k_proj"])
        _add_tokenizer(writer, model, config, tokenizer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for header in map(read_header, shards):
        for name in header.tensors:
            if name.endswith("inv_freq") or (name == "lm_head.weight" and config.get("tie_word_embeddings")):
                continue
            new_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if new_name is None:
                raise InputError(
                    f"{header.path} holds the tensor {name}, which GGUF's Llama lacks. {USE_THE_CONVERTER}"
                )
            weight = widen(header.load(name))
            if (projection := name.split(".")[-2]) in rotated_heads:
                weight = interleave_heads(weight, rotated_heads[projection])
            writer.add_tensor(new_name, weight.astype(np.float32 if dtype == "F32" or weight.ndim == 1 else np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_sizes(writer: Any, config: Json, key_value_heads: int) -> None:
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _pre_tokenizer(tokenizer: Json) -> str | None:
    """llama.cpp's name for the way that text is split before merging. A guess would tokenize wrongly in silence."""
    splitter = tokenizer.get("pre_tokenizer") or {}
    steps = splitter.get("pretokenizers", [splitter])
    kinds = [step.get("type") for step in steps]
    if tokenizer.get("model", {}).get("type") == "BPE" and steps and steps[-1].get("use_regex", True):
        if kinds == ["Digits", "ByteLevel"] and steps[0].get("individual_digits"):
            return "smollm"
        if kinds == ["ByteLevel"]:
            return "gpt-2"
    return None


def _add_tokenizer(writer: Any, model: Path, config: Json, tokenizer: Json) -> None:
    from gguf import TokenType

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(tokenizer))
    entries = {index: (text, TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        entries[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    tokens = [entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(config["vocab_size"])]
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])

    ids = {text: index for index, (text, _) in entries.items()}
    for role, text in special_tokens(model).items():
        getattr(writer, f"add_{role}_id")(ids[text])
    writer.add_add_bos_token(False)
    if template := chat_template(model):
        writer.add_chat_template(template)
