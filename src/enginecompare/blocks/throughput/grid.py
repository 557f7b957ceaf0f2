"""What Block T sends: its prompts, and the batches of a grid or a round. It all follows from the protocol's seeds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, product

from enginecompare.base.errors import InputError
from enginecompare.base.text import counted, listing, resolve_name
from enginecompare.blocks.throughput.records import BatchSlot, GridCell
from enginecompare.compare.bootstrap import splitmix64
from enginecompare.compare.intervals import FIRST_LOOK
from enginecompare.engines.arms import is_launched
from enginecompare.layouts.plans import size_label
from enginecompare.prompts.chat_prompts import Wanted
from enginecompare.prompts.contexts import filler_document
from enginecompare.prompts.index import IndexedPrompt
from enginecompare.prompts.prompt_set import PromptBuild
from enginecompare.prompts.tasks import Task
from enginecompare.protocol.grid import MAX_REPLICATES, OWN_LENGTH, BlockT, Cells, Drift, Rounds
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.tasks import MAX_STREAMS, Content
from enginecompare.runs.artifacts import Deviation
from enginecompare.schedule.step import Pace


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
            slot = BatchSlot(kind="measured", rep=rep, **cell._asdict())
            batches.append(PlannedBatch(slot, _groups(cell.level, prompts[cell.content], cell_seed(block, rep, cell))))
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


_DRAWN_AT_ONCE = 256


@dataclass(frozen=True)
class Round:
    number: int
    """From 0."""
    passes: int = 1
    is_sustained: bool = False
    """Whether it sends the sustained load."""


@dataclass(frozen=True, kw_only=True)
class RoundsOutline:
    """What `--dry-run` prints."""

    looks: list[int]
    side_by_side: bool
    requests: int
    """In the first round, as is the plan."""
    plan: list[dict[str, object]]

    def lines(self) -> list[str]:
        lines = []
        for turn in self.plan:
            load = f"at {turn['rate']:g} a second" if "rate" in turn else f"x {turn['level']}"
            lines.append("{arm:12} {kind:9} {length:>7,} {content:10} ".format_map(turn) + load)
        how = "side by side" if self.side_by_side else "one at a time"
        return [
            *lines,
            f"That is the first round: {counted(self.requests, 'request')}, with the arms {how}.",
            f"The rounds can stop after {listing(self.looks, len(self.looks))}.",
        ]


def poisson_times(seed: int, rate: float, seconds: float) -> list[float]:
    """Arrivals with exponential gaps, to the microsecond. There is always one."""
    times, now = list[float](), 0.0
    for start in count(0, _DRAWN_AT_ONCE):
        for drawn in splitmix64(seed, start, _DRAWN_AT_ONCE).tolist():
            now -= math.log(((drawn >> 11) + 1) / 2**53) / rate
            if now > seconds:
                return times or [round(now % seconds, 6)]
            times.append(round(now, 6))
    raise AssertionError


class Schedule:
    def __init__(self, protocol: Protocol, prompts: Mapping[str, int]) -> None:
        """`prompts` has their number for each content."""
        self.protocol, self.block, self._prompts = protocol, declared_grid(protocol), prompts
        assert self.block.rounds
        self.rounds: Rounds = self.block.rounds
        self.pace = Pace(
            self.rounds.cap,
            FIRST_LOOK,
            in_rounds=True,
            side_by_side=self.rounds.side_by_side or not any(is_launched(protocol, arm) for arm in self.block.arms),
            most_passes=self.rounds.most_passes,
            seed=self.block.seed,
        )

    def turns(self, round_: Round, arms: Sequence[str]) -> list[tuple[str, PlannedBatch]]:
        """Each batch of each arm, in the order in which the scheduler sends them."""
        turns = self.pace.turns(round_.number, arms, {batch.slot.key: batch for batch in self.batches(round_)})
        return [(arm, batch) for arm, batch in turns if self.is_sent(arm, batch.slot)]

    def outline(self, arms: Sequence[str]) -> RoundsOutline:
        turns = self.turns(Round(0, is_sustained=bool(self.block.sustained)), arms)
        return RoundsOutline(
            looks=self.pace.looks,
            side_by_side=self.pace.side_by_side,
            requests=sum(len(batch.seeds) for _, batch in turns),
            plan=[{"arm": arm, **batch.slot.as_json(), "seeds": batch.seeds} for arm, batch in turns],
        )

    def is_sent(self, arm: str, slot: BatchSlot) -> bool:
        if slot.kind == "warmup":
            return slot.rep == 0 or is_launched(self.protocol, arm)
        return slot.kind != "measured" or not skip_reason(self.block, arm, slot.cell)

    def batches(self, round_: Round) -> list[PlannedBatch]:
        number, batches = round_.number, []
        if warmup := self.block.warmup:
            slot = BatchSlot(
                kind="warmup", rep=number, length=warmup.length, content=warmup.content, level=warmup.level
            )
            batches.append(PlannedBatch(slot, (self._group(slot, warmup.level, warmup.seed, 0),)))
        for repeat, cell in product(range(round_.passes), grid_cells(self.block)):
            slot = BatchSlot(kind="measured", rep=number, repeat=repeat, **cell._asdict())
            turn = number + repeat * (self.rounds.cap + 1)
            group = self._group(slot, cell.level, cell_seed(self.block, number, cell), turn * cell.level)
            batches.append(PlannedBatch(slot, (group,)))
        if round_.is_sustained:
            batches += self._sustained(number)
        return batches + cached_batches(self.block) if number == 0 else batches

    def _group(self, slot: BatchSlot, size: int, seed: int, first_prompt: int) -> tuple[PlannedRequest, ...]:
        prompts = self._prompts[slot.content]
        return tuple(PlannedRequest((first_prompt + stream) % prompts, stream, seed + stream) for stream in range(size))

    def _sustained(self, number: int) -> Iterator[PlannedBatch]:
        load = self.block.sustained
        assert load
        for place, rate in enumerate(load.rates):
            slot = BatchSlot(kind="sustained", rep=number, length=load.length, content=load.content, level=0, rate=rate)
            seed = load.seed + 10**6 * number + 10**5 * place
            due_s = poisson_times(seed, rate, load.seconds)
            group = self._group(slot, len(due_s), seed, number * len(due_s))
            yield PlannedBatch(slot, (group,), tuple(due_s), load.seconds)


CACHE_PROBE_TEXT = "T/cache-probe.txt"
_PROBE_CHARACTERS_PER_TOKEN = 12


def _wanted(name: str, content: Content, length: int, number: int, task: Task) -> Wanted:
    size = "own" if length == OWN_LENGTH else size_label(length)
    entry = IndexedPrompt(id=f"T-{name}-{size}-p{number}", content=name, input_length=length, prompt_index=number)
    if content.nonce:
        entry.nonce_place = content.nonce
    return Wanted(f"T/{name}/{size}/p{number}.json", entry, task.chat, {"item": task.item})


def build_grid_prompts(build: PromptBuild, block: BlockT) -> None:
    chat, cells, shortest = build.chat, [], []
    for name, content in block.contents.items():
        lengths, tasks = block.lengths_of(name), chat.tasks_of(content.tasks)
        wanted = [_wanted(name, content, length, *numbered) for length, numbered in product(lengths, enumerate(tasks))]
        cells += [one.entry for one in wanted]
        if OWN_LENGTH in lengths:
            chat.add(wanted)
            shortest.append(tasks[0].chat.question)
            continue
        context = (
            build.library.joined(content.context) if content.context else filler_document(build.tokenizer, max(lengths))
        )
        for one in wanted:
            filled = chat.add_filled(one, context, one.entry.input_length or 0)
            if (one.entry.input_length, one.entry.prompt_index) == (min(lengths), 0):
                shortest.append(filled.question)
    if not chat.keeps_counts(shortest):
        raise InputError("A nonce changes the token count of a Block T prompt. Try another nonce_line.")
    index = chat.index()
    index.cells = cells
    build.add_index("t", index)

    if probe := block.cache_probe:
        text = build.library.joined(probe.document).text
        build.files[CACHE_PROBE_TEXT] = text.head(_PROBE_CHARACTERS_PER_TOKEN * max(probe.lengths)).encode()
