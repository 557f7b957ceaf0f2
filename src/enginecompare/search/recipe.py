"""What the run that confirms a recipe comes to: the mix only if it has earned that, and else a stock type."""

from dataclasses import dataclass, replace
from functools import cached_property

from enginecompare.base.files import format_bytes
from enginecompare.blocks.records import Records
from enginecompare.compare.ladder import Ladder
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
        if ladder.max_size:
            return self._of_a_size(ladder, ladder.max_size)
        arms, sentence = pick(records.decisions, records.sizes, ladder)
        is_stock = bool(arms) and arms[0] not in self.costs.mixes
        return arms[0] if arms else None, sentence + " That is a stock type." * is_stock

    def _of_a_size(self, ladder: Ladder, limit: int) -> tuple[str | None, str]:
        fitting = [one.arm for one in sorted(ladder.rungs, key=lambda one: one.kl) if one.size <= limit]
        mix = next((arm for arm in fitting if arm in self.costs.mixes), None)
        stock = next((arm for arm in fitting if arm not in self.costs.mixes), None)
        if not fitting:
            return None, f"No file fits in {format_bytes(limit, 4)}."
        if not (mix and stock):
            return fitting[0], f"Take {fitting[0]}: no sound {'stock type' if mix else 'mix'} fits."
        ratio, measure = ladder.log_ratio(stock, mix), replace(self.records.measures[f"{ladder.part}.kl"], scale=RATIO)
        kl = f"{measure.spell_interval(ratio.widest)} the KL" if ratio and ratio.is_claimable else "an unknown share"
        against = f"it has {kl} of {stock}, the best stock type that fits{self._speed(stock, mix)}."
        if ladder.is_closer(mix, stock):
            return mix, f"Take the mix: {against}"
        return stock, f"Take {stock}. The mix is not decidedly better: {against}"

    def _speed(self, stock: str, mix: str) -> str:
        measure = self.records.measures.get("t.decode") if "t" in self.records.protocol.parts else None
        decision = measure and self.records.decision(measure, (stock, mix))
        is_sound = decision and decision.change and decision.outcome != "not checked"
        return f", and {decision.change} its decode rate" if decision and is_sound else ""

    def arguments(self, arm: str, imatrix: str, model: object, out: object) -> list[str]:
        """The command that makes an arm's file without ec."""
        source = self.records.protocol.sources[self.records.protocol.arms[arm].model or ""]
        assert isinstance(source, GgufSource)
        flags = [*["--imatrix", imatrix] * bool(source.imatrix), *source.flags]
        return ["llama-quantize", *flags, str(model), str(out), source.quantisation]
