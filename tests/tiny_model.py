"""A real Llama of four narrow layers, made here with no network. Its weights are random, but for an output layer that
is fitted to which token follows which in the toy text."""

import json
import re
import subprocess

import gguf
import numpy as np
from safetensors.numpy import save_file
from support import toy_text, write_toy_tokenizer
from tokenizers import Tokenizer

from enginecompare.sources.gguf_conversion import convert_to_gguf

WIDTH, LAYERS = 128, 4
TEMPLATE = (
    "{% for message in messages %}<u>{{ message.role }}\n{{ message.content }}<a>\n{% endfor %}"
    "{% if add_generation_prompt %}<u>assistant\n{% endif %}"
)


def write_checkpoint(folder):
    write_toy_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<u>", "eos_token": "<a>"}))
    tokenizer, generator = Tokenizer.from_file(str(folder / "tokenizer.json")), np.random.default_rng(0)
    vocab, ids = tokenizer.get_vocab_size(), tokenizer.encode(toy_text(0, 20_000)).ids
    embeddings, counts = generator.normal(0, 1, (vocab, WIDTH)), np.full((vocab, vocab), 0.002)
    np.add.at(counts, (ids[:-1], ids[1:]), 1)
    seen, wanted = np.unique(ids), np.log(counts) - np.log(counts).mean(1, keepdims=True)
    inputs = embeddings[seen]
    head = np.linalg.solve(inputs.T @ inputs + 20 * np.eye(WIDTH), inputs.T @ wanted[seen]).T
    weights = {"model.embed_tokens": embeddings, "lm_head": head, "model.norm": np.ones(WIDTH)}
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        weights |= {f"{layer}.{name}_layernorm": np.ones(WIDTH) for name in ("input", "post_attention")}
        parts = {f"self_attn.{name}": 0.15 if name in "qk" else 0.06 for name in "qkvo"}
        for name, scale in (parts | {f"mlp.{name}": 0.05 for name in ("gate", "up", "down")}).items():
            weights[f"{layer}.{name}_proj"] = generator.normal(0, scale, (WIDTH, WIDTH))
    tensors = {f"{name}.weight": np.ascontiguousarray(one, np.float32) for name, one in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 2}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": vocab, **sizes}
    config |= {"max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "rope_theta": 10_000.0}
    (folder / "config.json").write_text(json.dumps(config | {"bos_token_id": 0, "eos_token_id": 1}))


def write_files(folder, quantise="llama-quantize"):
    """The checkpoint as `model`, its F16.gguf, Q8_0.gguf and Q4_0.gguf, lora.gguf, and text.txt."""
    write_checkpoint(folder / "model")
    convert_to_gguf(folder / "model", folder / "F16.gguf", "F16")
    for name in ("Q8_0", "Q4_0") * bool(quantise):
        subprocess.run([quantise, "F16.gguf", f"{name}.gguf", name], cwd=folder, capture_output=True, check=True)
    (folder / "text.txt").write_text(toy_text(1, 40_000))
    writer, generator = gguf.GGUFWriter(folder / "lora.gguf", "llama"), np.random.default_rng(1)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for side, shape in (("a", (4, WIDTH)), ("b", (WIDTH, 4))):
        writer.add_tensor(f"blk.0.ffn_down.weight.lora_{side}", generator.normal(0, 0.3, shape).astype(np.float32))
    _finish(writer)
    return folder


def rewritten(source, target, values=None, tensors=None):
    """A copy of a GGUF. Each of `values` is a new value, a function of the old one, or None to drop the key. Each of
    `tensors` is a function of the stored array."""
    reader, values, tensors = gguf.GGUFReader(source), dict(values or {}), tensors or {}
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            new = values.pop(name, lambda old: old)
            if new is not None:
                writer.add_key_value(name, new(field.contents()) if callable(new) else new, *field.types[:2])
    for name, new in values.items():
        kind = gguf.GGUFValueType.UINT32 if type(new) is int else gguf.GGUFValueType.get_type(new)
        writer.add_key_value(name, new, kind)
    for tensor in reader.tensors:
        if (change := tensors.get(tensor.name, lambda old: old)) is not None:
            writer.add_tensor(tensor.name, np.ascontiguousarray(change(tensor.data)), raw_dtype=tensor.tensor_type)
    _finish(writer)
    return target


def as_mixture(source, target, experts=2):
    """A copy in which each layer has so many experts, all much like its one feed-forward block."""
    reader, generator = gguf.GGUFReader(source), np.random.default_rng(2)
    writer = gguf.GGUFWriter(target, "llama")
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types[:2])
    writer.add_expert_count(experts)
    writer.add_expert_used_count(experts)
    for tensor in reader.tensors:
        if re.search("ffn_(gate|up|down)", tensor.name):
            copies = tensor.data + generator.normal(0, 0.01, (experts, *tensor.data.shape))
            writer.add_tensor(tensor.name.replace(".weight", "_exps.weight"), copies.astype(np.float16))
        else:
            writer.add_tensor(tensor.name, np.array(tensor.data))
    for layer in range(LAYERS):
        router = generator.normal(0, 0.1, (experts, WIDTH)).astype(np.float32)
        writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router)
    _finish(writer)


def _swapped(items):
    """Two ordinary tokens change places."""
    first, second = (items.index(piece) for piece in "ae")
    items[first], items[second] = items[second], items[first]
    return items


def planted_faults(source, folder):
    """Copies of a GGUF of the llama family with one fault each, and the words that name it."""
    comma = gguf.GGUFReader(source).fields["tokenizer.ggml.tokens"].contents().index(",")
    bare = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    faults = {
        "table": ({"tokenizer.ggml.tokens": _swapped}, {}, "of the table"),
        "merges": ({"tokenizer.ggml.merges": lambda old: old[: len(old) // 2]}, {}, "the tokens of"),
        "splitting": ({"tokenizer.ggml.pre": "gpt-4o"}, {}, "the tokens of"),
        "bos": ({"tokenizer.ggml.add_bos_token": True}, {}, "opens a text"),
        "template": ({"tokenizer.chat_template": bare}, {}, "the chat template"),
        "no-template": ({"tokenizer.chat_template": None}, {}, "the chat template"),
        "end": ({"tokenizer.ggml.eos_token_id": comma}, {}, "the end token"),
        "rope": ({"llama.rope.freq_base": lambda old: old / 10}, {}, "rope.freq_base"),
        "scaling": ({"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 2.0}, {}, "rope.scaling"),
        "context": ({"llama.context_length": lambda old: old // 4}, {}, "context_length"),
        "epsilon": ({"llama.attention.layer_norm_rms_epsilon": 0.1}, {}, "layer_norm_rms_epsilon"),
        "zeroed": ({}, {"blk.0.ffn_down.weight": np.zeros_like}, "blk.0.ffn_down.weight"),
        "upside-down": ({}, {"blk.1.attn_v.weight": np.flipud}, "blk.1.attn_v.weight"),
    }
    folder.mkdir()
    return {rewritten(source, folder / f"{name}.gguf", *fault[:2]): fault[2] for name, fault in faults.items()}


def harmless_copies(source, folder):
    folder.mkdir()
    changes = {
        "renamed": {"general.name": "Another name", "general.license": "other"},
        "respelt": {"tokenizer.chat_template": lambda old: "{#- A comment -#}" + old.replace("{% ", "{%  ")},
    }
    return [rewritten(source, folder / f"{name}.gguf", values) for name, values in changes.items()]


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
