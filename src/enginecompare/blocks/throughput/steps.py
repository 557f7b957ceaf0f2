"""`ec block-t`: the grid of all arms in rounds, that of one arm alone, and the prefix-cache probe."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from enginecompare.base.console import Advance
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import timestamp
from enginecompare.base.text import listing
from enginecompare.blocks.receipts import ReceiptJob
from enginecompare.blocks.throughput.batches import BatchSender, probe_length
from enginecompare.blocks.throughput.grid import (
    CACHE_PROBE_TEXT,
    PlannedBatch,
    Round,
    RoundsOutline,
    Subset,
    declared_grid,
    grid_cells,
    skip_reason,
)
from enginecompare.blocks.throughput.measures import Timings
from enginecompare.blocks.throughput.plan import BatchPlan, GridPlan, ProbePlan
from enginecompare.blocks.throughput.records import (
    CACHE_PROBE,
    GRID_RECEIPT,
    PHASES,
    Batch,
    CacheProbeRecord,
    GridReceipt,
    GridRequest,
    ProbeSend,
)
from enginecompare.blocks.throughput.rounds import ROUNDS_COMMAND, RoundLog, plan_in_rounds, schedule_of, standings
from enginecompare.client.connection import Attempts, Connection
from enginecompare.client.targets import Target
from enginecompare.compare.intervals import FIRST_LOOK
from enginecompare.engines.arms import able_arms, awaits_sources
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.prompts.prompt_set import built, checked_file
from enginecompare.runs.afresh import Attic
from enginecompare.runs.artifacts import Deviation
from enginecompare.runs.redo import Redo, refuse_stale
from enginecompare.runs.run import Run, data_folder
from enginecompare.schedule.coverage import Coverage
from enginecompare.schedule.engines import ForRequests
from enginecompare.schedule.step import Items, Job, Progress, RoundItem, RoundsStep, Step, Turn, WorkT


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


class _BatchJob(ReceiptJob[GridReceipt, Sequence[WorkT]]):
    def __init__(self, plan: BatchPlan, subject: str) -> None:
        name = PHASES[plan.phase].path(plan.target.label)
        super().__init__(plan.run, "t", plan.target, plan.block.extra_body, name, subject)
        self.batch_plan, self.phase, self.block = plan, plan.phase, plan.block

    def new_receipt(self) -> GridReceipt:
        return GridReceipt(label=self.arm, block="T", phase=self.phase, batches=[], abandoned=[])

    def enter(self, connection: Connection, batches: Sequence[PlannedBatch]) -> None:
        BatchSender(self.batch_plan, connection, self.prompts).require_room(batches)
        connection.begin(self.record, self.extra_body)
        self.record.max_tokens, self.record.cacheable_tokens = self.batch_plan.max_tokens, self.prompts.cacheable_tokens

    def send(self, connection: Connection, planned: PlannedBatch, attempt: int, *occasion: object) -> Batch:
        salt = ":".join(map(str, (self.record.nonce_salt, self.phase, planned.slot.kind, attempt, *occasion)))
        batch, failed = BatchSender(self.batch_plan, connection, self.prompts).send(planned, salt, self.record.build)
        batch.attempt = attempt
        if outage := connection.outage(failed):  # the rest is not spent on a server that is gone
            self.record.abandoned.append(batch)
            self.save()
            raise outage
        return batch

    def finish(self) -> None:
        if self.record.batches:
            self.record.finish()
            self.save()


class GridJob(_BatchJob[PlannedBatch]):
    """One arm's measurement of the grid, or its repeat of the drift cells."""

    def __init__(self, run: Run, target: Target, subset: Subset | None = None, *, phase: str = "main") -> None:
        if phase != "main" and declared_grid(run.protocol).drift is None:
            raise InputError("This protocol declares no drift repeat: add [block_t.drift].")
        self.subset, self.plan = subset or Subset(), GridPlan(run, target.checked(run), subset, phase=phase)
        super().__init__(self.plan, f"Block T of {self.plan.target.label}")
        self._redo = Redo.NONE

    def as_step(self) -> Step:
        # Arms are compared across launches, so the noise band has to span two as well.
        return Step(self.run, self.plan.command, [self], afresh=self.phase == "drift")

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
                cell._asdict() | {"reason": reason}
                for cell in grid_cells(self.block)
                if (reason := skip_reason(self.block, self.target.label, cell))
            ],
            plan=[batch.slot.as_json() | {"seeds": batch.seeds} for batch in batches],
        )

    @cached_property
    def _first(self) -> GridReceipt | None:
        """What a drift repeat repeats."""
        return self.run.find(GRID_RECEIPT, self.arm) if self.phase != "main" and not self.target.out else None

    def _coverage(self) -> Coverage:
        if self.record.phase != self.phase:
            raise InputError(f"{self.name} is the receipt of {self.arm} ({self.record.phase}). Choose another file.")
        return self.plan.coverage(self.record, self._first)

    def coverages(self) -> list[Coverage]:
        return [self.plan.coverage(None) if awaits_sources(self.run, self.arm) else self._coverage()]

    def failed(self) -> list[GridRequest]:
        return self.record.failures

    def stale(self) -> list[str]:
        return [f"batch {key}" for key in sorted(self._coverage().unusable)]

    def drop(self, redo: Redo) -> None:
        """A failed batch stays until it is replaced, and then goes to `abandoned`."""
        self._redo = redo
        if redo is not Redo.NONE:
            self.record.batches = self.record.without(self._coverage().outdated).batches

    @property
    def chosen_items(self) -> list[str]:
        return [str(self.name), *map(self.plan.fingerprint, self.plan.chosen)]

    def discard(self, attic: Attic) -> None:
        receipt, outdated = self.record, self._coverage().unusable
        if receipt.batches or receipt.abandoned:
            attic.keep_copy(self.name)
            chosen = {batch.slot.key for batch in self.plan.chosen} | outdated
            receipt.batches = receipt.without(chosen).batches
            if all(batch.kind == "warmup" for batch in receipt.batches):
                receipt.batches = []
            receipt.abandoned = [batch for batch in receipt.abandoned if batch.key not in chosen]
            receipt.unset("finished", "gpu_after")
            self.save()

    def due(self, size: int) -> Iterator[Turn[Sequence[PlannedBatch]]]:
        done = {batch.key for batch in self.record.batches if not self._redo.covers(failed=batch.failed)}
        if not all(batch.slot.key in done for batch in self.plan.chosen):
            # Whatever is left may meet a cold server, so the warm-up goes first again.
            todo = [batch for batch in self.plan.chosen if batch.slot.key not in done or batch.slot.kind == "warmup"]
            title = f"Block T, {self.arm}" + ("" if self.phase == "main" else ", drift repeat")
            yield Turn(title, todo, sum(map(self._effort, todo)))

    def _effort(self, batch: PlannedBatch) -> float:
        """A prompt token takes about a twentieth of a generated one."""
        return len(batch.seeds) * (batch.slot.length / 20 + self.plan.max_tokens)

    def begin(self, session: Connection, work: Sequence[PlannedBatch]) -> None:
        self.enter(session, work)
        if self._first and self._first.batches:
            remedy = "measure the grid itself again, without --drift and with --redo all"
            session.require_same(self._first.engine(self.run).identity, self.subject, remedy)
        self.record.plan_requests = self.outline().plan_requests
        self.record.unset("round_cap")

    def measure(self, session: Connection, work: Sequence[PlannedBatch], advance: Advance) -> Items:
        for planned in work:
            item = f"T/{self.phase}/{planned.slot.key}"
            attempt = session.attempts.next(item)
            # Another label's turn at the same server calls for new nonces, but is no retry.
            is_retry = session.attempts.next(f"{item} as {self.arm}") > 1
            batch = self.send(session, planned, attempt)
            batch.retried = is_retry
            yield batch
            advance(self._effort(planned))

    def deviations(self) -> list[Deviation]:
        deviations = self.target.deviations(self.run)
        if self.plan.max_tokens != self.block.max_tokens:
            deviations.append(
                Deviation(key="block_t.max_tokens", frozen=self.block.max_tokens, used=self.plan.max_tokens)
            )
        if self.block.rounds and self.target.label in self.block.arms:
            deviations.append(Deviation(key="block_t.rounds", frozen="in rounds", used="one arm alone"))
        held, frozen = {batch.key for batch in self.record.batches}, {batch.slot.key for batch in self.plan.frozen}
        # A grid that was completed piece by piece is the frozen one.
        if held != frozen or not frozen >= {batch.slot.key for batch in self.plan.chosen}:
            deviations += self.subset.deviations(self.block)
        if held - frozen and not (self.subset.levels or self.subset.replicates):
            deviations.append(
                Deviation(key="block_t", frozen="the frozen grid", used=f"{len(held - frozen)} more batches")
            )
        return deviations


class _RoundBatch(NamedTuple):
    planned: PlannedBatch
    attempt: int
    passes: int


class _RoundJob(_BatchJob[_RoundBatch]):
    def __init__(self, plan: BatchPlan, cap: int, audiences: dict[str, str]) -> None:
        """`audiences` is shared by all arms, and says which server each has met."""
        super().__init__(plan, "Block T")
        self._cap, self._audiences = cap, audiences

    @property
    def chosen_items(self) -> list[str]:
        return [self.batch_plan.settings_fingerprint]

    def begin(self, session: Connection, work: Sequence[_RoundBatch]) -> None:
        self.enter(session, [batch.planned for batch in work])
        self.record.round_cap, self._audiences[self.arm] = self._cap, session.attempts.audience

    def measure(self, session: Connection, work: Sequence[_RoundBatch], advance: Advance) -> Items:
        # Arms that are one server share its cache, and so need nonces of their own.
        sharing = [arm for arm, audience in self._audiences.items() if audience == session.attempts.audience]
        for planned, attempt, passes in work:
            batch = self.send(session, planned, attempt, planned.slot.key, sharing.index(self.arm))
            batch.retried, batch.passes = attempt > 1, passes
            yield batch


_KINDS: dict[str, Literal["warmup", "repeated"]] = {"warmup": "warmup", "measured": "repeated"}


class GridRounds(RoundsStep):
    def __init__(self, run: Run, flags: Target) -> None:
        """`flags` hold for every arm, whatever their label."""
        self.schedule, audiences = schedule_of(run), dict[str, str]()
        targets = (replace(flags, label=arm).checked(run) for arm in able_arms(run, "t"))
        plans = (plan_in_rounds(run, self.schedule, target) for target in targets)
        self._jobs = {plan.target.label: _RoundJob(plan, self.schedule.rounds.cap, audiences) for plan in plans}
        super().__init__(run, ROUNDS_COMMAND, list(self._jobs.values()), self.schedule.pace)
        self._load_end = 0

    def _log(self) -> RoundLog:
        receipts = {arm: None if awaits_sources(self.run, arm) else job.record for arm, job in self._jobs.items()}
        log = RoundLog(self.run, receipts)
        self._load_end = log.load_end
        return log

    def outline(self) -> RoundsOutline:
        return self.schedule.outline(list(self._jobs))

    def coverages(self) -> list[Coverage]:
        return self._log().coverages

    def progress(self) -> list[Progress]:
        log, cap = self._log(), self.pace.cap
        absent = [arm for arm in self._jobs if arm not in log.participants]
        missing, failed = log.end if absent else len(log.missing), sum(coverage.failed for coverage in log.coverages)
        line = Progress.counting(self.command, "rounds", total=log.end, missing=missing, stale=len(log.unusable))
        remarks = {
            f"then up to {cap} as needed": missing and log.end < cap,
            f"{listing(absent)} took no part": absent and log.participants,
            f"{failed} failed": failed,
        }
        return [line.remarking(*(remark for remark, applies in remarks.items() if applies))]

    def failed_by_arm(self) -> list[tuple[str, list[GridRequest]]]:
        log = self._log()
        return [(arm, receipt.failures) for arm, receipt in log.timings(range(log.end)).receipts.items()]

    def resume(self, redo: Redo) -> None:
        log = self._log()
        refuse_stale(redo, "Block T", [f"round {number + 1}" for number in sorted(log.unusable)])
        self.drop_rounds(log.unusable | (log.failed if redo.covers(failed=True) else set()), Attic(self.run))

    def participants(self) -> list[str]:
        return [arm for arm, job in self._jobs.items() if job.record.batches]

    def whole_rounds(self) -> list[int]:
        return self._log().whole

    def has_enough(self, size: int) -> bool:
        log = self._log()
        return not log.missing and log.end <= size

    def drop_rounds(self, numbers: Collection[int], attic: Attic | None = None) -> None:
        for job in self._jobs.values():
            receipt = job.record
            if dropped := [batch for batch in receipt.batches if batch.rep in numbers]:
                if attic:
                    attic.keep_copy(job.name)
                receipt.abandoned += [batch for batch in dropped if batch.failed]
                receipt.batches = [batch for batch in receipt.batches if batch.rep not in numbers]
                receipt.unset("finished", "gpu_after")
                job.save()

    def begin_round(self, number: int, passes: int) -> dict[str, RoundItem[_RoundBatch]]:
        # One count for all arms, so that the requests of a pair have the same nonces on any attempt.
        attempt = Attempts(data_folder(self.run.settings, self.run.uid), "rounds").next(f"T/round/{number}")
        return {
            batch.slot.key: RoundItem(
                [_RoundBatch(batch, attempt, passes)],
                [arm for arm in self._jobs if self.schedule.is_sent(arm, batch.slot)],
                _KINDS.get(batch.slot.kind, "once"),
            )
            for batch in self.schedule.batches(Round(number, passes, number < self._load_end))
        }

    def standings(self, size: int) -> list[str]:
        rounds, loaded, by_pair = range(size), range(self._load_end), dict[str, list[str]]()
        receipts = {arm: self._jobs[arm].record.in_rounds(rounds, loaded) for arm in self.participants()}
        for one in standings(Timings(self.run.protocol, receipts)) if size >= FIRST_LOOK else ():
            if one.difference.declared and (one.is_declared or one.measure.belongs_to_its_run):
                shown = f"{one.measure.metric} {one.measure.spell_interval(one.difference.declared)}"
                by_pair.setdefault(f"{one.pair[1]} against {one.pair[0]}", []).append(shown)
        return [f"{pair}: {', '.join(shown)}" for pair, shown in by_pair.items()]


class CacheProbeJob(Job[Connection, str]):
    """Its record is saved only when it is whole, since all its lengths have to meet one state of the cache."""

    def __init__(self, run: Run, target: Target) -> None:
        self.plan = ProbePlan(run, target.checked(run))
        target, self.spec, self._redo = self.plan.target, self.plan.spec, Redo.NONE
        name = target.receipt_name(CACHE_PROBE.path(target.label))
        super().__init__(run, "t", ForRequests(target), name, f"The cache probe of {target.label}")

    def as_step(self) -> Step:
        return Step(self.run, self.plan.command, [self])

    @cached_property
    def record(self) -> CacheProbeRecord:
        new = CacheProbeRecord(label=self.arm, fingerprint=self.plan.fingerprint, finished="", lengths=[])
        return self.run.read(self.name, CacheProbeRecord) or new

    def write(self) -> None:
        self.run.write(self.name, self.record, self.run.inputs(*filter(None, [self.record.launch])))

    def coverages(self) -> list[Coverage]:
        is_there = self.run.has(self.name) and not awaits_sources(self.run, self.arm)
        return [self.plan.coverage(self.record if is_there else None)]

    def failed(self) -> list[ProbeSend]:
        return [send for send in self.record.requests if send.failed] if self.run.has(self.name) else []

    def stale(self) -> list[str]:
        return ["it"] if self.coverages()[0].unusable else []

    def drop(self, redo: Redo) -> None:
        self._redo = redo

    @property
    def chosen_items(self) -> list[str]:
        return [str(self.name), self.plan.fingerprint]

    def due(self, size: int) -> Iterator[Turn[str]]:
        [coverage] = self.coverages()
        if not coverage.is_whole or self._redo.covers(failed=coverage.failed > 0):
            text = checked_file(self.run, CACHE_PROBE_TEXT, self.plan.text_sha256).read_text(encoding="utf-8")
            yield Turn(f"Cache probe, {self.arm}", text, sum(self.spec.lengths))

    def begin(self, session: Connection, work: str) -> None:
        launch, plan = session.launch.state.record, self.plan.fingerprint
        self.record = CacheProbeRecord(
            label=self.arm, fingerprint=plan, finished="", launch=launch, identity=session.identity, lengths=[]
        )

    def measure(self, session: Connection, work: str, advance: Advance) -> Items:
        nonces, lengths = built(self.run, PROMPT_INDEX, "t").nonce.nonces, []
        salt = f"{self.run.uid}:T:cache-probe:{session.attempts.next('T/cache-probe')}"
        for length in self.spec.lengths:
            lengths.append(probe_length(session, self.spec, nonces.prepend(nonces.nonce(salt, length), work), length))
            advance(length)
        self.record.finished, self.record.lengths = timestamp(), lengths
        yield from ()
