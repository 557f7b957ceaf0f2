"""The defaults that depend on other keys. With them, a protocol typed by hand is as good as one from `ec init`."""

from typing import TypeVar

from enginecompare.protocol.fields import Record
from enginecompare.protocol.grid import OWN_LENGTH, BlockT, Rounds, Warmup
from enginecompare.protocol.model import ARMS_IN_TITLE, Protocol
from enginecompare.protocol.stages import AnalysisSizes, BlockL
from enginecompare.protocol.tasks import tasks_of

RecordT = TypeVar("RecordT", bound=Record)


def with_defaults(protocol: Protocol) -> Protocol:
    grid, stages, generated = protocol.block_t, protocol.block_l, protocol.generated
    if generated:  # each look starts the arms again
        arms = (protocol.arms.get(arm) for arm in generated.measured_arms)
        generated = _filled(generated, stop_early=all(arm and arm.engine == "url" for arm in arms))
    parts = {"block_t": grid and _grid(grid), "block_l": stages and _stages(stages, protocol), "generated": generated}
    title = protocol.title.replace(ARMS_IN_TITLE, protocol.arms_in_words)
    return protocol.model_copy(update={"title": title, **{key: part for key, part in parts.items() if part}})


def _filled(record: RecordT, **defaults: object) -> RecordT:
    return record.model_copy(update={key: one for key, one in defaults.items() if key not in record.model_fields_set})


def _grid(block: BlockT) -> BlockT:
    content = next(iter(block.contents))
    length = block.lengths_of(content)[0]
    warmup = Warmup(content=content) if length == OWN_LENGTH else Warmup(content=content, length=length)
    is_one_by_one = block.drift or "replicates" in block.model_fields_set
    return _filled(block, rounds=None if is_one_by_one else Rounds(), warmup=warmup)


def _stages(block: BlockL, protocol: Protocol) -> BlockL:
    tasks = (protocol.tasks.get(name) for name in tasks_of(block.contents))
    is_graded = all(one and one.has_answers for one in tasks)
    if is_graded:
        stages = {name: _filled(stage, gates=("log", "memory")) for name, stage in block.stages.items()}
        block = block.model_copy(update={"stages": stages})
    largest = AnalysisSizes()
    window = max(8, min(largest.window, next(iter(block.stages.values())).cap // 2))
    sizes = AnalysisSizes(window=window, ngram=min(largest.ngram, window // 8), rate_bucket=window // 2)
    return _filled(block, greedy=is_graded, analysis=sizes)
