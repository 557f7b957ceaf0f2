"""What is really in a checkpoint. A label such as Q4_K_M can hide a fall-back to wider types."""

import math
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from enginecompare.base.console import warn
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import read_object
from enginecompare.base.tensors import FLOAT_TYPES, read_header
from enginecompare.sources.gguf_header import checkpoints_among, read_gguf
from enginecompare.sources.patterns import matching
from enginecompare.sources.record import SourceFacts

_ONE_WEIGHT_EACH = (*FLOAT_TYPES, "F8_E4M3", "F8_E5M2")
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def describe_checkpoint(folder: Path, names: Collection[str]) -> SourceFacts:
    """Nothing, unless these files are one model."""
    if "config.json" in names and (shards := _safetensors_of_the_model(folder, names)):
        try:
            return _describe_safetensors([folder / name for name in shards])
        except InputError as error:  # the engine may read what ec does not
            warn(f"{error} The checkpoint's size and bits per weight are not recorded.")
            return SourceFacts()
    ggufs = checkpoints_among(names)
    return describe_gguf(folder / ggufs[0]) if len(ggufs) == 1 else SourceFacts()


def describe_gguf(path: Path) -> SourceFacts:
    header = read_gguf(path)
    if not header.weights:  # a vocabulary alone
        return SourceFacts()
    return SourceFacts(
        weights=header.weights,
        bits_per_weight=8 * sum(tensor.size_bytes for tensor in header.tensors) / header.weights,
        tensor_types=dict(Counter(tensor.type_name for tensor in header.tensors).most_common()),
        checkpoint_bytes=sum(file.stat().st_size for file in header.files),
    )


def _safetensors_of_the_model(folder: Path, names: Collection[str]) -> list[str]:
    """As transformers chooses them: some repositories hold the same weights twice."""
    if _WHOLE in names:
        return [_WHOLE]
    listed = read_object(folder / _INDEX).get("weight_map") if _INDEX in names else None
    shards = matching(names, ["*.safetensors"])
    return [name for name in shards if name in listed.values()] if isinstance(listed, dict) else shards


def _describe_safetensors(files: list[Path]) -> SourceFacts:
    tensors = [item for file in files for item in read_header(file).tensors.items()]
    facts = SourceFacts(
        tensor_types=dict(Counter(tensor.dtype for _, tensor in tensors).most_common()),
        checkpoint_bytes=sum(file.stat().st_size for file in files),
    )
    # Scales take room, and are no weights. How many weights an integer holds, only its format knows.
    counted = [tensor for name, tensor in tensors if "scale" not in name.rpartition(".")[2]]
    is_packed = any(len(tensor.shape) > 1 and tensor.dtype not in _ONE_WEIGHT_EACH for tensor in counted)
    if not is_packed and (weights := sum(math.prod(tensor.shape) for tensor in counted)):
        facts.weights, facts.bits_per_weight = weights, 8 * sum(tensor.nbytes for _, tensor in tensors) / weights
    return facts
