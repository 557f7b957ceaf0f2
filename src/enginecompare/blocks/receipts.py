"""What the blocks that send requests share: a job that keeps a receipt, and results that are read from receipts."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Generic

from typing_extensions import Self

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, expecting_layout
from enginecompare.blocks.block import Block, Results
from enginecompare.blocks.records import Records
from enginecompare.client.connection import Connection
from enginecompare.client.receipt import ReceiptT
from enginecompare.client.targets import Target
from enginecompare.compare.measure import Side
from enginecompare.inspection.inspection import Inspection
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.prompts.prompt_set import BlockPrompts, load_prompts
from enginecompare.protocol.model import Pair
from enginecompare.runs.artifacts import Deviation, RecordPath
from enginecompare.runs.run import Run
from enginecompare.schedule.coverage import Coverage
from enginecompare.schedule.engines import ForRequests
from enginecompare.schedule.step import Job, WorkT


class ReceiptJob(Job[Connection, WorkT], Generic[ReceiptT, WorkT]):
    prompts: BlockPrompts

    def __init__(self, run: Run, part: str, target: Target, extra_body: Json, name: str, subject: str) -> None:
        super().__init__(run, part, ForRequests(target, extra_body), target.receipt_name(name), subject)
        self.target, self.extra_body = target, extra_body

    @abstractmethod
    def new_receipt(self) -> ReceiptT: ...

    @cached_property
    def record(self) -> ReceiptT:
        new = self.new_receipt()
        receipt = self.run.read(self.name, type(new)) or new
        if receipt.label != new.label:
            raise InputError(f"{self.name} is the receipt of {receipt.label}. Choose another file.")
        return receipt

    def check_inputs(self) -> None:
        super().check_inputs()
        self.prompts = load_prompts(self.run, self.part)

    def deviations(self) -> list[Deviation]:
        return self.target.deviations(self.run)

    def begin(self, session: Connection, work: WorkT) -> None:
        session.begin(self.record, self.extra_body)

    def write(self) -> None:
        receipt, index = self.record, PROMPT_INDEX.path(self.part)
        launches = {origin.launch for origins in receipt.origins.values() for origin in origins}
        inputs = self.run.inputs(index, *sorted(filter(None, launches)))
        receipt.index_sha256 = inputs[index]
        self.run.write(self.name, receipt, inputs, self.deviations())


class ReceiptResults(Results, Generic[ReceiptT]):
    def __init__(self, block: Block, records: Records, place: RecordPath[ReceiptT]) -> None:
        super().__init__(block, records)
        self._kind = place.kind
        self._disagreements: dict[int, list[str]] = {}
        self._coverages: list[Coverage] = []
        self.receipts = self.read_receipts(place)

    def read_receipts(self, place: RecordPath[ReceiptT]) -> dict[str, ReceiptT]:
        """By label, in the protocol's order of arms, each with recomputed values in place of the stored ones."""
        receipts = self.records.by_name(place, lambda receipt: receipt.label)
        for label, receipt in receipts.items():
            with expecting_layout(f"The receipt of {label}", "a receipt"):
                self._disagreements[id(receipt)] = receipt.recompute()
        return {arm: receipts[arm] for arm in self.protocol.arms if arm in receipts} | receipts

    def hold_against_plan(self, coverage: Coverage, receipt: ReceiptT | None) -> ReceiptT | None:
        """Note a receipt's coverage, and give the receipt without the items that do not agree with the rest."""
        self._coverages.append(coverage)
        if receipt is None:
            return None
        amiss = coverage.outdated
        # Stale items that are all there is agree with each other, and the caveat says what they are.
        return receipt.without(amiss) if amiss and amiss != receipt.origins.keys() else receipt

    def coverages(self) -> Iterator[Coverage]:
        return iter(self._coverages)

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

    def drafted(self, arm: str) -> bool | None:
        if arm not in self.receipts:
            return None
        timings = (request.server_timings for request in self.receipts[arm].requests)
        return any(isinstance(one, dict) and one.get("draft_n") for one in timings)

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
