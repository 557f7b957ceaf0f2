"""What differs between two checkpoints: GGUF files, folders of safetensors, or one of each."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from enginecompare.base.errors import EcError, InputError
from enginecompare.base.hashing import sha256_file
from enginecompare.base.jsonio import Json, read_object
from enginecompare.base.stored import Stored
from enginecompare.changes.behaviour import Behaviour, behaviour_changes
from enginecompare.changes.change import Change
from enginecompare.changes.weights import Tensors, tensors_of_folder, tensors_of_gguf, weight_changes
from enginecompare.prompts.tokenizer import ModelTokenizer, Tokenizer
from enginecompare.runs.redaction import short_hash
from enginecompare.sources.gguf_header import GgufHeader, read_gguf

_NO_BEARING = re.compile(
    r"(general|quantize|split|tokenizer)\..*|vocab_size|_.*|.*_version|.*_token_id|use_cache|.*dropout|initializer_range"
    r"|architectures|auto_map\..*|transformers\.js_config.*|(torch_)?dtype|quantization(_config)?(\..*)?|unsloth.*"
)
# GGUF's names for what can be held against a configuration of transformers.
_IN_BOTH = {
    "rope_theta": "rope.freq_base",
    "rope.rope_theta": "rope.freq_base",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "max_position_embeddings": "context_length",
    "rope.factor": "rope.scaling.factor",
}
CONTEXT, SCALING = "context_length", "rope.scaling.factor"
_NEUTRAL: Json = {"rope.scaling.type": ["none"], SCALING: [0, 1], "attention.causal": [1], "expert_count": [0]}
_UNSET = "unset"
_TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")


class Traits(Stored):
    """What a checkpoint's header says."""

    format: Literal["gguf", "safetensors"]
    header: dict[str, str]
    """The keys that bear on computing."""
    types: str
    """A hash of what it says of its weights' types."""
    text: str
    """A hash of its tokenizer, its chat template and its end tokens."""

    @property
    def context_tokens(self) -> int | None:
        return int(text) if (text := self.header.get(CONTEXT, "")).isdigit() else None


def _spelt(value: object) -> str:
    """A GGUF holds its numbers in 32 bits."""
    if isinstance(value, float):
        return str(round(value)) if value.is_integer() else f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value) if len(str(value)) < 40 else short_hash(value)


def _of_gguf(gguf: GgufHeader) -> Traits:
    values, architecture = gguf.values | gguf.arrays, str(gguf.values.get("general.architecture"))
    own = {key.removeprefix(f"{architecture}."): value for key, value in values.items()}
    # Converters differ in which of llama.cpp's defaults they write out.
    heads, width = own.get("attention.head_count"), own.get("embedding_length")
    size = own.get("attention.key_length") or (
        isinstance(heads, int) and isinstance(width, int) and width // max(1, heads)
    )
    defaults = dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), size)
    defaults |= {"attention.head_count_kv": heads or 0, "rope.freq_base": 10_000}

    header = {key: one for key, one in (defaults | own).items() if one not in _NEUTRAL.get(key, ())}
    text = {key: one for key, one in values.items() if key.startswith("tokenizer.") and "padding" not in key}
    return Traits(
        format="gguf",
        header={
            "architecture": architecture,
            **{k: _spelt(v) for k, v in header.items() if not _NO_BEARING.fullmatch(k)},
        },
        types=short_hash([tensor.type_id for tensor in gguf.tensors]),
        text=short_hash(text),
    )


def _flat(config: Json, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in config.items():
        if isinstance(value, dict):
            inner = {"text_config": "", "rope_scaling": "rope.", "rope_parameters": "rope."}.get(key, f"{key}.")
            yield from _flat(value, prefix + inner)
        elif value not in (None, "default"):
            yield _IN_BOTH.get(prefix + key, prefix + key), value


def _of_folder(folder: Path) -> Traits:
    config = dict(_flat(read_object(folder / "config.json")))
    types = {key: one for key, one in config.items() if re.match("(torch_)?dtype|quantization", key)}
    files = {name: sha256_file(folder / name) for name in _TEXT_FILES if (folder / name).is_file()}
    return Traits(
        format="safetensors",
        header={key: _spelt(one) for key, one in config.items() if not _NO_BEARING.fullmatch(key)},
        types=short_hash({key.removeprefix("torch_"): one for key, one in types.items()}),
        text=short_hash(files, config.get("eos_token_id")),
    )


def traits_of(path: Path) -> Traits:
    if path.is_dir() and not (path / "config.json").is_file():
        raise InputError(f"{path} has no config.json. Name a .gguf file, or the folder of a checkpoint.")
    return _of_folder(path) if path.is_dir() else _of_gguf(read_gguf(path))


def _can_be_compared(key: str, first: Traits, second: Traits) -> bool:
    has = [key in one.header for one in (first, second)]
    if first.format == second.format:  # transformers writes out more defaults with every version
        return first.format == "gguf" or all(has) or key.startswith("rope.")
    if key == CONTEXT:  # a converter may state a longer one
        return all(has) and (second.context_tokens or 0) < (first.context_tokens or 0) and second.format == "gguf"
    # Some kinds of scaling become a tensor of the GGUF.
    return key in _IN_BOTH.values() and (all(has) or (key == SCALING and has[second.format == "gguf"]))


def header_changes(first: Traits, second: Traits) -> list[Change]:
    values = {key: [one.header.get(key, _UNSET) for one in (first, second)] for key in first.header | second.header}
    return [
        Change(kind="header", name=key, first=before, second=after)
        for key, (before, after) in values.items()
        if before != after and _can_be_compared(key, first, second)
    ]


WEIGHTS = Change(kind="types", name="the weights")
UNREAD = Change(kind="unread", name="perhaps the tokenizer, the template or the end tokens")


def stated_changes(first: Traits | None, second: Traits | None) -> list[Change]:
    """Of two checkpoints that are not at hand."""
    if not (first and second):
        return [WEIGHTS, UNREAD]
    return [*header_changes(first, second), WEIGHTS, *[UNREAD] * (first.text != second.text)]


class Checkpoint:
    """A GGUF, or a folder with a config.json. What takes time is read only once it is needed."""

    def __init__(self, path: Path, read_gguf_tokenizer: Callable[[Path], Tokenizer]) -> None:
        self._path, self._read_gguf_tokenizer = path, read_gguf_tokenizer
        self._gguf = None if path.is_dir() else read_gguf(path)
        self.traits = _of_gguf(self._gguf) if self._gguf else traits_of(path)

    @cached_property
    def tensors(self) -> Tensors:
        with suppress(InputError):  # the engine may read what ec does not
            return tensors_of_gguf(self._gguf) if self._gguf else tensors_of_folder(self._path)
        return {}

    @cached_property
    def behaviour(self) -> Behaviour | None:
        with suppress(EcError):
            path = self._path
            return Behaviour(self._read_gguf_tokenizer(path) if self._gguf else ModelTokenizer(path.name, path))
        return None

    def changes(self, later: "Checkpoint") -> list[Change]:
        """The gravest first."""
        first, second, of_text = self.traits, later.traits, []
        if first.text != second.text:
            of_text = (
                behaviour_changes(self.behaviour, later.behaviour) if self.behaviour and later.behaviour else [UNREAD]
            )
        # A scheme of quantising safetensors has tensors of its own.
        is_packed = (
            first.format == "safetensors"
            and first.types != second.types
            and self.tensors.keys() != later.tensors.keys()
        )
        is_alike = first.format == second.format and self.tensors and later.tensors and not is_packed
        of_weights = list(weight_changes(self.tensors, later.tensors)) if is_alike else [WEIGHTS]
        return [*of_text, *header_changes(first, second), *sorted(of_weights, key=lambda one: one.kind == "types")]
