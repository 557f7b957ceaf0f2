"""A receipt of Block T, as a step reads and writes it."""

from collections.abc import Sequence
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.blocks.throughput.receipt import GridReceipt
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.runs.artifacts import Deviation
from enginecompare.runs.run import Run


def read_receipt(run: Run, name: str | Path, label: str, phase: str = "main") -> GridReceipt:
    """An empty one, if there is none."""
    receipt = run.read(name, GridReceipt)
    if receipt is None:
        return GridReceipt(label=label, block="T", phase=phase, batches=[], abandoned=[])
    if (receipt.label, receipt.phase) != (label, phase):
        raise InputError(f"{name} is the receipt of {receipt.label} ({receipt.phase}). Choose another file.")
    return receipt


def save_receipt(
    run: Run, name: str | Path, receipt: GridReceipt, deviations: Sequence[Deviation], coming_from: str | None = None
) -> None:
    """`coming_from` is the launch of the batches that are about to be appended."""
    index, launches = PROMPT_INDEX.path("t"), {coming_from, *(batch.launch for batch in receipt.batches)}
    inputs = run.inputs(index, *sorted(filter(None, launches)))
    receipt.index_sha256 = inputs[index]
    run.write(name, receipt, inputs, deviations)
