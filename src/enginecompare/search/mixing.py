"""A mix of types: which a tensor can have, how large the file is, the best for a size, and how to ask for it."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from enginecompare.base.errors import MachineError
from enginecompare.base.text import listing
from enginecompare.search.records import GroupCost, kind_and_layer
from enginecompare.search.splicing import in_groups, padded
from enginecompare.sources.gguf_header import GgufHeader, Tensor, read_gguf

Mix = dict[str, str]
"""The type of each tensor that is quantised."""

# By the block that a tensor's rows are a multiple of, the widest first. Every backend of llama.cpp runs them all, and
# none needs an imatrix.
_LADDERS = {
    256: ("Q8_0", "Q6_K", "Q5_K", "Q4_K", "IQ4_XS", "Q3_K", "Q2_K"),
    32: ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "IQ4_NL", "Q4_0"),
}
_NEVER_QUANTISED = re.compile(r"_norm\.|ffn_gate_inp|conv|pos(ition)?_embd")
# For the keys that llama-quantize adds.
_SPARE_BYTES = 1024
# The solver may pass a limit by a share of 1e-6.
_SLACK = 3e-6


@dataclass(frozen=True)
class Weights:
    """Of the unquantised model."""

    path: Path
    fixed: Collection[str] = ()
    """Further tensors that llama-quantize leaves as they are."""

    @cached_property
    def header(self) -> GgufHeader:
        return read_gguf(self.path)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.header.tensors}

    @cached_property
    def kinds(self) -> list[list[str]]:
        """The tensors that can be quantised, kind by kind. Those of one list have the same ladder."""
        groups: dict[tuple[int, int], list[str]] = {}
        for number, names in enumerate(in_groups(self.tensors, 1)):
            for name in (name for name in names if self._block(name)):
                groups.setdefault((number, self._block(name)), []).append(name)
        return list(groups.values())

    def _block(self, name: str) -> int:
        shape = self.tensors[name].shape
        is_matrix = sum(size > 1 for size in shape) > 1 and name.endswith("weight")
        if not is_matrix or name in self.fixed or _NEVER_QUANTISED.search(name):
            return 0
        return next((block for block in _LADDERS if shape[0] % block == 0), 0)

    @cached_property
    def ladders(self) -> dict[str, Sequence[str]]:
        return {name: _LADDERS[self._block(name)] for names in self.kinds for name in names}

    def bytes_of(self, mix: Mix) -> int:
        """Of these tensors alone."""
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        blocks = {name: GGML_QUANT_SIZES[GGMLQuantizationType[one]] for name, one in mix.items()}
        return sum(padded(self.tensors[name].weights * size // count) for name, (count, size) in blocks.items())

    @property
    def other_bytes(self) -> int:
        """Of the header, and of the tensors that stay as they are."""
        return self.header.size_bytes - sum(self.tensors[name].size_bytes for name in self.ladders) + _SPARE_BYTES

    def file_bytes(self, rung: int) -> int:
        """With every tensor in that type of its ladder."""
        return self.other_bytes + self.bytes_of({name: types[rung] for name, types in self.ladders.items()})

    def arguments(self, mix: Mix) -> tuple[str, list[str]]:
        """The type and the flags for llama-quantize. Every tensor is named, so that its own rules choose none."""
        flags, weights = [], Counter[str]()
        layers: dict[str, dict[str, list[int | None]]] = {}
        for name, wanted in mix.items():
            kind, layer = kind_and_layer(name)
            layers.setdefault(kind, {}).setdefault(wanted, []).append(layer)
            weights[wanted] += self.tensors[name].weights
        for kind, by_type in layers.items():
            # The first pattern that matches holds, so the commonest type needs no list.
            *rarer, commonest = sorted(by_type, key=lambda one: len(by_type[one]))
            starts = {one: rf"blk\.({'|'.join(map(str, by_type[one]))})\." for one in rarer}
            for one, start in (starts | {commonest: "^" if by_type[commonest] == [None] else r"\."}).items():
                flags += ["--tensor-type", rf"{start}{re.escape(kind)}\.weight={one.lower()}"]
        return weights.most_common(1)[0][0], flags

    def require_types(self, made: Mapping[str, Tensor], mix: Mix) -> None:
        """llama-quantize falls back to other types in silence."""
        if wrong := [
            f"{name} is {made[name].type_name}, not {one}" for name, one in mix.items() if made[name].type_name != one
        ]:
            raise MachineError(f"llama-quantize has not made what was asked for: {listing(wrong, 3)}. Try a newer one.")


def best_types(groups: Sequence[GroupCost], *, most_bytes: float = np.inf, most_kl: float = np.inf) -> list[str] | None:
    """A type for each group: of the least KL within `most_bytes`, or of the fewest bytes within `most_kl`."""
    from scipy.optimize import LinearConstraint, milp

    choices = [(number, name) for number, group in enumerate(groups) for name in group.costs]
    # In units that suit the solver's tolerances.
    costs = np.array([groups[number].costs[name] for number, name in choices]) * 1e4
    sizes = np.array([groups[number].sizes[name] for number, name in choices]) / 1e3
    one_each = np.array([[own == number for own, _ in choices] for number in range(len(groups))], float)
    limits = LinearConstraint(np.array([sizes, costs]), 0, [most_bytes / 1e3 * (1 - _SLACK), most_kl * 1e4])
    goal = costs if most_kl == np.inf else sizes
    found = milp(goal, constraints=[LinearConstraint(one_each, 1, 1), limits], integrality=1, bounds=(0, 1))
    return [name for (_, name), taken in zip(choices, found.x, strict=True) if taken > 0.5] if found.success else None


def mix_of(groups: Sequence[GroupCost], types: Sequence[str]) -> Mix:
    return {name: one for group, one in zip(groups, types, strict=True) for name in group.tensors}
