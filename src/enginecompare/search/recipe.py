"""What the run that confirms a recipe comes to: the mix only if it has earned that, and else a stock type."""

from dataclasses import dataclass, replace
from functools import cached_property

from enginecompare.base.files import format_bytes
from enginecompare.blocks.records import Records
from enginecompare.compare.measure import RATIO
from enginecompare.compare.pick import pick
from enginecompare.protocol.sources import GgufSource
from enginecompare.search.records import COSTS, Costs


@dataclass(frozen=True)
class Recipe:
    records: Records
    costs: Costs

    @classmethod
    def in_run(cls, records: Records) -> "Recipe | None":
        costs = records.find(COSTS)
        return cls(records, costs) if costs else None

    @cached_property
    def choice(self) -> tuple[str | None, str]:
        """The arm to take, and why."""
        records, ladder = self.records, self.records.ladder
        if ladder is None or not ladder.rungs:
            return None, "No file has been measured whole, so none is chosen."
        if not ladder.max_size:
            picked = pick(records.decisions, records.sizes, ladder)
            is_stock = picked.arms and picked.arms[0] not in self.costs.mixes
            return [*picked.arms, None][0], picked.sentence + " That is a stock type." * bool(is_stock)
        fitting = sorted((one for one in ladder.rungs if one.size <= ladder.max_size), key=lambda one: one.kl)
        mix, stock = (
            next((one for one in fitting if (one.arm in self.costs.mixes) == own), None) for own in (True, False)
        )
        if not (mix and stock):
            only, limit = mix or stock, format_bytes(ladder.max_size)
            return (
                (only.arm, f"Take {only.arm}, the only kind that fits in {limit}.")
                if only
                else (None, f"No file fits in {limit}.")
            )
        ratio = ladder.log_ratio(stock.arm, mix.arm)
        measure = records.measures[f"{ladder.part}.kl"]
        spelt = ratio and ratio.is_claimable and replace(measure, scale=RATIO).spell_interval(ratio.widest)
        against = f"{spelt or 'about'} the KL of {stock.arm}, the best stock type that fits"
        if ladder.is_closer(mix.arm, stock.arm):
            return mix.arm, f"Take the mix ({format_bytes(mix.size)}): it has {against} ({format_bytes(stock.size)})."
        return (
            stock.arm,
            f"Take {stock.arm} ({format_bytes(stock.size)}). The mix is not decidedly better: it has {against}.",
        )

    def arguments(self, arm: str, imatrix: str, model: object, out: object) -> list[str]:
        """The command that makes an arm's file without ec."""
        source = self.records.protocol.sources[self.records.protocol.arms[arm].model or ""]
        assert isinstance(source, GgufSource)
        flags = [*["--imatrix", imatrix] * bool(source.imatrix), *source.flags]
        return ["llama-quantize", *flags, str(model), str(out), source.quantisation]
