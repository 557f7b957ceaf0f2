"""Block T's plan: which requests go out, in which groups, with which seeds."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from enginecompare.base.errors import InputError
from enginecompare.base.text import resolve_name
from enginecompare.blocks.throughput.receipt import BatchSlot, GridCell
from enginecompare.protocol.grid import MAX_REPLICATES, BlockT, Cells, Drift
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.tasks import MAX_STREAMS
from enginecompare.runs.artifacts import Deviation


@dataclass(frozen=True)
class PlannedRequest:
    prompt_index: int
    stream: int
    seed: int


@dataclass(frozen=True)
class PlannedBatch:
    slot: BatchSlot
    groups: tuple[tuple[PlannedRequest, ...], ...]
    due_s: tuple[float, ...] = ()
    """Under sustained load: when each request is due, within `seconds`."""
    seconds: float = 0

    @property
    def seeds(self) -> list[int]:
        return [request.seed for group in self.groups for request in group]


def _groups(level: int, prompts: int, seed: int) -> tuple[tuple[PlannedRequest, ...], ...]:
    if level == 1:
        return tuple((PlannedRequest(index, index, seed + index),) for index in range(prompts))
    return (tuple(PlannedRequest(stream % prompts, stream, seed + stream) for stream in range(level)),)


def skip_reason(block: BlockT, arm: str, cell: GridCell) -> str | None:
    return next((skip.reason for skip in block.skips if skip.covers(arm, *cell)), None)


def grid_cells(block: BlockT) -> list[GridCell]:
    """Every cell in the order of measurement, with the declared skips."""
    cells = (GridCell(*cell) for cell in product(block.lengths, block.contents, block.levels))
    return [cell for cell in cells if cell.length in block.lengths_of(cell.content)]


def cell_seed(block: BlockT, rep: int, cell: GridCell) -> int:
    places = block.lengths.index(cell.length), list(block.contents).index(cell.content), block.levels.index(cell.level)
    return block.seed + 10**7 * rep + 10**6 * places[0] + 10**5 * places[1] + 10**4 * places[2]


def cached_batches(block: BlockT) -> list[PlannedBatch]:
    if not (cached := block.cached):
        return []
    slot = BatchSlot(kind="cached", rep=0, length=cached.length, content=cached.content, level=1)
    return [PlannedBatch(slot, tuple((PlannedRequest(0, 0, cached.seed + index),) for index in range(cached.requests)))]


def plan_batches(
    block: BlockT, arm: str, prompts: Mapping[str, int], chosen: Cells, replicates: int
) -> list[PlannedBatch]:
    """The warm-up, the chosen cells and the cached cell. Seeds count in the whole grid, whatever is chosen."""
    batches = []
    if warmup := block.warmup:
        slot = BatchSlot(kind="warmup", rep=-1, length=warmup.length, content=warmup.content, level=warmup.level)
        batches.append(PlannedBatch(slot, _groups(warmup.level, prompts[warmup.content], warmup.seed)))
    for rep, cell in product(range(replicates), grid_cells(block)):
        if chosen.covers(arm, *cell) and not skip_reason(block, arm, cell):
            length, content, level = cell
            slot = BatchSlot(kind="measured", rep=rep, length=length, content=content, level=level)
            batches.append(PlannedBatch(slot, _groups(level, prompts[content], cell_seed(block, rep, cell))))
    return batches + cached_batches(block)


@dataclass(frozen=True, kw_only=True)
class Subset:
    """Some of the grid, as flags choose it. What is left empty is as frozen."""

    lengths: tuple[int, ...] = ()
    contents: tuple[str, ...] = ()
    levels: tuple[int, ...] = ()
    replicates: int | None = None
    warmup: bool = True
    cached: bool = True

    def plan(self, block: BlockT, arm: str, prompts: Mapping[str, int], drift: Drift | None) -> list[PlannedBatch]:
        for length in self.lengths:
            resolve_name("length", str(length), map(str, block.lengths))
        if not all(1 <= level <= MAX_STREAMS for level in self.levels):
            raise InputError(f"A level lies between 1 and {MAX_STREAMS}.")
        if (self.replicates or 0) > MAX_REPLICATES:
            raise InputError(f"There may be at most {MAX_REPLICATES} replicates, as in a protocol.")
        levels = tuple(dict.fromkeys((*block.levels, *self.levels)))
        if len(levels) > 10:
            raise InputError("With those of the protocol there may be at most 10 levels, or seeds would collide.")
        whole = drift or Cells()
        chosen = Cells(
            lengths=self.lengths or whole.lengths,
            contents=tuple(resolve_name("content", name, block.contents) for name in self.contents) or whole.contents,
            levels=self.levels or whole.levels,
        )
        changes = {
            "levels": levels,
            "seed": drift.seed if drift and drift.seed is not None else block.seed,
            "warmup": block.warmup if self.warmup else None,
            "cached": block.cached if self.cached and not drift else None,
        }
        replicates = self.replicates or (min(drift.replicates, block.replicates) if drift else block.replicates)
        batches = plan_batches(block.model_copy(update=changes), arm, prompts, chosen, replicates)
        if self != Subset() and not any(batch.slot.kind == "measured" for batch in batches):
            raise InputError("These flags select no cell of the grid, or only declared skips.")
        return batches

    def deviations(self, block: BlockT) -> list[Deviation]:
        frozen = Subset(
            lengths=block.lengths, contents=tuple(block.contents), levels=block.levels, replicates=block.replicates
        )
        return [
            Deviation(key=f"block_t.{name}", frozen=getattr(frozen, name), used=used)
            for name, used in vars(self).items()
            if used != getattr(Subset(), name)
        ]


def declared_grid(protocol: Protocol) -> BlockT:
    if protocol.block_t is None:
        raise InputError("This protocol has no Block T.")
    return protocol.block_t
