"""A job that sends requests, and keeps a receipt of them."""

from abc import abstractmethod
from functools import cached_property
from typing import Generic

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.client.connection import Connection
from enginecompare.client.receipt import ReceiptT
from enginecompare.client.targets import Target
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.prompts.prompt_set import BlockPrompts, load_prompts
from enginecompare.runs.artifacts import Deviation
from enginecompare.runs.run import Run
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
