"""What each group of a model's tensors costs in each type.

A trial is the model itself with one group quantised. Each kind of tensor is measured in every type. In one type of
about 4.5 bits, the costliest group is then halved again and again, which finds the few layers that matter most.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from enginecompare.base.console import Advance
from enginecompare.search.mixing import Mix, Weights
from enginecompare.search.records import CostLog, GroupCost, group_of
from enginecompare.search.splicing import Splice
from enginecompare.search.trials import Probe, Trials, Variant
from enginecompare.sources.gguf_header import Tensor, packed_values, read_gguf
from enginecompare.sources.quantising import Quantiser

_HALVINGS, _PROBED = 24, 3
# A cost that is smaller still is noise, and must not make a group free.
_LEAST_NATS = 1e-6


@dataclass
class CostSearch:
    trials: Trials
    log: CostLog
    weights: Weights
    model: Variant
    quantiser: Quantiser
    probes: Callable[[], Sequence[Probe]]
    folder: Path
    _made: Mix = field(default_factory=dict)

    def __post_init__(self) -> None:
        if (maker := self.quantiser.identity) not in self.log.fixed:  # only llama-quantize knows what it leaves alone
            widest = self._rung(0)
            made = self._quantised(widest)
            self.log.fixed[maker] = [name for name, wanted in widest.items() if made[name].type_name != wanted]
        self.weights = replace(self.weights, fixed=self.log.fixed[maker])

    def _rung(self, rung: int) -> Mix:
        """Each tensor in that type of its ladder, or in the last."""
        return {name: types[min(rung, len(types) - 1)] for name, types in self.weights.ladders.items()}

    def _quantised(self, mix: Mix) -> dict[str, Tensor]:
        """Only one such file is on disk at a time."""
        path = self.folder / f"{'-'.join(sorted(set(mix.values())))}.gguf"
        if any(self._made.get(name) != wanted for name, wanted in mix.items()) or not path.is_file():
            for earlier in self.folder.glob("[IQ]*.gguf"):
                earlier.unlink()
            self.quantiser.quantise(self.weights.path, path, *self.weights.arguments(mix))
            self._made = mix
        return {tensor.name: tensor for tensor in read_gguf(path).tensors}

    @cached_property
    def _splice(self) -> Splice:
        return Splice(self.folder, self.weights.tensors)

    def _spliced(self, mix: Mix, names: Sequence[str]) -> Path:
        made = self._quantised(mix)
        self.weights.require_types(made, {name: mix[name] for name in names})
        tensors = {**self.weights.tensors, **{name: made[name] for name in names}}
        return self._splice.assemble(packed_values(self.weights.header), tensors)

    def kl(self, mix: Mix, names: Sequence[str]) -> float:
        """Of the model in which only these tensors have the types of a mix."""
        types = {name: mix[name] for name in names}
        label = f"{group_of(names)} as {'+'.join(sorted(set(types.values())))}"
        identity = [self.quantiser.identity, types]
        variant = replace(self.model, label=label, identity=identity, gguf=partial(self._spliced, mix, names))
        return max(_LEAST_NATS, self.trials.loss(variant, self.probes(), must_run=True))

    def measure(self, advance: Advance) -> list[GroupCost]:
        weights, costs, groups = self.weights, dict[tuple[str, str], float](), dict[tuple[str, ...], float]()
        for rung in range(max(map(len, weights.ladders.values()))):
            mix = self._rung(rung)
            for kind in (kind for kind in weights.kinds if rung < len(weights.ladders[kind[0]])):
                costs[kind[0], mix[kind[0]]] = self.kl(mix, kind)
                advance(1)
            if rung == _PROBED:
                groups = self._halved(mix, {tuple(one): costs[one[0], mix[one[0]]] for one in weights.kinds}, advance)
        probed, found = self._rung(_PROBED), []
        for kind in weights.kinds:
            own = {names: cost for names, cost in groups.items() if names[0] in kind}
            for names, cost in sorted(own.items(), key=lambda one: kind.index(one[0][0])):
                types, share = weights.ladders[names[0]], cost / sum(own.values())
                sizes = {one: weights.bytes_of(dict.fromkeys(names, one)) for one in types}
                shared = {one: share * costs[kind[0], one] for one in types}
                place = dict(group_of(names))
                found.append(GroupCost(**place, tensors=[*names], sizes=sizes, costs=shared, probed=probed[names[0]]))
        return found

    def _halved(
        self, mix: Mix, kinds: Mapping[tuple[str, ...], float], advance: Advance
    ) -> dict[tuple[str, ...], float]:
        groups = dict(kinds)
        for _ in range(halvings(self.weights)):
            names = max((names for names in groups if names[1:]), key=groups.__getitem__)
            del groups[names]
            for half in (names[: len(names) // 2], names[len(names) // 2 :]):
                groups[half] = self.kl(mix, half)
                advance(1)
        return groups


def halvings(weights: Weights) -> int:
    return min(_HALVINGS, len(weights.ladders) - len(weights.kinds))


def trial_count(weights: Weights) -> int:
    return sum(len(weights.ladders[names[0]]) for names in weights.kinds) + 2 * halvings(weights)
