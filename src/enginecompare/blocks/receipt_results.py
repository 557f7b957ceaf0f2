"""The results of a block that keeps a receipt of its requests for each label."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Generic

from typing_extensions import Self

from enginecompare.base.jsonio import expecting_layout
from enginecompare.blocks.block import Block
from enginecompare.blocks.records import Records
from enginecompare.blocks.results import Results
from enginecompare.client.receipt import ReceiptT
from enginecompare.inspection.inspection import Inspection
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.protocol.model import Pair
from enginecompare.runs.artifacts import Place
from enginecompare.schedule.tally import Tally
from enginecompare.stats.measure import Side


class ReceiptResults(Results, Generic[ReceiptT]):
    def __init__(self, block: Block, records: Records, place: Place[ReceiptT]) -> None:
        super().__init__(block, records)
        self._kind = place.kind
        self._disagreements: dict[int, list[str]] = {}
        self._tallies: list[Tally] = []
        self.receipts = self.read_receipts(place)

    def read_receipts(self, place: Place[ReceiptT]) -> dict[str, ReceiptT]:
        """By label, in the protocol's order of arms, each with recomputed values in place of the stored ones."""
        receipts = self.records.by_name(place, lambda receipt: receipt.label)
        for label, receipt in receipts.items():
            with expecting_layout(f"The receipt of {label}", "a receipt"):
                self._disagreements[id(receipt)] = receipt.recompute()
        return {arm: receipts[arm] for arm in self.protocol.arms if arm in receipts} | receipts

    def hold_against_plan(self, tally: Tally, receipt: ReceiptT | None) -> ReceiptT | None:
        """Note a receipt's tally, and give the receipt without the items that do not agree with the rest."""
        self._tallies.append(tally)
        if receipt is None:
            return receipt
        amiss = tally.outdated
        # Stale items that are all there is agree with each other, and the caveat says what they are.
        return receipt.without(amiss) if amiss and amiss != receipt.origins.keys() else receipt

    def tallies(self) -> Iterator[Tally]:
        return iter(self._tallies)

    @property
    def planned_labels(self) -> list[str]:
        """The arms that should have a receipt, and whatever else has one. None until there is a plan."""
        if not (self.parts and self.records.has_plan):
            return []
        return list(dict.fromkeys([*self.records.able_arms(self.block.name), *self.receipts]))

    def has(self, part: str, arm: str) -> bool:
        return arm in self.receipts

    def labels(self) -> list[str]:
        return list(self.receipts)

    @property
    def pairs(self) -> list[Pair]:
        return self.records.pairs(self.block.name, self.labels())

    def unlike(self, part: str, arm: str, other: Side[Self]) -> str | None:
        return self.receipts[arm].unlike(other.results.receipts[other.arm])

    @abstractmethod
    def frozen_and_used(self, receipt: ReceiptT) -> Iterator[tuple[str, object, object]]:
        """The frozen values that a receipt repeats."""

    def check(self, inspection: Inspection) -> None:
        """Also of receipts that `--out` has put elsewhere in the run."""
        for name in inspection.names_of(self._kind):
            with inspection.check("receipts") as check, check.on(name):
                check.count(1, "receipt")
                known = self.records.files.get(name)
                receipt = known if isinstance(known, self._kind) else self._kind.parse(inspection.artifacts[name], name)
                check.fail_each(name, self._disagreements[id(receipt)] if receipt is known else receipt.recompute())
                inspection.covered.add(name)
                inspection.require_frozen(name, self.frozen_and_used(receipt))
                self._check_prompts(inspection, name, receipt)

    def _check_prompts(self, inspection: Inspection, name: str, receipt: ReceiptT) -> None:
        with inspection.check("provenance") as check, check.on(name):
            index = inspection.record(PROMPT_INDEX, self.block.name)
            sent = {(request.prompt_id, request.prompt_sha256) for request in receipt.requests}
            for prompt_id, _ in sorted(sent - {(entry.id, entry.sha256) for entry in index.entries}):
                check.fail(f"{name}: the prompt {prompt_id} is not the one in the index")
            check.count(len(receipt.requests), "link")
