"""The requests of Block L's stages."""

from collections.abc import Mapping

from enginecompare.base.errors import InputError
from enginecompare.blocks.long_output.receipt import StageSlot
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.stages import BlockL
from enginecompare.protocol.tasks import Content


def declared_stages(protocol: Protocol) -> BlockL:
    if protocol.block_l is None:
        raise InputError("This protocol has no Block L.")
    return protocol.block_l


def grades_answers(protocol: Protocol) -> bool:
    """Whether every prompt of the block has an answer to grade by."""
    return has_answers(protocol, *declared_stages(protocol).contents.values())


def has_answers(protocol: Protocol, *contents: Content) -> bool:
    """Whether all their tasks are graded as short answers."""
    return all(protocol.tasks[name].has_answers for content in contents for name in content.tasks)


def stages_of(block: BlockL, arm: str) -> list[str]:
    """An arm that the protocol does not know runs every stage."""
    return [name for name, stage in block.stages.items() if arm in (stage.arms or [arm]) or arm not in block.arms]


def plan_stage(block: BlockL, name: str, prompts: Mapping[str, int]) -> list[StageSlot]:
    stage, seed = block.stages[name], block.seed + 10**6 * list(block.stages).index(name)
    return [
        StageSlot(
            stage=name, content=content, prompt_index=index, rep=rep, seed=seed + 10**5 * place + 1000 * index + rep
        )
        for rep in range(stage.first_replicate, stage.first_replicate + stage.replicates)
        for index in range(stage.prompts or max(prompts.values()))
        for place, content in enumerate(block.contents)
        if index < prompts[content]
    ]
