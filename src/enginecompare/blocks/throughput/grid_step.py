"""`ec block-t`: the throughput grid, saved after every batch."""

from collections import Counter
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from enginecompare.base.console import note, progress
from enginecompare.base.errors import InputError
from enginecompare.base.hashing import fingerprint
from enginecompare.base.text import counted
from enginecompare.blocks.step import Progress, Step
from enginecompare.blocks.throughput.batches import send_batch
from enginecompare.blocks.throughput.grid import PlannedBatch, Subset, declared_grid, grid_cells, skip_reason
from enginecompare.blocks.throughput.receipt import DRIFT_RECEIPT, GRID_RECEIPT, Batch, GridReceipt
from enginecompare.client.targets import Connection, Target, connect
from enginecompare.engines.arms import awaits_sources
from enginecompare.prompts.index import PROMPT_INDEX, PromptIndex
from enginecompare.prompts.prompt_set import BlockPrompts, built, load_prompts, prompt_counts
from enginecompare.runs.artifacts import Deviation
from enginecompare.runs.redo import refuse_stale
from enginecompare.runs.run import Run


@dataclass(frozen=True, kw_only=True)
class GridPlan:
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


class GridStep(Step):
    """One arm's measurement of the grid, or its repeat of the drift cells."""

    def __init__(self, run: Run, target: Target, subset: Subset | None = None, *, drift: bool = False) -> None:
        self.run, self.target, self.subset = run, target.checked(run), subset or Subset()
        self.block, label = declared_grid(run.protocol), self.target.label
        if drift and self.block.drift is None:
            raise InputError("This protocol declares no drift repeat: add [block_t.drift].")
        self.phase = "drift" if drift else "main"
        self.command = f"block-t {label} --drift" if drift else f"block-t {label}"
        self.max_tokens = target.max_tokens or self.block.max_tokens
        self.name = self.target.receipt_name((DRIFT_RECEIPT if drift else GRID_RECEIPT).path(label))
        counts, repeated = prompt_counts(run, "t", self.block.contents), self.block.drift if drift else None
        self.frozen, self.batches = (one.plan(self.block, label, counts, repeated) for one in (Subset(), self.subset))

    def plan(self) -> GridPlan:
        kinds = Counter(batch.slot.kind for batch in self.batches for _ in batch.seeds)
        return GridPlan(
            label=self.target.label,
            phase=self.phase,
            max_tokens=self.max_tokens,
            requests=kinds.total(),
            batches=len(self.batches),
            plan_requests={kind: kinds[kind] for kind in ("warmup", "measured", "cached")},
            prompt_tokens=sum(batch.slot.length * len(batch.seeds) for batch in self.batches),
            skipped=[
                {"length": cell.length, "content": cell.content, "level": cell.level, "reason": reason}
                for cell in grid_cells(self.block)
                if (reason := skip_reason(self.block, self.target.label, cell))
            ],
            plan=[batch.slot.as_json() | {"seeds": batch.seeds} for batch in self.batches],
        )

    @cached_property
    def _index(self) -> PromptIndex:
        return built(self.run, PROMPT_INDEX, "t")

    @cached_property
    def _settings_fingerprint(self) -> str:
        settings = self.target.request_settings(self.run)
        return fingerprint(*settings, self.block.extra_body, self.max_tokens, self._index.nonce.as_json())

    def _fingerprint(self, batch: PlannedBatch) -> str:
        cell = batch.slot.content, batch.slot.length
        prompts = [entry.sha256 for entry in self._index.cells if (entry.content, entry.input_length) == cell]
        return fingerprint(self._settings_fingerprint, prompts, batch.seeds)

    @cached_property
    def receipt(self) -> GridReceipt:
        """As it stands on disk; changed in place from then on."""
        label, receipt = self.target.label, self.run.read(self.name, GridReceipt)
        if receipt is None:
            return GridReceipt(label=label, block="T", phase=self.phase, batches=[], abandoned=[])
        if (receipt.label, receipt.phase) != (label, self.phase):
            raise InputError(f"{self.name} is the receipt of {receipt.label} ({receipt.phase}). Choose another file.")
        return receipt

    def _stale(self) -> list[str]:
        """Also beyond the chosen cells: batches of one receipt must be of one kind."""
        expected = {batch.slot.key: self._fingerprint(batch) for batch in (*self.frozen, *self.batches)}
        return [
            batch.key
            for batch in self.receipt.batches
            if batch.settings_fingerprint != self._settings_fingerprint
            or batch.fingerprint != expected.get(batch.key, batch.fingerprint)
        ]

    def _remaining(self, stale: Collection[str]) -> list[PlannedBatch]:
        redo = self.target.redo
        done = {batch.key for batch in self.receipt.batches if not redo.covers(failed=batch.failed)} - set(stale)
        if all(batch.slot.key in done for batch in self.batches):
            return []
        # Whatever is left may meet a cold server, so the warm-up goes first again.
        return [batch for batch in self.batches if batch.slot.key not in done or batch.slot.kind == "warmup"]

    def progress(self) -> list[Progress]:
        if awaits_sources(self.run, self.target.label):
            return [Progress(self.command, "to do")]
        stale = self._stale()
        total, missing = (
            sum(batch.slot.kind != "warmup" for batch in batches) for batches in (self.batches, self._remaining(stale))
        )
        return [Progress.counting(self.command, "batches", total=total, missing=missing, stale=len(stale))]

    def work(self) -> Generator[str, None, None]:
        prompts, label, receipt, stale = load_prompts(self.run, "t"), self.target.label, self.receipt, self._stale()
        refuse_stale(self.target.redo, f"Block T of {label}", [f"batch {key}" for key in stale])
        title = f"Block T, {label}, drift repeat" if self.phase == "drift" else f"Block T, {label}"
        with self.run.step("block-t"):
            if todo := self._remaining(stale):
                outdated = set(stale)
                receipt.batches = [batch for batch in receipt.batches if batch.key not in outdated]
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
        connection.begin(receipt, self.run, self.target.redo)
        receipt.max_tokens, receipt.cacheable_tokens = self.max_tokens, prompts.cacheable_tokens
        receipt.plan_requests = self.plan().plan_requests
        self._save(coming_from=connection.launch.state.record)
        with progress(title, sum(map(self._effort, todo))) as advance:
            for planned in todo:
                batch = self._measure(planned, prompts, connection)
                # If it failed because the server is gone, the rest of the grid is not spent on a dead port.
                if batch.failed and (death := connection.launch.failure()):
                    receipt.abandoned.append(batch)
                    self._save(sent)
                    raise death
                self.run.append(self.name, GridReceipt, batch)
                sent.append(batch)
                advance(self._effort(planned))
                yield batch.key
        receipt.take_in(sent)

    def _measure(self, planned: PlannedBatch, prompts: BlockPrompts, connection: Connection) -> Batch:
        item = f"T/{self.phase}/{planned.slot.key}"
        attempt = connection.attempts.next(item)
        # Another label's turn at the same server calls for new nonces, but is no retry.
        retried = connection.attempts.next(f"{item} as {self.target.label}") > 1
        salt = f"{self.receipt.nonce_salt}:{self.phase}:{planned.slot.kind}:{attempt}"
        batch = send_batch(planned, connection, prompts, self.max_tokens, salt)
        batch.attempt, batch.retried, batch.launch = attempt, retried, connection.launch.state.record
        batch.fingerprint, batch.settings_fingerprint = self._fingerprint(planned), self._settings_fingerprint
        return batch

    def _effort(self, batch: PlannedBatch) -> float:
        """A rough cost for the progress bar: a prompt token takes about a twentieth of a generated one."""
        return len(batch.seeds) * (batch.slot.length / 20 + self.max_tokens)

    def failures(self) -> list[str]:
        failed = self.receipt.errors_total
        return [f"{self.command}: {counted(failed, 'failed request')}"] if failed else []

    def _deviations(self) -> list[Deviation]:
        deviations = self.target.deviations(self.run)
        if self.max_tokens != self.block.max_tokens:
            deviations.append(Deviation(key="block_t.max_tokens", frozen=self.block.max_tokens, used=self.max_tokens))
        held, frozen = {batch.key for batch in self.receipt.batches}, {batch.slot.key for batch in self.frozen}
        # A grid that was completed piece by piece is the frozen one.
        if held != frozen or not frozen >= {batch.slot.key for batch in self.batches}:
            deviations += self.subset.deviations(self.block)
        if held - frozen and not (self.subset.levels or self.subset.replicates):
            deviations.append(
                Deviation(key="block_t", frozen="the frozen grid", used=f"{len(held - frozen)} more batches")
            )
        return deviations

    def _save(self, sent: Sequence[Batch] = (), coming_from: str | None = None) -> None:
        """`coming_from` is the launch of the batches that are about to be appended."""
        receipt, index = self.receipt, PROMPT_INDEX.path("t")
        receipt.take_in(sent)
        launches = {coming_from, *(batch.launch for batch in receipt.batches)}
        inputs = self.run.inputs(index, *sorted(filter(None, launches)))
        receipt.index_sha256 = inputs[index]
        self.run.write(self.name, receipt, inputs, self._deviations())
