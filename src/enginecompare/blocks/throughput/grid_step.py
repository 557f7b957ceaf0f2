"""`ec block-t`: the throughput grid, saved after every batch."""

from collections import Counter
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from enginecompare.base.console import note, progress
from enginecompare.base.errors import InputError
from enginecompare.blocks.step import Measuring, Use
from enginecompare.blocks.tally import Tally
from enginecompare.blocks.throughput.batches import BatchSender
from enginecompare.blocks.throughput.grid import PlannedBatch, Subset, declared_grid, grid_cells, skip_reason
from enginecompare.blocks.throughput.plan import GridPlan
from enginecompare.blocks.throughput.receipt import GRID_RECEIPT, PHASES, Batch, GridReceipt
from enginecompare.blocks.throughput.saving import read_receipt, save_receipt
from enginecompare.client.connection import Connection, connect
from enginecompare.client.reply import Reply
from enginecompare.client.request import failed_requests
from enginecompare.client.targets import Target
from enginecompare.engines.arms import awaits_sources, require_sources
from enginecompare.prompts.prompt_set import BlockPrompts, load_prompts
from enginecompare.runs.afresh import Attic
from enginecompare.runs.artifacts import Deviation
from enginecompare.runs.redo import Redo, refuse_stale
from enginecompare.runs.run import Run


@dataclass(frozen=True, kw_only=True)
class GridOutline:
    """What `--dry-run` prints."""

    label: str
    phase: str
    max_tokens: int
    requests: int
    batches: int
    plan_requests: dict[str, int]
    prompt_tokens: int
    skipped: list[dict[str, int | str]]
    plan: list[dict[str, object]]


class GridStep(Measuring):
    """One arm's measurement of the grid, or its repeat of the drift cells."""

    def __init__(self, run: Run, target: Target, subset: Subset | None = None, *, phase: str = "main") -> None:
        self.run, self.subset, self.phase, self.block = run, subset or Subset(), phase, declared_grid(run.protocol)
        if phase != "main" and self.block.drift is None:
            raise InputError("This protocol declares no drift repeat: add [block_t.drift].")
        self.plan = GridPlan(run, target.checked(run), subset, phase=phase)
        self.command, self.target = self.plan.command, self.plan.target
        # Arms are compared across launches, so the noise band has to span two as well.
        self.uses = Use(self.target.label, self.target.capture, afresh=phase == "drift")
        self.name = self.target.receipt_name(PHASES[phase].path(self.target.label))

    def outline(self) -> GridOutline:
        batches = self.plan.chosen
        kinds = Counter(batch.slot.kind for batch in batches for _ in batch.seeds)
        return GridOutline(
            label=self.target.label,
            phase=self.phase,
            max_tokens=self.plan.max_tokens,
            requests=kinds.total(),
            batches=len(batches),
            plan_requests={kind: kinds[kind] for kind in ("warmup", "measured", "cached")},
            prompt_tokens=sum(batch.slot.length * len(batch.seeds) for batch in batches),
            skipped=[
                {"length": cell.length, "content": cell.content, "level": cell.level, "reason": reason}
                for cell in grid_cells(self.block)
                if (reason := skip_reason(self.block, self.target.label, cell))
            ],
            plan=[batch.slot.as_json() | {"seeds": batch.seeds} for batch in batches],
        )

    @cached_property
    def receipt(self) -> GridReceipt:
        """As it stands on disk; changed in place from then on."""
        return read_receipt(self.run, self.name, self.target.label, self.phase)

    @cached_property
    def _first(self) -> GridReceipt | None:
        """What a drift repeat repeats."""
        return self.run.find(GRID_RECEIPT, self.target.label) if self.phase != "main" and not self.target.out else None

    def tallies(self) -> list[Tally]:
        return [self.plan.tally(None if awaits_sources(self.run, self.target.label) else self.receipt, self._first)]

    @property
    def chosen_items(self) -> list[str]:
        return [str(self.name), *map(self.plan.fingerprint, self.plan.chosen)]

    def discard(self, attic: Attic) -> None:
        receipt, outdated = self.receipt, self.plan.tally(self.receipt, self._first).unusable
        if receipt.batches or receipt.abandoned:
            attic.keep_copy(self.name)
            chosen = {batch.slot.key for batch in self.plan.chosen} | outdated
            receipt.batches = receipt.without(chosen).batches
            if all(batch.kind == "warmup" for batch in receipt.batches):
                receipt.batches = []
            receipt.abandoned = [batch for batch in receipt.abandoned if batch.key not in chosen]
            receipt.unset("finished", "gpu_after")
            self._save()

    def _remaining(self, outdated: Collection[str]) -> list[PlannedBatch]:
        redo, chosen = self.target.redo, self.plan.chosen
        done = {batch.key for batch in self.receipt.batches if not redo.covers(failed=batch.failed)} - set(outdated)
        if all(batch.slot.key in done for batch in chosen):
            return []
        # Whatever is left may meet a cold server, so the warm-up goes first again.
        return [batch for batch in chosen if batch.slot.key not in done or batch.slot.kind == "warmup"]

    def work(self) -> Generator[str, None, None]:
        require_sources(self.run, self.target.label)
        prompts, label, receipt = load_prompts(self.run, "t"), self.target.label, self.receipt
        tally, redo = self.plan.tally(receipt, self._first), self.target.redo
        refuse_stale(redo, f"Block T of {label}", [f"batch {key}" for key in sorted(tally.unusable)])
        outdated = tally.unusable | set(() if redo is Redo.NONE or tally.deviates else tally.surplus)
        title = f"Block T, {label}, drift repeat" if self.phase != "main" else f"Block T, {label}"
        with self.run.step("block-t"):
            todo = self._remaining(outdated)
            receipt.batches = receipt.without(outdated).batches
            if todo:
                with connect(self.run, self.target, self.block.extra_body) as connection:
                    yield from self._send(todo, prompts, connection, title)
            else:
                note(f"{title}: already measured")
            if receipt.batches:
                receipt.finish()
                self._save()

    def _send(
        self, todo: list[PlannedBatch], prompts: BlockPrompts, connection: Connection, title: str
    ) -> Iterator[str]:
        receipt, sent = self.receipt, list[Batch]()
        sender = BatchSender(self.plan, connection, prompts)
        sender.require_room(todo)
        connection.begin(receipt, self.block.extra_body)
        if self._first and self._first.batches:
            remedy = "measure the grid itself again, without --drift and with --redo all"
            connection.require_same(self._first.engine(self.run).identity, f"Block T of {receipt.label}", remedy)
        receipt.max_tokens, receipt.cacheable_tokens = self.plan.max_tokens, prompts.cacheable_tokens
        receipt.plan_requests = self.outline().plan_requests
        receipt.unset("round_cap")
        self._save(coming_from=connection.launch.state.record)
        with progress(title, sum(map(self._effort, todo))) as advance:
            for planned in todo:
                batch, failed = self._measure(planned, sender)
                # The rest of the grid is not spent on a server that is gone.
                if outage := connection.outage(failed):
                    receipt.abandoned.append(batch)
                    self._save(sent)
                    raise outage
                self.run.append(self.name, GridReceipt, batch)
                sent.append(batch)
                advance(self._effort(planned))
                yield batch.key
        receipt.take_in(sent)

    def _measure(self, planned: PlannedBatch, sender: BatchSender) -> tuple[Batch, list[Reply]]:
        item, receipt, connection = f"T/{self.phase}/{planned.slot.key}", self.receipt, sender.connection
        attempt = connection.attempts.next(item)
        # Another label's turn at the same server calls for new nonces, but is no retry.
        retried = connection.attempts.next(f"{item} as {self.target.label}") > 1
        salt = f"{receipt.nonce_salt}:{self.phase}:{planned.slot.kind}:{attempt}"
        batch, failed = sender.send(planned, salt, receipt.build)
        batch.attempt, batch.retried = attempt, retried
        return batch, failed

    def _effort(self, batch: PlannedBatch) -> float:
        """A rough cost for the progress bar: a prompt token takes about a twentieth of a generated one."""
        return len(batch.seeds) * (batch.slot.length / 20 + self.plan.max_tokens)

    def failures(self) -> list[str]:
        return failed_requests(self.command, self.receipt.failures)

    def _deviations(self) -> list[Deviation]:
        deviations = self.target.deviations(self.run)
        if self.plan.max_tokens != self.block.max_tokens:
            deviations.append(
                Deviation(key="block_t.max_tokens", frozen=self.block.max_tokens, used=self.plan.max_tokens)
            )
        if self.block.rounds and self.target.label in self.block.arms:
            deviations.append(Deviation(key="block_t.rounds", frozen="in rounds", used="one arm alone"))
        held, frozen = {batch.key for batch in self.receipt.batches}, {batch.slot.key for batch in self.plan.frozen}
        # A grid that was completed piece by piece is the frozen one.
        if held != frozen or not frozen >= {batch.slot.key for batch in self.plan.chosen}:
            deviations += self.subset.deviations(self.block)
        if held - frozen and not (self.subset.levels or self.subset.replicates):
            deviations.append(
                Deviation(key="block_t", frozen="the frozen grid", used=f"{len(held - frozen)} more batches")
            )
        return deviations

    def _save(self, sent: Sequence[Batch] = (), coming_from: str | None = None) -> None:
        self.receipt.take_in(sent)
        save_receipt(self.run, self.name, self.receipt, self._deviations(), coming_from)
