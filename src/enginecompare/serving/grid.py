"""Block T's plan: which requests go out, in which groups, with which seeds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from enginecompare.base.jsonio import Json
from enginecompare.protocol.blocks import BlockT, Cells


@dataclass(frozen=True)
class PlannedRequest:
    prompt_index: int
    stream: int
    seed: int


@dataclass(frozen=True)
class Batch:
    kind: str
    rep: int
    length: int
    content: str
    level: int
    groups: tuple[tuple[PlannedRequest, ...], ...]

    @property
    def head(self) -> Json:
        return {"kind": self.kind, "rep": self.rep, "length": self.length, "content": self.content, "level": self.level}

    @property
    def key(self) -> str:
        return batch_key(self.head)

    @property
    def requests(self) -> list[PlannedRequest]:
        return [request for group in self.groups for request in group]


def batch_key(batch: Json) -> str:
    return "/".join(str(batch[name]) for name in ("kind", "rep", "length", "content", "level"))


def _groups(level: int, prompts: int, seed: int) -> tuple[tuple[PlannedRequest, ...], ...]:
    if level == 1:
        return tuple((PlannedRequest(index, index, seed + index),) for index in range(prompts))
    return (tuple(PlannedRequest(stream % prompts, stream, seed + stream) for stream in range(level)),)


def skip_reason(block: BlockT, arm: str, length: int, content: str, level: int) -> str | None:
    return next((skip.reason for skip in block.skips if skip.covers(arm, length, content, level)), None)


def grid_cells(block: BlockT) -> Iterator[tuple[int, str, int]]:
    """Every cell in the order of measurement, with the declared skips."""
    for length, content, level in product(block.lengths, block.contents, block.levels):
        if length in block.lengths_of(content):
            yield length, content, level


def plan_batches(block: BlockT, arm: str, prompts: Mapping[str, int], part: Cells, replicates: int) -> list[Batch]:
    """The warm-up, a part of the grid and the cached cell. Seeds count in the whole grid, whatever the part."""
    batches = []
    if warmup := block.warmup:
        groups = _groups(warmup.level, prompts[warmup.content], warmup.seed)
        batches.append(Batch("warmup", -1, warmup.length, warmup.content, warmup.level, groups))
    for rep, (length, content, level) in product(range(replicates), grid_cells(block)):
        if part.covers(arm, length, content, level) and not skip_reason(block, arm, length, content, level):
            places = block.lengths.index(length), list(block.contents).index(content), block.levels.index(level)
            seed = block.seed + 10**7 * rep + 10**6 * places[0] + 10**5 * places[1] + 10**4 * places[2]
            batches.append(Batch("measured", rep, length, content, level, _groups(level, prompts[content], seed)))
    if cached := block.cached:
        sends = tuple((PlannedRequest(0, 0, cached.seed + index),) for index in range(cached.requests))
        batches.append(Batch("cached", 0, cached.length, cached.content, 1, sends))
    return batches
