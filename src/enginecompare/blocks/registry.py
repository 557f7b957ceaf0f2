"""The blocks there are. Other packages add theirs through an entry point."""

from collections.abc import Iterator
from importlib.metadata import entry_points
from itertools import product
from pathlib import Path

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.text import unknown_name
from enginecompare.blocks.block import Block
from enginecompare.blocks.generated.block import GeneratedText
from enginecompare.blocks.long_output.block import LongOutput
from enginecompare.blocks.precision.block import Precision
from enginecompare.blocks.records import Records
from enginecompare.blocks.throughput.block import Throughput
from enginecompare.engines.arms import arm_engine
from enginecompare.protocol.bundle import Bundle, load_bundle
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.part import unknown_names
from enginecompare.protocol.toml_file import Problem, problems_error
from enginecompare.runs import layout
from enginecompare.runs.run import Run

ENTRY_POINT_GROUP = "enginecompare.blocks"
BUILT_IN_BLOCKS: tuple[Block, ...] = (Precision(), GeneratedText(), Throughput(), LongOutput())


def _added_block(name: str) -> Block:
    entries = {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in entries:
        raise InputError(f"{unknown_name('block', name, sorted(entries))} Install the package that adds it.")
    try:
        kind = entries[name].load()
    except (ImportError, AttributeError) as error:
        raise MachineError(f"The block {name} ({entries[name].value}) cannot be imported: {error}") from error
    if not (isinstance(kind, type) and issubclass(kind, Block) and kind.name == name):
        raise MachineError(f"The block {name} ({entries[name].value}) is not a subclass of Block with that name.")
    return kind()


def blocks_of(protocol: Protocol) -> list[Block]:
    """In the order in which they are measured and shown."""
    return [*BUILT_IN_BLOCKS, *map(_added_block, protocol.blocks)]


def declared_blocks(protocol: Protocol) -> list[Block]:
    return [block for block in blocks_of(protocol) if block.parts(protocol)]


def records_of(run: Run) -> Records:
    return Records(run, blocks_of(run.protocol))


def load_protocol(folder: Path, *, alone: bool = False) -> Bundle:
    """A protocol's bundle, once its blocks and measures are known to exist."""
    bundle = load_bundle(folder, alone=alone)
    if problems := list(_block_problems(bundle.protocol)) or list(_measure_problems(bundle.protocol)):
        raise problems_error(bundle.chain, problems)
    return bundle


def _block_problems(protocol: Protocol) -> Iterator[Problem]:
    taken = [*(block.letter for block in BUILT_IN_BLOCKS), *layout.FOLDERS, layout.SEARCHES, *protocol.panels]
    for name in protocol.blocks:
        if name.casefold() in map(str.casefold, taken):
            yield ("blocks", name), f"The name {name!r} is taken by a block, a panel or a folder of the run."
            continue
        try:
            _added_block(name)
        except InputError as error:
            yield ("blocks", name), str(error)


def _measure_problems(protocol: Protocol) -> Iterator[Problem]:
    measures = [measure for block in blocks_of(protocol) for measure in block.measures(protocol)]
    asked_anyway = {name for question in protocol.own_questions for name in question.measures}
    arms_of = {one.name: protocol.parts[one.part].measured_arms for one in measures if one.name not in asked_anyway}
    for index, comparison in enumerate(protocol.comparisons):
        key = "comparisons", index, "measures"
        yield from unknown_names(key, "measure", comparison.measures, arms_of)
        for name, arm in product(comparison.measures, comparison.pair):
            if name in arms_of and arm not in arms_of[name]:
                yield key, f"Arm {arm} is not among the arms that {name} is measured on."


def inabilities(run: Run) -> dict[str, dict[str, str]]:
    """For each panel and block, the arms that cannot do it and why. Every arm's settings are checked on the way."""
    protocol = run.protocol
    engines = {name: arm_engine(run, name) for name in protocol.used_arms}
    return {
        part: {
            arm: reason
            for arm in protocol.parts[part].measured_arms
            if (reason := block.cannot(run, part, engines[arm]))
        }
        for block in blocks_of(protocol)
        for part in block.parts(protocol)
    }
